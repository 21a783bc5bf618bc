import mne
import numpy as np
import pytest
import scipy.io
from faces_simulator import TIMES, simulate_faces, write_spm5

from nmca_lightning._readers.faces import read_faces
from nmca_lightning._readers.spm import read_spm
from nmca_lightning.datamodules import Faces
from nmca_lightning.datamodules.faces import classification_errors
from nmca_lightning.errors import InputError


@pytest.fixture(scope="module")
def simulated(tmp_path_factory):
    """The folder of a data set of the paper's size, made once for each release and effect."""
    base = tmp_path_factory.mktemp("faces")

    def folder(release, effect):
        root = base / f"{release}-{effect}"
        if not root.exists():
            simulate_faces(root, release, effect)
        return root

    return folder


def cca_errors(data):
    """Each view's errors from five canonical variates of its 12 principal components."""
    train = data.split.train
    views = [view - view[train].mean(0) for view in data.data.views]
    spectra = [np.linalg.eigh(view[train].T @ view[train]) for view in views]
    whiteners = [axes[:, -12:] / np.sqrt(powers[-12:]) for powers, axes in spectra]
    eeg, meg = (view @ whitener for view, whitener in zip(views, whiteners, strict=True))
    left, _, right = np.linalg.svd(eeg[train].T @ meg[train])
    return errors_of([eeg @ left[:, :5], meg @ right[:5].T], data)


def errors_of(components, data):
    scores = classification_errors(components, data)
    return np.array([list(by_view.values()) for by_view in scores.values()])


@pytest.mark.parametrize(
    ("release", "shapes", "n_pairs"), [("spm5", [130, 151], 172), ("spm12", [130, 274], 336)]
)
def test_a_planted_effect_is_found_and_no_other(simulated, release, shapes, n_pairs):
    planted, null = (
        Faces(simulated(release, e), val_fraction=0.15, test_fraction=0.25) for e in (1, 0)
    )
    assert (planted.view_shapes, len(planted.data)) == (shapes, n_pairs * 161)
    assert cca_errors(planted).max() < 0.25
    assert np.abs(cca_errors(null) - 0.5).max() < 0.06


def test_the_papers_split_finds_an_effect_where_there_is_none(simulated):
    root, errors = simulated("spm5", 0), {}
    for split_by in ("trial", "sample"):
        data = Faces(root, split_by, val_fraction=0.15, test_fraction=0.25)
        errors[split_by] = errors_of(data.data.views, data).mean()
    assert errors["sample"] < 0.3
    assert errors["trial"] == pytest.approx(0.5, abs=0.08)


def test_no_trial_is_in_two_parts_and_pairs_agree_in_condition(tmp_path):
    codes = simulate_faces(tmp_path, n_trials=20)
    data, trials = Faces(tmp_path, val_fraction=0.2, test_fraction=0.2), read_faces(tmp_path)
    seen = set()
    for rows in (data.split.train, data.split.val, data.split.test):
        used = {trial for row_id in data.data.row_ids[rows] for trial in row_id.split(":")[:2]}
        assert not used & seen
        assert np.mean(data.data.labels[rows] == "faces") == 0.5
        seen |= used
    for row in range(0, len(data.data), 97):
        *pair, time = data.data.row_ids[row].split(":")
        for view, trial in zip(data.data.views, pair, strict=True):
            name, number = trial[:3], int(trial[3:])
            assert data.data.labels[row] == ["faces", "scrambled"][codes[name][number] - 1]
            sample = round(float(time) * 200) + 40
            np.testing.assert_array_equal(view[row], trials[name].values[number, sample])


def test_raw_recordings_are_cut_at_the_picture_and_labelled(tmp_path):
    codes = simulate_faces(tmp_path, "spm12", effect=0, n_trials=24, eeg_rate=2048)
    for name, trials in read_faces(tmp_path).items():
        np.testing.assert_array_equal(trials.conditions == "faces", codes[name] == 1)
        power = np.var(trials.values.mean(0), axis=1)
        late = TIMES > 0.25
        assert TIMES[late][power[late].argmax()] == pytest.approx(0.35, abs=0.011)
        assert 0.5 < trials.values.std() / {"eeg": 1e-5, "meg": 1e-13}[name] < 2
    (tmp_path / "EEG/condition_labels.txt").write_text("faces\n" * 23)
    with pytest.raises(InputError, match=r"24 triggers.*23 trials"):
        read_faces(tmp_path)


def test_an_empty_folder_says_where_to_get_the_data(tmp_path):
    with pytest.raises(InputError, match=r"e_eeg\.mat.*fil\.ion\.ucl\.ac\.uk"):
        Faces(tmp_path).load()


@pytest.mark.parametrize("scale_as_struct", [False, True])
def test_spm5_values_are_scaled(tmp_path, scale_as_struct):
    trials = np.random.default_rng(0).normal(size=(3, 161, 4)) * [1, 10, 100, 1000]
    write_spm5(tmp_path / "e.mat", trials, np.array([1, 2, 1]), [*"abcd"], "EEG", scale_as_struct)
    epochs = read_spm("e.mat")
    np.testing.assert_allclose(epochs.get_data().transpose(0, 2, 1) * 1e6, trials, atol=0.1)
    np.testing.assert_allclose(epochs.times, TIMES)
    assert epochs.get_channel_types() == ["eeg", "eeg", "eog", "eog"]
    (tmp_path / "e.dat").write_bytes(bytes(10))
    with pytest.raises(InputError, match=r"e\.dat is cut short"):
        read_spm("e.mat")


def test_spm8_header_with_offset_scale_and_big_endian_data(tmp_path):
    counts = np.arange(24).reshape(2, 4, 3)
    (tmp_path / "x.dat").write_bytes(bytes(6) + counts.astype(">i2").tobytes("F"))
    array = {"fname": "C:\\old\\x.dat", "dtype": 4, "be": 1, "offset": 6}
    header = {
        **{"type": "single", "Nsamples": 4, "Fsample": 100, "timeOnset": 0},
        "data": {"y": array | {"scl_slope": [2, 3], "scl_inter": 1}},
        "channels": [{"label": n, "type": "EEG", "units": "V", "bad": n == "b"} for n in "ab"],
        "trials": [{"label": label, "bad": label == "q"} for label in "pqr"],
    }
    scipy.io.savemat("x.mat", {"D": header})
    epochs = read_spm("x.mat")
    expected = (counts * np.array([2, 3])[:, None, None] + 1).transpose(2, 0, 1)[[0, 2]]
    np.testing.assert_array_equal(epochs.get_data(), expected)
    assert epochs.info["bads"] == ["b"]


@pytest.mark.parametrize(
    ("stem", "shape", "unit"),
    [("spm_meeg_subj001_tutorial", (2, 64, 1600), 1e-6), ("modCafMdpil02", (3, 64, 129), 1)],
)
def test_real_spm12_files(real_data, stem, shape, unit):
    epochs = read_spm(real_data / "spm12_meeg" / f"{stem}.mat")
    stored = np.fromfile(real_data / "spm12_meeg" / f"{stem}.dat", "<f4").astype(float)
    assert isinstance(epochs, mne.BaseEpochs)
    assert epochs.get_data().shape == shape
    np.testing.assert_allclose(epochs.get_data().transpose(0, 2, 1).ravel(), stored * unit)
