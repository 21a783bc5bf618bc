"""The trials of SPM's Multi-modal Face Dataset, from either release."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nmca_lightning._notices import notify, some
from nmca_lightning._readers.source import reading
from nmca_lightning._readers.spm import read_spm
from nmca_lightning.errors import InputError
from nmca_lightning.progress import Progress

CONDITIONS = ("faces", "scrambled")
RATE = 200
TIMES = np.arange(-40, 121) / RATE
_CONDITION_OF = {"1": "faces", "2": "scrambled"} | {name: name for name in CONDITIONS}
_SPM5_FILES = ("EEG/e_eeg.mat", "MEG/e_meg.mat")
_RAW_FILES = (
    *(f"EEG/faces_run{run}.bdf" for run in (1, 2)),
    *(f"MEG/SPM_CTF_MEG_example_faces{run}_3D.ds" for run in (1, 2)),
    "EEG/condition_labels.txt",
)
_MEG_DISPLAY_DELAY = 0.025


@dataclass(frozen=True)
class Trials:
    """One modality: (trials, times, channels) values in SI units, and (trials,) conditions."""

    values: np.ndarray
    conditions: np.ndarray
    channels: list[str]


def _conditions(labels: Sequence[Any] | np.ndarray, path: Path) -> np.ndarray:
    names = [str(label).lower() for label in labels]
    if unknown := sorted(set(names) - set(_CONDITION_OF)):
        raise InputError(f"{path} has the conditions {some(unknown)}, not faces and scrambled")
    return np.array([_CONDITION_OF[name] for name in names])


def _epoched(path: Path) -> Trials:
    with Progress(path.name):
        epochs = read_spm(path)
    if len(epochs.times) != len(TIMES) or not np.allclose(epochs.times, TIMES):
        raise InputError(f"{path} is not sampled at {RATE} Hz from -200 to 600 ms")
    epochs.pick(["meg", "eeg", "eog"], exclude="bads")
    names = {code: name for name, code in epochs.event_id.items()}
    conditions = _conditions([names[code] for code in epochs.events[:, 2]], path)
    return Trials(epochs.get_data().transpose(0, 2, 1), conditions, epochs.ch_names)


def _cut(raw: Any, onsets: np.ndarray, picks: Sequence[int], path: Path) -> np.ndarray:
    """(trials, times, channels) around ``onsets`` (seconds), resampled, less their baseline."""
    from scipy.signal import resample_poly

    samples = np.round((onsets[:, None] + TIMES) * RATE).astype(int)
    rate = round(raw.info["sfreq"])
    if samples.min() < 0 or samples.max() >= raw.n_times * RATE / rate:
        raise InputError(f"{path} starts or ends within a trial; is it cut short?")
    pieces = []
    # A few channels at a time, as a whole run at 2048 Hz takes gigabytes.
    for channels in np.array_split(picks, 8):
        signals = resample_poly(raw.get_data(channels), RATE, rate, axis=1, padtype="line")
        pieces.append(signals.T[samples])
    trials = np.concatenate(pieces, axis=2)
    return trials - trials[:, TIMES <= 0].mean(1, keepdims=True)


def _triggers(raw: Any, channel: str, codes: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """Onsets in seconds, and codes. BioSemi keeps its own status above the lowest byte."""
    signal = np.round(raw.get_data([channel])[0]).astype(int) & 0xFF
    onsets = 1 + np.flatnonzero((np.diff(signal) != 0) & np.isin(signal[1:], codes))
    return onsets / raw.info["sfreq"], signal[onsets]


def _eeg_run(path: Path, labels: Path) -> Trials:
    import mne

    with reading(labels, "a list of conditions"):
        conditions = _conditions(labels.read_text("utf-8-sig").split(), labels)
    with Progress(path.name), reading(path, "BioSemi EEG"):
        raw = mne.io.read_raw_bdf(path, verbose="error")
        onsets, _ = _triggers(raw, raw.ch_names[-1], [1])
        if len(onsets) != len(conditions):
            raise InputError(
                f"{path} has {len(onsets)} triggers, but {labels} labels {len(conditions)} trials"
            )
        values = _cut(raw, onsets, [*range(128), 130, 131, 134, 135], path)
    eog = values[..., 128::2] - values[..., 129::2]
    channels = [*raw.ch_names[:128], "HEOG", "VEOG"]
    return Trials(np.concatenate([values[..., :128], eog], axis=2), conditions, channels)


def _meg_run(path: Path) -> Trials:
    import mne

    with Progress(path.name), reading(path, "CTF MEG"):
        raw = mne.io.read_raw_ctf(path, clean_names=True, verbose="error")
        onsets, codes = _triggers(raw, "UPPT001", [1, 2])
        picks = mne.pick_types(raw.info, meg=True, ref_meg=False, exclude="bads")
        values = _cut(raw, onsets + _MEG_DISPLAY_DELAY, picks, path)
    return Trials(values, _conditions(codes, path), [raw.ch_names[pick] for pick in picks])


def _merge(runs: Sequence[Trials]) -> Trials:
    """The runs' trials, on the channels that are good in all of them."""
    channels = [name for name in runs[0].channels if all(name in run.channels for run in runs)]
    if lost := sorted({name for run in runs for name in run.channels} - set(channels)):
        notify(f"Left out the channels {some(lost)}, which one run lacks")
    values = [run.values[..., [run.channels.index(name) for name in channels]] for run in runs]
    conditions = np.concatenate([run.conditions for run in runs])
    return Trials(np.concatenate(values), conditions, channels)


def read_faces(root: str | Path) -> dict[str, Trials]:
    """The ``"eeg"`` and ``"meg"`` trials under ``root``. They come from separate sittings."""
    root = Path(root).expanduser()
    spm5, raw = ([root / name for name in names] for names in (_SPM5_FILES, _RAW_FILES))
    with Progress("Reading the face data"):
        if all(path.exists() for path in spm5):
            return {"eeg": _epoched(spm5[0]), "meg": _epoched(spm5[1])}
        if all(path.exists() for path in raw):
            return {
                "eeg": _merge([_eeg_run(path, raw[4]) for path in raw[:2]]),
                "meg": _merge([_meg_run(path) for path in raw[2:4]]),
            }
    lacking = [
        next(name for name in names if not (root / name).exists())
        for names in (_SPM5_FILES, _RAW_FILES)
    ]
    raise InputError(
        f"{root} has neither {lacking[0]} (SPM5 release) nor {lacking[1]} (SPM8/12 release). Get "
        "the EEG and MEG archives from https://www.fil.ion.ucl.ac.uk/spm/data/mmfaces/ and "
        "unpack both there"
    )
