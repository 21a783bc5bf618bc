"""Equation 14 for monotone splines, as a small smooth problem in their steps.

A curve is a sum of smooth unit ramps, each times a positive step. The rows enter only through the
covariance of those ramps. For fixed curves the best B and U solve an eigenproblem, so damped
Gauss-Newton moves the curves alone.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from nmca_lightning.numerics.linalg import whiten_views
from nmca_lightning.numerics.moments import ViewMoments, spans
from nmca_lightning.numerics.splines import Basis
from nmca_lightning.solvers.ispline import ChannelMoments

# Keeps repeated and constant channels solvable; it is also the least residual that can be seen.
LEAST_RIDGE = 1e-11
DIRECT_LIMIT = 1000
_MAX_MOVES = 15
# The knots of a channel span about this many deviations.
_SPAN = 6.5


@dataclass(frozen=True)
class Prior:
    """What holds the curves back. The data's pull grows as the views come to agree.

    Attributes:
        stiffness: Weight on changes of log-slope. Its limit is a straight line.
        roughness: Weight on the curvature of log-slope.
        anchor: Weight, per row, on straying from the channel's normal scores. It stops a few
            extreme rows from taking a component over.
    """

    stiffness: float
    roughness: float
    anchor: float


@dataclass(frozen=True)
class Point:
    """The objective at one set of unit-variance curves.

    Attributes:
        steps: (channels, ramps).
        residuals: (channels,) rising; one minus the correlation of each direction.
        directions: (channels, channels) as columns; the first K are the views' B, stacked.
        mixed: (channels, channels, ramps) the disagreement form between curves and ramps.
    """

    cost: float
    steps: Tensor
    residuals: Tensor
    directions: Tensor
    mixed: Tensor


class Disagreement:
    """The quadratic form in ramp weights that measures how far the views disagree."""

    def __init__(
        self,
        basis: Basis,
        moments: ViewMoments,
        channels: ChannelMoments,
        ridges: Sequence[float],
    ) -> None:
        self.basis, self.channels, self.count = basis, channels, moments.count
        n_channels, n_ramps = basis.gaps.shape
        self.widths = [width // n_ramps for width in moments.widths]
        self.means = torch.cat(moments.means()).view(n_channels, n_ramps)
        n_others = len(self.widths) - 1
        self.form = moments.covariance().div_(-n_others)
        for span in spans(moments.widths):
            self.form[span, span] *= -n_others
        view_of = torch.repeat_interleave(torch.tensor(self.widths))
        self.same_view = view_of[:, None] == view_of
        self.ridge = torch.tensor(ridges, dtype=torch.float64)[view_of].clamp_min(LEAST_RIDGE)
        _blocks(self.form, n_channels).add_(channels.covariance * self.ridge[:, None, None])


def _blocks(matrix: Tensor, n_channels: int) -> Tensor:
    """A writable (channels, ramps, ramps) view of the diagonal blocks."""
    n_ramps = len(matrix) // n_channels
    return matrix.view(n_channels, n_ramps, n_channels, n_ramps).diagonal(0, 0, 2).permute(2, 0, 1)


def _times(blocks: Tensor, vectors: Tensor) -> Tensor:
    return (blocks @ vectors[..., None])[..., 0]


class Objective:
    """The negative log-likelihood of K correlated components, plus the prior.

    Args:
        floors: (K,) added to the residuals, so that one component fitted to the last digit
            cannot starve the others.
    """

    def __init__(self, data: Disagreement, prior: Prior, floors: Tensor) -> None:
        self.data, self.floors = data, floors
        self.n_components, self.n_others = len(floors), len(data.widths) - 1
        self.anchor = prior.anchor * data.count
        n_ramps = data.basis.gaps.shape[1]
        spacing = _SPAN / n_ramps
        slope = torch.eye(n_ramps, dtype=torch.float64).diff(dim=0) / spacing
        bend = slope.diff(dim=0) / spacing
        self.penalty = spacing * (
            prior.stiffness * slope.T @ slope + prior.roughness * bend.T @ bend
        )

    def _spectrum_terms(self, residuals: Tensor) -> tuple[Tensor, Tensor]:
        """Eigenvalues of a component's correlation matrix: the small ones and the large."""
        leading = residuals[: self.n_components]
        return leading + self.floors, 1 + self.n_others * (1 - leading) + self.floors

    def at(self, steps: Tensor) -> Point:
        data = self.data
        variances = (_times(data.channels.covariance, steps) * steps).sum(dim=1, keepdim=True)
        steps = steps * variances.rsqrt()
        mixed = (steps[:, None] @ data.form.view(*steps.shape, -1)).view(len(steps), *steps.shape)
        white, whitener = whiten_views((mixed * steps).sum(dim=2), data.widths)
        # A wild trial step can make a view singular to rounding error.
        if not (white.diagonal() - 1).abs().max() < 1e-3:
            return Point(math.inf, steps, torch.ones(len(white)).double(), whitener * 0, mixed)
        residuals, vectors = torch.linalg.eigh(white)
        residuals = residuals.clamp_min(1e-14)
        small, large = self._spectrum_terms(residuals)
        log_slopes = (steps / data.basis.gaps).log()
        cost = (
            data.count / 2 * (self.n_others * small.log() + large.log()).sum()
            + (log_slopes @ self.penalty * log_slopes).sum() / 2
            - self.anchor * (data.channels.with_scores * steps).sum(dim=1).log().sum()
        )
        return Point(float(cost), steps, residuals, whitener @ vectors, mixed)

    def stepper(self, point: Point) -> Callable[[float], Tensor]:
        """A function from damping to the (channels, ramps) relative change of the steps."""
        data, steps, n_components = self.data, point.steps, self.n_components
        small, large = self._spectrum_terms(point.residuals)
        pull = (data.count * self.n_others * (1 / small - 1 / large)).clamp_min(0)
        leading = point.directions[:, :n_components] * pull.sqrt()
        coupling = leading @ leading.T
        spread = (leading * point.residuals[:n_components]) @ leading.T * data.same_view
        own = _times(data.channels.covariance, steps)
        scores = data.channels.with_scores
        gradient = (steps / data.basis.gaps).log() @ self.penalty + steps * (
            (point.mixed * (coupling - spread)[..., None]).sum(dim=0)
            + self.anchor * (own - scores / (scores * steps).sum(dim=1, keepdim=True))
        )
        outer = steps[:, :, None] * steps[:, None]
        local = self.anchor * (data.channels.covariance - own[:, :, None] * own[:, None])
        local = local * outer + self.penalty
        # What a change of B would absorb is taken out of the curvature (variable projection).
        rest = point.directions[:, n_components:] * point.residuals[n_components:].rsqrt()
        absorbed = rest.T @ point.mixed.flatten(1)
        solver = _direct if steps.numel() <= DIRECT_LIMIT else _iterative
        solve = solver(data.form, absorbed, leading[:, None] * steps[..., None], -gradient)
        identity = torch.eye(steps.shape[1], dtype=torch.float64)
        return lambda damping: solve(local + damping * identity)


