"""The choice of each view's starting curve, and what is said about it."""

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from recovery import fit, halves, kinds, mixtures
from scipy.stats import norm, rankdata

from nmca_lightning.solvers.curves.kinds import log_rates
from nmca_lightning.solvers.curves.linearizer import compress
from nmca_lightning.solvers.marginals import Marginals


def counts(seed, n_rows, width):
    rng = np.random.default_rng(seed)
    views, _ = mixtures(rng, n_rows, (width, width), 3)
    return [rng.poisson(np.exp(1.5 * (x + rng.normal(size=x.shape)))).astype(float) for x in views]


@pytest.mark.parametrize(("n_rows", "width"), [(400, 20), (90, 700)])
def test_raw_counts_do_as_well_as_their_logarithms(n_rows, width):
    train, fresh = halves(counts(0, n_rows + 500, width), n_rows)
    by_hand = fit(list(np.log1p(train)), model="cca").score(list(np.log1p(fresh)))
    assert fit(train).score(fresh) > by_hand - 0.02 > fit(train, model="cca").score(fresh) + 0.1


def test_long_tails_of_either_sign_are_undone():
    rng = np.random.default_rng(1)
    views, _ = mixtures(rng, 90, (6, 6), 1)
    first, second = (view + 0.2 * rng.normal(size=view.shape) for view in views)
    model = fit([np.sinh(3 * first), second])
    assert kinds(model)[0] == "blend"
    for found, truth in zip(
        model.linearize([np.sinh(3 * first), second]), (first, second), strict=True
    ):
        assert np.corrcoef(found.ravel(), truth.ravel())[0, 1] > 0.9


def test_wide_bounded_views_get_the_blend():
    views, _ = mixtures(np.random.default_rng(5), 110, (60, 60), 40)
    assert kinds(fit([np.tanh(3 * view) for view in views])) == ["blend", "blend"]


def test_unrelated_views_keep_the_start_that_their_values_suggest():
    noise = np.random.default_rng(0).normal(size=(300, 8))
    assert kinds(fit([counts(2, 300, 8)[0], noise])) == ["blend", "linear"]


def test_what_was_not_tried_has_its_reason():
    views, _ = mixtures(np.random.default_rng(0), 40, (5, 5), 3)
    for own in fit(views).model_.record.curves:
        assert set(own["not_tried"]) == {"sensor", "smooth", "fine"}
        assert "50 rows" in own["not_tried"]["fine"]
        assert not own["paired"]


def test_deep_models_start_from_the_same_curves():
    views, options = counts(4, 90, 20), {"trainer_options": {"max_steps": 1}}
    model = fit(views, model="dcca", model_options={"hidden": [4]}, **options)
    assert set(kinds(model)) == {"blend"}
    assert np.corrcoef(model.linearize(views)[0][:, 0], np.log1p(views[0][:, 0]))[0, 1] > 0.95


@given(seed=st.integers(0, 999), unit=st.floats(1e-9, 1e9))
def test_the_logarithm_keeps_zeros_and_ignores_units(seed, unit):
    view = torch.from_numpy(counts(seed, 30, 4)[0])
    found, rescaled = (compress(own, log_rates(own)) for own in (view, unit * view))
    torch.testing.assert_close(found, rescaled)
    assert torch.equal(found == 0, view.T == 0)


@given(seed=st.integers(0, 999), missing=st.floats(0, 0.5))
def test_normal_scores_are_those_of_the_known_cells_mid_ranks(seed, missing):
    rng = np.random.default_rng(seed)
    values = np.where(rng.random(60) < missing, np.nan, rng.integers(12, size=60))
    known = np.sort(values[~np.isnan(values)])
    scores = Marginals(torch.from_numpy(values[None])).quantiles[1][0, : len(known)]
    np.testing.assert_allclose(scores, norm.ppf((rankdata(known) - 0.5) / len(known)), atol=1e-12)


def test_raw_counts_get_curves_however_many_components_are_asked_for(real_data):
    views = []
    for name in ("rna", "adt"):
        with h5py.File(real_data / "teaseq" / f"{name}.h5") as file:
            views.append(file["matrix/data"][()].T.astype(float))
    views[0] = views[0][:, np.log1p(views[0]).var(axis=0).argsort()[-2000:]]
    train = np.random.default_rng(7000).permutation(1262) < 947
    found = fit([view[train] for view in views], 9).transform([view[~train] for view in views])
    assert np.corrcoef(found[0][:, 0], found[1][:, 0])[0, 1] > 0.9
