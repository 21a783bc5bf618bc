"""Reading and reusing a fit: variance, weights, selection, depth, new samples and files."""

import numpy as np
import pandas as pd
import pytest
import sklearn
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import pearsonr, zscore
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator
from sklearn.utils.validation import check_is_fitted

from nmca_lightning import SharedComponents, load
from nmca_lightning.errors import InputError


def planted(n_rows=600, widths=(30, 20), seed=0):
    """Frames that are 30% one shared source, 30% a private source, and 40% noise."""
    rng = np.random.default_rng(seed)
    sources = zscore(rng.normal(size=(n_rows, 1 + len(widths))))
    views = []
    for index, width in enumerate(widths):
        signal = sources[:, [0, 1 + index]] @ rng.choice([-1, 1], (2, width))
        values = 0.3**0.5 * signal + 0.4**0.5 * rng.normal(size=signal.shape)
        views.append(pd.DataFrame(values).add_prefix("abc"[index]))
    return views, sources


def likeness(first, second):
    return abs(pearsonr(np.ravel(first), np.ravel(second)).statistic)


@pytest.fixture(scope="module")
def fit():
    return SharedComponents(1).fit(planted()[0])


@pytest.mark.parametrize("share_missing", [0, 0.2])
def test_each_view_splits_into_shared_private_and_the_rest(share_missing):
    views, sources = planted()
    rng = np.random.default_rng(0)
    views = [view.mask(rng.random(view.shape) < share_missing) for view in views]
    fit = SharedComponents(1, "cca").fit(views)
    assert_allclose(fit.variance_explained_, 0.3, atol=0.03)
    assert_allclose(fit.variance_split_, [[0.3, 0.3, 0.4]] * 2, atol=0.04)
    first, absent = fit.private([views[0], None])
    assert (first.shape, absent) == ((600, 1), None)
    assert likeness(first, sources[:, 1]) > 0.95


def test_unrelated_views_explain_nothing_and_shared_sources_are_never_private():
    rng = np.random.default_rng(0)
    noise = [rng.normal(size=(100, 300)) for _ in "ab"]
    fit = SharedComponents(2, "cca").fit(noise)
    assert fit.variance_split_["rest"].min() > 0.99
    sources = rng.normal(size=(500, 3))
    views = [sources @ rng.normal(size=(3, 20)) + rng.normal(size=(500, 20)) for _ in "ab"]
    assert [own.shape[1] for own in SharedComponents(1, "cca").fit(views).private(views)] == [0, 0]


def test_a_view_that_lacks_a_component_is_not_explained_by_it():
    views, _ = planted(widths=(12, 10, 8))
    extra = np.random.default_rng(1).normal(size=(600, 1))
    views = [views[0] + extra, views[1] + extra, views[2]]
    fit = SharedComponents(2, "cca").fit(views)
    shares = fit.variance_explained_.to_numpy()[:, fit.shared_by_.sum().argmin()]
    assert_allclose(shares, [0.5, 0.5, 0], atol=0.04)


@pytest.mark.parametrize("model", ["spline", "cca", "pca"])
def test_weights_give_each_views_components_and_loadings_correlate_with_them(model):
    views = [np.exp(view) for view in planted(80)[0]]
    fit = SharedComponents(2, model, assess=False).fit(views)
    for view, own, weights, loadings in zip(
        fit.linearize(views), fit.transform(views), fit.weights_, fit.loadings_, strict=True
    ):
        assert_allclose(zscore(view) @ weights, own - own.mean(axis=0), atol=1e-8)
        assert_allclose(loadings, zscore(view).T @ zscore(own) / 80, atol=1e-8)


def test_intervals_are_as_wide_as_theory_says_and_respect_groups():
    views, _ = planted(400, (6, 5))
    table = SharedComponents(1, "cca").fit(views).intervals(views)
    assert (table["weight"].between(table["weight_low"], table["weight_high"])).all()
    widths = np.arctanh(table["loading_high"]) - np.arctanh(table["loading_low"])
    # Fisher's interval for a correlation, which leaves out the error of the weights.
    assert 0.9 < widths.median() / (2 * 1.96 / 400**0.5) < 1.8
    # Four near copies of each row hold no more than the row.
    rng, groups = np.random.default_rng(0), np.arange(1600) // 4
    copies = [
        view.to_numpy()[groups] + rng.normal(0, 0.01, (1600, view.shape[1])) for view in views
    ]
    table = SharedComponents(1, "cca").fit(copies, groups=groups).intervals(copies, groups)
    grouped = np.arctanh(table["loading_high"]) - np.arctanh(table["loading_low"])
    assert grouped.median() == pytest.approx(widths.median(), rel=0.3)


