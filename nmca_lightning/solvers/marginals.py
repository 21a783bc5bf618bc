"""Each channel's distribution, the curves that follow from it, and where their knots go."""

from functools import cached_property

import torch
from torch import Tensor

from nmca_lightning._numerics.linalg import mid_ranks, sort_rows
from nmca_lightning._numerics.splines import Basis, Curves, evenly, interpolate

# Knots are as dense for a unit change of log-slope as for this many deviations of height.
_BEND = 0.5
_REACH = 5.0


class Marginals:
    """The distribution of each channel of (channels, rows) values, in which missing cells are NaN.

    Attributes:
        varies: (channels,) False for a constant channel, which is given a range of its own only so
            that it has a curve.
        means, deviations: (channels, 1).
        range: (channels, 2).
    """

    def __init__(self, values: Tensor) -> None:
        self.values = values
        self.means = values.nanmean(dim=1, keepdim=True).nan_to_num()
        low = values.nan_to_num(torch.inf).amin(dim=1, keepdim=True)
        high = values.nan_to_num(-torch.inf).amax(dim=1, keepdim=True)
        # Rounding error is not variation, and is too narrow to hold knots.
        varies = high - low > 1e-11 * self.means.abs()
        deviations = (values - self.means).square().nanmean(dim=1, keepdim=True).sqrt()
        self.varies, self.deviations = varies[:, 0], torch.where(varies, deviations, 1)
        spare = self.means + (self.means.abs() + 1) * values.new_tensor([-1, 1])
        self.range = torch.where(varies, torch.cat([low, high], dim=1), spare)

    @cached_property
    def _ranked(self) -> tuple[Tensor, Tensor]:
        rising = sort_rows(self.values.contiguous())
        if not self.varies.all():
            spare = evenly(self.range[:, :1], self.range[:, 1:], max(2, rising.shape[1]))
            rising = torch.where(self.varies[:, None], rising, spare)
        return rising, mid_ranks(rising, rising)

    @cached_property
    def quantiles(self) -> tuple[Tensor, Tensor]:
        """(channels, rows) the rising values, and the normal scores of their mid-ranks. The
        greatest takes the places of the missing."""
        rising, ranks = (
            x.fmin(x.nan_to_num(-torch.inf).amax(dim=1, keepdim=True)) for x in self._ranked
        )
        return rising, torch.special.ndtri(ranks)

    @cached_property
    def information(self) -> Tensor:
        """(channels, 1) the deviation of the ranks, over what it would be without ties. It is 0.17
        for a channel that is 0 in all but one row of a hundred."""
        ranks = self._ranked[1]
        untied = (1 - (~ranks.isnan()).sum(dim=1).double() ** -2) / 12
        return (self.varies * (ranks - 0.5).square().nanmean(dim=1) / untied).sqrt()[:, None]

    def clipped(self) -> Tensor:
        """(channels, rows) True for values that are tied at an end of their channel's range."""
        at_ends = self.values == self.range.T[..., None]
        return (at_ends & (at_ends.sum(dim=2, keepdim=True) > 2)).any(dim=0)

    def standardise(self, values: Tensor) -> Tensor:
        return (values - self.means) / self.deviations

    def standardised(self, curves: Curves) -> Curves:
        """The same curves, scaled to give these values zero mean and unit variance, or 0."""
        heights = Marginals(curves(self.values))
        scaled = Curves(curves.basis, heights.standardise(curves.coefficients))
        return scaled.only(self.varies & heights.varies)

    def straight(self) -> Curves:
        """Straight lines that standardise each channel."""
        basis = Basis(self.range)
        return Curves(basis, self.standardise(basis.sites))

    def matching(self, pieces: int, target: "Marginals | None" = None) -> Curves:
        """Curves that give each channel roughly the distribution of its ``target``, or else a
        normal one. The knots are even in the normal scores."""
        values, scores = self.quantiles
        basis = _even_basis(scores, values, pieces)
        heights = interpolate(basis.sites, values, scores)
        if target is not None:
            heights = heights.lerp(interpolate(heights, *target.quantiles[::-1]), 0.999)
        return Curves(basis, heights)

    def slopes_to(self, target: "Marginals", sites: Tensor) -> Tensor:
        """(channels, sites - 1) between rising ``sites``, the slopes of the map from these values'
        quantiles to those of standardised ``target`` values. The ends of the range lend theirs to
        sites beyond it."""
        low, high = self.range.split(1, dim=1)
        gaps = sites.diff().minimum(high - low)
        starts = sites[:, :-1].clamp(low, high - gaps)
        first, last = (
            interpolate(x, self.quantiles[0], target.quantiles[0]) for x in (starts, starts + gaps)
        )
        return ((last - first) / gaps).clamp_min(0.01)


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
