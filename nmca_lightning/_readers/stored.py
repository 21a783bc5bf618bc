"""Arrays in files, read by runs of rows. Nothing is mapped, so memory use stays flat."""

import copy
import math
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np

from nmca_lightning._data.streams import Stream, block_rows
from nmca_lightning._readers.source import reading


class Stored(Stream):
    """A C-ordered array in a file. With ``reversed`` axes, its last axis is the rows."""

    # Reading over a gap this long costs about as much as another read.
    gap_bytes: int

    def __init__(self, path: Path, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.path, self.shape, self.dtype = path.absolute(), shape, dtype
        self.reversed = False

    @property
    def T(self) -> Self:
        other = copy.copy(self)
        other.shape, other.reversed = self.shape[::-1], not self.reversed
        return other

    @abstractmethod
    def _open(self) -> AbstractContextManager[Any]: ...

    @abstractmethod
    def _read(self, handle: Any, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """The runs of rows from ``starts`` to ``stops``, one after another, rows first."""

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        values = np.empty((len(rows), *self.shape[1:]), self.dtype.newbyteorder("="))
        if not len(rows):
            return values
        with reading(self.path, "an array"), self._open() as handle:
            if rows[-1] - rows[0] + 1 == len(rows) and np.all(rows[1:] > rows[:-1]):
                return self._read(handle, rows[:1], rows[-1:] + 1).astype(values.dtype, copy=False)
            stride = self.dtype.itemsize * (1 if self.reversed else math.prod(self.shape[1:]))
            steps = np.diff(rows, prepend=rows[0])
            is_far = (steps - 1) * stride > self.gap_bytes
            # Where each row would lie if the runs were read end to end.
            places = np.cumsum(np.where(is_far, 1, steps))
            edges = np.flatnonzero(np.diff(places // block_rows(self))) + 1
            for first, end in pairwise([0, *edges, len(rows)]):
                breaks = first + 1 + np.flatnonzero(is_far[first + 1 : end])
                starts, lasts = rows[np.append(first, breaks)], rows[np.append(breaks, end) - 1]
                runs = self._read(handle, starts, lasts + 1)
                values[first:end] = runs[places[first:end] - places[first]]
        return values


class StoredBytes(Stored):
    """An array that lies in one piece from ``offset``, as in .npy and in unchunked HDF5."""

    gap_bytes = 2**13

    def __init__(self, path: Path, shape: tuple[int, ...], dtype: np.dtype, offset: int) -> None:
        super().__init__(path, shape, dtype)
        self.offset = offset

    def _open(self) -> AbstractContextManager[Any]:
        # Every read follows a seek, so a large buffer would fetch bytes that nobody wants.
        return self.path.open("rb", buffering=64)

    def _read(self, handle: Any, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        width, lengths = math.prod(self.shape[1:]), stops - starts
        runs = np.empty(lengths.sum() * width, self.dtype)
        if self.reversed:
            starts = (np.arange(width)[:, None] * len(self) + starts).ravel()
            lengths = np.tile(lengths, width)
        stride = self.dtype.itemsize * (1 if self.reversed else width)
        offsets, sizes = self.offset + starts.astype(np.int64) * stride, lengths * np.int64(stride)
        unfilled = runs.view(np.uint8).data
        for offset, size in zip(offsets.tolist(), sizes.tolist(), strict=True):
            handle.seek(offset)
            if handle.readinto(unfilled[:size]) < size:
                raise EOFError("it is cut short")
            unfilled = unfilled[size:]
        if self.reversed:
            return runs.reshape(*self.shape[:0:-1], -1).T
        return runs.reshape(-1, *self.shape[1:])


class StoredHdf5(Stored):
    """A dataset that only the HDF5 library can piece together, as when chunked or compressed."""

    gap_bytes = 2**15

    def __init__(self, path: Path, shape: tuple[int, ...], dtype: np.dtype, name: str) -> None:
        super().__init__(path, shape, dtype)
        self.name = name

    @contextmanager
    def _open(self) -> Iterator[Any]:
        import h5py

        with h5py.File(self.path, "r", rdcc_nbytes=2**25) as file:
            yield file[self.name]

    def _read(self, handle: Any, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        spans = map(slice, starts.tolist(), stops.tolist())
        runs = [handle[..., span].T if self.reversed else handle[span] for span in spans]
        return runs[0] if len(runs) == 1 else np.concatenate(runs)


def stream_dataset(dataset: Any) -> Stored:
    """An ``h5py.Dataset`` as a stream."""
    from h5py.h5t import py_create

    # A link may have led to another file.
    path, offset = Path(dataset.file.filename), dataset.id.get_offset()
    is_raw = offset is not None and dataset.id.get_type() == py_create(dataset.dtype)
    if is_raw and dataset.id.get_storage_size() == dataset.nbytes:
        return StoredBytes(path, dataset.shape, dataset.dtype, offset)
    return StoredHdf5(path, dataset.shape, dataset.dtype, dataset.name)
