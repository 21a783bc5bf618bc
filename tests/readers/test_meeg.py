import mne
import numpy as np
import pytest
from matplotlib.figure import Figure

from nmca_lightning import read_views
from nmca_lightning._readers import meeg
from nmca_lightning._readers.recording import open_recording
from nmca_lightning.datamodules import MNEViews
from nmca_lightning.errors import InputError

mne.set_log_level("error")
RNG = np.random.default_rng(0)
TYPES = ["mag"] * 3 + ["eeg"] * 4 + ["stim", "eog"]
SIGNALS = RNG.normal(size=(9, 2000)) * np.array([1e-13] * 3 + [1e-6] * 6)[:, None]
EVENTS = np.c_[np.arange(100, 1900, 90), [0] * 20, RNG.permutation([1, 2] * 10)]


@pytest.fixture
def raw():
    info = mne.create_info(["M1", "M2", "M3", "Fz", "Cz", "Pz", "C3", "STI", "EOG"], 100, TYPES)
    return mne.io.RawArray(SIGNALS.copy(), info, first_samp=50)


def epochs_of(raw, events=EVENTS):
    return mne.Epochs(raw, events, {"left": 1, "right": 2}, -0.1, 0.3, baseline=None)


def assert_groups_stay_whole(data):
    parts = [set(data.data.groups[rows]) for rows in vars(data.split).values()]
    assert all(parts)
    assert sum(map(len, parts)) == len(set.union(*parts))


