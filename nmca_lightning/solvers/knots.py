"""Where a channel's knots go, and the curves from which the spline solver starts."""

import torch
from torch import Tensor

from nmca_lightning.numerics.linalg import sort_rows
from nmca_lightning.numerics.splines import Basis, Curves, evenly, interpolate

# Knots are as dense for a unit change of log-slope as for this many deviations of height.
_BEND = 0.5
_REACH = 5.0
_UNIT = torch.tensor([[0.0], [1.0]], dtype=torch.float64)


class Marginals:
    """The distribution of each channel of (channels, rows) values, in which gaps are NaN."""

    def __init__(self, values: Tensor) -> None:
        self.values = values
        self.medians = values.nanmedian(dim=1, keepdim=True).values.nan_to_num()
        self._sorted = sort_rows(values.nan_to_num(torch.inf))[0]
        self._known = (~values.isnan()).sum(dim=1, keepdim=True).clamp_min(1)
        highest = self._sorted.gather(1, self._known - 1)
        # Rounding error is not variation, and is too narrow to hold knots.
        self.varies = (highest - self._sorted[:, :1] > 1e-11 * self.medians.abs())[:, 0]
        # A constant channel's weight is zero; it gets a unit range only so that it has a curve.
        self.range = torch.where(
            self.varies[:, None],
            torch.cat([self._sorted[:, :1], highest], dim=1),
            torch.cat([self.medians, self.medians + self.medians.abs() + 1], dim=1),
        )

    def _scores(self, values: Tensor) -> Tensor:
        # Binary search is mostly mispredicted branches unless the values come in order.
        rising, places = sort_rows(values)
        ranks = sum(torch.searchsorted(self._sorted, rising, right=side) for side in (False, True))
        scores = torch.special.ndtri(ranks / (2 * self._known).double())
        return torch.empty_like(scores).scatter_(1, places, scores)

    def normal_scores(self, values: Tensor) -> Tensor:
        """The Gaussian quantile of the rank that each (channels, rows) value would have."""
        scores = self._scores(values.clamp(*self.range.split(1, dim=1)))
        return torch.where(self.varies[:, None], scores, 0)

    def straight(self) -> Curves:
        """Straight lines that standardise each channel."""
        basis = Basis(self.range)
        means = self.values.nanmean(dim=1, keepdim=True)
        deviations = (self.values - means).square().nanmean(dim=1, keepdim=True).sqrt()
        standard = (basis.sites - means) / deviations
        return Curves(
            basis,
            torch.where(self.varies[:, None], standard, evenly(_UNIT[0], _UNIT[1], basis.size)),
        )

    def gaussian(self, pieces: int) -> Curves:
        """Curves that make each channel roughly Gaussian, with knots even in their height."""
        values = self._sorted.minimum(self.range[:, 1:])
        varies = self.varies[:, None]
        scores = torch.where(
            varies, self._scores(values), evenly(_UNIT[0], _UNIT[1], values.shape[1])
        )
        values = torch.where(
            varies, values, evenly(self.range[:, :1], self.range[:, 1:], values.shape[1])
        )
        basis = _even_basis(scores, values, pieces)
        return Curves.from_steps(basis, interpolate(basis.sites, values, scores).diff())


def _even_basis(coordinate: Tensor, values: Tensor, pieces: int) -> Basis:
    stops = evenly(coordinate[:, :1], coordinate[:, -1:], pieces + 1)
    knots = interpolate(stops, coordinate, values)
    # Values that differ by a rounding error must not give a piece of no width.
    least = 1e-14 * knots.abs()[:, 1:].clamp_min(1e-200)
    return Basis(knots + torch.nn.functional.pad((least - knots.diff()).relu().cumsum(1), (1, 0)))


def refine(curves: Curves, pieces: int, limits: Tensor) -> Curves:
    """The same standardised curves on new knots, dense where they rise or bend.

    Args:
        limits: (channels, 2) the new end knots.
    """
    low, high = limits.split(1, dim=1)
    knots = torch.cat([low, curves.basis.knots.clamp(low, high), high], dim=1)
    within = evenly(knots[:, :-1, None], knots[:, 1:, None], 9)[..., :-1]
    grid = torch.cat([within.flatten(1), high], dim=1)
    heights, slopes = curves.evaluate(grid)
    # Far-off outliers must not draw the knots away from the other rows.
    rise = (_REACH * heights / (_REACH**2 + heights**2).sqrt()).diff()
    length = rise.abs() + _BEND * slopes.clamp_min(1e-300).log().diff().abs()
    return curves.on(_even_basis(torch.nn.functional.pad(length.cumsum(1), (1, 0)), grid, pieces))
