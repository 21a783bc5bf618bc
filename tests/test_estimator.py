"""What ``SharedComponents`` promises, whichever model is behind it."""

import pickle
import warnings
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import pearsonr, zscore
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

from nmca_lightning import ISA, SharedComponents, load, read_views
from nmca_lightning._data.streams import Stream
from nmca_lightning.errors import InputError
from nmca_lightning.models.catalog import MODELS
from nmca_lightning.views import pair_views

TRAINED = [name for name, kind in MODELS.items() if not kind.is_solved]


def small(name, n_components=2, assess=False):
    options = {"n_landmarks": 40} if name == "kcca" else None
    if name in TRAINED:
        return SharedComponents(
            n_components, name, 0, {"hidden": [8]}, {"max_steps": 4}, assess=assess
        )
    return SharedComponents(n_components, name, 0, options, assess=assess)


def make_views(n_rows=200):
    rng = np.random.default_rng(1)
    common = rng.normal(size=(n_rows, 2)) * [2, 1]
    return [common @ rng.normal(size=(2, w)) + rng.normal(1, 0.5, (n_rows, w)) for w in (5, 6, 4)]


@pytest.fixture
def views():
    return make_views()


@pytest.fixture(scope="module", params=MODELS)
def fitted(request):
    return small(request.param).fit(make_views())


def test_components_are_aligned_standardised_and_ordered(fitted, views):
    found = np.stack(fitted.transform(views))
    correlations = np.mean([pearsonr(*pair).statistic for pair in combinations(found, 2)], axis=0)
    assert found.shape == (3, 200, 2)
    assert_allclose(found.mean(axis=1), 0, atol=0.1)
    assert_allclose(found.std(axis=1), 1, atol=0.1)
    assert correlations[0] > correlations[1] > 0.6
    assert fitted.score(views) == pytest.approx(correlations.mean())
    assert_allclose(fitted.correlations_, correlations, atol=0.15)
    assert (fitted.n_components_, fitted.n_features_in_) == (2, [5, 6, 4])
    assert list(fitted.get_feature_names_out()) == ["shared_1", "shared_2"]


def test_each_component_rises_with_the_channel_that_follows_it_best(fitted, views):
    covariances = zscore(views[0]).T @ fitted.transform(views)[0]
    assert (covariances.max(axis=0) > -covariances.min(axis=0)).all()


def test_an_assessed_clone_refits_identically_and_leaves_no_trace(fitted, views, capfd, told):
    twin, state = clone(fitted).set_params(assess=True), torch.get_rng_state()
    with pytest.raises(NotFittedError):
        twin.transform(views)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        found = twin.fit_transform(views)
    assert_array_equal(found, fitted.transform(views))
    assert twin.get_params() == small(fitted.model, assess=True).get_params()
    assert_allclose(twin.correlations_, fitted.correlations_, atol=0.15)
    assert (twin.p_values_ < 0.01).all() and np.isnan(fitted.p_values_).all()
    assert views[0][:3].tobytes() not in pickle.dumps(twin)
    assert_array_equal(np.hstack(views), np.hstack(make_views()))
    assert torch.equal(torch.get_rng_state(), state)
    assert (*capfd.readouterr(), told.text) == ("", "", "")
    assert not [str(warning.message) for warning in caught]
    assert not list(Path().iterdir())


def test_pickle_keeps_the_model_but_not_the_data(fitted, views):
    stored = pickle.dumps(fitted)
    assert_array_equal(pickle.loads(stored).shared(views), fitted.shared(views))
    assert views[0][:3].tobytes() not in stored


def test_a_row_does_not_depend_on_its_neighbours(fitted, views):
    assert_allclose(fitted.shared([v[7:8] for v in views]), fitted.shared(views)[7:8], atol=1e-5)


def test_a_view_may_be_none_or_rows_of_nan(fitted, views):
    x, y, z = views
    whole, without = fitted.shared(views), fitted.shared([x, None, z])
    own = fitted.transform([x, None, z])
    assert own[1] is None
    assert_array_equal(own[2], fitted.transform(views)[2])
    y[:20] = x[-1] = y[-1] = z[-1] = np.nan
    assert np.isnan(fitted.transform(views)[1][:20]).all()
    expected = np.vstack([without[:20], whole[20:-1], [np.nan, np.nan]])
    assert_allclose(fitted.shared(views), expected, atol=1e-5)