@pytest.mark.parametrize("date", [None, 10**9])
def test_raw_loses_bad_channels_and_spans_and_comes_back(raw, date):
    raw.set_meas_date(date)
    raw.info["bads"] = ["Cz"]
    raw.set_annotations(mne.Annotations([2, 9], [1, 1], ["BAD_blink", "tone"]))
    data, good = MNEViews(raw), np.r_[:200, 300:2000]
    assert data.data.channels == [["M1", "M2", "M3"], ["Fz", "Pz", "C3"]]
    np.testing.assert_array_equal(data.data.views[1], SIGNALS[[3, 5, 6]].T[good])
    np.testing.assert_array_equal(data.data.groups, good // 100)
    assert_groups_stay_whole(data)
    out = data.to_mne(data.data.views[0])
    np.testing.assert_array_equal(
        out.get_data("eeg", reject_by_annotation="omit"), SIGNALS[:3, good]
    )
    assert list(out.annotations.onset) == list(raw.annotations.onset)


def test_projectors_apply_to_a_copy_and_the_lost_rank_is_told(raw, told):
    raw.set_eeg_reference(projection=True)
    eeg = SIGNALS[3:7].T
    np.testing.assert_allclose(MNEViews(raw).data.views[1], eeg - eeg.mean(1)[:, None], atol=1e-18)
    np.testing.assert_array_equal(raw.get_data(), SIGNALS)
    assert "eeg has rank 3 in 4" in told.text


def test_epochs_split_by_trial_and_come_back(raw):
    epochs_of(raw).drop_bad().drop([3]).save("x-epo.fif", fmt="double")
    epochs, data = mne.read_epochs("x-epo.fif"), MNEViews("x-epo.fif", ["eeg", "M*"])
    assert list(data.data.groups[::41]) == list(epochs.selection)
    assert list(data.data.labels[::41] == "left") == list(epochs.events[:, 2] == 1)
    assert_groups_stay_whole(data)
    out = data.to_mne(data.data.views[0])
    np.testing.assert_array_equal(out["left"].get_data(), epochs["left"].get_data("eeg"))
    np.testing.assert_allclose(out.times, epochs.times)


def test_a_list_of_evoked_is_one_recording(raw):
    evokeds = epochs_of(raw).average(by_event_type=True)
    data = MNEViews(evokeds)
    out = data.to_mne(data.data.views[1])
    assert [evoked.comment for evoked in out] == ["left", "right"]
    np.testing.assert_array_equal(out[1].data, evokeds[1].get_data("eeg"))


def test_standard_errors_are_not_rows(raw, told):
    epochs = epochs_of(raw)
    evokeds = [epochs.standard_error(), epochs.average()]
    mne.write_evokeds("x-ave.fif", evokeds)
    for source in (evokeds, "x-ave.fif"):
        eeg = MNEViews(source).data.views[1]
        np.testing.assert_allclose(eeg.T, evokeds[1].get_data("eeg"), rtol=1e-5)
    assert "left out the standard errors" in told.text
    with pytest.raises(InputError, match="only standard errors"):
        MNEViews(evokeds[0]).load()


@pytest.mark.parametrize("date", [None, 10**9])
def test_parts_of_a_recording_that_start_apart_are_refused(raw, date):
    raw.set_meas_date(date)
    if date is None:
        # Without a date, only their events show that two recordings are one.
        raw.set_annotations(mne.Annotations([3, 4.5, 8], 0, "tone"))
    early, late = raw.copy().crop(0, 10).pick("mag"), raw.copy().crop(2, 12).pick("eeg")
    with pytest.raises(InputError, match=r"starts 0\.5 s into.* 2\.5 s"):
        MNEViews([early, late]).load()
    assert (
        len(MNEViews([mne.io.RawArray(r.get_data(), r.info) for r in (early, late)]).data) == 1001
    )
    alike = np.c_[EVENTS[:, :2], [1] * 20]
    epochs = [mne.Epochs(raw, events, baseline=None) for events in (alike[:-2], alike[2:])]
    with pytest.raises(InputError, match="number the same events differently"):
        MNEViews(epochs, "eeg").load()


@pytest.mark.parametrize("name", ["x_raw.fif", "x_raw.fif.gz"])
def test_unprocessed_maxshield_data_names_the_remedy(raw, name):
    info = mne.Info(raw.info, maxshield=True)
    mne.io.RawArray(SIGNALS, info).save(name)
    with pytest.raises(InputError, match=r"MaxShield.*maxwell_filter"):
        read_views(name)
    assert len(MNEViews(mne.io.read_raw(name, allow_maxshield="yes")).data) == 2000


def test_separate_recordings_pair_by_trial_or_are_refused(raw):
    one, other = (epochs_of(raw).load_data().drop(dropped) for dropped in ([2], [11]))
    data = MNEViews([one, other], "eeg").data
    assert len(data) == 18 * 41
    np.testing.assert_array_equal(*data.views)
    reordered = np.c_[EVENTS[:, :2], EVENTS[::-1, 2]]
    for sources, cause in [
        ([epochs_of(raw), epochs_of(raw, reordered)], "same conditions"),
        ([raw, raw.copy().resample(50)], "at 50 Hz"),
        ([raw, one], "is epochs"),
        ([raw, SIGNALS], r"must be \(2000,\)"),
        ([raw, 5], "not a path or a Raw"),
    ]:
        with pytest.raises(InputError, match=cause):
            MNEViews(sources).load()


@pytest.mark.parametrize(
    ("ch_types", "cause"),
    [
        (["eeg"], "one view"),
        (["eeg", "grad"], "'grad'"),
        (["eeg", "C*"], "in common"),
    ],
)
def test_channels_that_give_no_two_views(raw, ch_types, cause):
    with pytest.raises(InputError, match=cause):
        MNEViews(raw, ch_types).load()


def test_patterns_are_the_mixing_and_can_be_drawn(raw):
    sources = RNG.normal(size=(2000, 2)) @ [[1, 0.5], [0, 1]]
    sources /= sources.std(0)
    mixing = RNG.normal(size=(9, 2)) * 1e-6
    mixed = mne.io.RawArray(mixing @ sources.T + 0.01 * SIGNALS, raw.info)
    patterns = MNEViews(mixed.set_montage("biosemi64")).patterns(5 * sources)
    np.testing.assert_allclose(patterns["eeg"].data, mixing[3:7], atol=2e-9)
    assert list(patterns["eeg"].times) == [1, 2]
    patterns["eeg"].plot_topomap([1], axes=Figure().subplots(), colorbar=False, show=False)


def test_a_damaged_recording_gives_one_line(tmp_path):
    (tmp_path / "x_raw.fif").write_text("not a recording")
    with pytest.raises(InputError, match=r"^Cannot read x_raw\.fif.*$"):
        read_views("x_raw.fif")


@pytest.mark.parametrize(
    ("path", "ch_types", "shape"),
    [
        ("ctf/somMDYO-18av.ds", "meg", (626, 151 - 7)),
        ("bdf/test.bdf", None, (2048, 72)),
        ("edf/test.edf", None, (3072, 138)),
        ("brainvision/test.vhdr", None, (7900, 26)),
        ("eeglab/test_raw_chanloc.set", None, (385, 61)),
        ("spm12_meeg/spm_meeg_subj001_tutorial.mat", None, (2 * 1600, 64)),
        ("spm12_meeg/modCafMdpil02.mat", None, (3 * 129, 64)),
    ],
)
def test_real_formats(real_data, path, ch_types, shape):
    recording = open_recording(real_data / path)
    assert MNEViews([recording, recording], ch_types).data.views[0].shape == shape


def test_a_slow_recording_is_named_while_it_is_read(raw, screen, monkeypatch):
    raw.save("x_raw.fif")
    stderr = screen()

    def slow(path):
        stderr.wait_for("Reading recordings | x_raw.fif")
        return open_recording(path)

    monkeypatch.setattr(meeg, "open_recording", slow)
    assert len(read_views("x_raw.fif")) == 2


def test_a_flat_channel_is_named_and_not_taken_for_a_reference(raw, told):
    MNEViews(raw.apply_function(lambda values: 0 * values, "Cz")).load()
    assert "flat channels: 'Cz'" in told.text
    assert "referencing" not in told.text