# Both solve (((form - absorbed' absorbed) * (loads loads')) + blocks) x = target, given blocks.
def _direct(
    form: Tensor, absorbed: Tensor, loads: Tensor, target: Tensor
) -> Callable[[Tensor], Tensor]:
    flat = loads.flatten(0, 1)
    curvature = torch.addmm(form, absorbed.T, absorbed, alpha=-1).mul_(flat @ flat.T)

    def solve(blocks: Tensor) -> Tensor:
        matrix = curvature.clone()
        _blocks(matrix, len(blocks)).add_(blocks)
        factor, failed = torch.linalg.cholesky_ex(matrix.mT)
        if failed:
            return torch.zeros_like(target)
        half = torch.linalg.solve_triangular(factor, target.reshape(-1, 1), upper=False)
        return torch.linalg.solve_triangular(factor.T, half, upper=True).view_as(target)

    return solve


def _iterative(
    form: Tensor, absorbed: Tensor, loads: Tensor, target: Tensor
) -> Callable[[Tensor], Tensor]:
    parts = absorbed.view(-1, *target.shape).transpose(0, 1)
    diagonal = (_blocks(form, len(target)) - parts.mT @ parts) * (loads @ loads.mT)
    flat = loads.flatten(0, 1).T.contiguous()

    def solve(blocks: Tensor) -> Tensor:
        """Conjugate gradients, preconditioned by each channel's own block."""
        inverse = torch.linalg.inv_ex(diagonal + blocks).inverse
        solution, residual = torch.zeros_like(target), target
        direction = _times(inverse, residual)
        size, gained = (residual * direction).sum(), 0.0
        for iteration in range(1, 200):
            spread = flat * direction.flatten()
            image = ((spread @ form - spread @ absorbed.T @ absorbed) * flat).sum(dim=0)
            image = image.view_as(target) + _times(blocks, direction)
            length = size / (direction * image).sum()
            if not length > 0:
                break
            solution, residual = solution + length * direction, residual - length * image
            gained += float(length * size)
            # Nash's rule: stop once an iteration adds little to the predicted gain.
            if iteration * length * size < 0.1 * gained:
                break
            smoothed = _times(inverse, residual)
            previous, size = size, (residual * smoothed).sum()
            direction = smoothed + size / previous * direction
        return solution

    return solve


