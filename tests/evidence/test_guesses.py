"""A guess at the design neither changes the data nor hides a finding."""

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

from benchmarks import studies
from nmca_lightning import SharedComponents


def auto(views, cv=None, **given):
    return SharedComponents("auto", predictor=False, cv=cv).fit(views, **given)


def views_of(rng, sources, widths=(8, 6)):
    sources = sources.reshape(len(sources), -1)
    return [
        sources @ rng.normal(size=(sources.shape[1], n)) + rng.normal(size=(len(sources), n))
        for n in widths
    ]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("n_groups", [1, 2, 3])
def test_few_groups_are_worked_within(n_groups, rng):
    fit = auto(views_of(rng, rng.normal(size=240)), groups=np.arange(240) % n_groups)
    assert fit.n_components_ == 1
    assert ("within them" in fit.evidence_.scheme) == (n_groups > 1)


def test_the_means_of_many_groups_are_signal(rng):
    groups = np.repeat(np.arange(75), 4)
    source = rng.normal(size=75)[groups]
    shared = auto(views := views_of(rng, source), groups=groups).shared(views)
    assert abs(np.corrcoef(shared[:, 0], source)[0, 1]) > 0.88


def test_wide_views_that_rows_lack_keep_their_components(rng):
    views = views_of(rng, rng.normal(size=(200, 3)), (300, 200, 60))
    for view in views:
        view[rng.random(200) < 0.1] = np.nan
    fit = auto(views)
    assert fit.n_components_ == 3
    assert "repeated" not in fit.evidence_.scheme


@pytest.mark.parametrize("is_classes", [True, False])
def test_sorted_rows_are_found_and_marked_unless_stated_independent(is_classes, rng):
    source = np.repeat([-1.0, 1], 60) if is_classes else np.sort(rng.normal(size=120))
    evidence = auto(views := views_of(rng, source)).evidence_
    assert evidence.verdict == "found"
    assert ("steps at row '60'" if is_classes else "order of the rows") in evidence.marks[0]
    assert auto(views, "independent").evidence_.marks[0] == ""


def test_a_short_series_is_inconclusive_and_many_unrelated_rows_are_nothing(rng):
    draws = (np.random.default_rng(seed).normal(size=(2, 100, 5)) for seed in range(10))
    slow = [lfilter([1], [1, -0.995], noise, axis=1) for noise in draws]
    assert sum(auto(list(views), "time").evidence_.verdict == "inconclusive" for views in slow) >= 8
    assert auto(list(rng.normal(size=(2, 300, 5)))).evidence_.verdict == "nothing"


def test_a_slope_that_differs_by_site_is_removed(rng):
    age, site = rng.uniform(-1.7, 1.7, 400), rng.integers(4, size=400)
    views = views_of(rng, age[:, None] * np.eye(4)[site])
    people = pd.DataFrame({"age": age, "site": [f"site {n}" for n in site]})
    assert auto(views, covariates=people).n_components_ == 0


def test_one_variable_in_both_views_is_marked(rng):
    weight, (first, second) = rng.lognormal(4.3, 0.2, 300), rng.normal(size=(2, 300, 4))
    fit = auto([np.c_[first, weight.round()], np.c_[np.log(weight), second]])
    assert "the channels 4 of view0 and 0 of view1" in fit.evidence_.marks[0]


def test_raters_who_mostly_agree_are_no_copies(rng):
    first = rng.integers(1, 6, (300, 3))
    second = np.where(rng.random((300, 3)) < 0.925, first, rng.integers(1, 6, (300, 3)))
    views = [
        pd.DataFrame(items, columns=["a", "b", "c"]).assign(**{name: rng.normal(size=300)})
        for items, name in ((first, "x"), (second, "y"))
    ]
    assert auto(views).n_components_ == 3


def test_counts_that_share_their_depth_are_marked(rng):
    views = rng.poisson(rng.lognormal(2, 0.6, (200, 1)), (2, 200, 20))
    assert "depth" in auto(list(views)).evidence_.marks[0]


def test_the_order_of_rows_and_columns_changes_nothing(rng):
    views = [np.exp(view / 2) for view in views_of(rng, rng.normal(size=(200, 2)))]
    order = rng.permutation(200)
    first, second = auto(views), auto([view[order, ::-1] for view in views])
    np.testing.assert_allclose(first.correlations_, second.correlations_, atol=1e-4)


@pytest.mark.parametrize("seed", range(8))
def test_a_random_study_finds_its_source_and_survives_saving(seed, tmp_path):
    studies.check(seed, tmp_path)
