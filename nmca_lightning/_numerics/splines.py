"""Cubic B-splines, one a channel, continued as straight lines past their end knots.

Values are laid out (channels, rows) here, as ``searchsorted`` needs them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import torch
from torch import Tensor

DEGREE = 3
# The knots of a channel span about this many deviations.
_SPAN = 6.5
_FEW_KNOTS = 16


def interpolate(x: Tensor, known_x: Tensor, known_y: Tensor) -> Tensor:
    """Linear interpolation in each channel; ``known_x`` must not fall, and may repeat."""
    upper = torch.searchsorted(known_x.contiguous(), x.contiguous()).clamp_(1, known_x.shape[1] - 1)
    x0, x1 = known_x.gather(1, upper - 1), known_x.gather(1, upper)
    fraction = ((x - x0) / (x1 - x0)).nan_to_num_(0, 0, 0)
    return torch.lerp(known_y.gather(1, upper - 1), known_y.gather(1, upper), fraction)


def evenly(low: Tensor, high: Tensor, count: int) -> Tensor:
    """``count`` even steps from each (..., 1) ``low`` to its ``high``."""
    return torch.lerp(low, high, torch.linspace(0, 1, count, dtype=low.dtype, device=low.device))


@dataclass(frozen=True)
class Basis:
    """The B-splines on ``knots`` (channels, pieces + 1), which rise strictly."""

    knots: Tensor

    @property
    def size(self) -> int:
        """Basis functions in a channel."""
        return self.knots.shape[1] + DEGREE - 1

    @cached_property
    def _padded(self) -> Tensor:
        first, last = self.knots[:, :1], self.knots[:, -1:]
        return torch.cat([first.expand(-1, DEGREE), self.knots, last.expand(-1, DEGREE)], dim=1)

    @cached_property
    def gaps(self) -> Tensor:
        """(channels, size - 1) distances between the points that the coefficients stand for."""
        return (self._padded[:, DEGREE + 1 : -1] - self._padded[:, 1 : -DEGREE - 1]) / DEGREE

    @cached_property
    def sites(self) -> Tensor:
        """(channels, size) those points, the Greville abscissae."""
        return self._padded[:, 1:-1].unfold(1, DEGREE, 1).mean(dim=2)

    @cached_property
    def polynomials(self) -> Tensor:
        """(powers, functions, channels, pieces) each piece's live functions, as polynomials in
        the fraction of the piece covered."""
        pieces, width = self.knots.shape[1] - 1, self.knots.diff()
        near = (self._padded.unfold(1, pieces, 1).transpose(0, 1) - self.knots[:, :-1]) / width
        live = near.new_zeros(DEGREE + 1, 1, *width.shape)
        live[0] = 1
        # The Cox-de Boor recursion; a roll of the powers multiplies by the fraction.
        for degree in range(1, DEGREE + 1):
            left, right = near[DEGREE + 1 - degree : DEGREE + 1], near[DEGREE + 1 :][:degree]
            rising = (live.roll(1, 0) - left * live) / (right - left)
            edge = torch.zeros_like(live[:, :1])
            live = torch.cat([live - rising, edge], 1) + torch.cat([edge, rising], 1)
        return live

    @cached_property
    def _segments(self) -> tuple[Tensor, Tensor]:
        """(channels, pieces + 2) where each segment begins, and one over its length."""
        rates = self.knots.diff().reciprocal()
        origins = torch.cat([self.knots[:, :1], self.knots], dim=1)
        return origins, torch.cat([rates[:, :1], rates, rates[:, -1:]], dim=1)

    def segment(self, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each value's segment, the fraction of it covered, and one over its length. The segments
        are the pieces and, at either end, a tail that is measured in the nearest piece."""
        if self.knots.shape[1] > _FEW_KNOTS or torch.compiler.is_exporting():
            index = torch.searchsorted(self.knots.contiguous(), values.contiguous())
        else:
            # A binary search is mostly mispredicted branches.
            passed = (values > knot[:, None] for knot in self.knots.T)
            index = reduce(torch.add, (own.view(torch.uint8) for own in passed)).long()
        origins, rates = (table.gather(1, index) for table in self._segments)
        return index, (values - origins) * rates, rates

    def locate(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Each value's nearest piece, and the fraction of it covered."""
        index, fraction, _ = self.segment(values)
        piece = (index - 1).clamp_(0, self.knots.shape[1] - 2)
        return piece, (fraction + (index - 1 - piece)).clamp_(0, 1)

    def design(self, values: Tensor) -> Tensor:
        """(channels, size, rows) every basis function at values inside the end knots."""
        piece, fraction = self.locate(values)
        matrix = values.new_zeros(len(values), self.size, values.shape[1])
        for offset, polynomial in enumerate(self.polynomials.unbind(1)):
            live = _horner(polynomial, piece, fraction)
            matrix.scatter_(1, (piece + offset)[:, None], live[:, None])
        return matrix

    def isplines(self, values: Tensor, with_constant: bool = False) -> Tensor:
        """(channels, size - 1, rows) the I-spline basis, each function of which rises from 0 to 1.
        A curve is its first coefficient plus these times its ``steps``."""
        splines = self.design(values)
        for index in range(self.size - 2, -1, -1):
            splines[:, index] += splines[:, index + 1]
        return splines if with_constant else splines[:, 1:]


class EvenBasis(Basis):
    """A basis on evenly spaced knots, where finding a value's piece takes no search."""

    def segment(self, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        first, pieces = self.knots[:, :1], self.knots.shape[1] - 1
        rates = pieces / (self.knots[:, -1:] - first)
        position = (values - first) * rates
        whole = position.detach().nan_to_num(0).clamp_(-1, pieces).floor_()
        return whole.long() + 1, position - whole.clamp_min(0), rates


def _horner(polynomial: Tensor, piece: Tensor, fraction: Tensor) -> Tensor:
    result = polynomial[-1].gather(1, piece)
    for coefficient in polynomial.unbind()[-2::-1]:
        result = torch.addcmul(coefficient.gather(1, piece), result, fraction)
    return result


@dataclass(frozen=True)
class Curves:
    """Strictly rising splines: ``coefficients`` (channels, size) rise within each channel.

    A curve of one piece is a straight line.
    """

    basis: Basis
    coefficients: Tensor

    @classmethod
    def from_steps(cls, basis: Basis, steps: Tensor) -> "Curves":
        """Curves from the (channels, size - 1) positive steps between their coefficients."""
        return cls(basis, torch.nn.functional.pad(steps.cumsum(dim=1), (1, 0)))

    @property
    def steps(self) -> Tensor:
        return self.coefficients.diff()

    @cached_property
    def _polynomial(self) -> Tensor:
        """(powers, channels, segments) in the fraction of each segment covered."""
        live = self.coefficients.unfold(1, DEGREE + 1, 1).permute(2, 0, 1)
        pieces = (self.basis.polynomials * live).sum(dim=1)
        first, last = pieces[..., :1], pieces[..., -1:]
        rate, zero = last[1] + 2 * last[2] + 3 * last[3], torch.zeros_like(first[0])
        left = torch.stack([first[0], first[1], zero, zero])
        return torch.cat([left, pieces, torch.stack([last.sum(dim=0), rate, zero, zero])], dim=2)

    def evaluate(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The curves' heights and slopes at (channels, rows) values."""
        index, fraction, rates = self.basis.segment(values)
        constant, linear, square, cube = (own.gather(1, index) for own in self._polynomial)
        inner = square.addcmul(cube, fraction)
        outer = linear.addcmul(inner, fraction)
        slopes = outer.addcmul(inner.addcmul(cube, fraction), fraction) * rates
        return constant.addcmul(outer, fraction), slopes

    def __call__(self, values: Tensor) -> Tensor:
        knots, heights = self.basis.knots, self.coefficients
        if knots.shape[1] == 2:
            slopes = (heights[:, -1:] - heights[:, :1]) / knots.diff()
            return (values - knots[:, :1]).mul_(slopes).add_(heights[:, :1])
        index, fraction, _ = self.basis.segment(values.contiguous())
        return _horner(self._polynomial, index, fraction)

    def select(self, channels: slice) -> "Curves":
        return Curves(
            replace(self.basis, knots=self.basis.knots[channels]), self.coefficients[channels]
        )

    def only(self, kept: Tensor) -> "Curves":
        """Zero everywhere in the channels that the (channels,) mask leaves out."""
        return Curves(self.basis, self.coefficients * kept[:, None])

    def on(self, basis: Basis) -> "Curves":
        """Nearly the same curves on other knots."""
        heights = self(basis.sites)
        exact = torch.linalg.solve(basis.design(basis.sites).mT, heights)
        # Interpolation can dip where a curve turns sharply; the heights themselves never do.
        return Curves.from_steps(basis, exact.diff().maximum(heights.diff() / 4))


def log_slope_penalty(size: int, stiffness: float, roughness: float) -> Tensor:
    """(size, size) weighs the squared first and second derivatives of a curve's log-slope, given
    at ``size`` points that are about even in the linearized value."""
    spacing = _SPAN / size
    first = torch.eye(size, dtype=torch.float64).diff(dim=0) / spacing
    second = first.diff(dim=0) / spacing
    return spacing * (stiffness * first.T @ first + roughness * second.T @ second)


def growth(change: Tensor) -> Tensor:
    """A factor on a curve's steps: 1 + change, bent so that it stays positive. A curve is linear in
    its steps, so this follows the narrow valleys of a close fit far better than an exponential."""
    change = change.clamp(-2, 4)
    return torch.where(change > -0.3, 1 + change, 0.7 * ((change + 0.3) / 0.7).exp())


def side_by_side(views: Sequence[Tensor]) -> Tensor:
    """(channels, rows) in float64."""
    return torch.cat([view.T for view in views]).double()
