"""The routes that large inputs take, against the plain ones."""

from unittest import mock

import anndata
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from scipy.interpolate import BSpline
from scipy.linalg import subspace_angles
from scipy.stats import norm, rankdata

from nmca_lightning import SharedComponents
from nmca_lightning._data import streams
from nmca_lightning._numerics.linalg import component_correlations
from nmca_lightning._numerics.splines import Basis, Curves, EvenBasis
from nmca_lightning.errors import InputError
from nmca_lightning.solvers import subspace
from nmca_lightning.solvers.marginals import Marginals

seeds = st.integers(0, 2**31)
quickly = settings(max_examples=15, deadline=None, derandomize=True)


def dist(estimate, truth):
    return np.sin(subspace_angles(estimate - estimate.mean(0), truth - truth.mean(0)).max())


def fit(views, model="cca", k=2):
    return SharedComponents(k, model, assess=False, predictor=False, progress=False).fit(views)


@pytest.fixture
def low_rank(monkeypatch):
    monkeypatch.setattr(subspace, "RANK", 24)
    monkeypatch.setattr(subspace, "FULL_RANK", 100)


@pytest.mark.parametrize("partner", [10, 300])
@pytest.mark.parametrize("strength", [0.1, 0.5])
def test_strong_directions_do_as_well_as_all(partner, strength, low_rank):
    rng = np.random.default_rng(0)
    sources = rng.normal(size=(2000, 2))
    views = [
        np.c_[own * sources, rng.normal(size=(2000, 5))] @ rng.normal(size=(7, width))
        + rng.normal(size=(2000, width))
        for width, own in ((300, strength), (partner, 1))
    ]
    train, fresh = [view[:700] for view in views], [view[700:] for view in views]
    assert subspace.strong_axes(torch.from_numpy(train[0]), 2, False) is not None
    cut = fit(train).score(fresh)
    with mock.patch.object(subspace, "FULL_RANK", 10_000):
        assert cut > fit(train).score(fresh) - 0.01


def test_components_among_faint_directions_are_not_cut_away(low_rank):
    rng = np.random.default_rng(1)
    sources = rng.normal(size=(1500, 2))
    views = [
        np.c_[0.1 * sources, rng.normal(size=(1500, 198))] @ rng.normal(size=(200, 200))
        for _ in range(2)
    ]
    assert dist(fit(views).shared(views), sources) < 1e-3


def counts(rng, n_rows=300):
    sources = rng.normal(size=(n_rows, 2))
    return [rng.poisson(np.exp(sources @ rng.normal(size=(2, w)) / 2 - 1)) for w in (40, 12)]


@pytest.mark.parametrize("kind", [sparse.csr_array, sparse.csc_matrix, sparse.coo_array])
def test_a_sparse_view_gives_what_its_dense_copy_does(kind, monkeypatch):
    monkeypatch.setattr(streams, "_DENSE_VALUES", 0)
    genes, proteins = counts(np.random.default_rng(2))
    given = [kind(genes), proteins]
    found = fit(given, "spline")
    assert isinstance(found.paired(given).views[0], streams.Sparse)
    expected = fit([genes, proteins], "spline").shared([genes, proteins])
    np.testing.assert_allclose(found.shared(given), expected, atol=1e-4)


def test_a_sparse_views_channels_are_matched_by_name(monkeypatch):
    genes, proteins = counts(np.random.default_rng(3))
    names = pd.Index([f"gene {n}" for n in range(40)])
    model = fit([pd.DataFrame(genes, columns=names), proteins])
    kept = np.random.default_rng(4).permutation(40)[:35]
    with_gaps = np.where(np.isin(np.arange(40), kept), genes, np.nan)
    monkeypatch.setattr(streams, "_DENSE_VALUES", 0)
    shuffled = anndata.AnnData(sparse.csr_matrix(genes[:, kept]), var=names[kept].to_frame())
    np.testing.assert_allclose(
        model.transform([shuffled, None])[0], model.transform([with_gaps, None])[0], atol=1e-5
    )


@pytest.mark.parametrize("shape", [(10**6, 10**6), (5000, 10**6), (10**8, 2)])
def test_a_vast_sparse_view_is_refused(shape):
    with pytest.raises(InputError, match="view0 is too large"):
        fit([sparse.coo_array(shape), np.ones((5, 2))])


@quickly
@given(seeds, st.sampled_from([1, 4, 30]), st.booleans())
def test_curves_are_scipys_splines_with_straight_tails(seed, pieces, even):
    rng = np.random.default_rng(seed)
    knots = np.linspace(-2, 2, pieces + 1) if even else np.sort(rng.normal(size=pieces + 1))
    basis = (EvenBasis if even else Basis)(torch.from_numpy(knots)[None])
    heights = (
        basis.sites if pieces == 1 else torch.from_numpy(rng.random((1, pieces + 3)).cumsum(1))
    )
    spline = BSpline(np.pad(knots, 3, "edge"), heights[0].numpy(), 3)
    x = np.r_[knots, 3 * rng.normal(size=50)]
    inside, curves = x.clip(knots[0], knots[-1]), Curves(basis, heights)
    expected = spline(inside) + spline(inside, 1) * (x - inside)
    found, slopes = curves.evaluate(torch.from_numpy(x)[None])
    np.testing.assert_allclose(
        [found[0], curves(torch.from_numpy(x)[None])[0]], [expected] * 2, 1e-7, 1e-9
    )
    np.testing.assert_allclose(slopes[0], spline(inside, 1), 1e-6)


@quickly
@given(seeds, st.sampled_from([0, 0.2]))
def test_normal_scores_are_of_mid_ranks(seed, missing):
    rng = np.random.default_rng(seed)
    values = np.where(rng.random((3, 40)) < missing, np.nan, rng.poisson(2, (3, 40)))
    for own, scores in zip(values, Marginals(torch.from_numpy(values)).quantiles[1], strict=True):
        known = np.sort(own[~np.isnan(own)])
        expected = norm.ppf((rankdata(known) - 0.5) / len(known))
        np.testing.assert_allclose(scores[: len(known)], expected, atol=1e-12)


@quickly
@given(seeds, st.integers(2, 6))
def test_each_pair_of_views_correlates_on_its_own_rows(seed, n_views):
    rng = np.random.default_rng(seed)
    values = rng.normal(5, 1, (n_views, 50, 2)) + rng.normal(size=(50, 2))
    values[rng.random((n_views, 50)) < 0.2] = np.nan
    pairs = np.triu_indices(n_views, 1)
    expected = [pd.DataFrame(values[..., k].T).corr().to_numpy()[pairs].mean() for k in range(2)]
    np.testing.assert_allclose(component_correlations(torch.from_numpy(values)), expected)


def test_many_views_predict_each_other_as_least_squares_does():
    rng = np.random.default_rng(5)
    sources = rng.normal(size=(900, 2))
    views = [sources @ rng.normal(size=(2, 30)) + rng.normal(size=(900, 30)) for _ in range(11)]
    model = SharedComponents(2, "cca", assess=False).fit([view[:600] for view in views])
    predicted = model.predict_view([None, *(view[600:] for view in views[1:])], 0)
    best = sources[600:] @ np.linalg.lstsq(sources[:600], views[0][:600])[0]
    assert (
        np.square(predicted - views[0][600:]).mean() < 1.1 * np.square(best - views[0][600:]).mean()
    )
