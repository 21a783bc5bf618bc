"""Tables of results, written block by block as CSV, NumPy or HDF5."""

import io
import tempfile
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike

from nmca_lightning.errors import InputError
from nmca_lightning.outputs.atomic import atomic_write, check_free, writing
from nmca_lightning.progress import Progress

_BLOCK_ROWS = 2**15


def _number_cells(values: np.ndarray) -> pa.Array:
    """The fewest digits that give back each number at its own precision; NaN is an empty cell."""
    values = values.astype(values.dtype.newbyteorder("="), copy=False)
    if values.dtype.kind in "iu":
        return pa.array(values).cast(pa.string())
    if values.dtype not in (np.float32, np.float64):
        return pa.array(np.where(np.isnan(values), "", values.astype(str)))
    # Arrow is far quicker than NumPy, but spells exponents otherwise and writes 1.0 as 1.
    unusual = (np.abs(values) < 1e-3) | (np.abs(values) >= 1e6) | (values == np.floor(values))
    cells = pa.array(values, from_pandas=True).cast(pa.string())
    spelled = pa.array(values[unusual].astype(str), pa.string())
    return pc.replace_with_mask(cells, pa.array(unusual), spelled).fill_null("")


def _text_cells(values: Sequence[str] | np.ndarray) -> pa.Array:
    """Text that a spreadsheet will not run as a formula, in quotes where CSV needs them."""
    cells = pc.replace_substring_regex(pa.array(values, pa.string()), r"^([-=+@\t\r])", r"'\1")
    cells = pc.replace_substring(cells, '"', '""')
    return pc.replace_substring_regex(cells, r'(?s)^(.*[",\r\n].*)$', r'"\1"')


def csv_lines(columns: Iterable[np.ndarray]) -> str:
    """A line for each row of the (rows,) columns of text or numbers."""
    cells = [_text_cells(c) if c.dtype.kind in "UO" else _number_cells(c) for c in columns]
    return "\r\n".join([*pc.binary_join_element_wise(*cells, ",").to_pylist(), ""])


def csv_header(names: Sequence[str]) -> str:
    return ",".join(_text_cells(names).to_pylist()) + "\r\n"


class _Csv:
    def __init__(self, path: Path, n_rows: int, stack: ExitStack) -> None:
        self.file = stack.enter_context(path.open("w", encoding="utf-8", newline=""))

    def write(self, start: int, arrays: dict[str, np.ndarray]) -> None:
        (_, ids), *blocks = arrays.items()
        if start == 0:
            names = [f"{name}_{k + 1}" for name, block in blocks for k in range(block.shape[1])]
            self.file.write(csv_header(["id", *names]))
        self.file.write(csv_lines([ids, *(column for _, block in blocks for column in block.T)]))


