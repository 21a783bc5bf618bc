"""Paired views, and the checks that all data passes on its way in."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from nmca_lightning.data.streams import Stream, check_size, edit
from nmca_lightning.data.viewset import ViewSet, default_names
from nmca_lightning.errors import InputError
from nmca_lightning.notices import notify, some
from nmca_lightning.views.missing import rows_present
from nmca_lightning.views.pairing import match_rows
from nmca_lightning.views.tables import Table, find_shared_ids, index_keys
from nmca_lightning.views.view import UNNAMED, View


class PairedViews(list[View]):
    """A list of views that has passed the checks; ``data`` has its row ids, labels and groups."""

    def __init__(self, data: ViewSet) -> None:
        is_position = np.array_equal(data.row_ids, np.arange(len(data)))
        keys = {UNNAMED if is_position else "id": data.row_ids}
        super().__init__(
            View(values, name, name, channels, keys)
            for values, name, channels in zip(data.views, data.names, data.channels, strict=True)
        )
        self.data, self._as_checked = data, list(self)

    def is_unchanged(self) -> bool:
        return [id(view) for view in self] == [id(view) for view in self._as_checked]


def channel_names(view: Any) -> list[str] | None:
    """The channel names of a data frame or of a view that was read; None for a plain array."""
    if isinstance(view, View):
        return view.channels
    columns = getattr(view, "columns", None)
    return None if columns is None or isinstance(columns, pd.RangeIndex) else [*map(str, columns)]


def _real_array(values: Any, origin: str) -> Any:
    if hasattr(values, "toarray"):
        check_size(values.shape, origin)
        values = values.toarray()
    elif hasattr(values, "detach"):
        values = values.detach().cpu()
        if values.is_floating_point() and values.element_size() < 4:
            values = values.float()
        values = values.to_dense()
    elif np.ma.isMaskedArray(values):
        values = np.ma.filled(values.astype(np.result_type(values, np.float32)), np.nan)
    try:
        array = values if isinstance(values, Stream) else np.asarray(values)
        if array.dtype.kind not in "fiuc" and not isinstance(array, Stream):
            array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{origin} must hold only numbers: {error}") from error
    if array.dtype.kind == "c":
        raise InputError(
            f"{origin} holds complex numbers; give real and imaginary parts as channels"
        )
    if len(array.shape) < 2 or 0 in array.shape:
        raise InputError(f"{origin} has shape {array.shape}; a view is (rows, channels), not empty")
    return array


def _as_views(given: Sequence[Any], names: Sequence[str]) -> list[View]:
    tables = {
        number: Table(frame, channel_names(frame), names[number], indexed=True)
        for number, frame in enumerate(given)
        if isinstance(frame, pd.DataFrame)
    }
    find_shared_ids(list(tables.values()))
    views = []
    for number, (view, name) in enumerate(zip(given, names, strict=True)):
        if number in tables:
            view = tables[number].view(name, tables[number].other_columns())
        elif not isinstance(view, View):
            view = View(view, name, name, channel_names(view))
        views.append(replace(view, values=_real_array(view.values, view.origin)))
    return views


def check_view(view: ArrayLike, name: str) -> np.ndarray:
    """Return ``view`` as a (rows, *shape) array of finite real numbers."""
    (checked,) = _as_views([view], [name])
    rows_present(checked, allow_missing=False)
    return np.asarray(checked)


def _per_row(values: Any, name: str) -> View:
    if isinstance(values, View):
        return values
    array = np.asarray(values)
    if array.shape[1:] not in ((), (1,)) or not array.size or not array.ndim:
        raise InputError(f"{name} has shape {array.shape}; give one value for each row")
    keys = index_keys(values.index) if isinstance(values, pd.Series | pd.DataFrame) else {}
    return View(array.reshape(-1), name, name, keys=keys)


def _pick(values: np.ndarray, places: np.ndarray) -> np.ndarray:
    if places.min() < 0:
        values = np.append(values.astype(object), [None])
    return values[places]


def _names(views: Sequence[Any]) -> list[str]:
    defaults = zip(views, default_names(len(views)), strict=True)
    names = [view.name if isinstance(view, View) else default for view, default in defaults]
    # Outputs need a name for each view, and keep 'id' and 'shared' for their own columns.
    taken = [*names, "id", "shared"]
    return [f"{name}{n}" if taken.count(name) > 1 else name for n, name in enumerate(names)]


def _gather(
    given: Sequence[Any],
    names: Sequence[str],
    per_row: dict[str, Any],
    min_views: int,
    missing: Sequence[float],
    by_position: bool,
) -> ViewSet:
    """Join the views, and keep the rows that at least ``min_views`` of them hold."""
    views = _as_views(given, names)
    if len(missing):
        views = [replace(v, values=edit(v.values, np.arange(len(v)), missing)) for v in views]
    annotations = {name: _per_row(v, name) for name, v in per_row.items() if v is not None}
    row_ids, places = match_rows(views, list(annotations.values()), by_position)
    n_views = np.zeros(len(row_ids), int)
    for number, view in enumerate(views):
        present = rows_present(view)
        if min_views > 1 and not present.any():
            raise InputError(f"{view.origin} holds no values: all are missing")
        n_views += present if places is None else present[places[number]] & (places[number] >= 0)
    kept = np.flatnonzero(n_views >= min_views)
    if len(kept) < len(row_ids):
        # Fewer rows than this give no correlation.
        if len(kept) < (3 if min_views > 1 else 1):
            origins = ", ".join(view.origin for view in views)
            raise InputError(f"Only {len(kept)} rows have values in {min_views} of {origins}")
        lost = row_ids[n_views < min_views]
        cause = "fewer than two views" if min_views == 2 else "too few views"
        notify(f"Left out {len(lost)} of {len(row_ids)} rows, which have {cause}: {some(lost)}")
        places = (
            [kept] * (len(views) + len(annotations))
            if places is None
            else [p[kept] for p in places]
        )
    arrays = [view.values for view in views]
    columns = {name: annotation.values for name, annotation in annotations.items()}
    if places is not None:
        arrays = [edit(array, rows) for array, rows in zip(arrays, places, strict=False)]
        rest = zip(columns.items(), places[len(views) :], strict=True)
        columns = {name: _pick(values, rows) for (name, values), rows in rest}
    paired = np.flatnonzero(n_views[kept] >= 2)
    return ViewSet(
        views=arrays,
        names=list(names),
        channels=[view.channels for view in views],
        row_ids=row_ids[kept],
        paired=None if len(paired) == len(kept) else paired,
        **columns,
    )


def pair_views(
    views: Sequence[ArrayLike],
    names: Sequence[str] | None = None,
    labels: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    sources: ArrayLike | None = None,
    missing: Sequence[float] = (),
    by_position: bool = False,
    min_views: int = 2,
) -> ViewSet:
    """Check two or more views, and anything given per row, against each other.

    Rows with ids are joined by id. Gaps pass on as NaN, and a row of NaN is a missing view.

    Args:
        views: Arrays, tensors, sparse matrices, data frames, or what ``read_views`` returns.
        missing: Numbers that stand for a missing value.
        by_position: Pair rows in the order given, whatever their ids.
        min_views: Rows with fewer views are left out. Fitting needs two, predicting one.
    """
    if not isinstance(views, Sequence) or len(views) < 2 or any(view is None for view in views):
        raise InputError("Give a list of two or more views, each (rows, channels)")
    per_row = {"labels": labels, "groups": groups}
    if isinstance(views, PairedViews) and views.is_unchanged():
        data = views.data
        adds_nothing = all(v is None for v in (names, labels, groups, sources)) and not len(missing)
        if adds_nothing and (data.paired is None or min_views < 2):
            return data
        per_row = {name: getattr(data, name) if v is None else v for name, v in per_row.items()}
    truth = None if sources is None else check_view(sources, "sources")
    per_row["sources"] = None if truth is None else View(truth, "sources", "sources")
    names = _names(views) if names is None else names
    return _gather(views, names, per_row, min_views, missing, by_position)


def align_views(views: Sequence[ArrayLike | None], names: Sequence[str] | None = None) -> ViewSet:
    """Check and join views to be transformed: one is enough, and every row is kept.

    A view given as None stays None in ``views`` and ``channels``.
    """
    if not isinstance(views, Sequence) or all(view is None for view in views):
        raise InputError("Give a list of views, each (rows, channels) or None, and not all None")
    if isinstance(views, PairedViews) and views.is_unchanged():
        return views.data
    names = _names(views) if names is None or len(names) != len(views) else list(names)
    given = [number for number, view in enumerate(views) if view is not None]
    data = _gather([views[n] for n in given], [names[n] for n in given], {}, 0, (), False)

    def spread(values: list[Any]) -> list[Any]:
        return [values[given.index(n)] if n in given else None for n in range(len(views))]

    return replace(data, views=spread(data.views), names=names, channels=spread(data.channels))
