"""Which row of each view belongs to which sample."""

import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from itertools import combinations, permutations, product
from typing import Any

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from nmca_lightning._notices import notify, some
from nmca_lightning.errors import InputError
from nmca_lightning.views.names import names_subjects
from nmca_lightning.views.view import CHOSEN, UNNAMED, View

_DATE = re.compile(r"\d{4}[-/.]\d\d?[-/.]\d|\d\d?[-/. ]\w{1,9}[-/. ]\d{4}")
# Cell Ranger ends a library's barcodes in -1, which R turns into .1 and other tools drop.
_BARCODE = re.compile(r"[ACGT]{8,}([-.]1)?")
OR_POSITION = "or, for rows already in the same order, set by_position"


def check_row_counts(counts: Sequence[int], names: Sequence[str]) -> None:
    if len(set(counts)) > 1:
        sizes = ", ".join(f"{name} has {count}" for name, count in zip(names, counts, strict=True))
        raise InputError(
            f"Views must have the same number of rows, one a sample, or ids to join by: {sizes}"
        )


def _as_text(ids: np.ndarray) -> pd.Index:
    return pd.Index(ids).astype(str)


def comparable(ids: np.ndarray) -> pd.Index:
    """Ids as text, less what saving a file can change: case, leading zeros, last digits."""
    if ids.dtype.kind == "f":
        return pd.Index([f"{value:.13g}" for value in ids.tolist()])
    text = _as_text(ids).str.casefold()
    return text.where(~text.str.isdecimal(), text.str.lstrip("0").str.rjust(1, "0"))


def _as_dates(ids: np.ndarray) -> pd.Index | None:
    """The ids as dates, if they can be read as such in just one way."""
    if ids.dtype.kind != "O" or not _DATE.match(ids[0]):
        return None
    readings = []
    with warnings.catch_warnings(action="ignore"):
        day_first = (False,) if ids[0][:4].isdigit() else (False, True)
        for form in {guess_datetime_format(ids[0], first) for first in day_first} - {None}:
            readings.append(pd.to_datetime(ids, format=form, errors="coerce", utc=True))
    whole = [dates for dates in readings if not dates.hasnans and dates.is_unique]
    return whole[0] if len(whole) == 1 else None


def _spellings(columns: list[np.ndarray]) -> Iterator[list[pd.Index]]:
    """Ways to write all the ids alike, the most forgiving first."""
    if all(ids.dtype.kind == "i" for ids in columns):
        yield [pd.Index(ids) for ids in columns]
        return
    dates = [index for ids in columns if (index := _as_dates(ids)) is not None]
    if len(dates) == len(columns):
        yield dates
    if all(_BARCODE.fullmatch(str(own)) for ids in columns for own in ids):
        yield [_as_text(ids).str.rstrip("-.1") for ids in columns]
    yield [comparable(ids) for ids in columns]
    yield [_as_text(ids) for ids in columns]


