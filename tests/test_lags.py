import json

import mne
import numpy as np
import pytest
import torch
from lightning import Trainer
from scipy.signal import lfilter
from sklearn.model_selection import KFold

from nmca_lightning import SharedComponents, load
from nmca_lightning._data.lags import with_lags
from nmca_lightning._data.rows import paired_rows
from nmca_lightning._numerics.lagged import LaggedMoments
from nmca_lightning.datamodules import ArrayViews, MNEViews
from nmca_lightning.errors import InputError
from nmca_lightning.models import CCA, NMCA
from nmca_lightning.solvers.lagged import fit_lagged
from nmca_lightning.solvers.linear import fit_linear
from nmca_lightning.views import pair_views

mne.set_log_level("error")
KERNEL = np.array([0, 0, 1.0, 0.6, -0.8, -0.3, 0, 0])
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}


def listening(n_rows, seed=0, noise=0.3):
    """Four channels that respond to a white stimulus, behind two strong private sources."""
    rng = np.random.default_rng(seed)
    stimulus = rng.normal(size=(n_rows, 1))
    sources = np.c_[lfilter(KERNEL, 1, stimulus[:, 0]), 2 * rng.normal(size=(n_rows, 2))]
    mixing = np.random.default_rng(0).normal(size=(3, 4))
    return [sources @ mixing + noise * rng.normal(size=(n_rows, 4)), stimulus]


def as_raw(values, types):
    return mne.io.RawArray(values.T, mne.create_info(values.shape[1], 100, types))


def likeness(one, other):
    return abs(np.corrcoef(np.ravel(one), np.ravel(other))[0, 1])


@pytest.mark.parametrize("seed", range(8))
def test_a_window_holds_its_own_stretch_and_no_other(seed):
    rng = np.random.default_rng(seed)
    series, groups = rng.normal(size=(40, 2)), np.sort(rng.integers(3, size=40))
    series[gap := rng.integers(40)] = np.nan
    lags = sorted(set(rng.integers(-4, 5, size=3).tolist()))
    data = pair_views([series, rng.normal(size=(40, 1))], groups=groups, min_views=1)
    expected = np.full((40, 2, len(lags)), np.nan)
    for t, place in np.ndindex(40, len(lags)):
        s = t - lags[place]
        if 0 <= s < 40 and groups[s] == groups[t] and not min(s, t) <= gap <= max(s, t):
            expected[t, :, place] = series[s]
    np.testing.assert_array_equal(with_lags(data, [lags, None]).views[0], expected)


@pytest.mark.parametrize("seed", range(5))
def test_lagged_moments_are_those_of_the_lagged_matrix(seed):
    rng = np.random.default_rng(seed)
    shapes = rng.integers(1, 5, size=(3, 2)).tolist()
    moments, matrix = LaggedMoments(shapes), []
    for n_rows in (1, 2, 30):
        run = [1 + rng.normal(size=(n_rows + n - 1, c)) for c, n in shapes]
        moments.add_run([torch.from_numpy(x) for x in run])
        matrix += [
            np.concatenate([x[t : t + len(x) - n_rows + 1][::-1].T.ravel() for x in run])
            for t in range(n_rows)
        ]
    np.testing.assert_allclose(moments.covariance(), np.cov(matrix, rowvar=False, ddof=0), 0, 1e-12)
    np.testing.assert_allclose(torch.cat(moments.means()), np.mean(matrix, axis=0))


