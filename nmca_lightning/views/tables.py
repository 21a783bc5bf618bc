"""Which columns of a table identify its rows, and which are channels."""

import re
from collections.abc import Collection, Sequence
from functools import cache
from itertools import permutations

import numpy as np
import pandas as pd

from nmca_lightning.errors import InputError
from nmca_lightning.notices import notify, some
from nmca_lightning.views.cells import is_missing, role_of, to_number, words
from nmca_lightning.views.view import CHOSEN, UNNAMED, View

_NUMERIC = "fiubc"
_DRESSED_NUMBER = re.compile(r"[^\w\s]{0,2} ?\d[\d.,]* ?[^\w\s]?")
# In fewer rows, a channel could step evenly or avoid repeats by chance.
_MIN_TELLING_ROWS = 8


def as_ids(column: pd.Series | pd.Index) -> np.ndarray:
    """(rows,) whole numbers, floats or trimmed text; a missing id is NaN or empty."""
    if column.dtype.kind in "iu" and not column.hasnans:
        return np.asarray(column.to_numpy(), np.int64)
    if column.dtype.kind in "iuf":
        values = column.to_numpy(np.float64, na_value=np.nan)
        return values.astype(np.int64) if _is_whole(values) else values
    return np.where(column.isna(), "", column.astype(str).str.strip().to_numpy(object))


def index_keys(index: pd.Index) -> dict[str, np.ndarray]:
    """The levels of a pandas index, as a view's keys."""
    keys = {}
    for level, name in enumerate(index.names):
        ids = as_ids(index.get_level_values(level))
        nameless = f"part {level}" if index.nlevels > 1 else ""
        keys[_key_name(nameless if name is None else str(name), ids)] = ids
    return keys


def _key_name(name: str, ids: np.ndarray) -> str:
    if role_of(name) != "row number":
        return words(name).replace(" ", "")
    return UNNAMED if ids.dtype.kind == "i" else "name"


def _is_whole(values: np.ndarray) -> bool:
    return bool(np.all((values == np.floor(values)) & (np.abs(values) < 2**53)))


def _steps_evenly(ids: np.ndarray) -> bool:
    """Whether the values rise in equal steps, but for a few jumps."""
    if len(ids) < _MIN_TELLING_ROWS:
        return len(ids) > 3 and ids[0] in (0, 1) and bool(np.all(np.diff(ids) == 1))
    steps = np.diff(ids)
    return bool(steps.min() > 0 and np.mean(np.isclose(steps, np.median(steps), 0.01, 0)) > 0.8)


