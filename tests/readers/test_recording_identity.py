"""Trials, samples and channels of recordings keep their identity on the way in and out."""

import mne
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from nmca_lightning import SharedComponents, read_views
from nmca_lightning.datamodules import MNEViews
from nmca_lightning.errors import InputError

mne.set_log_level("error")
NAMES = ["Fz", "Cz", "Pz", "Oz"]


def raw_of(values, date=None, types="eeg"):
    info = mne.create_info(NAMES[: len(values)], 100, types)
    return mne.io.RawArray(values, info).set_meas_date(date)


def subject(tones, seed, date=None, extra=False, coded=False):
    """Epochs in which channel 0 holds the number of the tone that was heard."""
    rng = np.random.default_rng(seed)
    onsets = 100 + np.cumsum(rng.integers(30, 50, len(tones)))
    values = rng.normal(size=(3, 2000))
    for onset, tone in zip(onsets, tones, strict=True):
        values[0, onset : onset + 11] += 100 * tone
    events = np.c_[onsets, 0 * onsets, 1 + coded * np.asarray(tones)]
    wanted = np.unique(events[:, 2]).tolist()
    events = np.r_[[[50, 0, 99]], events] if extra else events
    return mne.Epochs(raw_of(values, date), events, wanted, 0, 0.1, baseline=None, preload=True)


def tones_paired(*epochs):
    return [(view[::11, 0] / 100).round().tolist() for view in MNEViews([*epochs]).data.views]


TONES = [*range(30)]


@pytest.mark.parametrize("dates", [(None, None), (10**9, 10**9), (10**9, 10**9 + 9000)])
def test_an_ignored_trigger_does_not_shift_the_trials(dates):
    one, other = subject(TONES, 0, dates[0]), subject(TONES, 1, dates[1], extra=True)
    assert tones_paired(one, other) == [TONES, TONES]
    data = MNEViews([one, other])
    assert_array_equal(data.with_views(data.data.views)[1].get_data(), other.get_data())


@pytest.mark.parametrize("coded", [False, True])
def test_epochs_that_were_sorted_by_stimulus_pair_in_that_order(coded):
    orders = [np.random.default_rng(seed).permutation(30) for seed in range(3)]
    epochs = [subject(own, n, coded=coded)[own.argsort()] for n, own in enumerate(orders)]
    assert tones_paired(*epochs) == [TONES] * 3


def test_rejected_trials_are_matched_only_where_the_events_are_alike():
    one, other = subject(TONES, 0).drop([2]), subject(TONES, 1).drop([11])
    assert tones_paired(one, other) == [[t for t in TONES if t not in (2, 11)]] * 2
    shifted = subject(TONES, 1, extra=True).drop([11])
    with pytest.raises(InputError, match=r"29 and 29 trials.*reset_drop_log_selection"):
        tones_paired(one, shifted)
    for own, place in ((one, 10), (shifted, 2)):
        own.drop([place]).reset_drop_log_selection()
    assert tones_paired(one, shifted) == [[t for t in TONES if t not in (2, 11)]] * 2


def test_within_one_recording_trials_keep_their_numbers():
    whole = subject(TONES, 0, 10**9)
    assert tones_paired(whole, whole[:4:-1]) == [TONES[5:]] * 2
    with pytest.raises(InputError, match="give each its date"):
        tones_paired(subject(TONES, 0), subject(TONES, 0)[::-1])


@pytest.mark.parametrize("date", [None, 10**9])
@pytest.mark.parametrize("join", ["concatenated", "read from a file", "boundary in the second"])
def test_lags_stop_where_runs_were_joined(date, join):
    values = np.random.default_rng(0).normal(size=(4, 500))
    if join == "boundary in the second":
        other = raw_of(values[2:], date).set_annotations(mne.Annotations(2.995, 0, "boundary"))
        source, types = [raw_of(values[:2], date), other], None
    else:
        source = mne.concatenate_raws(
            [raw_of(values[:, :300], date), raw_of(values[:, 300:], date)]
        )
        source, types = source.crop(0.5), ["Fz,Cz", "Pz,Oz"]
    if join == "read from a file":
        source.save("joined_raw.fif", fmt="double")
        source = "joined_raw.fif"
    windows = np.asarray(MNEViews(source, types, lags=[None, "0..2"]).data.views[1])[-201:, 0]
    x, nan = values[2], np.nan
    expected = [x[[299, 298, 297]], [x[300], nan, nan], [x[301], x[300], nan], x[[302, 301, 300]]]
    assert_array_equal(windows[:4], expected)


