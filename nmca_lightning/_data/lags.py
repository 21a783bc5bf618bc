"""The user's time lags: putting them on views, and keeping them within the parts of a split."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nmca_lightning._data.viewset import ViewSet
from nmca_lightning._data.windows import Windows
from nmca_lightning._numerics.groups import codes
from nmca_lightning.errors import InputError

Lags = list[list[int] | str | None] | str | None

_NUMBER = r"\s*([-+]?\d+(?:\.\d+)?)\s*"
_SPAN = re.compile(rf"{_NUMBER}\.\.{_NUMBER}(s|ms)?\s*")
# The covariance of a wider view would take gigabytes.
_MOST_COLUMNS = 50_000
_FEWEST_ROWS = 3


def _span(text: str, name: str, rate: float | None) -> range | None:
    """The rows in "first..last", or None if it is not of that form."""
    if not (found := _SPAN.fullmatch(text)):
        return None
    first, last, unit = float(found[1]), float(found[2]), found[3]
    if unit is None:
        return range(int(first), int(last) + 1) if first % 1 == last % 1 == 0 else None
    if rate is None:
        raise InputError(f"{name} has no sampling rate, so give its lags in rows, not as {text!r}")
    scale = rate / (1000 if unit == "ms" else 1)
    return range(round(first * scale), round(last * scale) + 1)


def _in_rows(given: Any, view: Any, name: str, rate: float | None) -> list[int]:
    lags: Any = _span(given, name, rate) if isinstance(given, str) else given
    is_list = isinstance(lags, range | list | tuple) or np.ndim(lags) == 1
    if is_list and len(lags) * view.shape[1] > _MOST_COLUMNS:
        raise InputError(
            f"{len(lags):,} lags of {name} make over {_MOST_COLUMNS:,} columns; resample it first"
        )
    if not is_list or not len(lags) or not all(hasattr(lag, "__index__") for lag in lags):
        raise InputError(
            f"The lags of {name} must be None, whole numbers such as range(25), or a rising span "
            f"such as '0..24' or '-0.1..0.4s', not {given!r}"
        )
    if len(view.shape) != 2:
        raise InputError(f"{name} has shape {view.shape}, but lags need (rows, channels)")
    return sorted({int(lag) for lag in lags})


def _segments(data: ViewSet) -> np.ndarray:
    """(rows,) rising codes of the stretches between changes of group and gaps in rising ids."""
    if data.segments is not None:
        return data.segments
    breaks = np.zeros(len(data) - 1, bool)
    if data.groups is not None:
        breaks |= np.diff(codes(data.groups)) != 0
    if len(breaks) and data.row_ids.dtype.kind in "iuf":
        steps = np.diff(data.row_ids.astype(float))
        breaks |= (steps > 1.5 * np.median(steps)) & (steps > 0).all()
    return np.concatenate([[0], breaks.cumsum()])


def without_lags(data: ViewSet) -> ViewSet:
    if not data.lags:
        return data
    return replace(data, views=[v.series if isinstance(v, Windows) else v for v in data.views])


def with_lags(data: ViewSet, lags: Any, rate: float | None = None) -> ViewSet:
    """``data`` with ``Windows`` in place of each view that has lags.

    Args:
        lags: An entry for each view, or one range or span for all.
        rate: The sampling rate at which they were fitted, if that is known.
    """
    if lags is None or (isinstance(lags, list) and not lags):
        return data
    if rate and data.rate and abs(rate / data.rate - 1) > 1e-4:
        raise InputError(f"The lags were fitted at {rate:g} Hz, not {data.rate:g} Hz; resample")
    each = [lags] * len(data.views) if isinstance(lags, str | range) else lags
    if not isinstance(each, Sequence) or len(each) != len(data.views):
        raise InputError(
            f"lags needs an entry for each of the {len(data.views)} views, as in "
            f"[None, range(25)], not {lags!r}"
        )
    data, segments = without_lags(data), _segments(data)
    views = [
        view
        if own is None or view is None
        else Windows(view, _in_rows(own, view, name, data.rate), segments)
        for view, own, name in zip(data.views, each, data.names, strict=True)
    ]
    return replace(data, views=views, segments=segments)


def at_one_lag(data: ViewSet) -> ViewSet:
    """With each window cut to its first lag, which shows every sample of a series once."""
    first = [None if own is None else own[:1] for own in data.lags]
    return with_lags(data, first)


def whole_rows(data: ViewSet, index: np.ndarray) -> np.ndarray:
    """Those of the rows ``index`` whose lags all stay within their segment.

    The others are not fitted or tested: their padding would be a pattern that the views share.
    """
    for view, name in zip(data.views, data.names, strict=True):
        if isinstance(view, Windows) and not len(index := index[view.is_whole(index)]):
            raise InputError(
                f"No row of {name} has all its lags, {view.lags[0]} to {view.lags[-1]} rows, "
                "within one trial or group. Use fewer, and keep each group's rows in time order"
            )
    return index


def apart_from(data: ViewSet, index: np.ndarray, held: np.ndarray) -> np.ndarray:
    """Those of the rows ``index`` that read no sample which a ``held`` row reads."""
    if not data.lags or not len(held):
        return index
    every = [0, *(lag for own in data.lags for lag in own or ())]
    held, segments = np.sort(held), _segments(data)
    after = np.searchsorted(held, index)
    nearest = held[np.stack([after - 1, after]).clip(0, len(held) - 1)]
    overlaps = (np.abs(nearest - index) <= np.ptp(every)) & (segments[nearest] == segments[index])
    if len(kept := index[~overlaps.any(axis=0)]) < min(len(index), _FEWEST_ROWS):
        raise InputError(
            f"Lags over {np.ptp(every) + 1} rows leave only {len(kept)} of {len(index)} "
            "rows clear of those held out. Hold out unbroken stretches, or use fewer lags"
        )
    return kept
