"""Columns that turn out to identify rows once two tables are compared."""

from collections.abc import Iterator, Sequence
from itertools import combinations, permutations

import numpy as np
import pandas as pd

from nmca_lightning._notices import some
from nmca_lightning.errors import InputError
from nmca_lightning.views.names import identifies, role_of
from nmca_lightning.views.pairing import OR_POSITION, comparable, counts_rows, named_keys, overlap
from nmca_lightning.views.tables import MIN_TELLING_ROWS, Table
from nmca_lightning.views.view import UNNAMED

# One column as two tables hold it.
Pair = tuple[np.ndarray, np.ndarray]


def _joint_codes(pairs: Sequence[Pair]) -> Pair:
    """For each of two tables, a (rows,) code that is equal where all the columns are."""
    codes = np.zeros(sum(map(len, pairs[0])), int)
    for ours, theirs in pairs:
        is_alike = ours.dtype.kind == theirs.dtype.kind == "i"
        both = np.r_[ours, theirs] if is_alike else comparable(ours).append(comparable(theirs))
        codes = pd.factorize(codes * len(codes) + pd.factorize(both)[0])[0]
    return codes[: len(pairs[0][0])], codes[len(pairs[0][0]) :]


def _matched(*pairs: Pair) -> float:
    """The share of the shorter table's rows that have a partner of their own in the other."""
    ours, theirs = _joint_codes(pairs)
    counts = [np.bincount(codes, minlength=len(ours) + len(theirs)) for codes in (ours, theirs)]
    return np.minimum(*counts).sum() / min(len(ours), len(theirs))


def _is_distinct(*pairs: Pair) -> bool:
    return bool(pairs) and all(np.bincount(codes).max() == 1 for codes in _joint_codes(pairs))


def _mostly_distinct(ids: np.ndarray) -> bool:
    return len(pd.unique(ids)) > 0.9 * len(ids)


def _same_values(*pairs: Pair) -> bool:
    """Whether the tables hold the same varied values, in any order."""
    ours, theirs = pairs[0]
    if len(ours) != len(theirs):
        return False
    # Unrelated measurements differ in their sums, which is far quicker to see.
    if "O" not in ours.dtype.kind + theirs.dtype.kind:
        sizes = [np.nansum(np.abs(values, dtype=float)) for values in (ours, theirs)]
        if not np.isclose(sizes[0], sizes[1], atol=0):
            return False
    return len(pd.unique(ours)) > 1 and _matched(*pairs) == 1


def _could_be_ranks(ids: np.ndarray) -> bool:
    is_sorted = ids.dtype.kind != "O" and bool(np.all(np.diff(ids) > 0))
    return ids.dtype.kind != "O" and not is_sorted and 0 <= ids.min() <= ids.max() <= len(ids)


def _is_measured(table: Table, column: int) -> bool:
    """Whether a name, a type, or ranks in the next column too show that these are no ids."""
    if role_of(table.title(column)) in ("rank", "value") or table.title(column) in table.channels:
        return True
    if not _could_be_ranks(table.ids(column)):
        return False
    beside = [table.ids(c) for c in (column - 1, column + 1) if 0 <= c < len(table.kinds)]
    is_alone = not any(_could_be_ranks(ids) and _mostly_distinct(ids) for ids in beside)
    return table.kinds[column] == "f" or not is_alone


def _namesakes(table: Table, other: Table) -> Iterator[tuple[int, str]]:
    """The table's columns, ids aside, whose name the other table has too."""
    for column in table.other_columns() if table.names else ():
        if other.has(name := table.title(column)) and name not in table.channels:
            yield column, name


def _common_keys(table: Table, other: Table) -> list[Pair]:
    """The ids of both tables, less those that only count the rows of each."""
    pairs = [(table.keys[key], other.keys[key]) for key in named_keys(table) if key in other.keys]
    return [pair for pair in pairs if not all(map(counts_rows, pair))]


def _is_joined(table: Table, other: Table) -> bool:
    """Whether ids pair the rows, and say more than their positions do."""
    if all(any(counts_rows(t.keys[key]) for key in named_keys(t)) for t in (table, other)):
        return _is_distinct(*_common_keys(table, other))
    return table.tells_rows_apart() and other.tells_rows_apart()


