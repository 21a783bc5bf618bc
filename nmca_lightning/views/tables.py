"""Which columns of a table identify its rows, and which are channels."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd

from nmca_lightning._notices import notify, some
from nmca_lightning.errors import InputError
from nmca_lightning.views.cells import is_missing, to_number
from nmca_lightning.views.names import (
    could_be_count,
    identifies,
    names_samples,
    names_subjects,
    role_of,
    words,
)
from nmca_lightning.views.pairing import named_keys
from nmca_lightning.views.view import CHOSEN, UNNAMED, View

_NUMERIC = "fiubc"
_DRESSED_NUMBER = re.compile(r"[^\w\s]{0,2} ?\d[\d.,]* ?[^\w\s]?")
# In fewer rows, a channel could step evenly or avoid repeats by chance.
MIN_TELLING_ROWS = 8


def as_ids(column: pd.Series | pd.Index) -> np.ndarray:
    """(rows,) whole numbers, floats or trimmed text; a missing id is NaN or empty."""
    if column.dtype.kind in "iu" and not column.hasnans:
        is_signed = not len(column) or column.max() < 2**63
        return np.asarray(column.to_numpy(), np.int64) if is_signed else as_ids(column.astype(str))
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


def _plain(name: str) -> str:
    return words(name).replace(" ", "")


def _key_name(name: str, ids: np.ndarray) -> str:
    if role_of(name) != "row number":
        return _plain(name)
    return UNNAMED if ids.dtype.kind == "i" else "name"


def _is_whole(values: np.ndarray) -> bool:
    return bool(np.all((values == np.floor(values)) & (np.abs(values) < 2**53)))


def _steps_evenly(ids: np.ndarray) -> bool:
    """Whether the values rise in equal steps, but for a few jumps."""
    if len(ids) < MIN_TELLING_ROWS:
        return len(ids) > 3 and ids[0] in (0, 1) and bool(np.all(np.diff(ids) == 1))
    steps = np.diff(ids)
    return bool(steps.min() > 0 and np.mean(np.isclose(steps, np.median(steps), 0.01, 0)) > 0.8)


def _is_clock(ids: np.ndarray) -> bool:
    """Whether the values never fall, or rise in equal steps between restarts."""
    steps = np.diff(ids)
    return (
        bool(np.all(steps >= 0)) or np.isclose(steps, abs(np.median(steps)), 0.01, 0).mean() > 0.8
    )


class Table:
    """A data frame whose id columns have been found, and from which views are cut.

    Args:
        names: The header, or None where columns are known by position alone.
        id_columns: Positions of the id columns; by default they are told by name and content.
        decimal: The decimal mark of numbers held as text.
        missing: Further text that marks a missing value.
        indexed: Whether the frame's index came with the data.
        channels: Names that a fitted model knows as channels, which are therefore no ids.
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
        channels: Collection[str] = (),
    ) -> None:
        self.frame, self.names, self.origin = frame, names, origin
        self.decimal, self.missing, self.channels = decimal, missing, set(channels)
        self.kinds = [dtype.kind for dtype in frame.dtypes]
        self.has_chosen_ids = bool(id_columns)
        self.keys = index_keys(frame.index) if indexed and not id_columns else {}
        # What the user calls each key.
        self.titles = dict(zip(self.keys, map(str, frame.index.names), strict=False))
        self.id_columns: list[int] = []
        self._is_told_apart = False
        self.ids = cache(lambda column: as_ids(frame.iloc[:, column]))
        self._places = cache(lambda: {_plain(name): c for c, name in enumerate(names or [])})
        for column in id_columns:
            self.take(column, f"{CHOSEN}{len(self.keys)}")
        if not id_columns and frame.size:
            self._find_keys()

    def title(self, column: int) -> str:
        return self.names[column] if self.names else f"column {column + 1}"

    def named(self, name: str) -> np.ndarray:
        """(rows,) the key or column of this name, as ids."""
        key = _plain(name)
        return self.keys[key] if key in self.keys else self.ids(self._places()[key])

    def has(self, name: str) -> bool:
        return bool(key := _plain(name)) and (key in self.keys or key in self._places())

    def take(self, column: int | str, key: str | None = None) -> None:
        """Make a column, given by position or name, one of the ids."""
        place = self._places().get(_plain(column)) if isinstance(column, str) else column
        if place is not None and place not in self.id_columns:
            key = _key_name(key or self.title(place), self.ids(place))
            if key == UNNAMED or key not in self.keys:
                self.keys[key], self.titles[key] = self.ids(place), self.title(place)
            self.id_columns.append(place)

    def tells_rows_apart(self) -> bool:
        # Keys are only ever added, so a yes stays true.
        if not self._is_told_apart and (keys := [self.keys[key] for key in named_keys(self)]):
            columns = [pd.Index(ids, ids.dtype) for ids in keys]
            self._is_told_apart = columns[0].is_unique or (
                len(keys) > 1 and pd.MultiIndex.from_arrays(columns).is_unique
            )
        return self._is_told_apart

    def _find_keys(self) -> None:
        free = [c for c in range(len(self.kinds)) if self.title(c) not in self.channels]
        roles = {c: role_of(self.title(c)) for c in free}
        for wanted in ("id", "subject", "time", "row number"):
            for column in (column for column, role in roles.items() if role == wanted):
                if self._fits_role(column, wanted):
                    self.take(column)
        for column, role in roles.items():
            at_edge = column in (0, len(self.kinds) - 1) and len(self.kinds) > 1
            suspect = self.kinds[column] not in _NUMERIC or (at_edge and role != "rank")
            if suspect and column not in self.id_columns and self._looks_like_ids(column):
                self.take(column)

    def _fits_role(self, column: int, role: str) -> bool:
        """A name is not enough: 'ID' may be a diameter, 'time' a duration and 'NO' a gas."""
        ids, name = self.ids(column), words(self.title(column))
        if role == "subject" or names_samples(name):
            return names_samples(name) and not pd.isna(ids).all()
        if ids.dtype.kind == "O":
            return True
        if role == "time":
            is_date = name.startswith(("date", "timestamp"))
            return (column == 0 and (is_date or _is_clock(ids))) or bool(np.all(np.diff(ids) > 0))
        if role == "id" and could_be_count(name):
            return ids.dtype.kind == "i" and ids[0] < ids[-1] and _is_clock(ids)
        if role == "id":
            return not np.isnan(ids).all() and _is_whole(ids[~np.isnan(ids)])
        is_nameless = column == 0 and name in ("", "unnamed 0")
        return ids.dtype.kind == "i" and (is_nameless or _steps_evenly(np.sort(ids)))

    def _looks_like_ids(self, column: int) -> bool:
        ids, name = self.ids(column), self.title(column)
        if ids.dtype.kind == "i":
            is_gene_number = role_of(name) == "feature" and words(name).endswith("id")
            if _steps_evenly(ids) and len(self.kinds) > 1:
                # A table of ranks may be sorted by its first column.
                return not np.array_equal(ids, np.sort(self.ids(abs(column - 1))))
            return column == 0 and is_gene_number
        if ids.dtype.kind == "f":
            return column == 0 and _steps_evenly(ids)
        if named_keys(self):
            return False
        n_distinct = len(set(ids))
        varied = n_distinct == len(ids) or (column == 0 and n_distinct > len(ids) / 2)
        is_code = any(re.fullmatch(r"0\d+|\d{19,}", text) for text in ids[:100])
        return varied and (is_code or 2 * sum(map(self._is_numeric, ids[:100])) < len(ids[:100]))

    def _groups(self) -> dict[str, np.ndarray]:
        """The id columns that would group rows if they repeat, those of subjects first."""
        titles = {key: self.titles[key] for key in named_keys(self)}
        found = {
            "index" if title == "None" else title: self.keys[key]
            for key, title in titles.items()
            if role_of(title) in ("id", "subject") or title not in (self.names or [])
            if role_of(title) not in ("time", "occasion", "feature")
        }
        for column in (c for c, kind in enumerate(self.kinds) if kind == "O"):
            if role_of(title := self.title(column)) == "id" and names_subjects(title):
                found[title] = self.ids(column)
        if self.has_chosen_ids and len(self.id_columns) > 1:
            found.setdefault(self.title(self.id_columns[0]), self.ids(self.id_columns[0]))
        return dict(sorted(found.items(), key=lambda item: not names_subjects(item[0])))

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

    def _check_not_long(self, values: int, text: Sequence[int]) -> None:
        """Refuse one column of numbers beside words that each occur once for every id."""
        keys = pd.DataFrame({key: self.keys[key] for key in named_keys(self)})
        keys = keys.assign(**{str(c): self.ids(c) for c in text if identifies(self.title(c))})
        n_ids = len(keys.drop_duplicates()) if text else 0
        for column in text if 0 < n_ids < len(keys) else ():
            cells = keys.assign(**{"": self.ids(column)})
            if not cells.duplicated().any() and n_ids * cells[""].nunique() < 2 * len(cells):
                raise InputError(
                    f"{self.origin} may be a long table. If each {self.title(column)!r} is a "
                    f"channel, name that column 'feature'; if {self.title(values)!r} is the only "
                    "channel, choose it alone"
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
        if len(kept) == 1 and not chosen:
            self._check_not_long(kept[0], sorted(unused))
        named = [t for c in self.id_columns if c not in kept and words(t := self.title(c))]
        if named and not self.has_chosen_ids and not chosen:
            notify(f"{self.origin}: took {some(named, 20)} for ids, not channels")
        if unused:
            titles = some([self.title(c) for c in sorted(unused)], 20)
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
        corner = next((self.titles[key] for key in named_keys(self)), "")
        column_ids = None if channels is None else np.array(channels, object)
        return View(
            values, name, self.origin, channels, self.keys, self._groups(), corner, column_ids
        )

    def covariate(self, column: int) -> View:
        """One column as numbers or, if it holds only words, as categories."""
        values = None if self.kinds[column] in _NUMERIC else self._numbers(column, chosen=False)
        view = self.column(self.title(column), column)
        return view if values is None else replace(view, values=values)

    def column(self, name: str, column: int) -> View:
        """One column as it is, for labels or groups."""
        return View(self.ids(column), name, self.origin, keys=self.keys)
