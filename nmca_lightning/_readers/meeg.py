"""Views from MNE's Raw, Epochs and Evoked objects and files, and components back to them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from nmca_lightning._data.viewset import Home, ViewSet
from nmca_lightning._notices import notify, some
from nmca_lightning._readers.recording import Recording, common_trials, open_recording
from nmca_lightning._readers.source import Source
from nmca_lightning._readers.spm import is_spm
from nmca_lightning._readers.stimulus import JOINS, from_annotations, from_array, from_triggers
from nmca_lightning.errors import InputError
from nmca_lightning.progress import Progress
from nmca_lightning.views.frames import Names
from nmca_lightning.views.gather import PairedViews, as_views, gather, is_mne, pair_views
from nmca_lightning.views.view import View

RECORDING_SUFFIXES = (
    *(".fif", ".edf", ".bdf", ".gdf", ".vhdr", ".set", ".ds", ".cnt", ".mff", ".sqd", ".con"),
    *(".snirf", ".nxe", ".cdt", ".lay", ".nedf"),
)
# With fewer trials than this, too much rides on the one or two that are held out.
_MIN_TRIALS = 10
_MIN_BLOCKS, _BLOCK_SECONDS = 20, 10.0


def is_recording(source: Source) -> bool:
    return source.suffix in RECORDING_SUFFIXES or (source.suffix == ".mat" and is_spm(source.path))


def _data_types(info: Any) -> list[str]:
    """MEG and EEG where there are both; otherwise each type of data channel."""
    types = info.get_channel_types(unique=True)
    if set(types) - {"misc", "stim", "eog", "ecg", "emg", "bio", "resp", "syst", "chpi"}:
        types = info.get_channel_types(unique=True, only_data_chs=True)
    types = [kind for kind in types if kind not in ("ref_meg", "stim")]
    merged = list(dict.fromkeys("meg" if kind in ("mag", "grad") else kind for kind in types))
    return merged if len(merged) > 1 else types


def _picks(recording: Recording, wanted: str) -> np.ndarray:
    """The good channels that ``wanted`` lists: types, names, or patterns such as ``A*``. Stimulus
    channels count only if it lists no others."""
    names, types = np.array(recording.info.ch_names), np.array(recording.info.get_channel_types())
    chosen = np.zeros(len(names), bool)
    for item in map(str.strip, wanted.split(",")):
        matches = np.isin(types, ("mag", "grad") if item.lower() == "meg" else item.lower())
        matches = matches if matches.any() else np.array([fnmatchcase(n, item) for n in names])
        if not matches.any():
            known = some(list(dict.fromkeys(types)), 20)
            raise InputError(f"{recording.origin} has no channel or type {item!r}; it has {known}")
        chosen |= matches
    is_trigger = (types == "stim") & (types[chosen] != "stim").any()
    bad = chosen & (np.isin(names, recording.info["bads"]) | is_trigger)
    if not (chosen & ~bad).any():
        raise InputError(f"{recording.origin} has only bad or stimulus channels among {wanted!r}")
    if bad.any():
        notify(f"{recording.origin}: left out the bad or stimulus channels {some(names[bad])}")
    return np.flatnonzero(chosen & ~bad)


def _mention_rank(view: View) -> None:
    sample = view.values[:: max(1, len(view) // 2000)]
    sample = sample[np.isfinite(sample).all(1)]
    if len(sample) > 2:
        if len(flat := np.flatnonzero(np.ptp(sample, axis=0) == 0)):
            names = some([view.channel(column) for column in flat.tolist()])
            notify(f"{view.name}: no weight goes to flat channels: {names}")
            sample = np.delete(sample, flat, axis=1)
        # Each channel has its own scale, and files hold single precision.
        strengths = np.linalg.svdvals((sample - sample.mean(0)) / np.maximum(sample.std(0), 1e-30))
        rank = int(np.sum(strengths > 1e-5 * strengths.max(initial=0)))
        if rank < min(len(sample) - 1, len(strengths)):
            notify(
                f"{view.name} has rank {rank} in {sample.shape[1]} channels, as after referencing "
                "or Maxwell filtering. Such mixing hides each sensor's own distortion"
            )


def _kept_epochs(recording: Recording) -> Any:
    source = recording.source
    return source[[source.selection.tolist().index(trial) for trial in recording.trials]]


def _with_values(recording: Recording, values: np.ndarray) -> Any:
    """A copy of the recording's source that holds these (trials, channels, times) values."""

    def holding(copy: Any, own: np.ndarray) -> Any:
        every = np.arange(len(copy.ch_names))
        # Bad spans were read as NaN, and keep what they had.
        return copy.apply_function(
            lambda old: np.where(np.isnan(own), old, own), every, channel_wise=False
        )

    if recording.kind == "evoked":
        kept = (recording.source[n].copy().apply_proj() for n in recording.trials)
        return list(map(holding, kept, values))
    if recording.kind == "epochs":
        return holding(_kept_epochs(recording), values)
    return holding(recording.source.copy(), values[0])


