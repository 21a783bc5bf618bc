"""Learning monotone splines, as a small smooth problem in their coefficients.

A curve is a sum of I-splines, each times a positive step. The rows enter only through the
covariance of those I-splines. A criterion scores the covariance of the curves, with B and U solved
for, so damped Gauss-Newton moves the curves alone.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from nmca_lightning._numerics.linalg import (
    cholesky_whitener,
    conjugate_gradients,
    times,
    whiten_views,
)
from nmca_lightning._numerics.moments import ViewMoments, spans
from nmca_lightning._numerics.splines import Basis, Curves, growth

# Coefficients up to which a Cholesky factor is quicker than conjugate gradients.
_DIRECT_LIMIT = 1200
_MAX_MOVES = 15
# A ridge of this size covers the rounding error of products in single precision.
_SINGLE_RIDGE = 1e-4


class Score(NamedTuple):
    """A criterion's cost for each row, at a (channels, channels) disagreement matrix.

    Attributes:
        gradient: Twice the cost's derivative by that matrix.
        weights: (channels, channels) the weight of each pair of channels in the curvature.
        free: (channels, n) whitened directions in which a change of B absorbs one of the curves.
    """

    cost: float
    gradient: Tensor
    weights: Tensor
    free: Tensor


Criterion = Callable[[Tensor], Score | None]


def likelihood(matrix: Tensor) -> Score | None:
    """The Gaussian likelihood of all channels. It rewards every linear relation among them, weak or
    strong, and so has far fewer local minima than K correlations have."""
    whitener = cholesky_whitener(matrix)
    if not (whitener.T @ matrix * whitener.T).sum(dim=1).sub(1).abs().max() < 0.01:
        return None
    precision = whitener @ whitener.T
    gradient = precision - matrix.diagonal().reciprocal().diag()
    return Score(-float(whitener.diagonal().log().sum()), gradient, precision, whitener)


def agreement(widths: Sequence[int], floors: Tensor) -> Criterion:
    """Equation 14: the likelihood of K correlated components, whatever else the views hold.

    Args:
        floors: (K,) added to one minus the correlations, so that none starves the others.
    """
    count, n_others = len(floors), len(widths) - 1
    same_view = torch.block_diag(*[torch.ones(width, width) for width in widths])

    def score(matrix: Tensor) -> Score:
        white, whitener = whiten_views(matrix, widths)
        residuals, vectors = torch.linalg.eigh(white)
        residuals, directions = residuals.clamp_min(1e-14), whitener @ vectors
        # The small eigenvalues of each component's correlation matrix, and the large one.
        small, large = residuals[:count] + floors, 1 + n_others * (1 - residuals[:count]) + floors
        leading = directions[:, :count] * (n_others * (1 / small - 1 / large)).clamp_min(0).sqrt()
        weights = leading @ leading.T
        return Score(
            float((n_others * small.log() + large.log()).sum()) / 2,
            weights - (leading * residuals[:count]) @ leading.T * same_view,
            weights,
            directions[:, count:] * residuals[count:].rsqrt(),
        )

    return score


def _blocks(matrix: Tensor, n_channels: int) -> Tensor:
    """A writable (channels, steps, steps) view of the diagonal blocks."""
    n_steps = len(matrix) // n_channels
    return matrix.view(n_channels, n_steps, n_channels, n_steps).diagonal(0, 0, 2).permute(2, 0, 1)


class Disagreement:
    """The quadratic form in the steps that measures how far the views disagree.

    Args:
        values: (channels, rows), NaN where a row lacks a view.
        weights: (rows,).
        ridges: (channels,) added to the curves' unit variances.
    """

    def __init__(
        self,
        basis: Basis,
        values: Tensor,
        widths: Sequence[int],
        weights: Tensor,
        ridges: Tensor,
    ) -> None:
        n_channels, n_steps = basis.gaps.shape
        outside = (values < basis.knots[:, :1]) | (values > basis.knots[:, -1:])
        kept = (weights > 0) & ~outside.any(dim=0)
        moments = ViewMoments([width * n_steps for width in widths])
        dtype = torch.float32 if ridges.min() >= _SINGLE_RIDGE else torch.float64
        blocks = kept.nonzero()[:, 0].split(1024)
        # About this, a function that does not vary has no rounding error.
        centre = basis.isplines(values[:, blocks[0][:64]]).nanmean(dim=2, keepdim=True).nan_to_num()
        for rows in blocks:
            splines = basis.isplines(values[:, rows]).sub_(centre).to(dtype).split(list(widths))
            moments.add([view.flatten(0, 1).T for view in splines], weights[rows].double())
        self.basis, self.count = basis, moments.count
        self.means = torch.cat(moments.means()).view(n_channels, n_steps) + centre[..., 0]
        self.form = moments.covariance().div_(1 - len(widths))
        for span in spans(moments.widths):
            self.form[span, span] *= 1 - len(widths)
        # The small constant keeps a channel solvable that does not vary on these rows.
        self.own = _blocks(self.form, n_channels) + 1e-13 * torch.eye(n_steps).double()
        _blocks(self.form, n_channels).copy_(self.own * (1 + ridges[:, None, None]))
        # Each step's share of the rows: half that of the B-spline on either side.
        masses = -pad(pad(self.means, (1, 0), value=1), (0, 1)).diff()
        masses[:, 1:-1] /= 2
        self.shares = (masses[:, 1:] + masses[:, :-1]).clamp_min(0)


class _Point(NamedTuple):
    """The objective at (channels, steps) ``steps`` that give curves of unit variance."""

    cost: float
    steps: Tensor
    # (channels, channels, steps) the form between the curves and the I-splines.
    mixed: Tensor
    score: Score


@dataclass(frozen=True)
class Objective:
    """A criterion, with what holds the curves back.

    Attributes:
        jacobian: Weight on the rows' mean log-slope, which is 1 in a likelihood. It stops a curve
            from flattening most rows to let a few extreme ones agree.
        penalty: (steps, steps) on the logarithms of the steps over those of the ``reference``.
    """

    data: Disagreement
    criterion: Criterion
    jacobian: float
    penalty: Tensor
    reference: Tensor

    def _at(self, steps: Tensor) -> _Point | None:
        data = self.data
        steps = steps * (times(data.own, steps) * steps).sum(dim=1, keepdim=True).rsqrt()
        mixed = (steps[:, None] @ data.form.view(*steps.shape, -1)).view(len(steps), *steps.shape)
        if (score := self.criterion((mixed * steps).sum(dim=2))) is None:
            return None
        logs = (steps / self.reference).log()
        cost = score.cost - self.jacobian * (data.shares * logs).sum()
        cost = data.count * cost + (logs @ self.penalty * logs).sum() / 2
        return _Point(float(cost), steps, mixed, score)

    def _stepper(self, point: _Point) -> Callable[[float], Tensor]:
        """A function from damping to the (channels, steps) relative change of the steps."""
        data, (_, steps, mixed, score) = self.data, point
        gradient = steps * (mixed * score.gradient[..., None]).sum(dim=0)
        gradient += self.jacobian * (steps * times(data.own, steps) - data.shares)
        gradient = data.count * gradient + (steps / self.reference).log() @ self.penalty
        local = self.penalty + (data.count * self.jacobian * data.shares).diag_embed()
        # What a change of B would absorb is taken out of the curvature (variable projection).
        absorbed = (score.free.T @ mixed.flatten(1)).view(-1, *steps.shape)
        solver = _direct if steps.numel() <= _DIRECT_LIMIT else _iterative
        solve = solver(data.form, absorbed, data.count * score.weights, -gradient / steps)
        identity, outer = torch.eye(steps.shape[1]), steps[:, :, None] * steps[:, None]
        return lambda damping: solve((local + damping * identity) / outer) / steps

    def minimise(self, steps: Tensor, tolerance: float) -> Curves:
        """Levenberg-Marquardt from ``steps``, until a move gains under ``tolerance`` nats a row.
        The curves come out standardised."""
        point, damping = self._at(steps), 1.0
        for _ in range(_MAX_MOVES):
            if (start := point) is None:
                break
            stepper = self._stepper(start)
            while point is start and damping < 1e10:
                change = stepper(damping)
                for length, relief in ((1.0, 0.2), (0.4, 3.0)):
                    trial = self._at(start.steps * growth(length * change))
                    if trial is not None and trial.cost < start.cost:
                        point, damping = trial, max(damping * relief, 0.01)
                        break
                else:
                    damping = max(20 * damping, 1.0)
            steps = (point or start).steps
            if start.cost - (point or start).cost < tolerance * self.data.count:
                break
        means = (self.data.means * steps).sum(dim=1, keepdim=True)
        return Curves(self.data.basis, pad(steps.cumsum(dim=1), (1, 0)) - means)


def _weighted(form: Tensor, weights: Tensor) -> Tensor:
    """``form`` with the block of each pair of channels times that pair's weight."""
    blocks = form.view(len(weights), -1, len(weights), len(form) // len(weights))
    return (blocks * weights[:, None, :, None]).view_as(form)


# Both solve (_weighted(form - absorbed' absorbed, weights) + blocks) x = target, given blocks.
def _direct(
    form: Tensor, absorbed: Tensor, weights: Tensor, target: Tensor
) -> Callable[[Tensor], Tensor]:
    flat = absorbed.flatten(1)
    curvature = _weighted(torch.addmm(form, flat.T, flat, alpha=-1), weights)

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
    form: Tensor, absorbed: Tensor, weights: Tensor, target: Tensor
) -> Callable[[Tensor], Tensor]:
    weighted, parts = _weighted(form, weights), absorbed.transpose(0, 1).contiguous()
    own = _blocks(weighted, len(target)) - parts.mT @ parts * weights.diagonal()[:, None, None]

    def solve(blocks: Tensor) -> Tensor:
        def product(x: Tensor) -> Tensor:
            image = (weighted @ x.flatten()).view_as(x) + times(blocks, x)
            return image - times(parts.mT, weights @ times(parts, x))

        return conjugate_gradients(product, own + blocks, target)

    return solve
