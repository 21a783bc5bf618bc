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

from nmca_lightning.readers.source import reading
from nmca_lightning.streams import Stream, block_rows

# Reading over a gap this long costs about as much as another read.
_GAP_BYTES = 2**15


class Stored(Stream):
    """A C-ordered array in a file. With ``reversed`` axes, its last axis is the rows."""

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
    def _read(self, handle: Any, start: int, stop: int) -> np.ndarray:
        """The rows ``start`` to ``stop``, rows first."""

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        values = np.empty((len(rows), *self.shape[1:]), self.dtype.newbyteorder("="))
        if not len(rows):
            return values
        stride = self.dtype.itemsize * (1 if self.reversed else math.prod(self.shape[1:]))
        is_far = (np.diff(rows) - 1) * stride > _GAP_BYTES
        starts_block = np.diff((rows - rows[0]) // block_rows(self)) > 0
        edges = [0, *(np.flatnonzero(is_far | starts_block) + 1).tolist(), len(rows)]
        with reading(self.path, "an array"), self._open() as handle:
            for first, end in pairwise(edges):
                start, stop = int(rows[first]), int(rows[end - 1]) + 1
                run = self._read(handle, start, stop)
                if len(run) == len(rows) == end - first and run.dtype == values.dtype:
                    return run
                values[first:end] = run[rows[first:end] - start]
        return values


class StoredNpy(Stored):
    def __init__(self, path: Path, shape: tuple[int, ...], dtype: np.dtype, offset: int) -> None:
        super().__init__(path, shape, dtype)
        self.offset = offset

    def _open(self) -> AbstractContextManager[Any]:
        return self.path.open("rb")

    def _read(self, handle: Any, start: int, stop: int) -> np.ndarray:
        width = math.prod(self.shape[1:])
        pieces = np.empty(
            (width, stop - start) if self.reversed else (1, (stop - start) * width), self.dtype
        )
        for number, piece in enumerate(pieces):
            place = number * len(self) + start if self.reversed else start * width
            handle.seek(self.offset + place * self.dtype.itemsize)
            if handle.readinto(piece.view(np.uint8)) < piece.nbytes:
                raise EOFError("it is cut short")
        if self.reversed:
            return pieces.reshape(*self.shape[:0:-1], -1).T
        return pieces.reshape(-1, *self.shape[1:])


class StoredHdf5(Stored):
    def __init__(self, path: Path, shape: tuple[int, ...], dtype: np.dtype, name: str) -> None:
        super().__init__(path, shape, dtype)
        self.name = name

    @contextmanager
    def _open(self) -> Iterator[Any]:
        import h5py

        with h5py.File(self.path, "r", rdcc_nbytes=2**25) as file:
            yield file[self.name]

    def _read(self, handle: Any, start: int, stop: int) -> np.ndarray:
        return handle[..., start:stop].T if self.reversed else handle[start:stop]