@pytest.mark.parametrize(
    ("date", "events"), [(None, "none"), (10**9, "annotations"), (10**9, "triggers")]
)
@pytest.mark.parametrize("late", [1.37, -2.2])
def test_realigned_recordings_are_paired(date, events, late, told):
    onsets = 5 + np.sort(np.random.default_rng(0).uniform(0, 20, 25))

    def device(start, speed):
        times, own = start + np.arange(3000) / 100 / speed, (onsets - start) * speed
        values = np.array([np.sin(3 * times + speed / 100), np.cos(speed * times), 0 * times])
        values[2, (own * 100).round().astype(int)] = events == "triggers"
        raw = raw_of(values, date, ["eeg", "eeg", "stim"])
        return raw.set_annotations(
            mne.Annotations(own, 0, "x") if events == "annotations" else None
        ), own

    (one, ours), (other, theirs) = device(0, 1), device(late, 1.002)
    mne.preprocessing.realign_raw(one, other, ours, theirs)
    first, second = MNEViews([one, other]).data.views
    assert_allclose(first[50:-50, 0], second[50:-50, 0], atol=0.05)
    assert "paired them from their first samples" in told.text


@pytest.fixture
def run():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(4, 1)) * rng.normal(size=600) + 0.1 * rng.normal(size=(4, 600))
    return raw_of(values, types=["eeg"] * 3 + ["eog"])


def cca(**options):
    return SharedComponents(1, "cca", assess=False, **options)


@pytest.mark.parametrize("bad_in_fit", [[], ["Fz"]])
def test_cleaned_values_return_to_their_channels_when_others_are_bad(run, bad_in_fit):
    run.info["bads"] = bad_in_fit
    fit = cca().fit(MNEViews(run, ["eeg", "eog"]).data)
    run.info["bads"] = ["Cz"]
    data, before = MNEViews(run, ["eeg", "eog"]), run.get_data()
    after = data.with_views(fit.remove(data.data, [0])).get_data()
    kept = np.isin(NAMES, ["Cz", *bad_in_fit])
    assert_array_equal(after[kept], before[kept])
    gapped = np.where(np.isin(NAMES, "Cz"), np.nan, before.T)[:, len(bad_in_fit) :]
    expected = np.hstack(fit.remove([gapped[:, :-1], gapped[:, -1:]], [0]))
    assert_allclose(after[~kept].T, expected[:, ~np.isnan(gapped[0])])
    assert after[2].std() < before[2].std() / 2


def test_a_recording_stands_for_its_view_in_a_prediction(run):
    values = run.get_data().T
    fit = cca(lags=[None, "0..2"]).fit(MNEViews(run, ["eog", "eeg"]).data)
    assert_allclose(fit.transform([None, run])[1], fit.transform([None, values[:, :3]])[1])
    assert_allclose(fit.shared([values[:, 3], run]), fit.shared([values[:, 3], values[:, :3]]))
    epochs = mne.make_fixed_length_epochs(run, 2, preload=True).reorder_channels(NAMES[::-1])
    expected = fit.shared([None, values[:, :3]], groups=np.arange(600) // 200)
    assert_allclose(fit.shared([None, epochs]), expected)
    run.save("run_raw.fif", fmt="double")
    alone = read_views("run_raw.fif:eeg", min_views=0)
    assert_allclose(fit.shared(alone), fit.shared([None, values[:, :3]]))
    with pytest.raises(InputError, match="none of the fit's channels"):
        fit.shared(run.copy().rename_channels(lambda name: f"other {name}"))


def test_a_stimulus_file_may_have_a_column_of_times(run):
    envelope = np.random.default_rng(1).normal(size=600)
    pd.DataFrame({"time": run.times, "envelope": envelope}).to_csv("heard.csv", index=False)
    data = MNEViews([run, "heard.csv"], "eeg").data
    assert data.channels[1] == ["envelope"]
    assert_allclose(data.views[1][:, 0], envelope)