def overlap(ours: np.ndarray | None, theirs: np.ndarray | None) -> float:
    """The share of the smaller set of ids that the other has too; an estimate for large sets."""
    if ours is None or theirs is None:
        return 0.0
    ours, theirs = sorted((ours, theirs), key=len)
    sample = pd.unique(ours[:: -(-len(ours) // 1000)])
    # Ids are mostly spelled alike, and respelling them all is slow.
    found = pd.Index(theirs, theirs.dtype).isin(sample)
    if (share := len(pd.unique(theirs[found])) / len(sample)) > 0.5:
        return share
    one, other = (ids.unique() for ids in next(_spellings([ours, theirs])))
    return np.sum(one.get_indexer(other) >= 0) / min(len(one), len(other))


def find_rows(ids: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """(wanted,) the row of each among ``ids``, however a join lets it be spelled; -1 if absent."""
    if np.array_equal(_as_text(ids), _as_text(wanted)):
        return np.arange(len(ids))
    for ours, theirs in _spellings([ids, wanted]):
        if ours.is_unique:
            return ours.get_indexer(theirs)
    raise InputError(f"Rows whose ids repeat ({some(ids, 2)}) cannot be matched in another order")


def _affixes(ours: np.ndarray, theirs: np.ndarray) -> str:
    """A clause on the prefix or suffix by which two sets of ids differ, if that is all."""
    for bare, dressed in permutations([_as_text(ours), _as_text(theirs)]):
        splits = (text.partition(own) for own in bare[:20] for text in dressed if own in text)
        before, _, after = next(splits, ("", "", ""))
        ends = [
            f"the {end} {text!r}" for end, text in (("prefix", before), ("suffix", after)) if text
        ]
        if ends and (before + bare + after).isin(dressed).sum() > min(len(ours), len(theirs)) / 2:
            return f", but for {' and '.join(ends)}"
    return ""


def _sample_numbers(ids: dict[View, np.ndarray]) -> list[np.ndarray]:
    """For each view, the (rows,) sample of each row. Samples count from 0 as they first appear."""
    for view, values in ids.items():
        _check_filled(view, values)
    ends = np.cumsum([len(values) for values in ids.values()])
    for first, *others in _spellings(list(ids.values())):
        numbers = np.split(first.append(others).factorize()[0], ends[:-1])
        if all(np.bincount(own).max() == 1 for own in numbers):
            return numbers
    for view, values in ids.items():
        _check_distinct(view, values)
    return numbers


def named_keys(view: Any) -> list[str]:
    """The keys of a view or table, less unnamed row numbers."""
    return [name for name in view.keys if name != UNNAMED]


def counts_rows(ids: np.ndarray) -> bool:
    return ids.dtype.kind == "i" and ids[0] in (0, 1) and bool(np.all(np.diff(ids) == 1))


def _joined(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    return (one.astype(str) + " " + other.astype(str)).astype(object)


def _agree(views: Sequence[View], keys: Iterable[str]) -> bool:
    """Whether any two views that have one of the keys agree on it, as far as both go."""
    for key, (one, other) in product(keys, combinations(views, 2)):
        if key in one.keys and key in other.keys and one.keys is not other.keys:
            ours, theirs = one.keys[key][: len(other)], other.keys[key][: len(one)]
            if not np.array_equal(*next(_spellings([ours, theirs]))):
                return False
    return True


def _named_ids(views: Sequence[View]) -> dict[View, np.ndarray]:
    """Each view's ids: the fewest key columns that tell its rows apart, common ones if any."""
    named = [view for view in views if named_keys(view)]
    if not named:
        return {}
    common = [key for key in named_keys(named[0]) if all(key in view.keys for view in named)]

    def fewest(keys: list[str]) -> tuple[dict[View, np.ndarray], bool]:
        for n_keys in range(1, (len(keys) or max(len(view.keys) for view in named)) + 1):
            ids = {
                view: reduce(_joined, [view.keys[k] for k in (keys or named_keys(view))[:n_keys]])
                for view in named
            }
            if all(pd.Index(values).is_unique for values in ids.values()):
                return ids, True
        return ids, False

    if len(common) == 1 == max(len(named_keys(view)) for view in named):
        return {view: view.keys[common[0]] for view in named}
    # Ids that count the rows of every view say no more than position, so other ids outrank them.
    telling = [key for key in common if not all(counts_rows(view.keys[key]) for view in named)]
    if telling != common and not _agree(named, telling):
        common = telling
    ids, is_unique = fewest(common)
    if common and not is_unique:
        # The views may share 'visit', and each have its own name for the sample's id.
        own, is_unique = fewest([])
        first, *others = own.values()
        if is_unique and all(overlap(first, values) > 0.5 for values in others):
            return own
    return ids


def _with_row_numbers(views: Sequence[View], ids: dict[View, np.ndarray]) -> dict[View, np.ndarray]:
    """Add unnamed row numbers as ids, where they say more than a row's position does."""
    numbered = [v for v in views if UNNAMED in v.keys and (v not in ids or len(ids) == 1)]
    telling = [v for v in numbered if v not in ids and not counts_rows(v.keys[UNNAMED])]
    if not telling:
        return ids
    if ids and len(numbered) < len(views):
        return ids | {view: view.keys[UNNAMED] for view in telling}
    for view in numbered:
        if counts_rows(view.keys[UNNAMED]) and len(view) == len(telling[0]):
            raise InputError(
                f"{telling[0].origin} has unnamed row numbers {some(telling[0].keys[UNNAMED], 3)}, "
                f"but {view.origin} counts its rows in order. Name that column or index 'id' in "
                f"both to join by it, {OR_POSITION}"
            )
    return {view: view.keys[UNNAMED] for view in numbered}


def _check_filled(view: View, ids: np.ndarray) -> None:
    empty = pd.isna(ids) | (ids == "")
    if empty.any():
        raise InputError(f"{view.origin} has no id in data row {np.argmax(empty) + 1}; add it")


def _check_distinct(view: View, ids: np.ndarray) -> None:
    repeated = pd.unique(ids[pd.Index(ids).duplicated()])
    if len(repeated):
        raise InputError(
            f"{view.origin} has duplicate ids ({some(repeated)}). Remove the repeats, name the "
            f"columns that identify a row as id_column, {OR_POSITION}"
        )


def _same_order(ids: dict[View, np.ndarray]) -> bool:
    """Whether the ids agree row for row, in a way that vouches for the pairing."""
    (view, first), *_ = ids.items()
    if all(other.keys is view.keys for other in ids):
        return True
    if all(counts_rows(values) and len(values) == len(first) for values in ids.values()):
        if len({values[0] for values in ids.values()}) == 1 or not all(map(named_keys, ids)):
            return True
        if not all(key.startswith(CHOSEN) for other in ids for key in named_keys(other)):
            raise InputError(
                f"The ids of {' and '.join(other.origin for other in ids)} count the rows, some "
                f"from 0 and some from 1. Name the id_column to join by it, {OR_POSITION}"
            )
    if not all(np.array_equal(first, values) for values in ids.values()):
        return False
    n_distinct = len(pd.unique(first))
    # A few repeats are a fault, unless they are subjects; many are trials, with rows in order.
    if named_keys(view) and n_distinct > len(first) / 2:
        _check_filled(view, first)
        if not names_subjects(named_keys(view)[0]):
            _check_distinct(view, first)
    return n_distinct == len(first) or _agree([*ids], {k for v in ids for k in named_keys(v)})


def _join(ids: dict[View, np.ndarray], n_views: int) -> tuple[np.ndarray, list[np.ndarray]]:
    numbers = _sample_numbers(ids)
    shown = list(ids.values())[:n_views]
    if len({values.dtype.kind == "O" for values in shown}) > 1:
        shown = [_as_text(values).to_numpy(object) for values in shown]
    every = np.concatenate(numbers[:n_views])
    is_new = np.diff(np.maximum.accumulate(every), prepend=-1) > 0
    row_ids = np.concatenate(shown)[is_new]
    places = np.full((len(ids), max(own.max() for own in numbers) + 1), -1)
    for rows, own in zip(places, numbers, strict=True):
        rows[own] = np.arange(len(own))
    # Samples that only an annotation has are numbered last.
    places = places[:, : len(row_ids)]
    found = places >= 0
    for number, (view, values) in enumerate(ids.items()):
        others = np.delete(found[:n_views], number, 0) if number < n_views else found[:n_views]
        n_shared = np.sum(found[number] & others.any(0))
        other = next((other for other in ids if other is not view), view)
        # Columns of numbers under different names, such as a dose and a day, meet by chance.
        ours, theirs = {*named_keys(view)}, {*named_keys(other)}
        is_chance = values.dtype.kind != "O" and bool(ours and theirs) and not ours & theirs
        if len(others) and n_shared <= is_chance * min(len(values), len(ids[other])) / 2:
            raise InputError(
                f"{view.origin} ({some(values, 2)}) and {other.origin} ({some(ids[other], 2)}) "
                f"have {'few' if n_shared else 'no'} ids in common{_affixes(values, ids[other])}. "
                f"Write them alike, set id_column or samples_in, {OR_POSITION}"
            )
        if not found[number].all():
            lacking = row_ids[~found[number]]
            notify(f"{view.origin} lacks {len(lacking)} of {len(row_ids)} ids: {some(lacking)}")
    return row_ids, list(places)


def match_rows(
    views: Sequence[View], annotations: Sequence[View] = (), by_position: bool = False
) -> tuple[np.ndarray, list[np.ndarray] | None]:
    """Find every sample that the views hold. Annotations (labels, groups) follow and add none.

    Returns:
        The samples' ids and, for each view and annotation, the (samples,) row that holds each,
        or -1. The second is None where all rows are already in step.
    """
    parts = [*views, *annotations]
    named = _named_ids(parts)
    ids = {} if by_position else _with_row_numbers(parts, named)
    ids = {part: ids[part] for part in parts if part in ids}
    without = [part for part in parts if part not in ids]
    if not ids or _same_order(ids):
        check_row_counts([len(part) for part in parts], [part.origin for part in parts])
        if named and ids and (trusted := [view.origin for view in views if view in without]):
            notify(f"Paired rows by position, as there are no ids in {', '.join(trusted)}")
        shown = [*named.values(), *ids.values()]
        return shown[0] if shown else np.arange(len(views[0])), None
    if without:
        raise InputError(
            f"{without[0].origin} has no ids, and those of "
            f"{' and '.join(part.origin for part in ids)} differ in order or number, so its rows "
            f"could follow either. Give it ids, {OR_POSITION}"
        )
    return _join(ids, len(views))
