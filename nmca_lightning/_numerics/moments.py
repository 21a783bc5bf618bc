"""Means and covariances in float64 that add up over batches."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from itertools import accumulate, combinations, pairwise
from typing import Self

import torch
from torch import Tensor

from nmca_lightning._numerics.threads import in_parallel

_CACHED_VALUES = 2**16


def spans(widths: Sequence[int]) -> list[slice]:
    """Where each view's columns lie when the views stand side by side."""
    return [slice(start, stop) for start, stop in pairwise(accumulate(widths, initial=0))]


def by_blocks(function: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
    """A ``function`` of each of (rows, channels), applied to as many rows at a time as stay in a
    processor's cache."""
    if torch.compiler.is_exporting() or not values.is_cpu:
        return function(values)
    if len(values) <= (size := max(64, _CACHED_VALUES // values.shape[1])):
        return function(values)
    return torch.cat(in_parallel(function, values.split(size), size=_CACHED_VALUES))


def may_have_gaps(values: Tensor) -> bool:
    """A sum is far quicker than a mask. A GPU is not asked, as that would wait for it."""
    if not isinstance(values, Tensor):
        return False
    return not values.is_cpu or torch.compiler.is_exporting() or bool(values.sum().isnan())


def without_gaps(values: Tensor) -> Tensor:
    """With 0 for NaN. It may be ``values`` itself."""
    return values.nan_to_num() if may_have_gaps(values) else values


def present(view: Tensor) -> Tensor:
    """(rows,) False where a view is missing altogether."""
    if not may_have_gaps(view):
        return torch.ones(len(view), dtype=torch.bool, device=view.device)
    return ~view.isnan().flatten(1).all(dim=1)


def is_complete(views: Sequence[Tensor]) -> Tensor:
    """(rows,) True where each view is either whole or missing altogether."""
    if not any(map(may_have_gaps, views)):
        return torch.ones(len(views[0]), dtype=torch.bool)
    partial = [view.isnan().flatten(1).any(dim=1) & present(view) for view in views]
    return ~torch.stack(partial).any(dim=0)


def blank_missing(features: Tensor, view: Tensor) -> Tensor:
    """(rows, width) ``features`` of a view, made NaN in the rows where that view is missing."""
    if not may_have_gaps(view):
        return features
    return torch.where(present(view)[:, None], features, torch.nan)


class Moments:
    """Weighted sums and cross-products of (rows, width) blocks whose mean is not far from 0."""

    def __init__(self, width: int) -> None:
        self.count = torch.zeros((), dtype=torch.float64)
        self.total = torch.zeros(width, dtype=torch.float64)
        self._lower = torch.zeros(width, width, dtype=torch.float64)
        self._strip = 128 if width < 2000 else 256

    def add(self, block: Tensor, weights: Tensor | None = None) -> None:
        """The products are taken at the block's precision, and summed in float64."""
        weighted = block if weights is None else block * weights[:, None].to(block)
        self.count += len(block) if weights is None else weights.sum()
        self.total += weighted.sum(dim=0, dtype=torch.float64)

        def add_strip(start: int) -> None:
            stop = start + self._strip
            self._lower[start:stop, :stop] += weighted[:, start:stop].T @ block[:, :stop]

        # Only the lower triangle, longest strip first: half the work of a full product.
        in_parallel(add_strip, range(0, block.shape[1], self._strip)[::-1], size=block.numel() // 8)

    def merge(self, other: "Moments") -> None:
        self.count += other.count
        self.total += other.total
        self._lower += other._lower

    @property
    def mean(self) -> Tensor:
        return self.total / self.count.clamp_min(1e-300)

    def scatter(self) -> Tensor:
        """(width, width) the sum of centred outer products."""
        full = self._lower.clone()
        for start in range(0, len(full), self._strip):
            full[:start, start : start + self._strip] = full[start : start + self._strip, :start].T
        return full.addr_(self.total, self.mean, alpha=-1)


class ViewMoments:
    """Moments of views side by side. A row that lacks a view counts for each pair that it has."""

    def __init__(self, widths: Sequence[int]) -> None:
        self.widths = list(widths)
        self._complete = Moments(sum(widths))
        self._pairs: dict[tuple[int, int], Moments] = {}

    def add(self, views: Sequence[Tensor], weights: Tensor | None = None) -> "ViewMoments":
        """Add (rows, width) views, in which a missing view's row is NaN."""
        if not any(may_have_gaps(view[:, 0]) for view in views):
            # Joined along whichever axis they lie in memory.
            by_row = views[0].is_contiguous()
            joined = torch.cat(list(views), 1) if by_row else torch.cat([v.T for v in views]).T
            self._complete.add(joined, weights)
            return self
        has = torch.stack([~view[:, 0].isnan() for view in views])
        complete = has.all(dim=0)
        pairs = combinations(range(len(views)), 2)
        for members in (range(len(views)), *pairs) if len(views) > 2 else (range(2),):
            whole = len(members) == len(views)
            rows = complete if whole else has[list(members)].all(dim=0) & ~complete
            (self._complete if whole else self._pair(*members)).add(
                torch.cat([views[member][rows] for member in members], dim=1),
                None if weights is None else weights[rows],
            )
        return self

    def __add__(self, other: Self) -> Self:
        both = deepcopy(self)
        both._complete.merge(other._complete)
        for pair, moments in other._pairs.items():
            both._pair(*pair).merge(moments)
        return both

    def _pair(self, first: int, second: int) -> Moments:
        if (first, second) not in self._pairs:
            self._pairs[first, second] = Moments(self.widths[first] + self.widths[second])
        return self._pairs[first, second]

    @property
    def count(self) -> float:
        """The rows' total weight, averaged over pairs of views."""
        n_pairs = len(self.widths) * (len(self.widths) - 1) / 2
        partial = sum(float(moments.count) for moments in self._pairs.values())
        return float(self._complete.count) + partial / n_pairs

    def _columns(self, pair: tuple[int, int]) -> Tensor:
        where = spans(self.widths)
        return torch.cat([torch.arange(where[view].start, where[view].stop) for view in pair])

    def means(self) -> list[Tensor]:
        total, count = self._complete.total.clone(), self._complete.count.repeat(sum(self.widths))
        # Views that agree must have one offset, so means come from the same rows where they can.
        if self._complete.count < self.count / 10:
            for pair, moments in self._pairs.items():
                total[self._columns(pair)] += moments.total
                count[self._columns(pair)] += moments.count
        return list((total / count.clamp_min(1e-300)).split(self.widths))

    def covariance(self) -> Tensor:
        """(D, D) for D columns in all. Views that agree wherever they meet have correlation 1."""
        scatter = self._complete.scatter()
        for pair, moments in self._pairs.items():
            part, columns = moments.scatter(), self._columns(pair)
            for span in spans([self.widths[view] for view in pair]):
                part[span, span] /= len(self.widths) - 1
            scatter[columns[:, None], columns] += part
        return scatter.div_(max(self.count, 1e-300))
