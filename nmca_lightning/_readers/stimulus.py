"""A stimulus beside a recording, in the form of one: from an array, or from trigger channels."""

from dataclasses import replace

import numpy as np

from nmca_lightning._notices import some
from nmca_lightning._readers.recording import Recording
from nmca_lightning.errors import InputError
from nmca_lightning.views.view import View

# A trigger channel with more distinct values than this is an analogue signal.
_MOST_CODES = 64
# How MNE, EEGLAB and BrainVision mark a break in time, which may have no length.
JOINS = ("bad", "edge", "boundary", "new segment")


def _beside(recording: Recording, values: np.ndarray, names: list[str], origin: str) -> Recording:
    import mne

    info = mne.create_info(names, recording.info["sfreq"], "misc", verbose="error")
    info.set_meas_date(recording.info["meas_date"])
    return replace(recording, origin=origin, info=info, values=values, is_stimulus=True)


def from_array(view: View, recording: Recording) -> Recording:
    """From (times,) or (times, features) beside continuous data, and otherwise from
    (trials, times) or (trials, features, times)."""
    given, (n_trials, _, n_times) = np.asarray(view, float), recording.values.shape
    if recording.kind == "raw":
        values, wanted = given.T[None], f"({n_times},) or ({n_times}, features)"
    else:
        values = given[:, None] if given.ndim == 2 else given
        wanted = f"({n_trials}, {n_times}) or ({n_trials}, features, {n_times})"
    if values.ndim != 3 or values.shape[::2] != (n_trials, n_times):
        raise InputError(
            f"{view.origin} has shape {given.shape}, but a stimulus beside {recording.origin} must "
            f"be {wanted}, at {recording.info['sfreq']:g} Hz"
        )
    names = view.channels if recording.kind == "raw" else None
    names = names or [f"feature {n + 1}" for n in range(values.shape[1])]
    return _beside(recording, values, names, view.origin)


def from_triggers(recording: Recording, picks: np.ndarray) -> Recording:
    """An indicator for each event code in these channels, since a code is a name and no amount.
    An analogue channel stays as it is."""
    columns = {}
    for pick in picks:
        name, values = recording.info.ch_names[pick], recording.values[:, pick]
        levels = np.unique(values[~np.isnan(values)])
        if len(levels) > _MOST_CODES or (levels % 1).any():
            columns[name] = values
        elif len(levels) > 1:
            # Adding the values' zeros keeps the NaN of bad spans.
            columns |= {f"{name}={c:.0f}": (values == c) + 0 * values for c in levels[levels != 0]}
    if not columns:
        names = some([recording.info.ch_names[pick] for pick in picks])
        raise InputError(f"{recording.origin} has no event in the stimulus channels {names}")
    return _beside(recording, np.stack([*columns.values()], axis=1), [*columns], recording.origin)


def from_annotations(recording: Recording) -> Recording:
    """An indicator for each description, over its spans or at its onsets. Bad spans are none."""
    if recording.kind != "raw":
        raise InputError(
            f"Annotations can be a view only of a Raw, which {recording.origin} is not"
        )
    raw, columns = recording.source, dict[str, np.ndarray]()
    notes = raw.annotations
    starts = raw.time_as_index(notes.onset - raw.first_time, use_rounding=True)
    lengths = (notes.duration * raw.info["sfreq"]).round().clip(1).astype(int)
    for name, start, length in zip(notes.description, starts, lengths, strict=True):
        if not name.lower().startswith(JOINS):
            columns.setdefault(str(name), np.zeros(raw.n_times))[start : start + length] = 1
    if not columns:
        raise InputError(f"{recording.origin} has no annotations of events")
    names = sorted(columns)
    return _beside(recording, np.stack([columns[n] for n in names])[None], names, recording.origin)
