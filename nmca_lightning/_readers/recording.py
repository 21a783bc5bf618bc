"""MNE's Raw, Epochs and Evoked objects and files in one form, and whether two run in step."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np

from nmca_lightning._data.streams import check_size
from nmca_lightning._notices import notify, some
from nmca_lightning._readers.source import reading
from nmca_lightning._readers.spm import read_spm
from nmca_lightning.errors import InputError


def _check_shielding(recording: Any, info: Any, path: Path) -> Any:
    if info.get("maxshield"):
        raise InputError(
            f"{path} was recorded with MaxShield (internal active shielding), which distorts it "
            "until it is Maxwell filtered. Run mne.preprocessing.maxwell_filter, or read it with "
            "allow_maxshield=True and give that object to MNEViews"
        )
    return recording


def _averages(evokeds: list[Any], origin: str) -> list[Any]:
    """The evoked responses, less the standard errors that are stored beside them."""
    errors = [evoked.comment for evoked in evokeds if evoked.kind == "standard_error"]
    if len(errors) == len(evokeds):
        raise InputError(f"{origin} holds only standard errors, and no averages")
    if errors:
        notify(f"{origin}: left out the standard errors of {some(errors)}")
    return [evoked for evoked in evokeds if evoked.kind != "standard_error"]


def open_recording(path: Path) -> Any:
    """A Raw, an Epochs or a list of Evoked."""
    import mne

    name = path.name.lower()
    if name.endswith(".mat"):
        return read_spm(path)
    with reading(path, "an M/EEG recording"), mne.use_log_level("error"):
        is_fif = name.endswith((".fif", ".fif.gz"))
        kind = mne.what(path) if is_fif else "raw"
        # MNE takes any file without averages, such as a MaxShield one, for an empty list of them.
        if kind in ("evoked", "unknown") and (
            found := mne.read_evokeds(path, allow_maxshield="yes")
        ):
            return _check_shielding(found, found[0].info, path)
        if kind == "epochs":
            return mne.read_epochs(path)
        try:
            raw = mne.io.read_raw(path, **({"allow_maxshield": "yes"} if is_fif else {}))
        except TypeError:  # How the EEGLAB reader says that a file has trials.
            if not name.endswith(".set"):
                raise
            return mne.read_epochs_eeglab(path)
        check_size((len(raw.ch_names), raw.n_times), str(path))
        return _check_shielding(raw, raw.info, path).load_data()


@dataclass(frozen=True)
class Recording:
    """Any kind of recording, as trials. Continuous data is one trial, with NaN in bad spans."""

    origin: str
    kind: str
    info: Any
    values: np.ndarray  # (trials, channels, times)
    times: np.ndarray
    trials: np.ndarray
    conditions: np.ndarray
    source: Any
    is_stimulus: bool = False

    def marks(self, starts: str | tuple[str, ...] = "") -> np.ndarray:
        """The first sample of each annotation of a Raw whose text, in lower case, starts so."""
        notes = self.source.annotations
        chosen = [text.lower().startswith(starts) for text in notes.description]
        onsets = (notes.onset[chosen] - self.source.first_time) * self.info["sfreq"]
        # EEGLAB puts a boundary halfway between two samples, and the later one follows it.
        return np.floor(onsets + 0.51).astype(int)

    @classmethod
    def of(cls, source: Any, origin: str) -> "Recording":
        import mne

        source = [source] if isinstance(source, mne.Evoked) else source
        with reading(origin, "an M/EEG recording"), mne.use_log_level("error"):
            if isinstance(source, list):
                source = _averages(source, origin)
                evokeds = [evoked.copy().apply_proj() for evoked in source]
                info, values = evokeds[0].info, np.stack([evoked.data for evoked in evokeds])
                info["bads"] = sorted({bad for evoked in evokeds for bad in evoked.info["bads"]})
                names = np.array([str(evoked.comment) for evoked in evokeds])
                trials = np.arange(len(names))
                return cls(origin, "evoked", info, values, source[0].times, trials, names, source)
            if not isinstance(source, mne.io.BaseRaw | mne.BaseEpochs):
                raise InputError(f"{origin} is not a path or a Raw, Epochs or Evoked object")
            if not source.preload or not all(p["active"] for p in source.info["projs"]):
                source = source.copy().load_data().apply_proj()
            if isinstance(source, mne.io.BaseRaw):
                values = source.get_data(reject_by_annotation="NaN")[None]
                kind, trials, names = "raw", np.zeros(1, int), np.array([""])
            else:
                by_code = {code: name for name, code in source.event_id.items()}
                kind, values, trials = "epochs", source.get_data(copy=False), source.selection
                names = np.array([by_code[code] for code in source.events[:, 2]])
        return cls(origin, kind, source.info, values, source.times, trials, names, source)


def _events(raw: Recording) -> np.ndarray:
    """The samples at which an annotation starts, or a trigger rises."""
    triggers = raw.values[0, np.array(raw.info.get_channel_types()) == "stim"]
    return np.union1d(raw.marks(), 1 + np.flatnonzero((np.diff(triggers) > 0).any(axis=0)))


def _check_same_start(one: Recording, other: Recording) -> None:
    """Refuse Raws that were cut from one recording at different times. Two devices' clocks differ
    too, as after ``realign_raw``, but there the events agree as the samples stand."""
    ours, theirs = one.source.first_time, other.source.first_time
    shift = round((theirs - ours) * one.info["sfreq"])
    if not shift or (date := one.info["meas_date"]) != other.info["meas_date"]:
        return
    # Resampling can move an event by a sample.
    near, events = _events(one)[:, None] + [-1, 0, 1], _events(other)
    as_given, by_clock = (np.isin(events + lag, near).sum() for lag in (0, shift))
    starts = f"{one.origin} starts {ours:g} s into its recording, and {other.origin} {theirs:g} s"
    if by_clock > as_given or (date is not None and by_clock == as_given):
        raise InputError(
            f"{starts}. Crop both to the same span or, to pair them as they are, restart each "
            "clock with mne.io.RawArray(raw.get_data(), raw.info)"
        )
    notify(f"{starts}; paired them from their first samples")


def _share_numbers(one: Recording, other: Recording) -> bool:
    """Whether a number in ``selection`` means the same trial in both. If not, they must be fit to
    pair in the order given."""
    if one.kind != "epochs" or one.source is other.source:
        return True
    ours, theirs, both = one.source, other.source, f"{one.origin} and {other.origin}"
    date = one.info["meas_date"]
    _, here, there = np.intersect1d(ours.events[:, 0], theirs.events[:, 0], return_indices=True)
    is_same = date == other.info["meas_date"] and 2 * len(here) > min(len(ours), len(theirs))
    is_same = is_same and np.array_equal(ours.events[here, 2], theirs.events[there, 2])
    if is_same and date is not None and np.array_equal(one.trials[here], other.trials[there]):
        return True
    # Unsorted trials from like lists of events are in order, if the rejected ones are counted.
    ignored = [[log == ("IGNORED",) for log in own.drop_log] for own in (ours, theirs)]
    is_alike = ignored[0] == ignored[1] and all((np.diff(r.trials) > 0).all() for r in (one, other))
    numbers = (one.trials[here], other.trials[there]) if is_alike else (here, there)
    if is_same and not np.array_equal(*numbers):
        raise InputError(
            f"{both} number the same events differently, as after cropping or sorting one. Epoch "
            "both from the same events or, if they are separate recordings, give each its date"
        )
    has_rejected = sum(map(sum, ignored)) + len(ours) + len(theirs) < sum(map(len, ignored))
    is_unsure = len(ours) != len(theirs) or (has_rejected and (one.trials != other.trials).any())
    if is_unsure and not is_alike:
        raise InputError(
            f"{both} keep {len(ours)} and {len(theirs)} trials of different lists of events, so "
            "nothing says which belong together. Keep the same trials in the same order in both, "
            "and call reset_drop_log_selection() on each"
        )
    return is_alike


def common_trials(recordings: Sequence[Recording]) -> list[Recording]:
    """Check that the recordings run in step, and keep the trials that none has dropped."""
    first, *others = recordings

    def describe(r: Recording) -> str:
        rate = r.info["sfreq"]
        return (
            f"{r.origin} is {r.kind}, {len(r.times)} samples at {rate:g} Hz from {r.times[0]:g} s"
        )

    for other in others:
        if (other.kind, len(other.times)) != (first.kind, len(first.times)) or not np.allclose(
            other.times, first.times, 0, 0.25 / first.info["sfreq"]
        ):
            raise InputError(
                f"{describe(first)}, but {describe(other)}; crop and resample to match"
            )
        if first.kind == "raw":
            _check_same_start(first, other)
    # Each recording's trials, by the numbers that they have in the first.
    numbers = [r.trials if _share_numbers(first, r) else first.trials for r in recordings]
    kept = list(recordings)
    if not all(np.array_equal(own, first.trials) for own in numbers):
        common = reduce(np.intersect1d, numbers)
        for n, r in enumerate(recordings):
            at = np.intersect1d(numbers[n], common, return_indices=True)[1]
            kept[n] = replace(
                r, values=r.values[at], trials=r.trials[at], conditions=r.conditions[at]
            )
            notify(f"{r.origin}: kept the {len(at)} of {len(r.trials)} trials that all views have")
    for other in kept[1:]:
        # Conditions may be named differently, so long as they correspond one to one.
        mine, theirs = set(kept[0].conditions), set(other.conditions)
        pairs = set(zip(kept[0].conditions, other.conditions, strict=True))
        renamed = len(pairs) == len(mine) == len(theirs) and not mine & theirs
        if not pairs or not (renamed or all(a == b for a, b in pairs)):
            raise InputError(
                f"{first.origin} and {other.origin} do not have the same conditions trial for "
                "trial; epoch both from the same events"
            )
    return kept