@dataclass(frozen=True)
class RecordingViews:
    """Paired views of recordings, and what it takes to turn results back into MNE objects.

    Attributes:
        data: A row for each good sample, trial after trial, in SI units.
        infos: Each view's ``mne.Info``.
        good: (trials, times) which samples became rows.
        recordings: What each view was taken from.
        monitors: The (rows,) values of each EOG and ECG channel, by name and type.
    """

    data: ViewSet
    infos: list[Any]
    good: np.ndarray
    recordings: list[Recording]
    monitors: dict[str, np.ndarray]

    def _checked(self, components: Any) -> np.ndarray:
        array = np.asarray(components, np.float64)
        if array.ndim != 2 or len(array) != len(self.data):
            raise InputError(f"components has shape {array.shape}, not ({len(self.data)}, K)")
        return array

    def trials(self, components: np.ndarray) -> np.ndarray:
        """(trials, K, times). Bad spans hold 0, since filters would smear NaN."""
        values = np.zeros((*self.good.shape, components.shape[1]))
        values[self.good] = components
        return values.transpose(0, 2, 1)

    def to_mne(self, components: Any) -> Any:
        """(rows, K) components as a Raw, an Epochs or a list of Evoked, like the source."""
        import mne

        array, first = self._checked(components), self.recordings[0]
        values = self.trials(array)
        names = [f"shared_{k + 1}" for k in range(array.shape[1])]
        # MNE filters, averages and plots only data channels by default.
        info = mne.create_info(names, first.info["sfreq"], "eeg")
        info.set_meas_date(first.info["meas_date"])
        source, tmin = first.source, first.times[0]
        with mne.use_log_level("error"):
            if first.kind == "evoked":
                return [
                    mne.EvokedArray(trial, info, tmin, source[n].comment, source[n].nave)
                    for trial, n in zip(values, first.trials, strict=True)
                ]
            if first.kind == "epochs":
                kept = _kept_epochs(first)
                return mne.EpochsArray(
                    values, info, kept.events, tmin, kept.event_id,
                    metadata=kept.metadata, selection=kept.selection, on_missing="ignore",
                )  # fmt: skip
            raw = mne.io.RawArray(values[0], info, source.first_samp)
            if "stim" in source:
                triggers = source.copy().pick("stim").load_data()
                raw.add_channels([triggers], force_update_info=True)
            notes = source.annotations
            raw.annotations.append(notes.onset, notes.duration, notes.description)
            unmarked = ~self.good[0] & ~np.isnan(first.values[0]).all(0)
            edges = np.flatnonzero(np.diff(np.r_[False, unmarked, False])) / info["sfreq"]
            for start, stop in edges.reshape(-1, 2):
                raw.annotations.append(raw.first_time + start, stop - start, "BAD_other_view")
            return raw

    def with_views(self, views: Sequence[Any]) -> Any:
        """See ``MNEViews.with_views``."""
        import mne

        if len(views) != len(self.infos):
            raise InputError(f"Give {len(self.infos)} views, or None for any, not {len(views)}")
        sources = {id(r.source): r for r in self.recordings if not r.is_stimulus}
        values = {key: r.values.copy() for key, r in sources.items()}
        for index, (view, r) in enumerate(zip(views, self.recordings, strict=True)):
            if view is None or r.is_stimulus:
                continue
            if isinstance(view, pd.DataFrame) and view.columns.inferred_type == "string":
                channels = pd.Index(self.infos[index].ch_names)
                if len(lacking := channels.difference(view.columns)):
                    notify(f"{self.data.names[index]} has no values for {some(lacking)}; kept them")
                view = view.reindex(columns=channels)
            if (shape := np.shape(view)) != (wanted := self.data.views[index].shape):
                raise InputError(f"{self.data.names[index]} has shape {shape}, not {wanted}")
            trial, time = (own[:, None] for own in np.nonzero(self.good))
            picks = mne.pick_channels(r.info.ch_names, self.infos[index].ch_names, ordered=True)
            values[id(r.source)][trial, picks, time] = view
        with mne.use_log_level("error"):
            found = [_with_values(r, values[key]) for key, r in sources.items()]
        return found if len(found) > 1 else found[0]

    def patterns(self, components: Any) -> dict[str, Any]:
        """How (rows, K) components show at each view's sensors, as an Evoked by view name.

        A pattern is the regression of the channels on the standardised components, so it is in
        the channels' units. Component k lies at time k: ``plot_topomap(times=[1, 2])``.
        """
        import mne

        array, patterns = self._checked(components), {}
        for name, view, info in zip(self.data.names, self.data.views, self.infos, strict=True):
            rows = np.isfinite(array).all(1) & np.isfinite(view).all(1)
            scores = (array[rows] - array[rows].mean(0)) / array[rows].std(0)
            weights = np.linalg.lstsq(scores, view[rows] - view[rows].mean(0))[0]
            numbered = mne.Info(info.copy(), sfreq=1.0)
            patterns[name] = mne.EvokedArray(weights.T, numbered, 1, name, verbose="error")
            draw = partial(mne.viz.plot_evoked_topomap, patterns[name], time_format="Component %d")
            patterns[name].plot_topomap = draw
        return patterns


