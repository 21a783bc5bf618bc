"""Chosen rows of a set of views, fetched as whole batches."""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nmca_lightning._data.lags import apart_from, at_one_lag, whole_rows
from nmca_lightning._data.viewset import ViewSet, value_codes
from nmca_lightning._design.design import Design
from nmca_lightning._design.search import CV, find_design
from nmca_lightning._notices import notify
from nmca_lightning._numerics import budgets
from nmca_lightning._numerics.columns import standardise, zero_gaps
from nmca_lightning._numerics.groups import codes
from nmca_lightning._numerics.processes import Processes
from nmca_lightning.errors import InputError

# Blocks that stay in the processor's cache are handled twice as fast.
_BLOCK_VALUES = 2**19
_MAX_BLOCK_ROWS = 2**13
# Channels of a view in which the design is looked for.
_DESIGN_CHANNELS = 128


class Views(list[Any]):
    """The views of some rows, with those rows' ``ViewSet.context`` and numbers, where known."""

    def __init__(
        self,
        views: Iterable[Any] = (),
        context: Tensor | None = None,
        numbers: np.ndarray | None = None,
    ) -> None:
        super().__init__(views)
        self.context, self.numbers = context, numbers


def in_float64(views: Sequence[Any]) -> Views:
    doubles = (None if view is None else torch.as_tensor(view).double() for view in views)
    return Views(doubles, *(getattr(views, name, None) for name in ("context", "numbers")))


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
    return torch.as_tensor(np.require(array, dtype, ["C", "W"]))


def _fetch(view: Any, rows: np.ndarray) -> np.ndarray:
    if isinstance(view, np.ndarray):
        # Twice as fast as indexing, but it would first copy all of an array in another layout.
        return view.take(rows, axis=0) if view.flags.c_contiguous else view[rows]
    if (np.diff(rows) > 0).all():
        return view[rows]
    # A stream reads only rising rows.
    rising, places = np.unique(rows, return_inverse=True)
    return view[rising][places]


def _design_channels(sample: np.ndarray, count: int) -> np.ndarray:
    """The least skewed of (rows, channels), which says nothing of their order or their units."""
    scaled = zero_gaps(standardise(sample))
    skews = np.where(scaled.any(axis=0), np.abs((scaled * scaled * scaled).mean(axis=0)), np.inf)
    return np.flatnonzero(skews.round(6) <= np.sort(skews.round(6))[:count][-1])[: 2 * count]


class Rows:
    """The rows ``index`` of ``data``. Iterating gives them all, in that order, in blocks. Subsets
    keep the ``design``."""

    def __init__(self, data: ViewSet, index: np.ndarray, design: Design | None = None) -> None:
        self.data, self.index, self.design = data, index, design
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
            views=Views((as_tensor(_fetch(view, rows)) for view in self.data.views), context, rows),
            rows=torch.as_tensor(positions),
            labels=None if self._classes is None else torch.as_tensor(self._classes[positions]),
            sources=None if sources is None else as_tensor(sources[rows]),
        )

    def collect(self, function: Callable[[list[Tensor]], Tensor], dim: int = 0) -> Tensor:
        """What ``function`` makes of each block's views, joined along ``dim`` on their device."""
        blocks = self or [self.take()]
        return torch.cat([function(b.views).to(b.views[0].device) for b in blocks], dim)

    def at(self, index: np.ndarray) -> "Rows":
        return Rows(self.data, index, self.design)

    def sample(self, limit: int) -> "Rows":
        """At most ``limit`` of these rows: always the same ones, in their order."""
        if self.count <= limit:
            return self
        positions = np.random.default_rng(0).choice(self.count, limit, replace=False)
        return self.at(self.index[np.sort(positions)])

    def few(self) -> "Rows":
        return self.sample(min(budgets.FEW_ROWS, budgets.quick_rows(self.row_values)))

    def quick(self) -> "Rows":
        return self.sample(budgets.quick_rows(self.row_values))

    def ample(self) -> "Rows":
        return self.sample(budgets.ample_rows(self.row_values))

    def share(self, processes: Processes) -> "Rows":
        """One process's share of these rows."""
        return self.at(self.index[processes.span(self.count)])

    def with_design(self, cv: CV = None) -> "Rows":
        """With their design. Independent rows are put in an order that follows from their values,
        so that the given one changes nothing."""
        data = self.data
        series = Rows(at_one_lag(data), self.index)
        count = max(4, min(_DESIGN_CHANNELS, budgets.QUICK_VALUES // self.count // 16))
        picks = [
            _design_channels(v.flatten(1).numpy(force=True), count)
            for v in series.few().take().views
        ]
        blocks = [[v.flatten(1)[:, p] for v, p in zip(b.views, picks, strict=True)] for b in series]
        design, turns = find_design(
            [torch.cat(parts).numpy(force=True) for parts in zip(*blocks, strict=True)],
            self.index,
            self.groups,
            None if data.labels is None else data.labels[self.index],
            cv,
            is_series=bool(data.lags or data.rate),
            noun=data.group_noun,
        )
        in_memory = all(isinstance(view, np.ndarray) for view in data.views)
        is_shuffled = in_memory and self.count <= budgets.MANY_ROWS and not design.serial
        return Rows(data, turns if is_shuffled else self.index, design)

    def folds(self) -> Tensor:
        """(rows,) the fold of each row, for choosing a solver's settings."""
        assert self.design is not None
        return torch.as_tensor(self.design.folds(self.index))

    def split(self, every_row: bool = False) -> list[tuple["Rows", "Rows"]]:
        """``Design.split``, without the training rows whose lags reach the test rows."""
        assert self.design is not None
        return [
            (self.at(apart_from(self.data, train, test)), self.at(test[: budgets.MANY_ROWS]))
            for train, test in self.design.split(self.index, every_row)
        ]

    def fingerprint(self) -> str:
        """A digest of which rows these are and of a sample of their values."""
        digest = hashlib.sha256(np.ascontiguousarray(self.index, np.int64).data)
        for view in self.sample(64).take().views:
            digest.update(view.float().numpy(force=True).tobytes())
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