def test_long_series_get_the_same_fit_from_their_moments():
    data = pair_views(listening(22_000), groups=np.arange(22_000) // 3000)
    rows = paired_rows(with_lags(data, [range(-2, 1), range(1, 7)])).with_design()
    quick = fit_lagged([torch.clone] * 2, rows, 2, [0.0, 0.0])
    plain = fit_linear(lambda views: [v.flatten(1) for v in views], rows, 2, [0.0, 0.0])
    for ours, theirs in zip(quick.directions.weights, plain.directions.weights, strict=True):
        np.testing.assert_allclose(ours.abs(), theirs.abs(), atol=1e-7)
    np.testing.assert_allclose(quick.held_out, plain.held_out, atol=0.01)


@pytest.mark.parametrize("n_groups", [1, 30])
def test_no_sample_is_read_on_both_sides_of_a_split(n_groups):
    # Each sample's value is its own number. Blocks of a recording are groups that lags may cross.
    numbers = np.arange(600.0)[:, None]
    raw = as_raw(np.c_[numbers, np.random.default_rng(0).normal(size=600)], ["eeg", "mag"])
    source = MNEViews(raw, ["eeg", "mag"], 6 / n_groups, lags=[range(-3, 6), None])
    if n_groups == 1:
        source = ArrayViews(source.recordings.data.views, lags=source.lags)
    rows = paired_rows(source.data).with_design()
    splits = [*rows.split(every_row=True), *rows.split()]
    for parts in [*splits, [source.rows(part) for part in ("train", "val", "test")]]:
        read = [part.take().views[0].unique() for part in parts]
        assert min(map(len, read)) > 10
        assert len(torch.cat(read).unique()) == sum(map(len, read))


def test_the_response_function_is_found_and_saved(tmp_path):
    views, new = listening(1500), listening(300, seed=1)
    fit = SharedComponents("auto", lags=[None, "-1..7"]).fit(views)
    assert fit.n_components_ == 1
    plain, response = fit.response_functions()
    assert plain is None and likeness(response.loc[0].loc[0:7], KERNEL) > 0.99
    assert fit.score(new) > 0.9 > 0.2 > SharedComponents(1).fit(views).score(new)
    assert [own.shape for own in fit.linearize(new)] == [(300, 4), (300, 1)]
    assert fit.predict_view(new, 0).shape == (300, 4)
    fit.save(tmp_path / "fit.ckpt")
    again, model = SharedComponents.load(tmp_path / "fit.ckpt"), load(tmp_path / "fit.ckpt")
    np.testing.assert_allclose(model(new)[1], fit.transform(new)[1], atol=1e-12)
    np.testing.assert_allclose(model.shared(new), again.shared(new), atol=1e-12)
    np.testing.assert_array_equal(again.remove(new, [0])[0], fit.remove(new, [0])[0])
    by_trial = fit.transform(new, groups=np.arange(300) // 100)[1]
    np.testing.assert_allclose(by_trial[100:200], fit.transform([None, new[1][100:200]])[1])


def test_a_channel_has_one_curve_for_all_its_lags():
    straight = listening(2000, noise=0.05)
    bent = [np.exp(straight[0] / 3), straight[1] ** 3 + straight[1]]
    fit = SharedComponents(1, lags=[None, range(8)]).fit(bent)
    assert fit.correlations_[0] > 0.98 > 0.8 > fit.evidence_.linear[0]
    assert likeness(fit.linearize(bent)[1], straight[1]) > 0.995
    same = fit.model_.linearize([None, np.full((1, 1, 8), 2.0)])[1]
    assert (same == same[0, 0, 0]).all()


def test_trials_as_rows_have_one_curve_a_channel():
    rng = np.random.default_rng(0)
    size = rng.normal(size=300)
    trials = size[:, None, None] * np.outer([1, -1, 0.5], KERNEL) + rng.normal(size=(300, 3, 8))
    table = size[:, None] + 0.3 * rng.normal(size=(300, 2))
    views = [np.exp(1.5 * trials), table]
    views[0][::9, 0, 3] = np.nan
    fit = SharedComponents(1).fit(views)
    assert likeness(fit.transform(views)[0], size) > 0.85
    assert likeness(fit.linearize(views)[0][:, 1], trials[:, 1]) > 0.98
    assert fit.response_functions()[0].index.names == ["channel", "time"]
    # The first channel at its peak follows the component, and afterwards hardly does.
    after = np.log(fit.remove(views, [0])[0][:, 0, 2].clip(1e-3))
    assert likeness(after, size) < 0.2 < 0.6 < likeness(trials[:, 0, 2], size)


@pytest.mark.parametrize("kind", [CCA, NMCA])
def test_a_trainer_fits_lags_and_predicts_with_them(kind, tmp_path):
    views = listening(1200)
    data = ArrayViews(views, lags=[None, range(8)])
    model, trainer = kind(data.view_shapes, 1), Trainer(max_steps=150, accelerator="cpu", **QUIET)
    trainer.fit(model, data)
    assert trainer.test(model, data, verbose=False)[0]["test/correlation"] > 0.6
    model.save(tmp_path / "model.ckpt")
    again = load(tmp_path / "model.ckpt")
    found = torch.cat([own["views"][1] for own in trainer.predict(again, ArrayViews(views))])
    np.testing.assert_allclose(found, model(views)[1].detach(), atol=1e-5)
    with pytest.raises(InputError, match="lags of the fit"):
        trainer.test(again, ArrayViews(views, lags=[None, range(1, 9)]))


@pytest.mark.parametrize(
    ("lags", "cause"),
    [
        ([range(3)], "an entry for each"),
        ([None, 5], "view1 must be None"),
        ([None, [0.1, 0.4]], "view1 must be None"),
        ([None, "5..1"], "rising span"),
        ([None, "0..0.4s"], "no sampling rate"),
        ([None, range(200)], "No row of view1"),
        ([None, range(10**9)], "resample"),
    ],
)
def test_lags_that_cannot_be(lags, cause):
    with pytest.raises(InputError, match=cause):
        SharedComponents(1, lags=lags).fit(listening(100))


def test_shuffled_folds_cannot_test_lags():
    with pytest.raises(InputError, match="unbroken stretches"):
        SharedComponents(1, "cca", cv=KFold(2, shuffle=True, random_state=0), lags="0..9").fit(
            listening(100)
        )


def test_lags_in_seconds_stop_at_bad_spans_and_trials():
    eeg, stimulus = listening(1000)
    raw = as_raw(eeg, "eeg").set_annotations(mne.Annotations(3, 1, "BAD_move"))
    data = MNEViews([raw, stimulus[:, 0]], lags=[None, "0..70ms"]).data
    assert paired_rows(data).count == 900 - 2 * 7
    np.testing.assert_array_equal(
        np.asarray(data.views[1])[301, 0, :3], [*stimulus[401:399:-1, 0], np.nan]
    )
    fit = SharedComponents(1, "cca").fit(data)
    assert fit.response_functions()[1].iloc[:, 0].abs().idxmax() == ("feature 1", 0.02)
    slower = mne.io.RawArray(eeg.T, mne.create_info(4, 50, "eeg"))
    with pytest.raises(InputError, match="fitted at 100 Hz"):
        fit.transform(MNEViews([slower, stimulus]).data)
    epochs = mne.EpochsArray(eeg.reshape(4, 250, 4).swapaxes(1, 2), raw.info)
    by_trial = MNEViews([epochs, stimulus.reshape(4, 250)], lags=[None, "0..0.07s"]).data
    assert paired_rows(by_trial).count == 1000 - 4 * 7
    with pytest.raises(InputError, match=r"must be \(4, 250\)"):
        MNEViews([epochs, stimulus]).load()
    with pytest.raises(InputError, match="recordings first"):
        MNEViews([stimulus, raw]).load()


def test_each_event_code_gets_a_channel():
    codes = np.random.default_rng(0).choice([0, 0, 0, 2, 32], 300)
    raw = as_raw(np.c_[listening(300)[0], codes], ["eeg"] * 4 + ["stim"])
    data = MNEViews(raw, ["eeg", "stim"]).data
    assert data.channels[1] == ["4=2", "4=32"]
    np.testing.assert_array_equal(data.views[1], np.c_[codes == 2, codes == 32])


def test_analyze_takes_a_stimulus_and_lags(nmca, tmp_path):
    eeg, stimulus = listening(1000)
    as_raw(eeg, "eeg").save(tmp_path / "one_raw.fif")
    np.save(tmp_path / "sound.npy", stimulus[:, 0])
    nmca("analyze one_raw.fif sound.npy --lags [null,0..0.07s] --out out")
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert summary["lags"] == {"sound": list(range(8))} and summary["correlations"][0] > 0.9
    assert "Response functions" in (tmp_path / "out/report.html").read_text()


def blinking(n_rows=2000):
    rng = np.random.default_rng(0)
    blinks = np.convolve(rng.random(n_rows) < 0.006, np.hanning(20), "same")[:, None]
    brain = rng.normal(size=(n_rows, 5))
    return brain, brain + blinks * [9, 6, 4, 2, 1], 20 * blinks + rng.normal(0, 0.3, (n_rows, 1))


@pytest.mark.parametrize("model", ["spline", "cca"])
def test_removal_beats_or_matches_regression(model):
    brain, eeg, eog = blinking()
    if model == "spline":
        brain, eeg = np.exp(brain / 5), np.exp(eeg / 5)
    fit = SharedComponents(1, model).fit([eeg, eog])
    regressed = eeg - eog * np.linalg.lstsq(eog - eog.mean(), eeg)[0]
    ours, theirs = (
        (own - brain).std(0).mean() for own in (fit.remove([eeg, eog], [0])[0], regressed)
    )
    assert ours < (0.6 if model == "spline" else 1.02) * theirs
    np.testing.assert_array_equal(fit.remove([eeg, eog], [])[0], eeg)
    assert fit.remove([eeg, None], [0])[1] is None
    with pytest.raises(InputError, match="below 1"):
        fit.remove([eeg, eog], [1])


@pytest.mark.parametrize("kind", ["raw", "epochs", "evoked"])
def test_removal_gives_the_recording_back(kind):
    brain, eeg, eog = blinking()
    source = as_raw(np.c_[eog, eeg, brain[:, 0]], ["eog"] + ["eeg"] * 5 + ["misc"])
    source.info["bads"] = ["5"]
    if kind == "raw":
        source.set_annotations(mne.Annotations([2, 9], [1, 0], ["BAD_move", "tone"]))
    elif kind == "epochs":
        source = mne.make_fixed_length_epochs(source, 1, preload=True).drop([3])
    else:
        source = mne.EvokedArray(source.get_data(), source.info)
    before, data = source.get_data(range(7)), MNEViews(source, ["eeg", "eog"])
    cleaned = SharedComponents(1, "cca", assess=False).fit(data.data).remove(data.data, [0])
    found = data.with_views([cleaned[0], None])
    found = found[0] if kind == "evoked" else found
    after = found.get_data(range(7))
    assert type(found) is type(source) and found.info["bads"] == ["5"]
    np.testing.assert_array_equal(source.get_data(range(7)), before)
    np.testing.assert_array_equal(after[..., [0, 5, 6], :], before[..., [0, 5, 6], :])
    np.testing.assert_array_equal(MNEViews(found, ["eeg", "eog"]).data.views[0], cleaned[0])
    if kind == "raw":
        assert found.annotations == source.annotations
        np.testing.assert_array_equal(after[:, 200:300], before[:, 200:300])


def test_each_subject_has_its_correlation_with_the_rest():
    rng, noise = np.random.default_rng(0), np.array([0.3, 0.3, 0.6, 2.0])
    signal = rng.normal(size=3000)
    raws = [
        as_raw(np.c_[signal + own * rng.normal(size=3000), rng.normal(size=3000)], "eeg")
        for own in noise
    ]
    fit = SharedComponents(1, "cca").fit(MNEViews(raws).data)
    own = (1 + noise**2) ** -0.5
    rest = own.sum() - own
    expected = own * rest / np.sqrt(rest**2 + (1 - own**2).sum() - (1 - own**2))
    np.testing.assert_allclose(fit.view_correlations_.iloc[:, 0], expected, atol=0.05)
