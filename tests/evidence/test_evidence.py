"""Held-out figures, p-values and the choice of K, against answers known by construction."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.signal import lfilter
from scipy.stats import pearsonr

from nmca_lightning import SharedComponents, read_views
from nmca_lightning._data.rows import paired_rows
from nmca_lightning._design.design import Design
from nmca_lightning.datamodules import Digits, Synthetic
from nmca_lightning.errors import InputError
from nmca_lightning.evidence import theory_conditions
from nmca_lightning.evidence.marks import mark_components
from nmca_lightning.evidence.significance import HeldOut, run_tests
from nmca_lightning.views import pair_views


def rows_of(views, groups=None):
    return paired_rows(pair_views(list(views), groups=groups))


def series(rng, memory, n_rows=1000, width=4):
    return lfilter([1], [1, -memory], rng.normal(size=(n_rows + 500, width)), axis=0)[500:]


def noisy_views(rng, sources, noise=0.5, width=5):
    shape = len(sources), width
    return [
        sources @ rng.normal(size=(sources.shape[1], width)) + rng.normal(0, noise, shape)
        for _ in range(2)
    ]


def figures(components, serial=False, groups=None, n_folds=1):
    n_views, n_rows, count = components.shape
    units = np.arange(n_rows) if groups is None else groups[:n_rows]
    strengths, sizes = np.ones((n_folds, n_views, count)), [n_rows // n_folds] * n_folds
    return run_tests(HeldOut(components, strengths, sizes, units, 0 * units, serial))


def looks_serial(rows):
    return rows.with_design().design.serial


def assessed(views, n_components=1, model="spline", groups=None):
    return SharedComponents(n_components, model, predictor=False).fit(views, groups=groups)


@given(st.integers(20, 900), st.integers(1, 9), st.booleans(), st.booleans())
def test_no_row_or_group_is_on_both_sides(n_rows, group_size, serial, cross_validate):
    groups = np.arange(n_rows) // group_size
    design = Design(groups, "time" if serial else "independent")
    folds = list(design.split(np.arange(n_rows), cross_validate))
    held_out = np.concatenate([held for _, held in folds])
    assert len(set(held_out)) == len(held_out)
    assert len(folds) == 1 or len(held_out) == n_rows
    for train, held in folds:
        assert not set(groups[train]) & set(groups[held])
        if serial:
            assert np.ptp(held) + 1 == len(held)
            assert np.abs(train[:, None] - held).min() > n_rows // 25


def test_gaussian_rows_get_the_textbook_figures():
    rng = np.random.default_rng(0)
    components = rng.normal(size=(2, 3000, 1)) + 0.2 * rng.normal(size=(3000, 1))
    found, textbook = figures(components), pearsonr(*components[..., 0])
    assert found.correlations[0] == pytest.approx(textbook.statistic)
    assert found.p_values[0] == pytest.approx(textbook.pvalue / 2, rel=0.25)
    assert_allclose(found.intervals[0], textbook.confidence_interval(), atol=0.002)
    assert found.null[0] == pytest.approx(1.645 / np.sqrt(3000), rel=0.05)


@given(st.integers(0, 999), st.integers(2, 4), st.booleans())
def test_figures_ignore_units_and_the_order_of_views(seed, n_views, serial):
    rng = np.random.default_rng(seed)
    components = rng.normal(size=(n_views, 60, 3)) + rng.normal(size=(60, 3)) * rng.random(3)
    components[0, :5] = np.nan
    changed = components[::-1] * rng.uniform(0.1, 9, (n_views, 1, 3)) + 5
    first, second = figures(components, serial), figures(changed, serial)
    for name, values in vars(first).items():
        assert_allclose(getattr(second, name), values, rtol=1e-6)
    assert (np.diff(first.p_values) >= 0).all()
    assert (first.intervals[:, 0] < first.correlations).all()
    assert (first.correlations < first.intervals[:, 1]).all()


GROUPS = np.arange(1000) // 20
UNRELATED = {
    "heavy tails": lambda rng, n: rng.standard_cauchy((2, n)),
    "opposite skews": lambda rng, n: rng.lognormal(0, 1.5, (2, n)) * [[1], [-1]],
    "one variance": lambda rng, n: rng.normal(size=(2, n)) * rng.lognormal(size=n),
    "series": lambda rng, n: series(rng, 0.98, n, 2).T,
    "groups": lambda rng, n: rng.normal(size=(2, 50))[:, GROUPS[:n]],
}


@pytest.mark.parametrize("kind", UNRELATED)
def test_uncorrelated_components_rarely_pass(kind):
    rng = np.random.default_rng(0)
    design = kind == "series", GROUPS if kind == "groups" else None
    draws = (UNRELATED[kind](rng, 300)[..., None] for _ in range(300))
    assert np.mean([figures(draw, *design).p_values[0] < 0.05 for draw in draws]) <= 0.08


def test_pooling_folds_does_not_inflate_false_alarms():
    rng, alarms = np.random.default_rng(0), 0
    for x, y in rng.normal(size=(400, 2, 100, 6)):
        parts = []
        for train, held in Design(np.arange(100)).split(np.arange(100), every_row=True):
            left, _, right = np.linalg.svd(x[train].T @ y[train])
            parts.append([x[held] @ left[:, :1], y[held] @ right[:1].T])
        alarms += figures(np.hstack(parts), n_folds=5).p_values[0] < 0.05
    assert alarms / 400 <= 0.06


def test_a_component_that_repeats_an_earlier_one_does_not_pass():
    rng = np.random.default_rng(0)
    first = rng.normal(size=300) + rng.normal(0, 0.05, (2, 300))
    found = figures(np.dstack([first, first + rng.normal(size=(2, 300))]))
    assert found.correlations[1] < found.null[1]
    assert found.p_values[0] < 1e-9 < 0.05 < found.p_values[1]


def test_one_outlier_can_neither_hide_a_component_nor_make_one():
    rng = np.random.default_rng(0)
    exact = rng.normal(size=(300, 1)) + rng.normal(0, 1e-4, (2, 300, 1))
    unrelated = rng.normal(size=(2, 300, 1))
    exact[0, 0] = unrelated[:, 0] = 30
    assert figures(exact).p_values[0] < 1e-4
    assert figures(unrelated).correlations[0] > 0.7
    assert figures(unrelated).p_values[0] > 0.05


def test_time_order_is_told_from_classes_and_groups():
    rng = np.random.default_rng(0)

    def levels(codes):
        return [rng.normal(size=(50, 4))[codes] + rng.normal(size=(1000, 4)) for _ in range(2)]

    drifting = [series(rng, 0.99) + rng.normal(0, 7, (1000, 4)) for _ in range(2)]
    assert looks_serial(rows_of(drifting))
    assert looks_serial(rows_of(drifting, np.arange(1000) // 2))
    assert looks_serial(rows_of([series(rng, -0.7), series(rng, -0.7)]))
    assert looks_serial(rows_of([series(rng, 0.9, 30_000), series(rng, 0.9, 30_000)]))
    assert not looks_serial(rows_of([series(rng, 0.99), series(rng, 0)]))
    assert not looks_serial(rows_of(levels(np.arange(1000) // 250)))
    assert not looks_serial(rows_of(levels(GROUPS), GROUPS))
    assert not looks_serial(paired_rows(Digits().data))


def test_related_series_are_found_and_unrelated_ones_are_not():
    rng = np.random.default_rng(0)
    unrelated = [[series(rng, 0.99), series(rng, 0.99)] for _ in range(10)]
    assert all(pearsonr(*assessed(v).transform(v)).pvalue < 1e-9 for v in unrelated[:2])
    assert sum(assessed(views, "auto").n_components_ for views in unrelated) <= 1
    common = series(rng, 0.95, width=1)
    fit = assessed([common + series(rng, 0.95) for _ in range(2)], "auto")
    assert fit.evidence_.serial and fit.n_components_ == 1


def test_wide_noise_agrees_only_on_the_rows_that_were_fitted():
    views = list(np.random.default_rng(0).normal(size=(2, 40, 100)))
    fit = assessed(views)
    assert fit.score(views) > 0.8
    assert fit.p_values_[0] > 0.05
    assert fit.evidence_.stability[0] < 0.8


def test_intervals_cover_the_correlation_on_new_rows():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(15):
        views = noisy_views(rng, rng.normal(size=(6000, 1)), noise=1.5)
        fit = assessed([view[:600] for view in views])
        low, high = fit.evidence_.intervals[0]
        covered += low < fit.score([view[600:] for view in views]) < high
        assert high - low < 0.3 and fit.evidence_.stability[0] > 0.95
    assert covered >= 13


def test_a_few_groups_are_compared_within_themselves():
    rng, groups = np.random.default_rng(0), np.arange(600) // 150
    offsets = [rng.normal(size=(4, 5))[groups] for _ in range(2)]
    related = np.add(noisy_views(rng, rng.normal(size=(600, 1))), offsets)
    found = assessed(list(related), "auto", groups=groups)
    assert found.n_components_ == 1 and "within" in found.evidence_.scheme


def test_the_papers_model_has_two_components_and_the_second_follows_the_first():
    fit = assessed(Synthetic(n_held_out=0).data, "auto", "spline")
    found = fit.evidence_
    assert fit.n_components_ == 2
    assert found.marks[:2] == ["", "a function of component 1"]
    assert fit.correlations_.min() > 0.99 > 0.6 > found.linear.max()
    assert found.stability.min() > 0.99
    assert found.correlations[2] < found.null[2]


@pytest.mark.parametrize(("k", "n_views"), [(1, 3), (3, 2)])
def test_planted_components_are_counted(k, n_views):
    data = Synthetic(700, k, n_views, k + 3, sources="gaussian", n_held_out=0, seed=k).data
    fit = assessed(data, "auto", "spline")
    assert (fit.n_components_, fit.evidence_.marks[:k]) == (k, [""] * k)


def test_auto_looks_far_ahead_and_stops_at_the_rank():
    rng = np.random.default_rng(0)
    assert (
        assessed(noisy_views(rng, rng.normal(size=(900, 17)), width=30), "auto").n_components_ == 17
    )
    views = noisy_views(rng, rng.normal(size=(600, 2)), noise=0)
    found = assessed(views, "auto")
    assert found.n_components_ == len(found.evidence_.correlations) == 2


def test_rows_that_lack_a_view_still_count():
    rng = np.random.default_rng(0)
    source = rng.normal(size=(600, 1))
    views = [source + rng.normal(size=(600, 3)) for _ in range(3)]
    for number, view in enumerate(views):
        view[number::3] = np.nan
    fit = assessed(views, "auto")
    assert fit.n_components_ == 1
    assert fit.correlations_[0] == pytest.approx(0.75, abs=0.08)


def test_rows_too_few_to_hold_out_still_give_a_model(told):
    rng = np.random.default_rng(0)
    views = noisy_views(rng, rng.normal(size=(10, 1)))
    assert np.isnan(SharedComponents(4, cv=2).fit(views).p_values_).all()
    assert "no held-out figures" in told.text
    with pytest.raises(InputError, match="Too few rows"):
        assessed([view[:9] for view in views], "auto")


@given(st.floats(0, 2 * np.pi))
def test_a_curve_is_marked_however_it_is_turned(angle):
    rng = np.random.default_rng(0)
    s, t = rng.uniform(-1, 1, (2, 400))
    turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    noise = rng.normal(0, 0.01, (2, 400, 2))
    assert mark_components(np.c_[s, 2 * s**2] @ turn + noise) == ["", "a function of component 1"]
    assert mark_components(np.c_[s, t] @ turn + noise) == ["", ""]


def test_products_and_spikes_are_marked_but_two_classes_are_not():
    rng = np.random.default_rng(0)
    s, t, spikes = rng.normal(size=(3, 1000))
    spikes[:4] = 40
    sources = np.c_[s, t, s * t, rng.choice([-1, 1], 1000), spikes]
    marks = mark_components(sources + rng.normal(0, 0.05, (2, 1000, 5)))
    assert marks == ["", "", "a function of components 1 and 2", "", "rests on a few rows"]


@pytest.mark.parametrize(
    ("widths", "k", "n_rows", "expected"),
    [
        ([5, 5], 2, 1000, [True, True, True]),
        ([4, 9], 2, 1000, [True, False, True]),
        ([3, 9], 3, 1000, [False, False, True]),
        ([120, 21], 2, 40, [True, True, False]),
    ],
)
def test_the_theorems_conditions(widths, k, n_rows, expected):
    assert [found.holds for found in theory_conditions(widths, k, n_rows)] == expected


def test_nutrimouse(real_data):
    views = read_views([real_data / "nutrimouse" / f"{name}.csv" for name in ("gene", "lipid")])
    fit = assessed(views, "auto", "spline")
    assert fit.correlations_[0] >= 0.84 and not fit.evidence_.serial
    shuffled = [np.asarray(views[0]), np.random.default_rng(0).permutation(np.asarray(views[1]))]
    assert assessed(shuffled, "auto", "spline").n_components_ == 0


@pytest.mark.parametrize("seed", range(3))
def test_clusters_alone_do_not_make_a_component_a_function_of_others(seed):
    rng = np.random.default_rng(seed)
    cells = rng.normal(size=(7, 4))[rng.integers(7, size=900)] + rng.normal(0, 0.1, (900, 4))
    cells = np.linalg.svd(cells - cells.mean(axis=0), full_matrices=False)[0] * 30
    assert mark_components(cells + rng.normal(0, 0.1, (2, 900, 4))) == [""] * 4
