"""Open files, from which views, labels and groups are picked."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from nmca_lightning._notices import notify, some
from nmca_lightning._readers.arrays import Variables
from nmca_lightning._readers.grid import find_columns
from nmca_lightning._readers.source import Options, Source, reading
from nmca_lightning.errors import InputError
from nmca_lightning.views.cells import is_number
from nmca_lightning.views.names import names_subjects, role_of, words
from nmca_lightning.views.tables import Table, as_ids
from nmca_lightning.views.view import View


@dataclass(frozen=True)
class Found:
    """A view as the file holds it, with what may show which way round it is.

    Attributes:
        vector_lengths: Lengths of the vectors stored beside it, which are usually labels.
    """

    view: View
    vector_lengths: Collection[int] = ()
    is_table: bool = False


def _only(choices: list[Any], names: list[str], source: Source, what: str) -> Any:
    if len(choices) != 1:
        advice = f": {some(names, 20)}. Choose one, as in {source.path}:{names[0]}" if names else ""
        raise InputError(f"{source} holds {len(choices) or 'no'} {what}{advice}")
    return choices[0]


class TableFile:
    """A text table, a Parquet file or a workbook. A part is columns, ``sheet``, or both."""

    def __init__(self, tables: dict[str, Table]) -> None:
        self.tables = tables
        self.taken: dict[Table, set[int]] = defaultdict(set)

    def _sheets(self, source: Source) -> tuple[list[str], str]:
        sheet, _, columns = source.part.partition("!")
        if named := [name for name in self.tables if name and name.casefold() == sheet.casefold()]:
            return named, columns
        if len(self.tables) == 1:
            return list(self.tables), source.part
        with_numbers = [name for name, table in self.tables.items() if _has_numbers(table)]
        return with_numbers or list(self.tables), source.part

    def _columns(self, table: Table, part: str) -> list[int]:
        return find_columns(part, table.names, len(table.kinds), table.origin)

    def vector(self, source: Source, name: str) -> View:
        sheets, part = self._sheets(source)
        table = self.tables[_only(sheets, sheets, source, "sheets of data")]
        columns = self._columns(table, part) if part else table.other_columns() or table.id_columns
        column = _only(columns, [table.title(c) for c in columns], source, f"columns for {name}")
        self.taken[table].add(column)
        return table.column(name, column)

    def covariates(self, source: Source) -> dict[str, View]:
        sheets, part = self._sheets(source)
        table = self.tables[_only(sheets, sheets, source, "sheets of data")]
        columns = self._columns(table, part) if part else table.other_columns()
        self.taken[table].update(columns)
        return {table.title(column): table.covariate(column) for column in columns}

    def views(self, source: Source, several: bool) -> list[Found]:
        sheets, part = self._sheets(source)
        if part or not several:
            _only(sheets, sheets, source, "sheets of data")
        found = []
        for sheet in sheets:
            table = self.tables[sheet]
            name = sheet if source.part or len(sheets) > 1 else ""
            name = part or name or source.stem
            columns = table.other_columns(self.taken[table])
            if part:
                chosen = self._columns(table, part)
                # A range may run over ids and labels; a column named outright is meant.
                is_range = ".." in part or "*" in part
                columns = [c for c in chosen if c in columns] if is_range else chosen
            view = table.view(name, columns, chosen=bool(part))
            view = replace(view, origin=str(source)) if part else view
            found.append(Found(view, is_table=True))
        return found


def _has_numbers(table: Table) -> bool:
    cells = table.frame.iloc[:20, table.other_columns()].to_numpy(object)
    return any(is_number(str(cell)) for cell in cells.flat)


class ArrayFile:
    """A file of named arrays. A part is a variable, a group or cell array, or several of them."""

    def __init__(self, source: Source, variables: Variables, options: Options) -> None:
        self.path, self.variables, self.encoding = source.path, variables, options.encoding
        self.taken: set[str] = set()
        vectors = [name for name, variable in variables.items() if variable.is_vector]
        self.lengths = {max(variables[name].shape) for name in vectors}
        self.id_names = [name for name in vectors if name in options.id_columns] or [
            name for name in vectors if role_of(name.rpartition("/")[2]) == "id"
        ]
        options.ids_found.update(self.id_names)
        self._keys = cache(lambda name: {"id": self._flat(name)})

    def _origin(self, name: str) -> str:
        return f"{self.path}:{name}" if name else str(self.path)

    def _load(self, name: str) -> Any:
        with reading(self._origin(name), "an array"):
            return self.variables[name].load()

    def _flat(self, name: str) -> np.ndarray:
        values = np.ravel(self._load(name))
        if values.dtype.kind == "S":
            with reading(self._origin(name), f"{self.encoding.removesuffix('-sig')} text"):
                values = np.strings.decode(values, self.encoding)
        return as_ids(pd.Series(values.astype(values.dtype.newbyteorder("="))))

    def _named(self, part: str) -> list[str]:
        names = []
        for item in (item.strip(" /") for item in part.split(",")):
            members = [name for name in self.variables if f"{name}/".startswith(f"{item}/")]
            if not members:
                known = some([name for name in self.variables if name], 20) or "one unnamed array"
                raise InputError(f"{self.path} has no variable {item!r}; it has {known}")
            names += (
                [item] if item in members else [m for m in members if self._is_view(m)] or members
            )
        return names

    def _is_view(self, name: str) -> bool:
        return self.variables[name].is_matrix and name not in self.taken

    def _keys_for(self, name: str, length: int) -> dict[str, np.ndarray]:
        """The ids that fit an axis: its own (``meg_ids``, ``meg/ids``), or the file's."""
        fitting = [n for n in self.id_names if max(self.variables[n].shape) == length]
        if len(fitting) > 1:
            group = name.rpartition("/")[0]
            own = [n for n in fitting if f"{words(n)} ".startswith(f"{words(name)} ")]
            fitting = own or [n for n in fitting if n.rpartition("/")[0] == group] or fitting
        if len(fitting) > 1:
            raise InputError(
                f"{self._origin(name)} could have the ids {some(fitting)}; name one as id_column"
            )
        return self._keys(fitting[0]) if fitting else {}

    def vector(self, source: Source, name: str) -> View:
        names = self._named(source.part) if source.part else list(self.variables)
        names = [n for n in names if self.variables[n].is_vector]
        names = [n for n in names if n not in self.id_names] or names
        chosen = _only(names, names, source, f"vectors for {name}")
        self.taken.add(chosen)
        values = self._flat(chosen)
        return View(values, name, self._origin(chosen), keys=self._keys_for(chosen, len(values)))

    def covariates(self, source: Source) -> dict[str, View]:
        if not source.part:
            raise InputError(f"Name the covariates' vectors, as in {source.path}:age,site")
        return {
            name: self.vector(replace(source, part=name), name) for name in self._named(source.part)
        }

    def _default_views(self, source: Source, several: bool) -> list[str]:
        """The members of the only cell array of views, or else every matrix."""
        vectors = [n for n, v in self.variables.items() if v.is_vector and v.kind in "fiub"]
        vectors = [n for n in vectors if n not in self.taken and n not in self.id_names]
        names = [name for name in self.variables if self._is_view(name)] or vectors
        names = names or list(self.variables)
        cells = [n[:-2] for n in names if n.endswith("/2") and f"{n[:-1]}1" in names]
        if not several or not names:
            return [_only(names, names, source, "arrays")]
        if cells:
            return self._named(_only(cells, cells, source, "cell arrays of views"))
        if len(names) > 2:
            notify(f"{self.path}: took each of {some(names, 20)} for a view")
        return names

    def views(self, source: Source, several: bool) -> list[Found]:
        names = self._named(source.part) if source.part else self._default_views(source, several)
        used = {*names, *self.taken, *self.id_names}
        if not source.part and (unused := [name for name in self.variables if name not in used]):
            notify(f"{self.path}: left out {some(unused, 20)}")
        found = []
        for name in names:
            values, origin = self._load(name), self._origin(name)
            if not values.shape:
                raise InputError(f"{origin} is a single value; a view is (rows, channels)")
            values = values[:, None] if len(values.shape) == 1 else values
            row_keys, column_keys = (self._keys_for(name, n) for n in values.shape[:2])
            view = View(
                values,
                name.replace("/", "_") or source.stem,
                origin,
                keys=row_keys,
                groups=self._groups(values.shape[0]),
                column_ids=column_keys.get("id"),
                codes=self.variables[name].codes,
            )
            found.append(Found(view, self.lengths))
        return found

    def _groups(self, length: int) -> dict[str, np.ndarray]:
        """The vectors of this length that name subjects, or else the only vector of ids."""
        fitting = [n for n in self.id_names if max(self.variables[n].shape) == length]
        subjects = [n for n in fitting if names_subjects(n.rpartition("/")[2])]
        return {n: self._keys(n)["id"] for n in subjects or fitting[: len(fitting) == 1]}