def test_fitting_goes_on_through_gaps_and_missing_views(fitted, views):
    rng = np.random.default_rng(0)
    views[0][rng.random(views[0].shape) < 0.03] = np.nan
    views[1][:40] = views[2][30:60] = np.nan
    found = clone(fitted).fit(views).shared(views)
    assert np.abs(pearsonr(found, fitted.shared(make_views())).statistic).min() > 0.9


def test_tesla_and_volts_give_the_same_components(fitted, views):
    rescaled = [views[0] * 1e-13, views[1] * 1e-6 + 1e-3, views[2] * [1e-15, 1, 1e9, 1e-4]]
    assert_allclose(clone(fitted).fit(rescaled).shared(rescaled), fitted.shared(views), atol=1e-3)


def test_a_constant_channel_is_ignored(fitted, views):
    padded = [np.insert(views[0], 1, 0.1, axis=1), np.insert(views[1], 0, 0, axis=1), views[2]]
    model = clone(fitted).fit(padded)
    found = model.shared(padded)
    assert np.abs(pearsonr(found, fitted.shared(views)).statistic).min() > 0.95
    padded[0][:, 1] = 50
    assert_allclose(model.shared(padded), found, atol=1e-6)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda x, y: [x, y[:-1]], "200.*199"),
        (lambda x, y: [x, np.where(y == y[3, 2], np.inf, y)], "view1 holds infinite.*row 3"),
        (lambda x, y: [x[:8], y[:8]], "Too few rows"),
        (lambda x, y: [x, np.ones_like(y)], "view1 has collapsed"),
        (lambda x, y: [x, y * np.nan], "No row has two views"),
        (lambda x, y: [x, y[:, :0]], "view1 has shape"),
        (lambda x, y: [x], "two or more views"),
    ],
    ids=["unequal", "infinite", "short", "constant", "empty", "flat", "alone"],
)
def test_bad_input_gives_one_clear_error(name, damage, message, views):
    with pytest.raises(InputError, match=message):
        small(name, assess=True).fit(damage(*views[:2]))


@pytest.mark.parametrize("name", ["spline", "cca", "pca"])
def test_linear_heads_need_as_many_channels_as_components(name, views):
    with pytest.raises(InputError, match="view1, has only 1 channels"):
        small(name).fit([views[0], views[1][:, :1]])


def test_misuse_after_fitting_is_explained(views):
    model = SharedComponents(
        2, "kcca", model_options={"scaling": "channel", "n_landmarks": 40}, assess=False
    ).fit(views)
    for call, given, message in [
        (model.transform, views[:2], "takes 3 views, not 2"),
        (model.transform, views[::-1], "view0 has shape"),
        (model.shared, [None] * 3, "not all None"),
        (model.score, [views[0], None, None], "two or more views"),
        (model.linearize, views, "cannot linearize"),
        (model.set_params(model="ica").fit, views, "one of spline, nmca"),
    ]:
        with pytest.raises(InputError, match=message):
            call(given)


def test_shared_leans_on_the_reliable_views():
    rng = np.random.default_rng(0)
    truth = rng.normal(size=(500, 1))
    views = [truth + noise * rng.normal(size=(500, 3)) for noise in (0.2, 0.3, 3)]
    model = SharedComponents(1, "cca").fit(views)
    estimates = np.hstack([model.shared(views), np.mean(model.transform(views), axis=0)])
    weighed, averaged = 1 - pearsonr(estimates, truth).statistic
    assert weighed < averaged / 3


def test_data_frames_bring_their_column_names(views):
    frames = [pd.DataFrame(view).add_prefix("c") for view in views]
    model = small("cca").fit(frames)
    assert [list(names) for names in model.feature_names_in_] == [list(f) for f in frames]
    assert_allclose(model.shared(frames), small("cca").fit(views).shared(views), atol=1e-10)
    shuffled = [frame.iloc[:, ::-1].assign(extra=1.0) for frame in frames]
    assert_array_equal(model.shared(shuffled), model.shared(frames))
    with pytest.raises(InputError, match=r"none of the model's channels.*c0"):
        model.transform([frames[0].add_prefix("other"), None, None])
    assert not hasattr(model.fit(views), "feature_names_in_")


