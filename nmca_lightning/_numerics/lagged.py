"""Moments of lagged series, from the series alone."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from nmca_lightning._numerics.moments import ViewMoments, spans


class LaggedMoments(ViewMoments):
    """Those of views whose columns are each channel at a number of consecutive lags.

    Delaying two columns by one more row changes their product only by a term at each end of a run
    of rows. So only the products with the first lag take a pass over the rows, which is cheaper
    than the lagged matrix's by a factor of half the lags.

    Args:
        shapes: Each view's channels and lags.
    """

    def __init__(self, shapes: Sequence[tuple[int, int]]) -> None:
        self.widths, self._shapes = [c * n for c, n in shapes], list(shapes)
        self._where = spans([c for c, _ in shapes])
        # Each column's products with every channel at its first lag, and with a constant.
        self._first = [torch.zeros(n, c, self._where[-1].stop + 1).double() for c, n in shapes]
        self._ends: list[Tensor] = []
        self._n_rows = 0

    def add_run(self, series: Sequence[Tensor]) -> None:
        """Add consecutive rows, given each view's (rows + lags - 1, channels) samples in order."""
        parts = [x[n - 1 :] for x, (_, n) in zip(series, self._shapes, strict=True)]
        heads = torch.cat([*parts, torch.ones_like(parts[0][:, :1])], dim=1)
        for x, first in zip(series, self._first, strict=True):
            for lag, products in enumerate(first):
                products.addmm_(x[len(first) - 1 - lag :][: len(heads)].T, heads)
        ends = [
            torch.stack([x[:n], x[-n:]]).flip(1).mT.flatten(1)
            for x, (_, n) in zip(series, self._shapes, strict=True)
        ]
        self._ends.append(torch.cat(ends, dim=1))
        self._n_rows += len(heads)

    def __add__(self, other: Self) -> Self:
        both = type(self)(self._shapes)
        both._first = list(map(torch.add, self._first, other._first))
        both._ends, both._n_rows = self._ends + other._ends, self._n_rows + other._n_rows
        return both

    @property
    def count(self) -> float:
        return self._n_rows

    def means(self) -> list[Tensor]:
        return [first[..., -1].T.flatten() / self.count for first in self._first]

    def covariance(self) -> Tensor:
        opening, closing = torch.stack(self._ends, dim=1)
        sums, columns = opening.new_empty(2 * [sum(self.widths)]), spans(self.widths)
        for a, rows in enumerate(columns):
            for b, own in enumerate(columns[: a + 1]):
                shape = (*self._shapes[a], *self._shapes[b])
                block = (opening[:, rows].T @ opening[:, own]).view(shape)
                gone = (closing[:, rows].T @ closing[:, own]).view(shape)
                block[:, 0] = self._first[b][..., self._where[a]].permute(2, 1, 0)
                block[..., 0] = self._first[a][..., self._where[b]].transpose(0, 1)
                for lag in range(1, shape[1]):
                    block[:, lag, :, 1:] += (block[:, lag - 1] - gone[:, lag - 1])[..., :-1]
                sums[rows, own] = block.view(self.widths[a], -1)
                sums[own, rows] = block.view(self.widths[a], -1).T
        means = torch.cat(self.means())
        return sums.div_(self.count).addr_(means, means, alpha=-1)
