"""Where the header and the data lie in the cells of a text file or a sheet."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np
import pandas as pd

from nmca_lightning.cells import is_missing, is_number, role_of, to_number, words
from nmca_lightning.errors import InputError
from nmca_lightning.notices import notify, some
from nmca_lightning.readers.source import Options
from nmca_lightning.tables import Table

HEAD_ROWS = 64
_SUMMARY = re.compile(r"(grand )?totals?|sum|mean|average")


@dataclass(frozen=True)
class Layout:
    """The header's cells, if there is one, and the number of the first data row."""

    names: list[str] | None
    start: int


def _is_word(cell: str) -> bool:
    return not (is_number(cell) or is_missing(cell))


def _rises(cells: Sequence[str]) -> bool:
    """Whether numbers run like column numbers or wavelengths, too regularly for chance."""
    # Some exports restart the count for a last column of labels.
    if len(cells) > 1 and list(cells) in (
        [*map(str, range(len(cells)))],
        [*map(str, range(max(3, len(cells) - 1))), "0"],
    ):
        return len(cells) > 3
    last = -np.inf
    for cell in cells:
        number = to_number(cell, "." if "," not in cell else ",")
        if number is None or number <= last:
            return False
        last = number
    return len(cells) >= 8


def _numbers_are_names(rows: list[list[str]], numeric: list[int]) -> bool:
    """Whether a first row of numbers is a header."""
    first, *rest = rows
    if not rest:
        return False
    if first[0] and role_of(first[0]) is not None:
        return True
    below = [row[0] for row in rest if any(row)]
    if not first[0] and all(below) and len(set(below)) == len(below):
        return 0 not in numeric or all(map(str.isdigit, below))
    cells = [first[c] for c in numeric]
    if len(cells) > 1 and cells == [*map(str, range(len(cells)))]:
        return len(cells) > 3 or not any(rest[0][c].lstrip("-").isdigit() for c in numeric)
    return _rises(cells) and not any(_rises([row[c] for c in numeric]) for row in rest[:3])


def find_layout(head: list[list[str]], origin: str, header: bool | None) -> Layout:
    """Find the header among titles, notes and units, from the first rows' trimmed cells."""
    width = max(map(len, head), default=0)
    rows = [row + [""] * (width - len(row)) for row in head]
    filled = [number for number, row in enumerate(rows) if any(row)]
    if not filled:
        raise InputError(f"{origin} is empty")
    # Titles and headers come first, so the later rows show which columns hold numbers.
    later = [rows[number] for number in filled[len(filled) // 2 :]]
    numeric = [c for c in range(width) if any(is_number(row[c]) for row in later)]
    if not numeric:
        top = max(filled, key=lambda number: sum(map(bool, rows[number])))
        recurs = any(row[-1] == rows[top][-1] for row in rows[top + 1 :])
        has_header = not recurs if header is None else header
        return Layout(head[top] if has_header else None, top + has_header)

    def count(number: int, test: object) -> int:
        return sum(map(test, (rows[number][c] for c in numeric)))  # type: ignore[call-overload]

    start = next((n for n in filled if count(n, is_number) > len(numeric) / 2), filled[0])
    above = [number for number in filled if number < start]
    top = max(above, key=lambda n: len({rows[n][c] for c in numeric} - {""}), default=None)
    if top is not None and (header is False or count(top, _is_word) < len(numeric) / 2):
        top = None
    if top is None and header is not False:
        if header or _numbers_are_names(rows[start:], numeric):
            if not header:
                notify(f"{origin}: took {some(head[start], 3)} for a header; set header if not")
            return Layout(head[start], start + 1)
    # Rows of few numbers under the header are data with gaps; rows of words are units or notes.
    for number in range(0 if top is None else top + 1, start):
        if not count(number, _is_word) and (top is not None or len(head[number]) == width):
            if (
                top is not None
                or count(number, is_number)
                or any(map(is_missing, filter(None, rows[number])))
            ):
                return Layout(None if top is None else head[top], number)
    return Layout(None if top is None else head[top], start)


def find_columns(part: str, names: list[str] | None, width: int, origin: str) -> list[int]:
    """The positions that ``part`` names: ``a,b``, ``a..d``, ``ch*``, or numbers from 1."""

    def one(name: str) -> int:
        for same in (str.strip, words):
            found = [c for c, title in enumerate(names or []) if same(title) == same(name)]
            if len(found) > 1:
                raise InputError(f"{origin} has several columns {name!r}; choose one by number")
            if found:
                return found[0]
        if name.strip().isdecimal() and 1 <= int(name) <= width:
            return int(name) - 1
        known = some(names, 20) if names else f"no header, and columns 1 to {width}"
        raise InputError(f"{origin} has no column {name!r}; it has {known}")

    columns: list[int] = []
    for item in [part] if names and part in names else part.split(","):
        pattern = re.compile(re.escape(item.strip()).replace(r"\*", ".*"), re.IGNORECASE)
        if "*" in item and (
            matches := [c for c, n in enumerate(names or []) if pattern.fullmatch(n)]
        ):
            columns += matches
        elif ".." in item and item not in (names or []):
            first, last = sorted(map(one, item.split("..", 1)))
            columns += range(first, last + 1)
        else:
            columns.append(one(item))
    return list(dict.fromkeys(columns))


def make_table(
    frame: pd.DataFrame,
    names: list[str] | None,
    origin: str,
    options: Options,
    decimal: str = ".",
    indexed: bool = False,
) -> Table:
    """Make a table of the cells under a header, less empty margins and a row of totals."""
    if not frame.size:
        raise InputError(f"{origin} has no data rows")
    if names is not None:
        names = [name for name, _ in zip_longest(names, frame, fillvalue="")][: frame.shape[1]]
    edges = {0, frame.shape[1] - 1} if names is None else {c for c, n in enumerate(names) if not n}
    if margins := [c for c in edges if frame.iloc[:, c].isna().all()]:
        kept = [c for c in range(frame.shape[1]) if c not in margins]
        names = names and [names[c] for c in kept]
        return make_table(frame.iloc[:, kept], names, origin, options, decimal, indexed)
    id_columns = [
        column
        for name in options.id_columns
        for column in find_columns(name, names, frame.shape[1], origin)
    ]
    last = frame.iloc[:, 0].last_valid_index() if frame.dtypes.iloc[0].kind == "O" else None
    if not indexed and last is not None:
        first_cells = frame.iloc[:, 0]
        cell = str(first_cells[last])
        if _SUMMARY.fullmatch(words(cell)) and (first_cells == cell).sum() == 1:
            notify(f"{origin}: left out the last row, {cell!r}, as a summary")
            frame = frame.drop(index=last)
            with_numbers = pd.to_numeric(frame.iloc[:, 0], errors="coerce")
            if with_numbers.count() == frame.iloc[:, 0].count():
                frame.isetitem(0, with_numbers)
    if not indexed and frame.iloc[:, 0].hasnans:
        # Without ids, an empty row may be a sample that lacks this view, so it stays.
        full = frame[frame.notna().any(axis=1)]
        table = Table(full, names, origin, id_columns, decimal, options.missing_text)
        if table.keys or len(full) == len(frame):
            return table
    return Table(frame, names, origin, id_columns, decimal, options.missing_text, indexed)
