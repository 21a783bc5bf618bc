"""Repeated subjects, sessions, copies, covariates and partial sharing."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning import Trainer
from numpy.testing import assert_allclose
from scipy.linalg import subspace_angles
from scipy.stats import pearsonr
from sklearn.model_selection import GroupKFold, KFold, TimeSeriesSplit

from nmca_lightning import SharedComponents, load
from nmca_lightning._data.rows import paired_rows
from nmca_lightning._predictor.adjustment import ViewAdjustment
from nmca_lightning.datamodules import ArrayViews
from nmca_lightning.errors import InputError
from nmca_lightning.models import CCA
from nmca_lightning.models.catalog import MODELS
from nmca_lightning.views import pair_views


def auto(views, model="spline", cv=None, **given):
    return SharedComponents("auto", model, predictor=False, cv=cv).fit(views, **given)


def dist(estimate, truth):
    return np.sin(subspace_angles(estimate - estimate.mean(0), truth - truth.mean(0)).max())


def planted(rng, n_rows, strength=2.0, width=6):
    source = rng.normal(size=(n_rows, 1))
    noise = rng.normal(size=(2, n_rows, width))
    return source * strength * rng.normal(size=(2, 1, width)) + noise, source


def in_groups(rng, groups, strength, offsets=3):
    views, source = planted(rng, len(groups), strength)
    return list(views + offsets * rng.normal(size=(2, groups.max() + 1, 6))[:, groups]), source


@pytest.mark.parametrize(("n_groups", "size"), [(30, 20), (40, 3)])
def test_a_subject_column_makes_no_finding(n_groups, size):
    rng, found = np.random.default_rng(0), 0
    for _ in range(8):
        groups = rng.permutation(np.repeat(np.arange(n_groups), size))
        views = zip(in_groups(rng, groups, 0)[0], "ab", strict=True)
        frames = [pd.DataFrame(v).add_prefix(n).assign(subject=groups) for v, n in views]
        found += auto(frames).n_components_ > 0
    assert found <= 1


@pytest.mark.parametrize("sizes", [[150] * 2, [150] * 4, [30] * 20, [40, 200, 90, 15, 120]])
def test_unlabelled_sessions_are_marked_and_can_be_removed(sizes):
    rng, runs = np.random.default_rng(0), np.repeat(np.arange(len(sizes)), sizes)
    for _ in range(3):
        fit = auto(in_groups(rng, runs, 0)[0])
        marks = fit.evidence_.marks[: fit.n_components_]
        assert all("steps at row" in mark for mark in marks)
        assert not marks or any(f"'{n}'" in marks[0] for n in np.cumsum(sizes))
    views, source = in_groups(rng, runs, 2)
    sessions = {"session": runs.astype(str)}
    fit = auto(views, covariates=sessions)
    assert (fit.n_components_, fit.evidence_.marks[0]) == (1, "")
    assert dist(fit.shared(views, sessions), source) < 0.35


def test_sorted_classes_keep_their_means_and_the_user_may_say_so():
    rng, classes = np.random.default_rng(0), np.arange(600) // 100
    sources = 3 * rng.normal(size=(6, 2))[classes]
    views = list(sources @ rng.normal(size=(2, 2, 6)) + rng.normal(size=(2, 600, 6)))
    both = np.c_[np.hstack(views), np.ones(600)]
    best = dist(both @ np.linalg.lstsq(both, sources)[0], sources)
    for fit in (auto(views), auto(pair_views(views, labels=classes))):
        assert fit.n_components_ == 2 and dist(fit.shared(views), sources) < 1.2 * best
        assert "steps at rows" in fit.evidence_.marks[0]
    for cv in ("independent", KFold(shuffle=True, random_state=0)):
        fit = auto(views, cv=cv)
        assert fit.n_components_ == 2 and "steps" not in fit.evidence_.marks[0]


@pytest.mark.parametrize("model", ["cca", "spline", "dcca"])
def test_the_signal_that_was_tested_is_returned_and_saved(model):
    rng = np.random.default_rng(0)
    groups = rng.integers(5, size=800)
    views, source = in_groups(rng, groups, 2)
    options = ({"hidden": [8]}, {"max_steps": 5}) if model == "dcca" else ()
    fit = SharedComponents(1, model, 0, *options).fit([v[:500] for v in views], groups=groups[:500])
    fresh = [view[500:] for view in views]
    assert dist(fit.shared(fresh), source[500:]) < 0.3
    assert dist(fit.shared(fresh, groups=groups[500:]), source[500:]) < 0.3
    fit.model_.save("model.ckpt")
    assert_allclose(load("model.ckpt").shared(fresh).detach(), fit.shared(fresh), atol=1e-6)


def test_a_signal_that_only_differs_between_subjects_is_found():
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(60), 4)
    views = list(planted(rng, 60)[0][:, groups] + rng.normal(size=(2, 240, 6)))
    assert auto(views, groups=groups).n_components_ == 1


@pytest.mark.parametrize("times", [2, 5])
def test_copies_of_a_row_count_once(times):
    rng = np.random.default_rng(0)
    views, order = planted(rng, 80, 0.6)[0], rng.permutation(80 * times) % 80
    once, repeated = auto(list(views)), auto(list(views[:, order]))
    assert_allclose(repeated.evidence_.null[0], once.evidence_.null[0], rtol=0.25)


@settings(max_examples=6)
@given(st.integers(0, 999), st.booleans())
def test_the_order_of_independent_rows_does_not_matter(seed, grouped):
    rng = np.random.default_rng(seed)
    views, groups, order = (
        planted(rng, 120, 0.5)[0],
        rng.integers(40, size=120),
        rng.permutation(120),
    )
    first, second = (
        auto(list(views[:, own]), groups=groups[own] if grouped else None)
        for own in (slice(None), order)
    )
    assert_allclose(first.evidence_.p_values, second.evidence_.p_values)


@pytest.mark.parametrize("n_trials", [6, 11, 16, 24])
def test_a_few_trials_that_each_correlate_are_plainly_significant(n_trials):
    rng, trials = np.random.default_rng(0), np.arange(50 * n_trials) // 50
    fit = auto(list(planted(rng, len(trials), 0.7)[0]), groups=trials)
    assert fit.p_values_[0] < 1e-4


@settings(max_examples=10)
@given(st.integers(0, 999))
def test_the_figures_of_skewed_counts_agree(seed):
    rng = np.random.default_rng(seed)
    found = auto(list(rng.poisson(np.exp(1.5 * planted(rng, 150, 0.6)[0])))).evidence_
    assert (found.p_values[0] < 0.05) == (found.correlations[0] > found.null[0])
    assert found.intervals[0, 0] <= found.correlations[0] <= found.intervals[0, 1]
    assert found.p_values[0] > 0.025 or found.intervals[0, 0] > 0


def test_a_splitter_states_the_design():
    rng, groups = np.random.default_rng(0), np.arange(300) % 10
    views = list(planted(rng, 300)[0])
    grouped, timed = (
        auto(views, cv=GroupKFold(3), groups=groups),
        auto(views, cv=TimeSeriesSplit(3)),
    )
    assert (grouped.evidence_.n_held_out, timed.evidence_.n_held_out) == (300, 225)
    assert timed.evidence_.serial and "GroupKFold" in grouped.evidence_.scheme
    with pytest.raises(InputError, match="groups"):
        auto(views, cv=GroupKFold(3))


def with_covariates(strength, n_rows=500):
    rng = np.random.default_rng(0)
    views, source = planted(rng, n_rows, strength)
    age, site = rng.uniform(20, 80, n_rows), rng.integers(4, size=n_rows)
    effects = np.c_[np.sin(age / 10), np.eye(4)[site]] @ rng.normal(0, 3, (2, 5, 6))
    return (
        list(views + effects),
        pd.DataFrame({"age": age, "site": [*map("abcd".__getitem__, site)]}),
        source,
    )


@pytest.mark.parametrize("name", MODELS)
def test_every_model_removes_covariates_and_saves_how(name):
    views, covariates, source = with_covariates(2)
    options = () if MODELS[name].is_solved else ({"hidden": [8]}, {"max_steps": 3})
    fit = SharedComponents(1, name, 0, *options, assess=False)
    fit.fit([view[:350] for view in views], covariates=covariates[:350])
    fresh, known = [view[350:] for view in views], covariates[350:].reset_index(drop=True)
    found = fit.shared(fresh, covariates=known.assign(other=1).iloc[:, ::-1])
    assert dist(found, source[350:]) < (0.7 if name == "kcca" else 0.35)
    assert (fit.predict_view([fresh[0], None], 1, known) - fresh[1]).std() < 1.6
    fit.model_.save("model.ckpt")
    assert_allclose(load("model.ckpt").shared(fresh, known).detach(), found, atol=1e-6)
    with pytest.raises(InputError, match="'age', 'site'"):
        fit.shared(fresh)


@pytest.mark.parametrize(
    "form", [lambda frame: frame, lambda frame: frame.assign(site=frame.site.map(ord)).to_numpy()]
)
def test_views_that_share_only_covariates_give_nothing(form):
    views, covariates, _ = with_covariates(0)
    views = [np.exp(view / 6) for view in views]
    assert auto(views, "spline").n_components_ > 1
    assert auto(views, "spline", covariates=form(covariates)).n_components_ == 0


@settings(max_examples=10, deadline=None, derandomize=True)
@given(seed=st.integers(0, 999), width=st.sampled_from([6, 90]), by_group=st.booleans())
def test_an_adjustment_gives_a_view_no_new_direction(seed, width, by_group):
    rng = np.random.default_rng(seed)
    age, groups = rng.uniform(-1, 1, (200, 1)), rng.integers(40, size=200)
    sources = np.c_[age**2, age, rng.normal(size=(40, 1))[groups]] + rng.normal(size=(200, 3))
    values = torch.from_numpy(sources @ rng.normal(size=(3, width)))
    terms, groups = torch.from_numpy(np.c_[age**0, age]), torch.from_numpy(groups).double()
    adjustment = ViewAdjustment()
    adjustment.fit(values, terms, groups if by_group else None)
    assert np.linalg.matrix_rank(adjustment(values, terms, groups[:, None]), 1e-6) == 3


def test_covariates_reach_a_trainer():
    views, covariates, source = with_covariates(2)
    model, data = CCA([6, 6], 1), ArrayViews(views, covariates=covariates)
    trainer = Trainer(
        accelerator="cpu", logger=False, precision="64-true", enable_checkpointing=False
    )
    trainer.fit(model, data)
    assert dist(trainer.predict(model, data)[0]["shared"].numpy(), source) < 0.3


def test_covariates_are_joined_by_id_and_reported(nmca):
    views, covariates, source = with_covariates(2)
    ids = pd.Index([f"s{row}" for row in range(500)], name="id")
    for name, view in zip("ab", views, strict=True):
        pd.DataFrame(view, ids).add_prefix(name).to_csv(f"{name}.csv")
    covariates.set_axis(ids)[::-1].to_csv("people.csv")
    printed = nmca("analyze a.csv b.csv --model cca --labels people.csv:site --out plain")
    explained = json.loads(Path("plain/summary.json").read_text())["explained_by"]["labels"]
    first = pd.read_csv("plain/components.csv")["shared_1"]
    assert explained[0] == pytest.approx(
        first.groupby(covariates.site).transform("mean").var() / first.var(), abs=0.01
    )
    assert "The labels explain" in printed
    printed = nmca("analyze a.csv b.csv --model cca --covariates people.csv:age,site --out out")
    assert (
        "Found 1 component" in printed and "Removed from every view first: age and site" in printed
    )
    predict = (
        "predict --ckpt_path out/model.ckpt --data FileViews --data.paths [a.csv,b.csv] --out p.csv"
    )
    with pytest.raises(SystemExit, match="covariates 'age', 'site'"):
        nmca(predict)
    nmca(f"{predict} --data.covariates people.csv")
    assert dist(pd.read_csv("p.csv")[["shared_1"]].to_numpy(), source) < 0.3


def sharing(members, widths=None, n_rows=400):
    rng, members = np.random.default_rng(0), np.array(members, bool)
    sources = rng.normal(size=(n_rows, members.shape[1]))
    widths = widths or [8] * len(members)
    return sources, [
        (sources * own) @ rng.normal(size=(len(own), width)) + rng.normal(size=(n_rows, width))
        for own, width in zip(members, widths, strict=True)
    ]


@pytest.mark.parametrize("model", ["cca", "spline"])
@pytest.mark.parametrize(
    ("members", "widths"),
    [
        ([[1], [1], [0]], None),
        ([[1, 0], [1, 0], [0, 1], [0, 1]], None),
        ([[1, 1]] * 10, None),
        ([[1, 1, 1], [1, 1, 1], [1, 0, 0]], [8, 8, 1]),
    ],
    ids=["noise", "two pairs", "ten views", "narrow view"],
)
def test_which_views_share_each_component(model, members, widths):
    sources, views = sharing(members, widths)
    fit = auto(views, model)
    assert sorted(fit.shared_by_.to_numpy().T.tolist()) == sorted(
        np.array(members, bool).T.tolist()
    )
    assert dist(fit.shared(views), sources) < 0.45


def test_a_view_that_shares_nothing_does_not_enter_the_estimate(nmca):
    _, views = sharing([[1], [1], [0]])
    fit = auto(views)
    assert_allclose(fit.shared(views), fit.shared([views[0], views[1], 9 * views[2]]))
    assert abs(pearsonr(*fit.transform(views)[:2]).statistic[0]) > 0.8
    np.savez("three.npz", **dict(zip("abc", views, strict=True)))
    assert "Shared by a and b: component 1" in nmca("analyze three.npz --model cca --out out")


@pytest.mark.parametrize("kind", ["two of three", "one"])
def test_rows_that_repeat_in_some_views_make_no_finding_and_hide_no_signal(kind):
    rng, found = np.random.default_rng(0), []
    for strength in [0] * 24 + [2]:
        subjects = rng.permutation(np.repeat(np.arange(60), 4))
        views = list(planted(rng, 60, strength)[0][:, subjects])
        visits = rng.normal(size=(240, 6))
        views = [views[0], views[1] + visits / 2] if kind == "one" else [*views, visits]
        found.append(auto(views).n_components_)
    assert np.count_nonzero(found[:-1]) <= 4  # A 5% test passes this 99 times in 100.
    assert found[-1] == 1


def test_a_datamodule_keeps_the_copies_of_a_row_together():
    rng = np.random.default_rng(0)
    origins = rng.permutation(np.repeat(np.arange(100), 3))
    split = ArrayViews(list(rng.normal(size=(2, 100, 30))[:, origins])).split
    assert not set(origins[split.train]) & set(origins[np.r_[split.val, split.test]])


def test_a_fit_that_split_its_groups_is_tested_on_its_own_split(tmp_path):
    views = list(planted(np.random.default_rng(0), 200)[0])
    trainer = Trainer(logger=False, enable_checkpointing=False, enable_progress_bar=False)
    model, plain = CCA([6, 6], 1), ArrayViews(views)
    trainer.fit(model, plain)
    grouped = ArrayViews(views, groups=np.arange(200) // 5)
    assert trainer.test(model, grouped) == trainer.test(model, plain)


def test_rows_that_lack_a_covariate_make_no_finding():
    rng, found = np.random.default_rng(0), 0
    for _ in range(6):
        views, age = planted(rng, 240)
        age = np.where(rng.random(240) < 0.2, np.nan, age[:, 0])
        found += auto(list(views), covariates={"age": age}).n_components_ > 0
    assert found <= 1


def test_dates_are_the_same_in_any_form_and_other_text_is_refused():
    views = list(planted(np.random.default_rng(0), 120)[0])
    days = pd.Series(pd.date_range("2020-01-01", periods=120))
    fit = SharedComponents(1, "cca").fit(views, covariates={"day": days})
    expected = fit.shared(views, covariates={"day": days})
    for form in (days.astype(str), days.dt.date, days.dt.to_period("D")):
        assert_allclose(fit.shared(views, covariates={"day": form}), expected)
    with pytest.raises(InputError, match="'day' was fitted as numbers, but holds"):
        fit.shared(views, covariates={"day": ["late"] * 120})


def test_idle_views_do_not_dilute_the_correlation():
    rng = np.random.default_rng(0)
    views = list(planted(rng, 2000)[0])
    alone, among = auto(views), auto([*views, *rng.normal(size=(3, 2000, 5))])
    assert_allclose(among.correlations_, alone.correlations_, atol=0.02)


def test_a_site_that_is_held_out_whole_makes_no_finding():
    rng, sites, found = np.random.default_rng(0), np.arange(500) // 20, []
    for _ in range(4):
        views = list(planted(rng, 25, 3)[0][:, sites] + rng.normal(size=(2, 500, 6)))
        fit = auto(views, groups=sites, covariates={"site": sites.astype(str)})
        found.append(fit.n_components_)
        assert abs(fit.evidence_.correlations[0]) < 0.2
    assert np.count_nonzero(found) <= 1


def _design(views, **given):
    return paired_rows(SharedComponents().paired(views, **given)).with_design().design


@pytest.mark.parametrize("seed", range(2))
def test_rows_sorted_by_a_covariate_are_independent(seed):
    rng = np.random.default_rng(seed)
    site, age = np.arange(900) // 30, np.tile(np.linspace(20, 80, 30), 30)
    effects = np.c_[np.eye(30)[site], age / 20]
    views = list(effects @ rng.normal(size=(2, 31, 20)) + rng.normal(size=(2, 900, 20)))
    fit = auto(views, covariates=pd.DataFrame({"site": site.astype(str), "age": age}))
    assert (fit.evidence_.serial, fit.evidence_.verdict) == (False, "nothing")


@pytest.mark.parametrize("width", [3, 20])
def test_shuffled_near_copies_stay_together_and_other_rows_alone(width):
    rng = np.random.default_rng(width)
    subjects = rng.permutation(np.arange(400) % 100)
    views = rng.normal(size=(2, 100, width))[:, subjects] + 0.03 * rng.normal(size=(2, 400, width))
    sets = pd.Series(_design(list(views)).units)
    assert (sets.groupby(subjects).nunique() == 1).all()
    assert sets.nunique() > 90
    assert len(set(_design(list(rng.normal(size=(2, 400, width)))).units)) == 400


def test_a_slope_that_differs_by_sex_is_removed():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"age": rng.normal(size=400), "sex": rng.choice(["f", "m"], 400)})
    product = np.where(table["sex"] == "f", table["age"], -table["age"])
    views = [np.outer(product, rng.normal(size=6)) + rng.normal(size=(400, 6)) for _ in range(2)]
    fit = SharedComponents(1, "cca").fit(views, covariates=table)
    assert abs(np.corrcoef(fit.shared(views, table)[:, 0], product)[0, 1]) < 0.05


def test_many_rows_in_few_groups_hold_out_enough_groups():
    groups = (np.arange(24_000) // 1200).astype(str)
    views = list(np.random.default_rng(0).normal(size=(2, 24_000, 2)))
    [(_, held)] = _design(views, groups=groups).split(np.arange(24_000))
    assert len(set(groups[held])) == 10
