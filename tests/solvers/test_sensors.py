"""The forward model, on noisy sensors whose curves and mixing are known."""

import numpy as np
import pytest
from recovery import dist, fit, halves, kinds, mixtures
from scipy.optimize import least_squares

from nmca_lightning import load

CURVES = [lambda x: np.tanh(1.5 * x), np.exp, lambda x: x**3 + 0.3 * x]
N_TRAIN = 600


def bend(view):
    return np.column_stack([CURVES[m % 3](x) for m, x in enumerate(view.T)])


def sensors(widths, n_private, seed=0):
    """Noisy views, the shared sources, and the dist that the true model has on the fresh rows."""
    rng = np.random.default_rng(seed)
    clean, shared = mixtures(rng, N_TRAIN + 150, widths, n_private)
    joined = np.hstack(clean)
    noise = 0.04 * bend(joined).std(axis=0)
    values = bend(joined) + noise * rng.normal(size=joined.shape)
    left, sizes, right = np.linalg.svd(joined, full_matrices=False)
    rank, root = 2 + len(widths) * n_private, len(joined) ** 0.5
    factors, mixing = left[:, :rank] * root, (sizes[:, None] * right)[:rank] / root

    def mode(row):
        def errors(z):
            return np.r_[z, (bend(z[None] @ mixing)[0] - values[row]) / noise]

        return least_squares(errors, factors[row], method="lm", ftol=1e-3).x

    modes = np.array([mode(row) for row in range(N_TRAIN, len(joined))])
    limit = dist(modes @ np.linalg.lstsq(factors, shared)[0], shared[N_TRAIN:])
    return np.split(values, np.cumsum(widths)[:-1], axis=1), shared[N_TRAIN:], limit


@pytest.fixture(scope="module")
def array():
    views, shared, limit = sensors((30, 30), 3)
    train, fresh = halves(views, N_TRAIN)
    return fit(train), train, fresh, shared, limit


@pytest.mark.parametrize("widths", [(30, 30), (5, 5), (6, 6, 6)])
def test_sensors_come_close_to_the_true_model(widths):
    # The limit is measured on 150 rows, so one seed's ratio varies by a fifth.
    ratios = []
    for seed in range(3):
        views, shared, limit = sensors(widths, 3, seed)
        train, fresh = halves(views, N_TRAIN)
        ratios.append(dist(fit(train).shared(fresh), shared) / limit)
    assert np.median(ratios) < 1.35


def test_gross_errors_and_missing_cells_count_for_little(array):
    model, _, fresh, shared, limit = array
    assert kinds(model) == ["sensor", "sensor"]
    damaged, rows = [view.copy() for view in fresh], np.arange(len(shared))
    for view in damaged:
        view[rows, rows % 30] += 20 * view.std(axis=0)[rows % 30]
        view[rows, (rows + 7) % 30] = np.nan
    assert dist(model.shared(damaged), shared) < 2 * limit


def test_a_views_components_use_no_other_view(array):
    model, _, fresh, *_ = array
    np.testing.assert_allclose(model.transform([fresh[0], None])[0], model.transform(fresh)[0])


def test_each_linearized_channel_is_still_one_rising_curve(array):
    model, train, *_ = array
    rising = np.take_along_axis(model.linearize(train)[0], train[0].argsort(axis=0), axis=0)
    assert (np.diff(rising, axis=0) > 0).all()


def test_the_model_survives_a_checkpoint(array, tmp_path):
    model, _, fresh, *_ = array
    model.model_.save(tmp_path / "model.ckpt")
    np.testing.assert_allclose(load(tmp_path / "model.ckpt").shared(fresh), model.shared(fresh))


def test_more_components_than_sources_leave_the_shared_ones_whole():
    views, shared, limit = sensors((40, 40), 3)
    train, fresh = halves(views, N_TRAIN)
    model = fit(train, 10)
    assert kinds(model) == ["sensor", "sensor"]
    assert dist(model.shared(fresh)[:, :2], shared) < 1.5 * limit