def test_sparse_weights_find_each_components_channels_through_distortions():
    rng = np.random.default_rng(0)
    sources, views = rng.normal(size=(120, 2)), [rng.normal(size=(120, w)) for w in (300, 100)]
    for view in views:
        view[:, :8] += 1.3 * np.repeat(sources, 4, axis=1)
    views = [np.exp(2 * view) for view in views]
    fit = SharedComponents("auto", n_selected="auto").fit(views)
    assert fit.n_components_ == 2
    for weights in fit.weights_:
        kept = weights.to_numpy() != 0
        assert sorted(kept[:8].T.tolist()) == [[False] * 4 + [True] * 4, [True] * 4 + [False] * 4]
        assert kept.sum() <= 11
    frequencies = fit.intervals(views).groupby(["view", "channel"])["frequency"].max()
    is_active = frequencies.index.get_level_values("channel") < 8
    assert frequencies[is_active].min() > 0.7 > frequencies[~is_active].max()
    # A channel without a weight is not read.
    unused = np.flatnonzero(~fit.weights_[0].any(axis=1))
    before = fit.transform(views)[0]
    views[0][:, unused] = 1
    assert_allclose(fit.transform(views)[0], before)


@pytest.mark.parametrize("model", ["spline", "cca"])
def test_n_selected_is_kept_to_in_each_view(model):
    views, _ = planted(200, (12, 10, 8))
    views[0]["constant"] = 1.0
    fit = SharedComponents(2, model, n_selected=[5, 3, 100]).fit(views)
    assert [(own != 0).sum().tolist() for own in fit.weights_] == [[5, 5], [3, 3], [8, 8]]
    narrow = [view.iloc[:, -4:] for view in views]
    assert SharedComponents(2, model, n_selected="auto").fit(narrow).p_values_[0] < 0.01


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_selected": [3]}, "for all 2 views or for each"),
        ({"n_selected": 0}, "positive whole number"),
        ({"n_selected": 3, "model": "dcca"}, "needs the model"),
        ({"depth": ["rna"]}, "names of views"),
        ({"depth": True}, "table of counts"),
        ({"columns": [[0], [1]]}, "one table"),
    ],
)
def test_bad_settings_are_explained(options, message):
    with pytest.raises(InputError, match=message):
        SharedComponents(1, **options).fit(planted(50)[0])


def sequenced(n_rows=400):
    rng = np.random.default_rng(0)
    source, depth = rng.normal(size=(2, n_rows, 1))
    means = [np.exp(1 + 0.3 * source * rng.normal(size=w) + depth) for w in (60, 40)]
    return [*map(rng.poisson, means)], source, depth


def test_depth_is_removed_in_new_rows_and_in_a_checkpoint():
    views, source, depth = sequenced()
    train, fresh = [view[:300] for view in views], [view[300:] for view in views]
    assert likeness(SharedComponents(1).fit(train).shared(fresh), depth[300:]) > 0.9
    fit = SharedComponents(1, depth=True).fit(train)
    assert likeness(fit.shared(fresh), source[300:]) > 0.9
    assert likeness(fit.shared([None, views[1]]), depth) < 0.15
    fit.save("fit.ckpt")
    assert_allclose(load("fit.ckpt").shared(fresh), fit.shared(fresh), atol=1e-5)


@given(st.permutations(range(30)))
def test_the_order_of_named_channels_does_not_matter(fit, order):
    first, second = planted(20, seed=1)[0]
    shuffled = first.iloc[:, order].assign(unknown=0.5)
    assert_array_equal(fit.shared([shuffled, second]), fit.shared([first, second]))


def test_scores_keep_their_scale_when_half_the_channels_are_absent(fit, told):
    first, _ = planted()[0]
    whole, half = (fit.transform([own, None])[0] for own in (first, first.iloc[:, ::2]))
    assert half.std() == pytest.approx(whole.std(), rel=0.1)
    assert "lacks 15 of the model's 30 channels" in told.text


def test_views_are_told_by_their_channels(fit):
    first, second = planted()[0]
    assert_array_equal(fit.shared([second]), fit.shared([None, second]))
    with pytest.raises(InputError, match="Reorder"):
        fit.shared([second, first])


def test_rows_far_outside_the_training_range_are_named(fit, told):
    first, second = (view.rename(lambda row: f"s{row}") for view in planted(seed=0)[0])
    fit.shared([first, second])
    assert "far outside" not in told.text
    second.loc[["s7", "s9"]] *= 100
    fit.shared([first, second])
    assert "2 of 600 rows of view1 lie far outside" in told.text
    assert "'s7', 's9'" in told.text


