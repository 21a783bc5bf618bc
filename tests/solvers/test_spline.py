"""The spline solver, on views whose components and distortions are known."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from recovery import dist, fit, halves
from scipy.interpolate import BSpline
from scipy.stats import pearsonr

from nmca_lightning import SharedComponents
from nmca_lightning._numerics.splines import Basis, EvenBasis
from nmca_lightning.datamodules import Digits, Synthetic
from nmca_lightning.datamodules.simulation import distort, draw_sources, mix_views


def simulate(seed, n_rows=1000, widths=(5, 5), distortion="paper"):
    rng = np.random.default_rng(seed)
    sources = draw_sources("parabola", n_rows, 2, rng)
    mixtures = mix_views(sources, widths, rng)
    return distort(mixtures, distortion, 1, 0, rng), sources, mixtures


@pytest.fixture(scope="module")
def solved():
    views, sources, mixtures = simulate(11)
    return SharedComponents(2).fit(views), views, sources, mixtures


@given(seed=st.integers(0, 999), pieces=st.integers(1, 30), even=st.booleans())
def test_isplines_are_the_running_sums_of_scipys_splines(seed, pieces, even):
    rng = np.random.default_rng(seed)
    knots = (np.ones(pieces + 1) if even else rng.uniform(0.01, 1, pieces + 1)).cumsum()
    values = np.r_[knots, rng.uniform(knots[0], knots[-1], 50)]
    splines = BSpline.design_matrix(values, np.pad(knots, 3, "edge"), 3).toarray()
    basis = (EvenBasis if even else Basis)(torch.from_numpy(knots[None]))
    found = basis.isplines(torch.from_numpy(values[None]))[0].T
    np.testing.assert_allclose(found, splines[:, ::-1].cumsum(axis=1)[:, -2::-1], atol=1e-12)


def test_ten_times_closer_than_the_paper_on_its_own_model():
    distances = []
    for seed in range(700, 705):
        views, sources, _ = simulate(seed, 2000)
        train, fresh = halves(views)
        model = fit(train)
        distances.append(
            [dist(model.shared(train), sources[:1000]), dist(model.shared(fresh), sources[1000:])]
        )
    assert (np.mean(distances, axis=0) < [0.0035, 0.005]).all(), distances


def test_cubic_distortion():
    data = Synthetic(distortion="cubic", sources="gaussian", n_held_out=0, seed=3).data
    assert dist(SharedComponents(2).fit(data.views).shared(data.views), data.sources) < 0.01


def test_three_unequal_views_with_other_distortions():
    _, sources, (x, y, z) = simulate(5, 2000, (4, 6, 5))
    train, fresh = halves([np.arcsinh(x), -np.exp(y / 4), z + 0.6 * np.sin(z)])
    assert dist(SharedComponents(2).fit(train).shared(fresh), sources[1000:]) < 0.035


def test_linearize_recovers_each_channels_mixture(solved):
    model, views, _, mixtures = solved
    straight = np.hstack(model.linearize(views))
    assert np.abs(pearsonr(straight, np.hstack(mixtures)).statistic).min() > 0.999


def test_curves_rise_strictly_far_beyond_the_data(solved):
    model, views, *_ = solved
    steps = np.linspace(-3, 4, 5000)[:, None]
    for curves in model.linearize([v.min(0) + steps * np.ptp(v, axis=0) for v in views]):
        assert np.isfinite(curves).all()
        assert (np.diff(curves, axis=0) > 0).all()


def test_one_view_is_enough_once_fitted(solved):
    model, views, sources, _ = solved
    assert dist(model.shared([None, views[1]]), sources) < 0.035


@pytest.mark.parametrize(("n_rows", "width"), [(600, 5), (40, 90)])
def test_linear_data_gets_the_linear_answer(n_rows, width):
    rng = np.random.default_rng(0)
    common = rng.normal(size=(n_rows, 2))
    views = [
        common @ rng.normal(size=(2, width)) + rng.normal(size=(n_rows, width)) for _ in range(2)
    ]
    spline, linear = (SharedComponents(2, name).fit(views) for name in ("spline", "cca"))
    np.testing.assert_allclose(spline.transform(views), linear.transform(views), atol=1e-6)
    np.testing.assert_allclose(pearsonr(spline.linearize(views)[0], views[0]).statistic, 1)


@pytest.mark.parametrize("seed", [1, 6])
def test_no_single_row_takes_a_component_over(seed):
    rng = np.random.default_rng(seed)
    common = rng.normal(size=(3200, 2)) * [2, 1]
    views = [common @ rng.normal(size=(2, w)) + rng.normal(1, 0.5, (3200, w)) for w in (5, 6, 4)]
    train, fresh = halves(views, 200)
    spline, linear = (fit(train, 2, m).score(fresh) for m in ("spline", "cca"))
    assert spline > linear - 0.01


@pytest.mark.parametrize(
    "damage", ["outliers", "constant", "duplicated", "clipped", "gaps", "missing view"]
)
def test_damage_does_not_spoil_the_other_rows(damage):
    (x, y), sources, _ = simulate(14)
    # A sensor drops out in a burst; outliers are scattered.
    order = np.arange(1000) if damage == "gaps" else np.random.default_rng(0).permutation(1000)
    damaged, rest = np.split(order, [50])
    if damage == "outliers":
        x[damaged[:10], np.arange(10) % 5] += 50 * x.std()
    elif damage == "clipped":
        damaged, rest = np.split(x[:, 0].argsort(), [50])
        x[damaged, 0] = x[damaged[-1], 0]
    elif damage == "gaps":
        x[damaged, np.arange(50) % 5] = np.nan
    elif damage == "missing view":
        y[damaged] = np.nan
    else:
        x = np.column_stack([x, x[:, 0] if damage == "duplicated" else np.full(len(x), 0.1)])
    shared = fit([x, y]).shared([x, y])
    assert np.isfinite(shared).all()
    assert dist(shared[rest], sources[rest]) < 0.01


def test_curves_do_not_split_one_source_in_two():
    rng = np.random.default_rng(0)
    source = rng.normal(size=(1500, 1))
    views = [source + 0.2 * rng.normal(size=(1500, 5)) for _ in range(2)]
    first, second = fit(views).shared(views).T
    assert abs(pearsonr(first, source[:, 0]).statistic) > 0.99
    assert np.var(second - np.polyval(np.polyfit(first, second, 4), first)) > 0.2 * np.var(second)


def test_real_digits_do_no_worse_than_linear_cca():
    order = np.random.default_rng(0).permutation(2000)
    train, fresh = halves([view[order] for view in Digits().data.views[:2]], 1500)
    spline, linear = (fit(train, 5, m).score(fresh) for m in ("spline", "cca"))
    assert spline > linear - 0.01 > 0.75


@pytest.mark.parametrize(
    ("seed", "options"),
    [
        (3015, {"n_samples": 500}),
        (3086, {"n_samples": 500}),
        (3042, {"distortion": "cubic", "sources": "gaussian", "n_components": 3}),
        (5025, {"n_samples": 10_000}),
    ],
    ids=["local minimum", "spike", "nearly singular cubic", "nearly singular mixture"],
)
def test_a_stuck_fit_finds_its_way_out(seed, options):
    data = Synthetic(seed=seed, n_held_out=500, **options)
    *views, sources = (part[: data.n_samples] for part in (*data.data.views, data.data.sources))
    found = fit(views, data.n_components).shared(views)
    assert dist(found, sources) < 0.035
