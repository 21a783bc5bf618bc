"""Channels that are copies of another view's, and so would pass for a perfect finding."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np

from nmca_lightning._data.streams import edit, sample_rows
from nmca_lightning._notices import notify, some
from nmca_lightning.views.view import View

_SAMPLE_ROWS = 500
# Copies differ by rounding, which in a text file is about a millionth of the spread.
_TOLERANCE = 1e-4
# Chance must give a match with a probability under exp(-this), over all pairs of channels.
_SURPRISE = 12


def _unit_columns(values: np.ndarray) -> np.ndarray:
    """(rows, channels) centred and of length 1, with 0 for gaps and constant channels."""
    known = ~np.isnan(values)
    means = values.mean(0) if known.all() else np.nansum(values, 0) / known.sum(0).clip(1)
    centred = values - means
    centred[~known] = 0
    return centred / np.linalg.norm(centred, axis=0).clip(1e-300)


def _alike(ours: np.ndarray, theirs: np.ndarray) -> Iterator[tuple[int, int]]:
    """Pairs of columns that may be equal up to units: those alike along a random direction."""
    complete = ~(np.isnan(ours).any(1) | np.isnan(theirs).any(1))
    rows = complete if complete.sum() >= 20 else slice(None)
    direction = np.random.default_rng(0).normal(size=len(ours))[rows]
    left, right = (np.abs(direction @ _unit_columns(values[rows])) for values in (ours, theirs))
    order = np.argsort(right)
    starts, stops = np.searchsorted(right[order], [left - _TOLERANCE, left + _TOLERANCE])
    # Sparse counts are often alike, and a handful of values could never rule out chance.
    is_dense = np.count_nonzero(ours, axis=0) > 4
    for column in np.flatnonzero((stops > starts) & (left > 0) & is_dense).tolist():
        yield from ((column, other) for other in order[starts[column] : stops[column]][:8].tolist())


def _is_copy(ours: np.ndarray, theirs: np.ndarray, n_pairs: int) -> bool:
    """Whether two (rows,) columns are one variable, with too much variety to agree by chance."""
    both = np.column_stack([ours, theirs])
    both = both[~np.isnan(both).any(1)]
    _, firsts, counts = np.unique(both[:, 0], return_index=True, return_counts=True)
    if -(counts * np.log(counts / len(both))).sum() < _SURPRISE + math.log(n_pairs):
        return False
    # One huge artefact makes any two channels correlate, but does not put the rest in order.
    correlation = _unit_columns(both).prod(1).sum()
    steps = np.diff(both[firsts, 1]) * correlation
    return abs(correlation) > 1 - _TOLERANCE**2 and np.mean(steps >= 0) > 0.95


def _copies(one: View, other: View, rows: np.ndarray) -> list[tuple[int, int]]:
    ours, theirs = (np.asarray(view.values[rows], float) for view in (one, other))
    pairs = dict.fromkeys(_alike(ours, theirs), ours.shape[1] * theirs.shape[1])
    if one.channels and other.channels:
        places = {name: column for column, name in enumerate(other.channels)}
        named = [(c, places[name]) for c, name in enumerate(one.channels) if name in places]
        left, right = np.array(named, int).reshape(-1, 2).T
        agree = (ours[:, left] == theirs[:, right]).sum(0)
        differ = (np.abs(ours[:, left] - theirs[:, right]) > 0).sum(0)
        pairs |= {named[n]: len(named) for n in np.flatnonzero((agree > 0) & (differ == 0))}
    return [
        (a, b) for (a, b), n_pairs in pairs.items() if _is_copy(ours[:, a], theirs[:, b], n_pairs)
    ]


def blank_repeats(views: Sequence[View]) -> tuple[list[np.ndarray], list[str]]:
    """The values of paired views, with 0 in each channel that repeats another view's, and
    a caveat if views are copies throughout. A view that would have no channel left is kept whole.

    Models give a constant channel no weight, then or later. Unlike dropping the channel, that
    leaves each view's shape independent of the other views.
    """
    tables = [view for view in views if len(view.shape) == 2]
    repeated: dict[View, set[int]] = {view: set() for view in views}
    for one, other in combinations(tables, 2):
        rows = min((sample_rows(view.values, _SAMPLE_ROWS) for view in (one, other)), key=len)
        for ours, theirs in _copies(one, other, rows):
            repeated[one].add(ours)
            repeated[other].add(theirs)
    arrays, copies = [], []
    for view in views:
        columns = sorted(repeated[view])
        if len(columns) == view.shape[1]:
            copies.append(view.origin)
        elif columns:
            notify(
                f"{view.origin}: left out {some([view.channel(c) for c in columns], 20)}, now "
                "0, as a repeat of another view's column. To use it, keep it in one view only"
            )
            view = replace(view, values=edit(view.values, np.arange(len(view)), blank=columns))
        arrays.append(view.values)
    if len(copies) < 2:
        return arrays, []
    caveat = f"{' and '.join(copies)} hold the same columns, so their agreement is no finding."
    notify(caveat)
    return arrays, [caveat]
