"""Files of named arrays: NumPy, HDF5 and MATLAB.

Each reader gives the file's variables by name, without reading their values where the format
allows. A member of a group, struct or cell array is called ``group/member`` or ``cell/1``.
"""

import math
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from nmca_lightning._data.streams import check_size, check_sparse_size
from nmca_lightning._notices import notify
from nmca_lightning._readers.source import Options, Source
from nmca_lightning._readers.stored import StoredBytes, stream_dataset
from nmca_lightning.errors import InputError

_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"


@dataclass(frozen=True)
class Variable:
    """An array's shape and NumPy kind; ``load`` gives its values, or a stream of them.

    ``codes`` are the numbers that the file declares to stand for a missing value.
    """

    shape: tuple[int, ...]
    kind: str
    load: Callable[[], Any]
    codes: tuple[float, ...] = ()

    @property
    def is_vector(self) -> bool:
        return self.kind != "V" and sum(size > 1 for size in self.shape) == 1

    @property
    def is_matrix(self) -> bool:
        return self.kind in "fiubc" and sum(size > 1 for size in self.shape) > 1


Variables = dict[str, Variable]


def _held(values: Any) -> Variable:
    return Variable(values.shape, values.dtype.kind, lambda: values)


def _streams(shape: tuple[int, ...], dtype: np.dtype, options: Options) -> bool:
    size = math.prod(shape) * dtype.itemsize
    is_view = sum(length > 1 for length in shape) > 1 and dtype.kind in "fiub"
    return is_view and size > options.stream_above_mb * 2**20


def _npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    if np.lib.format.read_magic(file) == (1, 0):
        return np.lib.format.read_array_header_1_0(file)
    return np.lib.format.read_array_header_2_0(file)


def _check_plain(shape: tuple[int, ...], dtype: np.dtype, origin: str) -> None:
    if dtype.hasobject:
        raise InputError(
            f"{origin} holds pickled objects, which are unsafe to load; save numbers or strings"
        )
    check_size(shape, origin)


@contextmanager
def open_npy(source: Source, options: Options) -> Iterator[Variables]:
    with source.path.open("rb") as file:
        shape, fortran, dtype = _npy_header(file)
        stored = shape[::-1] if fortran else shape
        if _streams(shape, dtype, options):
            values: Any = StoredBytes(source.path, stored, dtype, file.tell())
            if source.path.stat().st_size < file.tell() + math.prod(shape) * dtype.itemsize:
                raise EOFError("it is cut short")
        else:
            _check_plain(shape, dtype, str(source.path))
            values = np.empty(stored, dtype)
            if file.readinto(values.reshape(-1).view(np.uint8)) < values.nbytes:
                raise EOFError("it is cut short")
    yield {"": _held(values.T if fortran else values)}


