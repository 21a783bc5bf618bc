"""Paired views, and the checks that all data passes on its way in."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from nmca_lightning._data.streams import Stream, edit, from_sparse
from nmca_lightning._data.viewset import ViewSet, default_names
from nmca_lightning._notices import notify, some
from nmca_lightning.errors import InputError
from nmca_lightning.views.annotated import as_view, is_annotated, unpack
from nmca_lightning.views.covariates import covariate_columns
from nmca_lightning.views.frames import Names, as_frame, spread_lists, widen
from nmca_lightning.views.missing import likely_code, rows_present
from nmca_lightning.views.names import names_subjects
from nmca_lightning.views.orientation import asked_flips, flips_by_names, turn
from nmca_lightning.views.pairing import match_rows
from nmca_lightning.views.repeats import blank_repeats
from nmca_lightning.views.shared_ids import find_shared_ids
from nmca_lightning.views.tables import Table, index_keys
from nmca_lightning.views.view import UNNAMED, View

# With fewer groups than this, none can be spared to validate and to test.
_MIN_GROUPS = 5
_COVARIATE = "covariate "
_OPTION = re.compile("by_position|id_column|samples_in|(?<=set )missing")


class PairedViews(list[View]):
    """A list of views that has passed the checks; ``data`` has its row ids, labels and groups."""

    def __init__(self, data: ViewSet) -> None:
        is_position = np.array_equal(data.row_ids, np.arange(len(data)))
        keys = {UNNAMED if is_position else "id": data.row_ids}
        super().__init__(
            View(values, name, name, channels, keys, home=data.homes.get(name))
            for values, name, channels in zip(data.views, data.names, data.channels, strict=True)
        )
        self.data, self._as_checked = data, list(self)

    def is_unchanged(self) -> bool:
        return [id(view) for view in self] == [id(view) for view in self._as_checked]


def with_times(data: ViewSet, views: Any) -> ViewSet:
    """``data`` with the segments and sampling rate of the ``views`` that it was gathered from."""
    if not isinstance(views, PairedViews) or len(views.data) != len(data):
        return data
    return replace(data, segments=views.data.segments, rate=views.data.rate)


def is_mne(given: Any) -> bool:
    return hasattr(given, "ch_names") and hasattr(given, "info")


def _real_array(values: Any, origin: str) -> Any:
    if is_mne(values):
        raise InputError(f"{origin} is a recording; give MNEViews(recordings).data as the views")
    if hasattr(values, "toarray"):
        values = from_sparse(values, origin)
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
        items = values if np.iterable(values) else ()
        if len(shapes := [*dict.fromkeys(np.array(own, object).shape for own in items)]) > 1:
            raise InputError(
                f"{origin} holds trials or rows of unequal shape: {some(shapes, 3)}. Join trials "
                "end to end as (samples, channels), and give each sample's trial as groups"
            ) from error
        raise InputError(f"{origin} must hold only numbers: {error}") from error
    if array.dtype.kind == "c":
        raise InputError(
            f"{origin} holds complex numbers; give real and imaginary parts as channels"
        )
    if len(array.shape) == 1:
        array = np.asarray(array)[:, None]
    if len(array.shape) < 2 or 0 in array.shape:
        raise InputError(f"{origin} has shape {array.shape}; a view is (rows, channels), not empty")
    return array


def _table(frame: pd.DataFrame, name: str, id_columns: Sequence[str], known: Names) -> Table:
    if any(level in id_columns for level in frame.index.names):
        frame = frame.reset_index()
    titles = None if isinstance(frame.columns, pd.RangeIndex) else [*map(str, frame.columns)]
    frame, titles = widen(*spread_lists(frame, titles, name), name)
    chosen = [titles.index(title) for title in id_columns if titles and title in titles]
    return Table(frame, titles, name, chosen, indexed=True, channels=known or ())


def as_views(
    given: Sequence[Any],
    names: Sequence[str],
    id_columns: Sequence[str] = (),
    by_position: bool = False,
    channels: Sequence[Names] | None = None,
) -> list[View]:
    tables = {
        number: _table(frame, names[number], id_columns, channels[number] if channels else None)
        for number, view in enumerate(given)
        if (frame := as_frame(view)) is not None
    }
    if unknown := [c for c in id_columns if not any(table.has(c) for table in tables.values())]:
        raise InputError(f"The id_column {some(unknown)} is in no data frame")
    find_shared_ids(list(tables.values()), by_position)
    views = []
    for number, (view, name) in enumerate(zip(given, names, strict=True)):
        if number in tables:
            view = tables[number].view(name, tables[number].other_columns())
        elif is_annotated(view):
            view = as_view(view, name)
        elif not isinstance(view, View):
            view = View(view, name, name)
        views.append(replace(view, values=_real_array(view.values, view.origin)))
    return views


@contextmanager
def saying_where_options_go() -> Iterator[None]:
    """Estimators and DataModules take views, and have none of the options that errors name."""
    try:
        yield
    except InputError as error:
        if not (named := _OPTION.search(str(error))):
            raise
        raise InputError(
            f"{error}. In Python, pass nmca_lightning.views.pair_views(views, {named[0]}=...) in "
            "place of the views"
        ) from None


def check_view(view: ArrayLike, name: str) -> np.ndarray:
    """Return ``view`` as a (rows, *shape) array of finite real numbers."""
    (checked,) = as_views([view], [name])
    rows_present(checked, allow_missing=False)
    return np.asarray(checked)


def per_row_view(values: Any, name: str) -> View:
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


def view_names(views: Sequence[Any]) -> list[str]:
    defaults = zip(views, default_names(len(views)), strict=True)
    names = [view.name if isinstance(view, View) else default for view, default in defaults]
    # Outputs need a name for each view, and keep 'id' and 'shared' for their own columns.
    taken = [*names, "id", "shared"]
    return [f"{name}{n}" if taken.count(name) > 1 else name for n, name in enumerate(names)]


def _repeating_ids(views: Sequence[View], places: list[np.ndarray] | None) -> np.ndarray | None:
    """(rows,) the likeliest id column that repeats, such as the subject; None if there is none."""
    titles = [title for view in views for title in view.groups]
    for title in sorted(dict.fromkeys(titles), key=lambda title: not names_subjects(title)):
        columns = [
            pd.Series(v.groups[title] if places is None else _pick(v.groups[title], places[n]))
            for n, v in enumerate(views)
            if title in v.groups
        ]
        if all(column.dropna().is_unique for column in columns):
            continue
        groups = reduce(pd.Series.combine_first, columns)
        if (count := groups.nunique()) >= _MIN_GROUPS:
            notify(
                f"{title!r} repeats, so its {count} values are groups, whose rows are held out "
                "together; set groups if not"
            )
            # Rows without this id are unrelated to each other.
            alone = np.flatnonzero(groups.isna() | (groups == ""))
            values = groups.to_numpy(object if len(alone) else None, copy=True)
            values[alone] = [f"row {row}" for row in alone]
            return values.astype(str) if len(alone) else values
    return None


def gather(
    views: Sequence[View],
    per_row: dict[str, Any],
    min_views: int,
    missing: Sequence[float] | None = None,
    by_position: bool = False,
    names: Sequence[str] | None = None,
    to_fit: bool = True,
    covariates: Mapping[str, View] | None = None,
) -> ViewSet:
    """Join the views, and keep the rows that at least ``min_views`` of them hold.

    Args:
        per_row: The labels, groups and sources, by name.
        missing: Numbers that stand for a gap. If empty, no number is suspected of doing so.
        to_fit: Find groups, and blank channels that repeat, which matters only to a fit.
    """
    names = view_names(views) if names is None else names
    views = [replace(view, values=_real_array(view.values, view.origin)) for view in views]
    for number, view in enumerate(views):
        if codes := [*view.codes, *(() if missing is None else missing)]:
            views[number] = replace(view, values=edit(view.values, np.arange(len(view)), codes))
    annotations = {name: per_row_view(v, name) for name, v in per_row.items() if v is not None}
    annotations |= {f"{_COVARIATE}{name}": own for name, own in (covariates or {}).items()}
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
    adjusted = {}
    for name, own in (covariates or {}).items():
        column = columns.pop(f"{_COVARIATE}{name}")
        if own.values.dtype.kind in "biuf":
            column = column.astype(float)
            column[np.isin(column, () if missing is None else missing)] = np.nan
        adjusted[name] = column
    caveats: list[str] = []
    if to_fit:
        arrays, caveats = blank_repeats(
            [replace(v, values=a) for v, a in zip(views, arrays, strict=True)]
        )
        if "groups" not in columns:
            columns["groups"] = _repeating_ids(views, places)
    is_trusted = missing is not None and not len(missing)
    paired = np.flatnonzero(n_views[kept] >= 2)
    return ViewSet(
        views=arrays,
        names=list(names),
        channels=[view.channels for view in views],
        row_ids=row_ids[kept],
        paired=None if len(paired) == len(kept) else paired,
        covariates=adjusted,
        joined=places is not None,
        homes={name: view.home for name, view in zip(names, views, strict=True) if view.home},
        caveats=tuple(caveats),
        objection=None if is_trusted else next(filter(None, map(likely_code, views)), None),
        **columns,
    )


def _carried(data: ViewSet) -> dict[str, View]:
    return {name: View(values, name, name) for name, values in data.covariates.items()}


def pair_views(
    views: Sequence[ArrayLike] | ViewSet,
    names: Sequence[str] | None = None,
    labels: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    sources: ArrayLike | None = None,
    missing: float | Sequence[float] | None = None,
    by_position: bool = False,
    min_views: int = 2,
    id_column: str | Sequence[str] = (),
    samples_in: str | Sequence[str] = "auto",
    covariates: Any = None,
) -> ViewSet:
    """Check two or more views, and anything given per row, against each other.

    Rows with ids are joined by id. Gaps pass on as NaN, and a row of NaN is a missing view.

    Args:
        views: Arrays, tensors, sparse matrices, data frames, AnnData objects, a MuData, or
            what ``read_views`` returns. Their ``obs`` columns can be named as labels, groups and
            covariates.
        missing: Numbers that stand for a missing value; ``[]`` says that none does.
        by_position: Pair rows in the order given, whatever their ids.
        min_views: Rows with fewer views are left out. Fitting needs two, predicting one.
        id_column: The columns of the data frames that identify rows; found unaided by default.
        samples_in: ``"rows"`` or ``"columns"``, for all views or for each. ``"auto"`` goes by the
            names in data frames, and never turns an array.
        covariates: A data frame or array of what every model is to remove, such as age and site.
    """
    given: Any = PairedViews(views) if isinstance(views, ViewSet) else views
    given, labels, groups, covariates = unpack(given, labels, groups, covariates)
    if not isinstance(given, Sequence) or len(given) < 2 or any(view is None for view in given):
        raise InputError("Give a list of two or more views, each (rows, channels)")
    codes = None if missing is None else np.ravel(missing).tolist()
    if any(isinstance(code, str) for code in codes or ()):
        raise InputError(f"missing must be numbers, not {missing!r}; replace text by NaN first")
    per_row: dict[str, Any] = {"labels": labels, "groups": groups}
    caveats: list[str] = []
    if isinstance(given, PairedViews) and given.is_unchanged():
        data = given.data
        if codes is None and data.objection:
            raise InputError(data.objection)
        adds_nothing = all(v is None for v in (names, labels, groups, sources, missing, covariates))
        if adds_nothing and samples_in == "auto" and (data.paired is None or min_views < 2):
            return data
        per_row = {name: getattr(data, name) if v is None else v for name, v in per_row.items()}
        codes, caveats = codes or [], list(data.caveats)
        covariates = _carried(data) if covariates is None else covariates
    truth = None if sources is None else check_view(sources, "sources")
    per_row["sources"] = None if truth is None else View(truth, "sources", "sources")
    names = view_names(given) if names is None else names
    with saying_where_options_go():
        id_columns = [id_column] if isinstance(id_column, str) else id_column
        found = as_views(given, names, id_columns, by_position)
        if flips := asked_flips(samples_in, len(found)):
            found, _ = turn(found, flips, asked=True)
        elif not by_position and all(view.column_ids is not None for view in found):
            found, caveats = turn(found, flips_by_names(found) or [False] * len(found), False)
        columns = None if covariates is None else covariate_columns(covariates)
        data = gather(found, per_row, min_views, codes, by_position, names, covariates=columns)
        if data.objection:
            raise InputError(data.objection)
    return replace(with_times(data, given), caveats=tuple(dict.fromkeys([*caveats, *data.caveats])))