def _take_named(table: Table, other: Table) -> None:
    """Take columns such as 'mouse', 'visit' and 'time' that hold the same values in both."""
    for column, name in list(_namesakes(table, other)):
        if identifies(name):
            pair = table.ids(column), other.named(name)
            if _same_values(pair) or (_mostly_distinct(pair[0]) and overlap(*pair) > 0.5):
                table.take(column)


def _take_numbers(table: Table, other: Table, by_position: bool) -> None:
    """Take a column of distinct whole numbers that the other table holds too, such as 'eid'."""
    is_counted = all(counts_rows(table.keys[key]) for key in named_keys(table))
    if (not is_counted and table.tells_rows_apart()) or len(table.kinds) < 2:
        return
    namesakes, keys = dict(_namesakes(table, other)), named_keys(other)
    if not table.channels and min(len(table.frame), len(other.frame)) < MIN_TELLING_ROWS:
        return
    # Among many columns with the same names, some would match by chance.
    is_few = 2 * len(namesakes) <= len(table.kinds) or len(namesakes) < MIN_TELLING_ROWS
    for column in sorted({0, *(c for c in namesakes if is_few or c == len(table.kinds) - 1)}):
        if column in table.id_columns or table.kinds[column] not in "fiu":
            continue
        ours, name = table.ids(column), namesakes.get(column)
        theirs = other.named(name) if name else other.keys[keys[0]] if keys else other.ids(0)
        if ours.dtype.kind != "i" or (named_keys(table) and not name):
            continue
        if not (_mostly_distinct(ours) and _mostly_distinct(theirs)):
            continue
        if _matched((ours, theirs)) <= (0.5 if name else 0.9) or _is_measured(table, column):
            continue
        if not name and not keys and _is_measured(other, 0):
            continue
        # Any two rankings hold the same numbers, so these show nothing by matching.
        is_settled = np.array_equal(ours, theirs) or (name and not _could_be_ranks(theirs))
        if is_settled or not _could_be_ranks(ours):
            table.take(column)
        elif not by_position:
            raise InputError(
                f"{table.origin}: {table.title(column)!r} could be ranks, or ids that "
                f"{other.origin} has in another order. Name the ids as id_column, {OR_POSITION}"
            )
        return


def _complete_keys(table: Table, other: Table) -> None:
    """Where ids repeat, add the columns of both tables, such as 'visit', that tell rows apart."""
    pairs, added = _common_keys(table, other), []
    for column, name in _namesakes(table, other):
        if identifies(name) or table.kinds[column] == "O":
            pair = table.ids(column), other.named(name)
            if len(pd.unique(pair[0])) > 1 and _matched(*pairs, pair) > 0.5:
                pairs.append(pair)
                added.append(name)
                if _is_distinct(*pairs):
                    for name in added:
                        table.take(name)
                        other.take(name)
                    return


def _check_order(table: Table, other: Table) -> None:
    """Refuse to pair rows by position when columns that both tables have say otherwise."""
    names = dict(_namesakes(table, other))
    if 2 * len(names) > len(table.kinds):
        names = {c: name for c, name in names.items() if table.kinds[c] == "O"}
    pairs = {
        name: pair
        for c, name in names.items()
        if _same_values(pair := (table.ids(c), other.named(name))) and not _is_measured(table, c)
    }
    every = [*pairs.values(), *_common_keys(table, other)]
    if pairs and _same_values(*every) and not np.array_equal(*_joint_codes(every)):
        raise InputError(
            f"{table.origin} and {other.origin} hold the same {some([*pairs])} in different "
            f"orders. Name the columns that identify a row as id_column, {OR_POSITION}"
        )


def find_shared_ids(tables: Sequence[Table], by_position: bool = False) -> None:
    """Give each table the further id columns that the others reveal."""
    tables = [table for table in tables if table.frame.size]
    for table, other in permutations(tables, 2):
        if not table.has_chosen_ids:
            _take_named(table, other)
            _take_numbers(table, other, by_position)
    for table, other in combinations(tables, 2):
        if table.has_chosen_ids or other.has_chosen_ids:
            continue
        if not _is_joined(table, other):
            _complete_keys(table, other)
        ours, theirs = [t.keys.get(UNNAMED, np.arange(len(t.frame))) for t in (table, other)]
        if not by_position and np.array_equal(ours, theirs) and not _is_joined(table, other):
            _check_order(table, other)
