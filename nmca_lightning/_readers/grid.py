"""Where the header and the data lie in the cells of a text file or a sheet."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

import pandas as pd

from nmca_lightning._notices import notify, some
from nmca_lightning._readers.source import Options
from nmca_lightning.errors import InputError
from nmca_lightning.views.cells import is_missing, is_number, to_number
from nmca_lightning.views.frames import spread_lists, widen
from nmca_lightning.views.names import role_of, words
from nmca_lightning.views.tables import Table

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
    """Whether numbers run like wavelengths or sample numbers, for too long to be chance."""
    pairs = pairwise(to_number(cell, "," if "," in cell else ".") for cell in cells)
    return len(cells) >= 8 and all(a is not None and b is not None and a < b for a, b in pairs)


def _numbers_are_names(rows: list[list[str]], numeric: list[int]) -> bool:
    """Whether a first row of numbers is a header."""
    first, *rest = [row for row in rows if any(row)]
    if not rest:
        return False
    if words(first[0]) and role_of(first[0]):
        return True
    below = [row[0] for row in rest]
    if not first[0] and all(below) and len(set(below)) == len(below):
        return 0 not in numeric or all(map(str.isdigit, below))
    cells, counting = [first[c] for c in numeric], [*map(str, range(len(numeric)))]
    # pandas numbers the columns from 0, and starts again for labels that were joined on.
    if cells in (counting, [*counting[:-1], "0"]) and cells[1:2] == ["1"]:
        return len(cells) > 3 or not any(rest[0][c].lstrip("-").isdigit() for c in numeric)
    return _rises(cells) and not any(_rises([row[c] for c in numeric]) for row in rest[:3])


def find_layout(head: list[list[str]], origin: str, options: Options) -> Layout:
    """Find the header among titles, notes and units, from the first rows' trimmed cells."""
    header, width = options.header, max(map(len, head), default=0)
    # The user's own marks for a gap are no more words than the usual ones are.
    usual = dict.fromkeys(filter(None, options.missing_text), "?")
    rows = [[usual.get(cell, cell) for cell in row] + [""] * (width - len(row)) for row in head]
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

    def share(number: int, test: Callable[[str], bool]) -> float:
        return sum(test(rows[number][c]) for c in numeric) / len(numeric)

    def could_be_data(number: int) -> bool:
        """Rows of gaps are data; titles, notes and units are not."""
        is_title = top < 0 and _is_word(rows[number][0]) and not any(rows[number][1:])
        return len(head[number]) == width > 1 and not share(number, _is_word) and not is_title

    start = next((number for number in filled if share(number, is_number) > 0.5), filled[0])
    worded = [n for n in filled if n < start and header is not False and share(n, _is_word) >= 0.5]
    top = max(worded, key=lambda n: len({rows[n][c] for c in numeric} - {""}), default=-1)
    if top >= 0 or not (header or (header is None and _numbers_are_names(rows[start:], numeric))):
        start = next(filter(could_be_data, range(top + 1, start)), start)
        return Layout(head[top] if top >= 0 else None, start)
    if not header:
        notify(f"{origin}: took {some(head[start], 3)} for a header; set header if it is not")
    return Layout(head[start], start + 1)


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


def as_numbers(column: pd.Series, decimal: str) -> pd.Series:
    """The column as numbers if it holds nothing else, and otherwise as it is."""

    def number(cell: object) -> object:
        if not isinstance(cell, str):
            return cell
        # Long ids would lose digits as floats.
        return int(cell) if cell.isdecimal() else to_number(cell.strip(), decimal)

    numbers = column.map(number)
    return numbers if numbers.count() == column.count() else column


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
        names = (names + [""] * frame.shape[1])[: frame.shape[1]]
    edges = {0, frame.shape[1] - 1} if names is None else {c for c, n in enumerate(names) if not n}
    if margins := [c for c in edges if frame.iloc[:, c].isna().all()]:
        kept = [c for c in range(frame.shape[1]) if c not in margins]
        names = names and [names[c] for c in kept]
        return make_table(frame.iloc[:, kept], names, origin, options, decimal, indexed)
    last = frame.iloc[:, 0].last_valid_index() if frame.dtypes.iloc[0].kind == "O" else None
    if not indexed and last is not None:
        first_cells = frame.iloc[:, 0]
        cell = str(first_cells[last])
        if _SUMMARY.fullmatch(words(cell)) and (first_cells == cell).sum() == 1:
            notify(f"{origin}: left out the last row, {cell!r}, as a summary")
            frame = frame.drop(index=last)
            frame.isetitem(0, as_numbers(frame.iloc[:, 0], decimal))
    frame, names = widen(*spread_lists(frame, names, origin), origin)
    id_columns = []
    for name in options.id_columns:
        # Files may call their ids differently; read_views checks that some file has each name.
        with suppress(InputError):
            id_columns += find_columns(name, names, frame.shape[1], origin)
            options.ids_found.add(name)
    if not indexed and frame.size and frame.iloc[:, 0].hasnans:
        # Without ids, an empty row may be a sample that lacks this view, so it stays.
        full = frame[frame.notna().any(axis=1)]
        table = Table(full, names, origin, id_columns, decimal, options.missing_text)
        if table.keys or len(full) == len(frame):
            return table
    return Table(frame, names, origin, id_columns, decimal, options.missing_text, indexed)
