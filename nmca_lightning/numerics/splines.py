"""Cubic B-splines, one a channel, continued as straight lines past their end knots.

Values are laid out (channels, rows) here, as ``searchsorted`` needs them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

DEGREE = 3
# The knots of a channel span about this many deviations.
_SPAN = 6.5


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

    def locate(self, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each value's piece, the fraction of it covered, and the overshoot past an end knot."""
        piece = torch.searchsorted(self.knots[:, 1:-1].contiguous(), values.contiguous())
        position = (values - self.knots.gather(1, piece)) / self.knots.diff().gather(1, piece)
        fraction = position.clamp(0, 1)
        return piece, fraction, position - fraction

    def design(self, values: Tensor) -> Tensor:
        """(channels, size, rows) every basis function at values inside the end knots."""
        piece, fraction, _ = self.locate(values)
        matrix = values.new_zeros(len(values), self.size, values.shape[1])
        for offset, polynomial in enumerate(self.polynomials.unbind(1)):
            live = _horner(polynomial, piece, fraction)
            matrix.scatter_(1, (piece + offset)[:, None], live[:, None])
        return matrix

    def isplines(self, values: Tensor) -> Tensor:
        """(channels, size - 1, rows) the I-spline basis, each function of which rises from 0 to 1.
        A curve is its first coefficient plus these times its ``steps``."""
        splines = self.design(values)
        for index in range(self.size - 2, 0, -1):
            splines[:, index] += splines[:, index + 1]
        return splines[:, 1:]


class EvenBasis(Basis):
    """A basis on evenly spaced knots, where finding a value's piece takes no search."""

    def locate(self, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        first, pieces = self.knots[:, :1], self.knots.shape[1] - 1
        position = (values - first) * (pieces / (self.knots[:, -1:] - first))
        piece = position.detach().nan_to_num(0).clamp_(0, pieces - 1).long()
        position = position - piece
        fraction = position.clamp(0, 1)
        return piece, fraction, position - fraction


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
        live = self.coefficients.unfold(1, DEGREE + 1, 1).permute(2, 0, 1)
        return (self.basis.polynomials * live).sum(dim=1)

    def evaluate(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The curves' heights and slopes at (channels, rows) values."""
        knots, heights = self.basis.knots, self.coefficients
        if knots.shape[1] == 2:
            slopes = (heights[:, -1:] - heights[:, :1]) / knots.diff()
            return heights[:, :1].addcmul(values - knots[:, :1], slopes), slopes.expand_as(values)
        piece, fraction, overshoot = self.basis.locate(values)
        powers = torch.arange(1, DEGREE + 1, device=values.device)[:, None, None]
        rate = _horner(self._polynomial[1:] * powers, piece, fraction)
        height = _horner(self._polynomial, piece, fraction).addcmul(rate, overshoot)
        return height, rate / knots.diff().gather(1, piece)

    def __call__(self, values: Tensor) -> Tensor:
        return self.evaluate(values)[0]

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