def test_predicted_counts_are_not_negative():
    views = sequenced()[0]
    fit = SharedComponents(2, "cca", assess=False).fit(views)
    assert fit.predict_view([views[0][:, ::-1], None], 1).min() >= 0


def test_predict_takes_the_views_that_there_are(nmca):
    views, _ = planted(100, (6, 5, 4))
    fit = SharedComponents(1, "cca").fit(views)
    fit.save("fit.ckpt")
    views[0].iloc[:, ::-1].to_csv("x.csv", index=False)
    views[2].to_csv("z.csv", index=False)
    for paths, given_views in [
        ("[z.csv,x.csv]", [views[0], None, views[2]]),
        ("z.csv", [views[2]]),
    ]:
        options = "--out new.csv --overwrite"
        nmca(f"predict --ckpt_path fit.ckpt --data FileViews --data.paths {paths} {options}")
        found = pd.read_csv("new.csv")
        assert_allclose(found[["shared_1"]], fit.shared(given_views), atol=1e-5)
        assert found["view1_1"].isna().all()


def test_scikit_learns_checks_pass():
    check_estimator(
        SharedComponents(1, "cca", assess=False, columns=[slice(0, None, 2), slice(1, None, 2)]),
        on_skip=None,
    )


def test_one_table_goes_through_pipelines_and_searches():
    views, sources = planted(200, (6, 5))
    table = pd.concat(views, axis=1).assign(site=["x", "y"] * 100).set_axis(range(500, 700))
    columns = [list(views[0]), slice("b0", "b4")]
    step = SharedComponents(1, "cca", assess=False, columns=columns)
    assert (
        cross_val_score(make_pipeline(step, LinearRegression()), table, sources[:, 0]).min() > 0.6
    )
    search = GridSearchCV(step, {"n_components": [1, 3]}, cv=2).fit(table)
    assert search.best_params_ == {"n_components": 1}
    found = step.set_output(transform="pandas").fit_transform(table, covariates=["site"])
    assert (list(found), found.index[0]) == (["shared_1"], 500)
    expected = SharedComponents(1, "cca", assess=False).fit(views, covariates=[*table["site"]])
    assert_allclose(found, expected.shared(views, [*table["site"]]), atol=1e-8)
    assert_array_equal(step.transform(table.iloc[:, ::-1]), found)


def test_scikit_learn_never_splits_a_list_of_views(fit):
    views = planted(100, (4, 4))[0] * 2
    for estimator in (SharedComponents(1), fit):
        with pytest.raises(InputError, match="columns="):
            cross_val_score(estimator, views, cv=2)
    with pytest.raises(InputError, match="columns="):
        GridSearchCV(SharedComponents(), {"n_components": [1]}, cv=2).fit(views)
    with pytest.raises(NotFittedError):
        check_is_fitted(SharedComponents())
    assert "SharedComponents" in SharedComponents()._repr_html_()
    with sklearn.config_context(transform_output="pandas"):
        assert len(SharedComponents(1, "cca").fit_transform(views[:2])) == 2


@pytest.mark.parametrize(
    "options",
    [
        {"isa": True, "cv": KFold(2)},
        {"model": "cca", "n_selected": 3, "columns": [slice(6), slice(6, None)]},
        {"model": "dcca", "model_options": {"hidden": [4]}, "trainer_options": {"max_steps": 2}},
    ],
)
def test_a_whole_fit_comes_back_from_a_file_of_plain_values(options):
    views, _ = planted(150, (6, 5))
    given_views = pd.concat(views, axis=1) if "columns" in options else views
    fit = SharedComponents(2, **options).fit(given_views)
    fit.save("fit.ckpt")
    torch.load("fit.ckpt", weights_only=True)
    loaded = SharedComponents.load("fit.ckpt")
    assert vars(loaded).keys() == vars(fit).keys()
    assert_array_equal(loaded.transform(given_views), fit.transform(given_views))
    assert_array_equal(loaded.predict_view(given_views, 1), fit.predict_view(given_views, 1))
    assert_array_equal(loaded.private(given_views)[0], fit.private(given_views)[0])
    assert_array_equal(loaded.evidence_.intervals, fit.evidence_.intervals)
    pd.testing.assert_frame_equal(loaded.loadings_[1], fit.loadings_[1])
    pd.testing.assert_frame_equal(loaded.variance_explained_, fit.variance_explained_)
    fit.model_.save("model.ckpt")
    with pytest.raises(InputError, match="only a model"):
        SharedComponents.load("model.ckpt")