def test_the_seed_matters_to_a_trained_model(views):
    first, second = (small("dcca").set_params(random_state=s).fit(views) for s in (1, 2))
    assert not np.array_equal(first.shared(views), second.shared(views))


@pytest.mark.parametrize("name", ["spline", "cca", "pca", "dcca"])
def test_auto_gives_the_model_of_the_number_that_it_finds(name):
    views = make_views(600)
    found = small(name, "auto").fit(views)
    assert found.n_components_ == 2
    assert_array_equal(found.shared(views), small(name).fit(views).shared(views))


def test_no_component_is_a_legal_answer():
    views = list(np.random.default_rng(0).normal(size=(2, 100, 4)))
    fit = SharedComponents("auto", isa=True).fit(views)
    assert (fit.n_components_, fit.model_.n_components, fit.isa_) == (0, 1, None)
    assert fit.predict_view(views, 1).shape == (100, 4)
    assert [own.shape for own in (*fit.transform(views), fit.shared(views))] == [(100, 0)] * 3
    assert fit.correlations_.shape == fit.p_values_.shape == (0,)
    assert fit.evidence_.p_values.shape == (1,)
    assert fit.loadings_[0].shape == (4, 0)
    assert fit.score(views) == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_components": "many"}, "whole number or 'auto'"),
        ({"n_components": 0}, "positive whole number"),
        ({"isa": "yes"}, "isa must be"),
        ({"isa": ISA(sizes=[2, 2])}, "add up to 4"),
        ({"isa": ISA(n_components=1)}, "must keep all 2"),
    ],
)
def test_bad_settings_are_explained(options, message, views):
    with pytest.raises(InputError, match=message):
        small("cca").set_params(**options).fit(views)