class Table:
    """A data frame whose id columns have been found, and from which views are cut.

    Args:
        names: The header, or None where columns are known by position alone.
        id_columns: Positions of the id columns; by default they are told by name and content.
        decimal: The decimal mark of numbers held as text.
        missing: Further text that marks a missing value.
        indexed: Whether the frame's index came with the data.
    """

    def __init__(
        self,
        frame: pd.DataFrame,
        names: list[str] | None,
        origin: str,
        id_columns: Sequence[int] = (),
        decimal: str = ".",
        missing: Collection[str] = (),
        indexed: bool = False,
    ) -> None:
        self.frame, self.names, self.origin = frame, names, origin
        self.decimal, self.missing = decimal, missing
        self.kinds = [dtype.kind for dtype in frame.dtypes]
        self.keys: dict[str, np.ndarray] = {}
        self.id_columns: list[int] = []
        self._ids = cache(lambda column: as_ids(frame.iloc[:, column]))
        for column in id_columns:
            self._add_key(column, f"{CHOSEN}{len(self.keys)}")
        if not id_columns and frame.size:
            self._find_keys()
            index = index_keys(frame.index) if indexed else {}
            self.keys = index | self.keys

    def title(self, column: int) -> str:
        return self.names[column] if self.names else f"column {column + 1}"

    def _add_key(self, column: int, name: str) -> None:
        ids = self._ids(column)
        self.keys.setdefault(_key_name(name, ids), ids)
        self.id_columns.append(column)

    def _take_for_ids(self, column: int) -> None:
        self._add_key(column, self.title(column))
        if self.kinds[column] in _NUMERIC:
            notify(f"{self.origin}: took {self.title(column)!r} for ids, so it is not a channel")

    def _find_keys(self) -> None:
        roles = [role_of(name) for name in self.names] if self.names else [None] * len(self.kinds)
        for wanted in ("id", "time", "row number"):
            for column in (column for column, role in enumerate(roles) if role == wanted):
                if self._fits_role(column, wanted):
                    self._add_key(column, self.title(column))
        for column, kind in enumerate(self.kinds):
            at_edge = column in (0, len(self.kinds) - 1) and len(self.kinds) > 1
            suspect = (at_edge or kind not in _NUMERIC) and column not in self.id_columns
            if suspect and self._looks_like_ids(column):
                self._take_for_ids(column)

    def _fits_role(self, column: int, role: str) -> bool:
        """A name is not enough: 'ID' may be a diameter, 'time' a duration and 'NO' a gas."""
        ids = self._ids(column)
        if ids.dtype.kind == "O":
            return True
        if role == "time":
            return column == 0 or bool(np.all(np.diff(ids) > 0))
        if role == "id":
            return not np.isnan(ids).all() and _is_whole(ids[~np.isnan(ids)])
        is_nameless = column == 0 and words(self.title(column)) in ("", "unnamed 0")
        return ids.dtype.kind == "i" and (is_nameless or _steps_evenly(np.sort(ids)))

    def _looks_like_ids(self, column: int) -> bool:
        ids = self._ids(column)
        if ids.dtype.kind == "i":
            return _steps_evenly(np.sort(ids))
        if ids.dtype.kind == "f":
            return column == 0 and _steps_evenly(ids)
        if any(name != UNNAMED for name in self.keys):
            return False
        n_distinct = len(set(ids))
        varied = n_distinct == len(ids) or (column == 0 and n_distinct > len(ids) / 2)
        is_padded = any(re.fullmatch(r"0\d+", text) for text in ids[:100])
        return varied and (is_padded or 2 * sum(map(self._is_numeric, ids[:100])) < len(ids[:100]))

    def _is_numeric(self, text: str) -> bool:
        return to_number(text, self.decimal) is not None or bool(_DRESSED_NUMBER.fullmatch(text))

    def _numbers(self, column: int, chosen: bool) -> np.ndarray | None:
        """(rows,) a column of text as numbers, or None if it holds only words."""
        places, cells = pd.factorize(self.frame.iloc[:, column].to_numpy(object))
        numbers, wrong = np.full(len(cells) + 1, np.nan), []
        for place, cell in enumerate(cells):
            text = str(cell).strip()
            if isinstance(cell, int | float | np.number | np.bool_):
                numbers[place] = cell
            elif not (is_missing(text) or text in self.missing):
                if (number := to_number(text, self.decimal)) is None:
                    wrong.append(place)
                numbers[place] = np.nan if number is None else number
        if not wrong:
            return numbers[places]
        first = str(cells[wrong[0]]).strip()
        if not chosen and np.isnan(numbers).all() and not self._is_numeric(first):
            return None
        raise InputError(
            f"{self.origin}: {self.title(column)!r} holds {some([first])} in data row "
            f"{np.argmax(places == wrong[0]) + 1}, which is not a number. Correct it, name it "
            "as missing, or choose the columns to read"
        )

    def other_columns(self, taken: Collection[int] = ()) -> list[int]:
        return [c for c in range(len(self.kinds)) if c not in self.id_columns and c not in taken]

    def view(self, name: str, columns: Sequence[int], chosen: bool = False) -> View:
        """These columns as channels. Words and labels are left out, unless ``chosen`` by name."""
        parsed = {c: self._numbers(c, chosen) for c in columns if self.kinds[c] not in _NUMERIC}
        unused = {c for c, numbers in parsed.items() if numbers is None}
        if self.names and not chosen:
            unused |= {c for c in columns if role_of(self.names[c]) == "label"}
        kept = [c for c in columns if c not in unused]
        if not kept:
            raise InputError(f"{self.origin} has no column of numbers besides ids and labels")
        if unused:
            titles = some([self.title(c) for c in sorted(unused)])
            notify(f"{self.origin}: left out {titles}, as text and labels are not channels")
        if any(self.kinds[c] == "c" for c in kept):
            raise InputError(f"{self.origin} holds complex numbers")
        frame = (
            self.frame if len(kept) == len(self.kinds) and not chosen else self.frame.iloc[:, kept]
        )
        if parsed:
            frame = frame.copy(deep=False)
            for place, column in enumerate(kept):
                if column in parsed:
                    frame.isetitem(place, parsed[column])
        single = all(dtype == np.float32 for dtype in frame.dtypes)
        values = frame.to_numpy(np.float32 if single else np.float64)
        channels = [self.names[c] for c in kept] if self.names else None
        return View(values, name, self.origin, channels, self.keys)

    def column(self, name: str, column: int) -> View:
        """One column as it is, for labels or groups."""
        return View(self._ids(column), name, self.origin, keys=self.keys)


def find_shared_ids(tables: Sequence[Table]) -> None:
    """Take first columns for ids where two tables hold the same distinct whole numbers there."""
    firsts = {t: t._ids(0) for t in tables if len(t.frame) >= _MIN_TELLING_ROWS and t.kinds}
    whole = [table for table, ids in firsts.items() if ids.dtype.kind == "i"]
    for table, other in permutations(whole, 2):
        if set(table.keys) - {UNNAMED} or 0 in table.id_columns:
            continue
        mine, theirs = pd.unique(firsts[table]), pd.unique(firsts[other])
        needed = 0.5 if words(table.title(0)) == words(other.title(0)) else 0.9
        shared = np.isin(mine, theirs).sum() / min(len(table.frame), len(other.frame))
        if len(mine) > 0.9 * len(table.frame) and shared > needed:
            table._take_for_ids(0)
