"""CSV, TSV and space-padded text, plain or compressed."""

import bz2
import csv
import gzip
import lzma
import re
import warnings
import zipfile
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import pandas as pd

from nmca_lightning._data.streams import MAX_VALUES, check_size
from nmca_lightning._readers.grid import HEAD_ROWS, as_numbers, find_layout, make_table
from nmca_lightning._readers.source import COMPRESSIONS, Options, Source, reading
from nmca_lightning.errors import InputError
from nmca_lightning.views.cells import MISSING_TEXT, decimal_mark, is_number
from nmca_lightning.views.names import role_of
from nmca_lightning.views.tables import Table

_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_MAX_BYTES, _MAX_LINE_CHARACTERS = 2**32, 2**26
# Older pandas drops a number's last digits unless asked not to; 3.1 deprecates the asking.
_EXACT: dict[str, Any] = {"float_precision": "round_trip"} if pd.__version__ < "3.1" else {}


def _open(path: Path, encoding: str) -> TextIO:
    if path.suffix.lower() != ".zip":
        return _OPENERS.get(path.suffix.lower(), open)(path, "rt", encoding=encoding)
    members = [member for member in zipfile.Path(path).iterdir() if member.is_file()]
    if len(members) != 1:
        raise InputError(f"{path} holds {len(members)} files, not one; unpack it")
    return members[0].open("r", encoding=encoding)


def _cells(line: str, separator: str) -> list[str]:
    if '"' not in line:
        return line.split() if separator == " " else [*map(str.strip, line.split(separator))]
    line = line.strip().replace("\t", " ") if separator == " " else line
    return [*map(str.strip, next(csv.reader([line], delimiter=separator, skipinitialspace=True)))]


def _separator(lines: list[str]) -> str:
    """The separator that splits most lines. Commas and spaces also occur inside cells."""
    sample = [line[:200] for line in lines if line.strip()][-12:]
    marks = [mark for mark in "\t;|," if 2 * sum(mark in line for line in sample) > len(sample)]
    if marks == [","] and "," not in lines[0] and all(is_number(x.strip()) for x in sample[1:]):
        marks = []  # Decimal commas, under a header of one name.
    marks = marks or ["\t"]  # A single column, unless spaces split it.
    if marks in (["\t"], [","]) and not any("\t" in line.strip() for line in sample):
        marks += [" "] * any(" " in line.strip() for line in sample)

    def merit(mark: str) -> tuple[int, bool]:
        # Were the tab beside an empty cell trimmed, a decimal comma would part two numbers.
        kept = [re.sub(r"(?<!,)\t", ";", line) for line in sample] if mark == "," else sample
        n_numbers = sum(is_number(cell) for line in kept for cell in _cells(line, mark))
        # A table of labels has no numbers to decide by, and its ids may hold bars or semicolons.
        return n_numbers, mark != " " and mark in lines[0]

    return max(marks, key=merit) if len(marks) > 1 else marks[0]


def _check_complete(lines: Iterable[str], start: int, separator: str, width: int, at: str) -> None:
    """pandas pads a short line with gaps, which would hide a cut file or shifted columns."""
    for number, line in enumerate(islice(lines, start, None), start + 1):
        fields = len(line.split()) if separator == " " else line.count(separator) + 1
        if fields < width and line.strip(f"`{separator} \n") and line.count('"') % 2 == 0:
            raise InputError(
                f"{at}: line {number} has {fields} of {width} fields. The file is cut short, "
                "or the line is a note to remove"
            )


def _read(path: Path, options: Options) -> Table:
    origin = str(path)
    if path.stat().st_size > _MAX_BYTES:
        raise InputError(f"{path} is over 4 GiB; save it as .npy or HDF5, which stream from disk")
    with _open(path, options.encoding) as file:
        lines = list(islice(iter(lambda: file.readline(_MAX_LINE_CHARACTERS), ""), HEAD_ROWS))
        # pandas reads a plain file on several threads, if given its path and no row limit. It
        # miscounts lines that end in a bare CR, so those go through Python's translation.
        is_plain = path.suffix.lower() not in COMPRESSIONS and file.newlines in ("\n", "\r\n")
    if any("\0" in line or len(line) == _MAX_LINE_CHARACTERS for line in lines):
        raise UnicodeError
    separator = _separator(lines)
    # numpy.savetxt writes its header as a comment.
    head = [_cells(line.removeprefix("# "), separator) for line in lines]
    layout = find_layout(head, origin, options)
    names, body = layout.names, [row for row in head[layout.start :] if any(row)]
    if not body and len(lines) < HEAD_ROWS:
        raise InputError(f"{origin} has no data rows")
    body = body or head[-1:]
    if names and len(names) == len(body[0]) - 1 and any(row[-1] for row in body):
        names = ["", *names]  # R gives its row names no header cell.
    width = max(len(body[0]), len(names or []))
    cells = (cell for row in body for cell in row)
    decimal = options.decimal or decimal_mark(cells, origin, separator)
    # Read as numbers, the ids 101.1 and 101.10 would be one, and 007 would lose its zeros.
    dotted = [
        c
        for c, name in enumerate((names or [])[: min(map(len, body))])
        if (role_of(name) == "id" or name in options.id_columns)
        and any(decimal in row[c] and is_number(row[c]) for row in body)
    ]
    padded = [0] * any(re.fullmatch(r"0\d+", row[0]) for row in body)
    with _open(path, options.encoding) as file, warnings.catch_warnings():
        warnings.simplefilter("ignore", pd.errors.DtypeWarning)
        warnings.simplefilter("error", pd.errors.ParserWarning)
        frame = pd.read_csv(
            path.absolute() if is_plain else file,
            encoding=options.encoding,
            sep=r"\s+" if separator == " " else separator,
            skipinitialspace=True,
            skiprows=layout.start,
            names=range(width),
            index_col=False,
            decimal=decimal,
            na_values=[*MISSING_TEXT, *options.missing_text],
            dtype=dict.fromkeys(dotted + padded, str) or None,
            nrows=None if is_plain else MAX_VALUES // width + 1,
            **_EXACT,
        )
    check_size(frame.shape, origin)
    for column in dotted:
        if (numbers := as_numbers(frame[column], decimal)).nunique() == frame[column].nunique():
            frame[column] = numbers
    needed = max((c + 1 for c, name in enumerate(names or []) if name), default=width)
    if frame.iloc[:, needed - 1].hasnans:
        with _open(path, options.encoding) as file:
            _check_complete(file, layout.start, separator, needed, origin)
    return make_table(frame, names, origin, options, decimal)


def read_text(source: Source, options: Options) -> dict[str, Table]:
    with reading(source.path, "a text table"):
        try:
            return {"": _read(source.path, options)}
        except UnicodeError as error:
            raise InputError(
                f"{source.path} is not a table in {options.encoding.removesuffix('-sig')} text. "
                "Give it the suffix of its format, save it as UTF-8, or set encoding"
            ) from error
