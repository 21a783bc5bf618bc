"""Chosen rows of a set of views, fetched as whole batches."""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nmca_lightning._data.lags import whole_rows
from nmca_lightning._data.splits import N_FOLDS, Splitter, codes
from nmca_lightning._data.viewset import ViewSet, value_codes
from nmca_lightning._notices import notify
from nmca_lightning._numerics.processes import Processes
from nmca_lightning.errors import InputError

# Blocks that stay in the processor's cache are handled twice as fast.
_BLOCK_VALUES = 2**19
_MAX_BLOCK_ROWS = 2**13


class Views(list[Any]):
    """The views of some rows, with those rows' ``ViewSet.context`` if they have one."""

    def __init__(self, views: Iterable[Any] = (), context: Tensor | None = None) -> None:
        super().__init__(views)
        self.context = context


def in_float64(views: Sequence[Any]) -> Views:
    doubles = (None if view is None else torch.as_tensor(view).double() for view in views)
    return Views(doubles, getattr(views, "context", None))


class Batch(NamedTuple):
    """What every step receives.

    Attributes:
        views: One (rows, *shape) tensor a view, in the data's own units.
        rows: (rows,) positions within the part (training, validation, ...) they come from. None
            for a DataLoader's batch.
        labels: (rows,) class numbers, where known.
        sources: (rows, K) true shared components, where known.
        n_shared: The rows of the whole batch, if this is one process's slice of it.
        context: (rows, covariates + 1) codes of the covariates and the group, where there are any.
        extras: The other entries of a DataLoader's dict, such as weights.
    """

    views: list[Tensor]
    rows: Any = None
    labels: Tensor | None = None
    sources: Tensor | None = None
    n_shared: int | None = None
    context: Any = None
    extras: Any = None


def as_tensor(array: np.ndarray) -> Tensor:
    """Wrap an array of any layout; float32 stays so and other kinds become float64."""
    dtype = np.float32 if array.dtype in (np.float32, np.uint8) else np.float64
    return torch.from_numpy(np.require(array, dtype, ["C", "W"]))


def _fetch(view: Any, rows: np.ndarray) -> np.ndarray:
    # Twice as fast as indexing, but it would first copy all of an array in another layout.
    in_order = isinstance(view, np.ndarray) and view.flags.c_contiguous
    return view.take(rows, axis=0) if in_order else view[rows]


class Rows:
    """The rows ``index`` (rising) of ``data``. Iterating gives them all, in order, in blocks."""

    def __init__(self, data: ViewSet, index: np.ndarray) -> None:
        self.data = data
        self.index = index
        self.count = len(index)
        self.row_values = sum(math.prod(view.shape[1:]) for view in data.views)
        self.block_rows = min(_MAX_BLOCK_ROWS, max(64, _BLOCK_VALUES // self.row_values))

    def __len__(self) -> int:
        """The number of blocks, as Lightning expects of a loader; ``count`` is that of rows."""
        return math.ceil(self.count / self.block_rows)

    def __iter__(self) -> Iterator[Batch]:
        for start in range(0, self.count, self.block_rows):
            yield self.take(np.arange(start, min(start + self.block_rows, self.count)))

    @cached_property
    def _classes(self) -> np.ndarray | None:
        return None if self.data.labels is None else codes(self.data.labels[self.index])

    @property
    def groups(self) -> np.ndarray | None:
        return None if self.data.groups is None else self.data.groups[self.index]

    def take(self, positions: np.ndarray | None = None) -> Batch:
        """Fetch the rows at rising ``positions``, or all of them."""
        if positions is None:
            positions = np.arange(self.count)
        rows, sources = self.index[positions], self.data.sources
        context = None if self.data.context is None else as_tensor(self.data.context[rows])
        return Batch(
            context=context,
            views=Views((as_tensor(_fetch(view, rows)) for view in self.data.views), context),
            rows=torch.from_numpy(positions),
            labels=None if self._classes is None else torch.from_numpy(self._classes[positions]),
            sources=None if sources is None else as_tensor(sources[rows]),
        )

    def collect(self, function: Callable[[list[Tensor]], Tensor], dim: int = 0) -> Tensor:
        """What ``function`` makes of each block's views, joined along ``dim`` on the CPU."""
        return torch.cat([function(block.views).cpu() for block in self or [self.take()]], dim)

    def sample(self, limit: int) -> "Rows":
        """At most ``limit`` of these rows: always the same ones, in their order."""
        if self.count <= limit:
            return self
        positions = np.random.default_rng(0).choice(self.count, limit, replace=False)
        return Rows(self.data, self.index[np.sort(positions)])

    def share(self, processes: Processes) -> "Rows":
        """One process's share of these rows."""
        return Rows(self.data, self.index[processes.span(self.count)])

    def folds(self) -> Tensor:
        """(rows,) the fold of each row, for choosing a solver's settings."""
        splitter = Splitter(self.count, self.groups)
        if self.data.lags and not (splitter.grouped and splitter.n_units >= N_FOLDS):
            # Lags would reach across the ends of short runs.
            return torch.from_numpy(Splitter(self.count, serial=True).folds(N_FOLDS))
        return torch.from_numpy(splitter.interleaved_folds())

    def fingerprint(self) -> str:
        """A digest of which rows these are and of a sample of their values."""
        digest = hashlib.sha256(np.ascontiguousarray(self.index, np.int64).data)
        for view in self.sample(64).take().views:
            digest.update(view.float().numpy().tobytes())
        return digest.hexdigest()


def paired_rows(data: ViewSet, quiet: bool = False) -> Rows:
    """The rows that can be fitted: they have two views or more, every covariate and every lag."""
    index = np.arange(len(data)) if data.paired is None else data.paired
    if not len(index):
        raise InputError(f"No row has two views, out of {', '.join(data.names)}")
    if len(index) < len(data) and not quiet:
        notify(f"{len(data) - len(index)} rows have one view; they serve only for prediction")
    # What cannot be removed from a row would be found in it as shared.
    for name, values in data.covariates.items():
        if (lacks := np.isnan(value_codes(values[index]))).all():
            raise InputError(f"The covariate {name!r} is missing in every row that has the others")
        if lacks.any() and not quiet:
            notify(f"{lacks.sum()} rows lack {name!r}; they serve only for prediction")
        index = index[~lacks]
    return Rows(data, whole_rows(data, index))
