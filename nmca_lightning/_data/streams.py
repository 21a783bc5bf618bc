"""Views that stay on disk or sparse, and the limit on those that do not."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from nmca_lightning.errors import InputError

MAX_VALUES, MAX_SPARSE_CELLS, MAX_SPARSE_SIDE = 2**30, 2**35, 2**24
_BLOCK_BYTES, _DENSE_VALUES = 2**23, 2**25


def check_size(shape: Sequence[int], origin: str) -> None:
    """Refuse an array that is too large to hold, before any of it is read."""
    if math.prod(map(int, shape)) > MAX_VALUES:
        raise InputError(
            f"{origin} is too large to load: the limit is {MAX_VALUES:,} values. "
            "Save it as .npy or HDF5, which stream from disk"
        )


def check_sparse_size(shape: Sequence[int], origin: str) -> None:
    """Refuse a sparse matrix whose cells, zeros included, would take hours to go through."""
    if math.prod(map(int, shape)) > MAX_SPARSE_CELLS or max(shape) > MAX_SPARSE_SIDE:
        raise InputError(
            f"{origin} is too large: a sparse view may have {MAX_SPARSE_CELLS:,} cells, zeros "
            f"included, and {MAX_SPARSE_SIDE:,} rows or channels"
        )


class Stream(ABC):
    """A (rows, *shape) view that is read a few rows at a time. It keeps no file open."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @abstractmethod
    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        """The values at rising row numbers."""

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        whole = np.empty(self.shape, dtype or self.dtype)
        for start, block in blocks(self):
            whole[start : start + len(block)] = block
        return whole


class Sparse(Stream):
    """A SciPy sparse matrix, of which only the rows that are read become dense."""

    def __init__(self, matrix: Any) -> None:
        self.matrix, self.shape = matrix.tocsr(), matrix.shape
        # Single precision holds any likely count.
        is_count = matrix.dtype.kind in "biu" and self.matrix.data.max(initial=0) <= 2**24
        self.dtype = np.dtype(np.float32) if is_count else np.result_type(matrix.dtype, np.float32)

    @property
    def T(self) -> "Sparse":
        return Sparse(self.matrix.T)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return self.matrix[rows].astype(self.dtype, copy=False).toarray()


def from_sparse(matrix: Any, origin: str) -> np.ndarray | Stream:
    """A small sparse matrix as an array, and a large one as a stream."""
    check_sparse_size(matrix.shape, origin)
    if math.prod(matrix.shape) > _DENSE_VALUES and matrix.ndim == 2 and matrix.dtype.kind != "c":
        # Settings are chosen on this many rows, which are made dense together.
        if min(matrix.shape[0], 2000) * matrix.shape[1] > MAX_VALUES:
            raise InputError(f"{origin} is too large, with {matrix.shape[1]:,} channels")
        return Sparse(matrix)
    check_size(matrix.shape, origin)
    return matrix.toarray()


def select_channels(values: np.ndarray | Stream, places: np.ndarray) -> np.ndarray | Stream:
    """The channels at these ``places``, with NaN for a place of -1."""
    if isinstance(values, Stream):
        return _Selected(values, places)
    values = values[:, places]
    if (places < 0).any():
        values = values.astype(np.result_type(values, np.float32))
        values[:, places < 0] = np.nan
    return values


class _Selected(Stream):
    def __init__(self, source: Stream, places: np.ndarray) -> None:
        self.source, self.places = source, places
        self.shape = (len(source), len(places), *source.shape[2:])
        self.dtype = np.result_type(source.dtype, np.float32)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return np.asarray(select_channels(self.source[rows], self.places), self.dtype)


def block_rows(values: np.ndarray | Stream) -> int:
    return max(1, _BLOCK_BYTES // (math.prod(values.shape[1:]) * values.dtype.itemsize))


def sample_rows(values: np.ndarray | Stream, limit: int) -> np.ndarray:
    """At most ``limit`` evenly spread row numbers, and fewer of very wide rows."""
    count = min(limit, max(block_rows(values), 64))
    return np.arange(0, len(values), -(-len(values) // count))


def blocks(values: np.ndarray | Stream) -> Iterator[tuple[int, np.ndarray]]:
    """Each run of rows that fills a few megabytes, after the number of its first row."""
    step = block_rows(values)
    for start in range(0, len(values), step):
        stop = min(start + step, len(values))
        if isinstance(values, Stream):
            yield start, values[np.arange(start, stop)]
        else:
            yield start, values[start:stop]


class Edited(Stream):
    """A view with its rows rearranged, or with codes for a missing value turned to NaN.

    Args:
        places: (rows,) the row of ``source`` that each row shows, or -1 for a row of NaN.
        blank: Channels whose values become 0.
    """

    def __init__(
        self,
        source: np.ndarray | Stream,
        places: np.ndarray,
        codes: Sequence[float] = (),
        blank: Sequence[int] = (),
    ) -> None:
        self.source, self.places, self.blank = source, places, list(blank)
        self.shape = (len(places), *source.shape[1:])
        has_gaps = len(codes) or (places < 0).any()
        self.dtype = np.result_type(source.dtype, np.float32) if has_gaps else source.dtype
        self.codes = np.array(codes, self.dtype)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        places = self.places[rows]
        if isinstance(self.source, Stream):
            wanted, repeat = np.unique(places.clip(0), return_inverse=True)
            values = self.source[wanted][repeat]
        else:
            values = self.source[places]
        values = values.astype(self.dtype, copy=False)
        if (absent := places < 0).any():
            values[absent] = np.nan
        for code in self.codes:
            values[values == code] = np.nan
        if self.blank:
            values[:, self.blank] = np.abs(values[:, self.blank] * False)
        return values


def edit(
    values: np.ndarray | Stream,
    places: np.ndarray,
    codes: Sequence[float] = (),
    blank: Sequence[int] = (),
) -> Any:
    """``Edited``, carried out at once unless the view is a stream."""
    # A join leaves the first view's rows where they are.
    if not len(codes) and not blank and np.array_equal(places, np.arange(len(values))):
        return values
    edited = Edited(values, places, codes, blank)
    return edited if isinstance(values, Stream) else edited[np.arange(len(edited))]