def _groups(recording: Recording, block_seconds: float | None) -> np.ndarray:
    """(trials, times) the trial of each sample, or its block of time where trials are few."""
    n_trials, _, n_times = recording.values.shape
    if block_seconds is None and n_trials >= _MIN_TRIALS:
        return np.repeat(recording.trials[:, None], n_times, 1)
    if block_seconds is not None and block_seconds <= 0:
        raise InputError(f"block_seconds must be above 0, not {block_seconds}")
    rate = recording.info["sfreq"]
    length = rate * (block_seconds or min(_BLOCK_SECONDS, n_times / rate / _MIN_BLOCKS))
    # Responses at one latency are alike in every trial, so a block spans the trials.
    return np.tile(np.arange(n_times) // max(2, round(length)), (n_trials, 1))


def _monitors(
    recordings: Sequence[Recording], names: Sequence[str], good: np.ndarray
) -> dict[str, np.ndarray]:
    found, several = {}, len({r.origin for r in recordings if not r.is_stimulus}) > 1
    for r, owner in zip(recordings, names, strict=True):
        for index, (name, kind) in enumerate(
            zip(r.info.ch_names, r.info.get_channel_types(), strict=True)
        ):
            if kind in ("eog", "ecg") and name not in r.info["bads"]:
                label = name if kind in name.lower() else f"{name} ({kind.upper()})"
                found[f"{owner}: {label}" if several else label] = r.values[:, index][good]
    return found


def _open_all(source: Any) -> tuple[list[Recording], list[str], list[str]]:
    """Each source's recording, name, and the channels named after a colon in its path."""
    recordings, names, parts = [], [], []
    opened: dict[Path, Recording] = {}
    for number, item in enumerate(source):
        if isinstance(item, str | Path):
            file = Source.parse(item)
            if file.path not in opened:
                with Progress(file.path.name):
                    opened[file.path] = Recording.of(open_recording(file.path), str(file.path))
            recordings.append(opened[file.path])
            names.append(file.stem)
            parts.append(file.part)
        else:
            recordings.append(Recording.of(item, f"recording {number}"))
            names.append(f"recording{number}")
            parts.append("")
    return recordings, names, parts


def _are_conditions(source: Sequence[Any], ch_types: Sequence[str]) -> bool:
    """Whether a list is what ``mne.read_evokeds`` gives: one recording with several views."""
    import mne

    return (
        all(isinstance(s, mne.Evoked) and s.ch_names == source[0].ch_names for s in source)
        and len(set(ch_types or _data_types(source[0].info))) > 1
    )


def recordings_as_fitted(
    given: Any, names: Sequence[str], channels: Sequence[Names]
) -> PairedViews:
    """A list of a fit's views, of which some are recordings, and the rest stimuli or None; or one
    recording for every view whose channels it has."""
    if is_mne(given):
        given = [given if {*given.ch_names} & {*(wanted or ())} else None for wanted in channels]
        if not any(view is not None for view in given):
            raise InputError("The recording has none of the fit's channels")
    if len(given) != len(names):
        raise InputError(f"The model takes {len(names)} views; give None for an absent one")
    recordings = {n: own for n, own in enumerate(given) if is_mne(own)}
    stimuli = {n: own for n, own in enumerate(given) if own is not None and n not in recordings}
    picks = [
        ",".join(c for c in r.ch_names if c in (channels[n] or ())) for n, r in recordings.items()
    ]
    arrays = as_views([*stimuli.values()], [names[n] for n in stimuli])
    data = read_recordings([*recordings.values(), *arrays], picks, is_fit=False).data
    homes = {names[n]: Home("", names[n]) for n in (*recordings, *stimuli)}
    # An array's channels go by position, not by the names that were made up for them.
    titles = [*data.channels[: len(recordings)], *(view.channels for view in arrays)]
    return PairedViews(replace(data, names=[*homes], channels=titles, homes=homes))


def read_recordings(
    source: Any,
    ch_types: str | Sequence[str] | None = None,
    block_seconds: float | None = None,
    is_fit: bool = True,
) -> RecordingViews:
    """Pair the channel types of one recording, or several recordings. See ``MNEViews``.

    Args:
        is_fit: False for a prediction, which one view is enough for.
    """
    with Progress("Reading recordings"):
        return _pair_recordings(source, ch_types, block_seconds, is_fit)


def _pair_recordings(
    source: Any, ch_types: str | Sequence[str] | None, block_seconds: float | None, is_fit: bool
) -> RecordingViews:
    import mne

    wanted = [ch_types] if isinstance(ch_types, str) else list(ch_types or [])
    is_list = isinstance(source, list | tuple)
    if is_list and not source:
        raise InputError("Give a recording, or a list of them")
    sources = (
        [source] if not is_list else [list(source)] if _are_conditions(source, wanted) else source
    )
    stimuli = [item for item in sources if isinstance(item, View)]
    sources = sources[: len(sources) - len(stimuli)]
    if not sources or any(isinstance(item, View) for item in sources):
        raise InputError("Give the recordings first, and then the arrays of any stimulus")
    recordings, names, parts = _open_all(sources)
    if len(recordings) == 1:
        names = parts = wanted or (
            parts[0].split(",") if parts[0] else _data_types(recordings[0].info)
        )
        if is_fit and len(parts) + len(stimuli) < 2:
            raise InputError(
                f"{recordings[0].origin} gives one view ({some(parts)}). Add a recording, or name "
                "two sets of channels, by type, name or pattern, as in ch_types=['A*', 'B*']"
            )
        recordings *= len(parts)
    elif len(wanted) not in (0, 1, len(recordings)):
        raise InputError(f"Give one of ch_types, or one for each of {len(recordings)} recordings")
    else:
        parts = wanted * (len(recordings) // len(wanted)) if wanted else parts
        names = parts if all(r is recordings[0] for r in recordings) and all(parts) else names
    for index, part in enumerate(parts):
        if part == "annotations":
            recordings[index] = from_annotations(recordings[index])
    picks = [
        _picks(r, "*" if r.is_stimulus else part or ",".join(_data_types(r.info)))
        for r, part in zip(recordings, parts, strict=True)
    ]
    every = np.concatenate(picks)
    if all(r is recordings[0] for r in recordings) and len(set(every)) < len(every):
        raise InputError(f"{recordings[0].origin}: the views {some(parts)} have channels in common")
    for index, (r, own) in enumerate(zip(recordings, picks, strict=True)):
        if set(r.info.get_channel_types(own)) == {"stim"}:
            recordings[index] = from_triggers(r, own)
    recordings += [from_array(view, recordings[0]) for view in stimuli]
    names = [*names, *(view.name for view in stimuli)]
    picks = [
        np.arange(len(r.info.ch_names)) if r.is_stimulus else picks[index]
        for index, r in enumerate(recordings)
    ]
    recordings = common_trials(recordings)
    first = recordings[0]
    values = [r.values[:, p].transpose(0, 2, 1) for r, p in zip(recordings, picks, strict=True)]
    good = ~np.any([np.isnan(trials).all(2) for trials in values], 0)
    if not good.all():
        notify(f"Left out {np.sum(~good)} of {good.size} samples, which lie in bad spans")
    trial, time = np.nonzero(good)
    times = first.times.round(9)
    ids = times[time]
    if first.kind != "raw":
        ids = (first.trials[trial].astype(str) + ":" + times.astype(str)[time]).astype(object)
    infos = [
        mne.pick_info(r.info, p, verbose="error") for r, p in zip(recordings, picks, strict=True)
    ]
    keys = {"id": ids}
    views = [
        View(trials[good], name, f"{r.origin} ({name})", info.ch_names, keys)
        for trials, name, r, info in zip(values, names, recordings, infos, strict=True)
    ]
    labels = first.conditions[trial] if len(set(first.conditions)) > 1 else None
    per_row: dict[str, Any] = {"labels": labels, "groups": _groups(first, block_seconds)[good]}
    data = pair_views(views, **per_row) if is_fit else gather(views, per_row, 0, to_fit=False)
    # A stretch ends with its trial, at a bad span, and where runs were joined.
    breaks = (np.diff(trial, prepend=0) != 0) | (np.diff(time, prepend=time[0] - 1) != 1)
    if first.kind == "raw":
        breaks |= np.isin(time, np.concatenate([r.marks(JOINS) for r in recordings]))
    data = replace(data, segments=breaks.cumsum(), rate=float(first.info["sfreq"]))
    for view, r in zip(views, recordings, strict=True):
        if not r.is_stimulus:
            _mention_rank(view)
    return RecordingViews(data, infos, good, recordings, _monitors(recordings, names, good))