def test_files_keep_their_names_and_groups(views):
    for name, view in zip(("left", "right"), views, strict=False):
        pd.DataFrame(view).add_prefix(name).to_csv(f"{name}.csv", index=False)
    read = read_views(["left.csv", "right.csv"], groups=np.arange(200) // 4)
    for given in (read, read.data):
        fit = small("cca", assess=True).fit(given)
        assert fit.model_.record.names == ["left", "right"]
        assert fit.loadings_[1].index[0] == "right0"
        assert "group" in fit.evidence_.scheme
        assert fit.shared(given).shape == (200, 2)


class Counted(Stream):
    def __init__(self, values):
        self.values, self.shape, self.dtype, self.most = values, values.shape, values.dtype, 0

    def __getitem__(self, rows):
        self.most = max(self.most, len(rows))
        return self.values[rows]


def test_many_rows_are_streamed_and_a_bounded_set_is_left_out():
    views = make_views(90_000)[:2]
    data = pair_views([Counted(view) for view in views])
    data.views[0].most = 0
    fit = small("cca", assess=True).fit(data)
    assert data.views[0].most <= 20_000
    assert (fit.evidence_.n_held_out, fit.evidence_.stability) == (10_000, None)
    assert fit.correlations_.mean() == pytest.approx(fit.score(views), abs=0.01)


def test_huge_groups_are_not_lost_to_the_final_model():
    views, groups = make_views(24_000)[:2], np.arange(24_000) // 8000
    assessed, plain = (small("cca", assess=a).fit(views, groups=groups) for a in (True, False))
    np.testing.assert_allclose(assessed.shared(views), plain.shared(views), atol=1e-10)


def test_an_extra_fit_leaves_the_users_modules_and_folders_alone(views):
    def fit(folder, assess):
        torch.manual_seed(0)
        encoders = [torch.nn.Linear(view.shape[1], 3) for view in views]
        saving = {"callbacks": [ModelCheckpoint(folder)], "enable_checkpointing": True}
        options = {"encoder": encoders}, {"max_steps": 4, **saving}
        return SharedComponents(2, "dcca", 0, *options, assess=assess).fit(views)

    assert_array_equal(fit("assessed", True).shared(views), fit("plain", False).shared(views))
    assert len(list(Path("assessed").iterdir())) == len(list(Path("plain").iterdir()))


def test_isa_unmixes_the_components_and_is_saved_with_the_model():
    rng = np.random.default_rng(0)
    angle, line = rng.uniform(0, 2 * np.pi, 3000), rng.uniform(-1.2, 1.2, 3000)
    sources = np.column_stack([np.cos(angle), np.sin(angle), line])
    views = [sources @ rng.normal(size=(3, 6)) + rng.normal(0, 0.2, (3000, 6)) for _ in range(2)]
    train, fresh = [view[:2000] for view in views], [view[2000:] for view in views]
    fit = SharedComponents(3, "cca", isa=ISA(sizes=[2, 1], random_state=0)).fit(train)
    found = fit.shared(fresh)
    assert fit.groups_ == fit.isa_.groups_ == [[0, 1], [2]]
    assert abs(pearsonr(found[:, 2], line[2000:]).statistic) > 0.98
    expected = pearsonr(*fit.transform(fresh)).statistic
    assert_allclose(fit.evidence_.unmixed, expected, atol=0.01)
    assert_array_equal(fit.correlations_, SharedComponents(3, "cca").fit(train).correlations_)
    fit.model_.save("model.ckpt")
    loaded = load("model.ckpt")
    assert loaded.record.groups == fit.groups_
    assert_allclose(loaded.shared(fresh), found)


def test_one_view_is_predicted_from_the_others(views):
    fit = small("cca").fit(views)
    predicted = fit.predict_view([views[0], views[1], None], "view2")
    assert (predicted - views[2]).std() < 0.6
    with pytest.raises(InputError, match="predictor=True"):
        fit.set_params(predictor=False).fit(views).predict_view(views, 2)


@pytest.mark.parametrize("shape", [(4, 6), (4, 2, 3)])
def test_each_channel_of_a_trial_is_scaled(shape):
    rng = np.random.default_rng(0)
    source, trials = rng.normal(size=(400, 1)), rng.normal(size=(400, *shape))
    trials[:, 0] = (0.1 * trials[:, 0].T + source[:, 0]).T * 1e-13
    table = source + 0.1 * rng.normal(size=(400, 3))
    fit = SharedComponents(1, "cca").fit([trials[:300], table[:300]])
    assert fit.score([trials[300:], table[300:]]) > 0.98


@pytest.mark.parametrize("method", ["fit", "fit_transform"])
def test_groups_are_not_taken_for_y(method, views):
    with pytest.raises(InputError, match="groups="):
        getattr(small("cca"), method)(views, np.arange(200) // 10)


def test_rows_that_had_to_be_joined_come_back_with_their_ids(views):
    ids = pd.Index([f"s{row}" for row in range(200)], name="id")
    frames = [
        pd.DataFrame(view, ids).add_prefix(name) for view, name in zip(views, "abc", strict=True)
    ]
    fit = small("cca").fit(frames)
    expected, shuffled = fit.transform(frames), [frames[0][50:], frames[1][::-1], frames[2]]
    assert isinstance(expected[0], np.ndarray)
    assert_allclose(fit.transform(shuffled)[1].loc[ids], expected[1])
    assert_allclose(fit.shared(shuffled).loc[ids[50:]], fit.shared(frames)[50:])
    assert list(fit.predict_view(shuffled, 2)) == list(frames[2])


@pytest.mark.parametrize("name", ["spline", "cca", "pca"])
@pytest.mark.parametrize("n_views", [3, 4])
def test_components_of_many_views_fall_in_correlation(name, n_views):
    for seed in range(4):
        rng = np.random.default_rng(seed)
        common = rng.normal(size=(90, 3))
        views = [
            common @ rng.normal(size=(3, 5)) + rng.normal(0, 1, (90, 5)) for _ in range(n_views)
        ]
        found = small(name, 3).fit(views).transform(views)
        means = np.mean([pearsonr(*pair).statistic for pair in combinations(found, 2)], axis=0)
        assert (np.diff(means) < 0).all()