@contextmanager
def open_npz(source: Source, options: Options) -> Iterator[Variables]:
    def load(member: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        _check_plain(shape, dtype, f"{source.path}:{member.removesuffix('.npy')}")
        with archive.open(member) as file:
            return np.lib.format.read_array(file, allow_pickle=False)

    with zipfile.ZipFile(source.path) as archive:
        variables = {}
        for member in archive.namelist():
            with archive.open(member) as file:
                shape, _, dtype = _npy_header(file)
            variable = Variable(shape, dtype.kind, partial(load, member, shape, dtype))
            variables[member.removesuffix(".npy")] = variable
        if variables.keys() >= {"format", "shape", "data"}:
            import scipy.sparse

            check_sparse_size(variables["shape"].load(), str(source.path))
            variables = {"": _held(scipy.sparse.load_npz(source.path))}
        yield variables


def _cell_members(name: str, members: list[tuple[str, Variable]]) -> Iterator[tuple[str, Variable]]:
    """A cell array of single strings is one vector of text; any other keeps its members."""
    if len(members) > 1 and all(v.kind == "U" and v.shape == (1,) for _, v in members):
        yield (
            name,
            Variable((len(members),), "U", lambda: np.hstack([v.load() for _, v in members])),
        )
    else:
        yield from members


def _mention_object(path: Path, name: str) -> None:
    notify(
        f"{path}: left out {name!r}, a MATLAB string, function or object, which only MATLAB "
        "reads. Save text with cellstr"
    )


def _fill_values(dataset: Any) -> tuple[float, ...]:
    """What stands for a gap, by the CF conventions or as the dataset's own fill value."""
    if dataset.dtype.kind not in "fiu":
        return ()
    declared = [np.ravel(dataset.attrs.get(key, [])) for key in ("_FillValue", "missing_value")]
    # HDF5 fills with 0 by default, which is data.
    declared.append(np.ravel(dataset.fillvalue or []))
    return tuple(float(code) for codes in declared if codes.dtype.kind in "fiu" for code in codes)


def _hdf5_members(
    name: str, item: Any, path: Path, options: Options, depth: int = 0
) -> Iterator[tuple[str, Variable]]:
    import h5py
    import scipy.sparse

    def inside(children: Any) -> list[tuple[str, Variable]]:
        return [
            member
            for key, child in children
            for member in _hdf5_members(
                f"{name}/{key}".lstrip("/"), child, path, options, depth + 1
            )
        ]

    def load() -> Any:
        if _streams(item.shape, item.dtype, options):
            values = stream_dataset(item)
        else:
            check_size(item.shape, f"{path}:{name}")
            is_text = h5py.check_string_dtype(item.dtype)
            values = item.asstr(options.encoding)[()] if is_text else item[()]
        # MATLAB writes column by column, so h5py shows its axes reversed.
        return values.T if matlab_class else values

    def load_sparse() -> Any:
        check_sparse_size(shape, f"{path}:{name}")
        return scipy.sparse.csc_array((item["data"][()], item["ir"][()], item["jc"][()]), shape)

    if depth > 8:
        raise InputError(f"{path}:{name} is nested too deeply, or contains itself")
    if "pandas_type" in item.attrs:
        raise InputError(f"{path} is a pandas store, whose ids are not read; save it as Parquet")
    matlab_class = item.attrs.get("MATLAB_class")
    if "MATLAB_object_decode" in item.attrs or matlab_class == b"function_handle":
        _mention_object(path, name)
    elif isinstance(item, h5py.Group):
        if "MATLAB_sparse" in item.attrs:
            shape = (int(item.attrs["MATLAB_sparse"]), len(item["jc"]) - 1)
            yield name, Variable(shape, "f", load_sparse)
        else:
            children = ((key, child) for key, child in item.items() if child is not None)
            yield from inside((key, child) for key, child in children if key[0] != "#")
    elif not isinstance(item, h5py.Dataset) or not item.shape or "MATLAB_empty" in item.attrs:
        return
    elif matlab_class == b"cell":
        cells = (item.file[reference] for reference in item[()].flat)
        yield from _cell_members(name, inside(enumerate(cells, 1)))
    elif matlab_class == b"char":
        lines = item.shape[-1:]
        yield name, Variable(lines, "U", lambda: np.array(["".join(map(chr, r)) for r in load()]))
    else:
        shape = item.shape[::-1] if matlab_class else item.shape
        yield name, Variable(shape, item.dtype.kind, load, _fill_values(item))


@contextmanager
def open_hdf5(source: Source, options: Options) -> Iterator[Variables]:
    import h5py

    with h5py.File(source.path, "r") as file:
        yield dict(_hdf5_members("", file, source.path, options))


def _v5_members(name: str, values: Any, path: Path) -> Iterator[tuple[str, Variable]]:
    from scipy.io.matlab import MatlabFunction, MatlabOpaque

    if isinstance(values, MatlabFunction | MatlabOpaque):
        _mention_object(path, name)
    elif not hasattr(values, "dtype"):
        return
    elif values.dtype.names and values.size == 1:
        for field in values.dtype.names:
            yield from _v5_members(f"{name}/{field}", values[field].item(), path)
    elif values.dtype.kind == "O":
        cells = enumerate(values.ravel("F"), 1)
        members = [m for n, cell in cells for m in _v5_members(f"{name}/{n}", cell, path)]
        yield from _cell_members(name, members)
    else:
        yield name, _held(values)


@contextmanager
def open_matlab(source: Source, options: Options) -> Iterator[Variables]:
    import scipy.io

    # Version 7.3 is HDF5 after a 512-byte header, whose text may claim an older version.
    with source.path.open("rb") as file:
        start = file.read(520)
    if _HDF5_SIGNATURE in (start[:8], start[512:]):
        with open_hdf5(source, options) as variables:
            yield variables
        return
    contents = scipy.io.loadmat(source.path)
    own = (name for name in contents if not name.startswith("__"))
    yield dict(member for name in own for member in _v5_members(name, contents[name], source.path))
