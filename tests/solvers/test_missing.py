"""Missing cells, in fitting and in prediction."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from recovery import dist, fit, halves, mixtures

from nmca_lightning.solvers.factors import Factors


def with_gaps(views, share, rng):
    return [np.where(rng.random(view.shape) < share, np.nan, view) for view in views]


@given(seed=st.integers(0, 999), rank=st.integers(1, 6), n_missing=st.integers(1, 6))
def test_filled_cells_follow_the_conditional_normal(seed, rank, n_missing):
    rng = np.random.default_rng(seed)
    means, row, noise = *rng.normal(size=(2, 6, 1)), rng.uniform(0.1, 1, (6, 1))
    loadings, weights = rng.normal(size=(6, rank)), rng.normal(size=(6, 2))
    covariance, lost = loadings @ loadings.T + np.diagflat(noise), rng.permutation(6) < n_missing
    slopes = np.linalg.solve(covariance[~lost][:, ~lost], covariance[~lost][:, lost]).T
    left = covariance[lost][:, lost] - slopes @ covariance[~lost][:, lost]
    row[lost] = np.nan
    factors, values = Factors(*map(torch.from_numpy, (means, loadings, noise))), torch.tensor(row)
    np.testing.assert_allclose(
        factors.fill(values)[lost], means[lost] + slopes @ (row - means)[~lost]
    )
    errors = factors.fill_errors(values, torch.from_numpy(weights))[0]
    np.testing.assert_allclose(errors, weights[lost].T @ left @ weights[lost], atol=1e-10)


@pytest.mark.parametrize("model", ["spline", "cca", "pca", "kcca", "dcca"])
def test_a_cell_that_the_others_determine_is_not_missed(model):
    rng = np.random.default_rng(0)
    views = [x + 0.01 * rng.normal(size=x.shape) for x in mixtures(rng, 300, (10, 10), 1)[0]]
    options = {"model_options": {"hidden": [4]}, "trainer_options": {"max_steps": 1}}
    fitted = fit(views, model=model, **(options if model == "dcca" else {}))
    found = fitted.transform(with_gaps(views, 0.1, rng))
    np.testing.assert_allclose(found, fitted.transform(views), atol=0.2)


@pytest.mark.parametrize(("model", "curve"), [("spline", np.arcsinh), ("cca", np.negative)])
@pytest.mark.parametrize("share", [0.05, 0.2])
def test_rows_with_gaps_do_no_harm(model, curve, share):
    rng = np.random.default_rng(1)
    views, shared = mixtures(rng, 1500, (7, 7), 4, n_components=3)
    train, fresh = halves([curve(2 * view) for view in views])
    train = with_gaps(train, share, rng)
    complete = ~np.isnan(np.hstack(train)).any(axis=1)
    found, dropped = (
        dist(fit(part, 3, model).shared(fresh), shared[1000:])
        for part in (train, [view[complete] for view in train])
    )
    assert found < dropped + 0.005


def test_two_views_with_a_gap_each_still_give_the_exact_sources():
    views, shared = mixtures(np.random.default_rng(2), 500, (5, 5), 3)
    model = fit(views, model="cca")
    views[0][:100, 1] = views[1][:100, 3] = np.nan
    assert dist(model.shared(views), shared) < 1e-3


@pytest.mark.parametrize("model", ["spline", "cca", "kcca"])
def test_a_shared_pattern_of_gaps_is_no_component(model):
    rng = np.random.default_rng(3)
    views = rng.lognormal(size=(2, 1400, 20))
    views[:, rng.random(1400) < 0.3, :10] = np.nan
    train, fresh = halves(views, 400)
    assert abs(fit(train, 1, model).score(fresh)) < 0.1