def _growth(change: Tensor) -> Tensor:
    """1 + change, bent so that it stays positive. The views are linear in the steps, so this
    follows the narrow valleys of a near-exact fit far better than an exponential does."""
    change = change.clamp(-2, 4)
    return torch.where(change > -0.3, 1 + change, 0.7 * ((change + 0.3) / 0.7).exp())


def minimise(objective: Objective, steps: Tensor, tolerance: float = 0.005) -> Point:
    """Levenberg-Marquardt from ``steps``, until a move gains under ``tolerance`` nats a row."""
    point, damping = objective.at(steps), 1.0
    for _ in range(_MAX_MOVES):
        stepper, start = objective.stepper(point), point
        while point is start and damping < 1e10:
            change = stepper(damping)
            for length, relief in ((1.0, 0.2), (0.4, 3.0)):
                trial = objective.at(start.steps * _growth(length * change))
                if trial.cost < start.cost and change.any():
                    point, damping = trial, max(damping * relief, 0.01)
                    break
            else:
                damping = max(20 * damping, 1.0)
        if start.cost - point.cost < tolerance * objective.data.count:
            break
    return point


def free_start(data: Disagreement, steps: Tensor, n_components: int, stiffness: float) -> Tensor:
    """Steps from the relaxed problem in which each component has curves of its own.

    That is an eigenproblem, so it has no local minima. It escapes the commonest one here, where a
    channel bends so as to imitate a component that is a function of another.
    """
    n_channels, n_ramps = steps.shape
    form = data.form * steps.flatten() * steps.flatten()[:, None]
    identity = torch.eye(n_ramps, dtype=torch.float64)
    change = identity.diff(dim=0)
    _blocks(form, n_channels).add_(
        stiffness * n_ramps / _SPAN * change.T @ change + 1e-10 * identity
    )
    white, whitener = whiten_views(form, [width * n_ramps for width in data.widths])
    factors = (whitener @ torch.linalg.eigh(white)[1][:, :n_components]).view(*steps.shape, -1)
    # Each channel keeps the one shape that best stands for its K curves.
    covariance = data.channels.covariance * steps[:, :, None] * steps[:, None]
    shape = _times(factors, torch.linalg.eigh(factors.mT @ covariance @ factors)[1][..., -1])
    shape = shape / (covariance.sum(dim=1) * shape).sum(dim=1, keepdim=True)
    return steps * shape.nan_to_num(1).clamp(0.05, 20)