class _DeferredErrors(io.FileIO):
    """A file that reports a failed write only when asked, as HDF5 crashes after seeing one.

    HDF5 also reads back what it wrote, so from the failure on, writes are kept in memory.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(path, "w+")
        self.failure: OSError | None = None
        self.unwritten: list[tuple[int, bytes]] = []

    def write(self, data: Any) -> int:
        start, whole = self.tell(), memoryview(data).cast("B")
        try:
            while not self.failure and (done := self.tell() - start) < len(whole):
                super().write(whole[done:])
        except OSError as error:
            self.failure = error
        if self.failure:
            self.unwritten.append((start, bytes(whole)))
        return len(whole)

    def readinto(self, buffer: Any) -> int:
        start, target = self.tell(), memoryview(buffer).cast("B")
        target[:] = self.read(len(target)).ljust(len(target), b"\0")
        for place, data in self.unwritten:
            part = data[max(0, start - place) : max(0, start + len(target) - place)]
            target[max(0, place - start) :][: len(part)] = part
        return len(target)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.failure = error
            return 0

    def check(self, *_: Any) -> None:
        if self.failure:
            raise self.failure


class _Hdf5:
    def __init__(self, path: Path, n_rows: int, stack: ExitStack) -> None:
        import h5py

        self.raw = stack.enter_context(_DeferredErrors(path))
        stack.push(self.raw.check)
        self.file = stack.enter_context(h5py.File(self.raw, "w", track_order=True))
        self.n_rows, self.text = n_rows, h5py.string_dtype()

    def write(self, start: int, arrays: dict[str, np.ndarray]) -> None:
        for name, array in arrays.items():
            dtype = self.text if array.dtype.kind == "U" else array.dtype
            if start == 0:
                self.file.create_dataset(name, (self.n_rows, *array.shape[1:]), dtype)
            self.file[name][start : start + len(array)] = array.astype(dtype)
            self.raw.check()


class _Npz:
    """A zip file takes one member at a time, so the blocks wait on disk until the end."""

    def __init__(self, path: Path, n_rows: int, stack: ExitStack) -> None:
        self.path, self.n_rows = path, n_rows
        self.files = stack.enter_context(ExitStack())
        self.spools: dict[str, tuple[IO[bytes], list[np.ndarray]]] = {}
        stack.push(lambda failure, *_: None if failure else self._pack())

    def write(self, start: int, arrays: dict[str, np.ndarray]) -> None:
        for name, array in arrays.items():
            if start == 0:
                file = tempfile.TemporaryFile(dir=self.path.parent)  # noqa: SIM115
                self.spools[name] = self.files.enter_context(file), []
            np.save(self.spools[name][0], array)
            self.spools[name][1].append(array[:0].copy())

    def _pack(self) -> None:
        with Progress(f"Packing {self.path.name}"), zipfile.ZipFile(self.path, "w") as archive:
            for name, (spool, empties) in self.spools.items():
                # Text ids may be longer in a later block than in the first.
                empty = np.concatenate(empties)
                header = np.lib.format.header_data_from_array_1_0(empty)
                header["shape"] = (self.n_rows, *empty.shape[1:])
                spool.seek(0)
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array_header_1_0(member, header)
                    for _ in empties:
                        member.write(np.load(spool).astype(empty.dtype).tobytes())


_FORMATS: dict[str, type[_Csv | _Npz | _Hdf5]] = {
    ".csv": _Csv,
    ".npz": _Npz,
    ".h5": _Hdf5,
    ".hdf5": _Hdf5,
}


class TableWriter:
    """A context manager that writes ``n_rows`` of results, block by block, in row order.

    The suffix chooses the format. A CSV has the columns ``id``, ``<name>_1``, ``<name>_2``, ...;
    ``.npz`` and HDF5 hold ``id`` (rows,) and one (rows, K) array a name.
    """

    def __init__(self, path: str | Path, n_rows: int, overwrite: bool = False) -> None:
        self.path, self.n_rows, self.overwrite = Path(path), n_rows, overwrite
        if self.path.suffix.lower() not in _FORMATS:
            raise InputError(f"Cannot write {path}: end its name in one of {', '.join(_FORMATS)}")
        check_free(self.path.parent, [self.path.name], overwrite)

    def __enter__(self) -> Self:
        path, self._written = self.path, 0
        with ExitStack() as stack:
            draft = stack.enter_context(atomic_write(path.parent, [path.name], self.overwrite))
            self._sink = _FORMATS[path.suffix.lower()](draft / path.name, self.n_rows, stack)
            stack.push(self._check_whole)
            self._stack = stack.pop_all()
        return self

    def write(self, row_ids: ArrayLike, blocks: Mapping[str, np.ndarray]) -> None:
        """Add the next rows: their (rows,) ids, and a (rows, K) array for each name."""
        ids = np.asarray(row_ids)
        arrays = {"id": ids if ids.dtype.kind in "iuf" else ids.astype(str)}
        for name, block in blocks.items():
            if name == "id" or len(block) != len(ids):
                raise InputError(f"Cannot write {name!r}, {len(block)} rows, beside {len(ids)} ids")
            arrays[name] = np.asarray(block)
        with Progress(f"Writing {self.path.name}") as bar, writing(self.path.parent):
            for start in range(0, len(ids) or 1, _BLOCK_ROWS):
                bar.detail = f"row {self._written:,} of {self.n_rows:,}"
                part = {name: array[start : start + _BLOCK_ROWS] for name, array in arrays.items()}
                self._sink.write(self._written, part)
                self._written += len(part["id"])

    def _check_whole(self, failure: Any, *_: Any) -> None:
        if failure is None and self._written != self.n_rows:
            raise InputError(f"{self.path} got {self._written} of {self.n_rows} rows")

    def __exit__(self, *failure: Any) -> None:
        self._stack.__exit__(*failure)
