"""Factor analysis with a precision for every cell, which is zero where a cell is missing.

Values are laid out (channels, rows).
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import torch
from torch import Tensor

from nmca_lightning._numerics.budgets import FEW_ROWS, QUICK_VALUES, quick_rows
from nmca_lightning._numerics.linalg import (
    invert,
    leading_axes,
    outer_rows,
    quadratic_forms,
    solve,
    times,
    weighted_grams,
)
from nmca_lightning._numerics.moments import is_complete, may_have_gaps, present

# A row with missing cells costs its channels times the square of this.
MAX_RANK = 32
_EM_ROUNDS = 6
# Of a channel's variance. It keeps repeated and constant channels solvable.
_LEAST_NOISE = 1e-6


class Posterior:
    """What (channels, rows) values say of standard normal factors.

    Args:
        loadings: (channels, rank).
        precision: (channels, rows) of each cell's noise, or one column for all rows.
    """

    def __init__(self, loadings: Tensor, precision: Tensor, values: Tensor) -> None:
        prior = torch.eye(loadings.shape[1], dtype=loadings.dtype, device=values.device)
        self._information = weighted_grams(loadings, precision).add_(prior)
        self._pulls = (loadings.T @ (precision * values)).T

    @cached_property
    def means(self) -> Tensor:
        """(rank, rows)."""
        return solve(self._information, self._pulls).T

    @cached_property
    def covariances(self) -> Tensor:
        """(rows or 1, rank, rank)."""
        return invert(self._information)


@dataclass(frozen=True)
class Factors:
    """Channels as ``means``, plus ``loadings`` times factors, plus noise.

    Attributes:
        loadings: (channels, rank).
        means, noise: (channels, 1); the latter is a variance.
    """

    means: Tensor
    loadings: Tensor
    noise: Tensor

    @classmethod
    def independent(cls, width: int) -> "Factors":
        """Standardised channels that say nothing of each other."""
        zeros = torch.zeros(width, 1, dtype=torch.float64)
        return cls(zeros, zeros, zeros + 1)

    def given(self, values: Tensor) -> Posterior:
        """The factors, from the cells that are not NaN."""
        seen = ~values.isnan() if may_have_gaps(values) else 1
        return Posterior(self.loadings, seen / self.noise, (values - self.means).nan_to_num())

    def fill(self, values: Tensor) -> Tensor:
        """``values`` with each missing cell at its mean given the row's other cells."""
        if not may_have_gaps(values):
            return values
        expected = self.means + self.loadings @ self.given(values).means
        return torch.where(values.isnan(), expected, values)

    def draw(self, values: Tensor, quantiles: Tensor) -> Tensor:
        """As ``fill``, with each missing cell scattered about its mean as widely as it is unknown.
        The row's other cells seed the scatter, so a row always gets the same draw.

        Args:
            quantiles: (channels, n) evenly spaced ones of each standardised channel.
        """
        spread = quadratic_forms(self.loadings, self.given(values).covariances) + self.noise
        rates = torch.arange(2, len(values) + 2, device=values.device)[:, None].double().log()
        places = (100 * rates * (values.nan_to_num(0) * rates).sum(dim=0)).remainder(1)
        scatter = quantiles.gather(1, (places * (quantiles.shape[1] - 1)).round().long())
        return self.fill(values) + values.isnan() * spread.sqrt() * scatter

    def fill_errors(self, values: Tensor, weights: Tensor) -> Tensor:
        """(rows or 1, K, K) the covariance that ``fill`` leaves in ``values.T @ weights``."""
        count = weights.shape[1]
        if not may_have_gaps(values):
            return weights.new_zeros(1, count, count)
        missing = values.isnan().T.double()
        pairs = (self.loadings[:, :, None] * weights[:, None]).flatten(1)
        carried = (missing @ pairs).unflatten(1, (-1, count))
        own = (missing @ (self.noise * outer_rows(weights))).unflatten(1, (count, count))
        return carried.mT @ self.given(values).covariances @ carried + own

    def leading(self, rank: int) -> "Factors":
        """The ``rank`` factors of most variance, with the others added to the noise."""
        turn = torch.linalg.eigh(self.loadings.T @ self.loadings)[1].flip(1)
        kept, dropped = (self.loadings @ turn).tensor_split([rank], dim=1)
        return Factors(self.means, kept, self.noise + dropped.square().sum(dim=1, keepdim=True))

    def gains(self, values: Tensor) -> Tensor:
        """(rank,) how far each of the ``leading`` factors lowers the mean log variance of a
        channel's error, when it is predicted from the other channels."""
        values = self.fill(values[:, :: -(-values.shape[1] // 250)]) - self.means
        varies, found = values.any(dim=1), [values.new_zeros(())]
        for rank in range(1, self.loadings.shape[1] + 1):
            _, loadings, noise = vars(self.leading(rank)).values()
            given = Posterior(loadings, 1 / noise, values)
            leverages = (loadings @ given.covariances[0] * loadings).sum(dim=1) / noise[:, 0]
            errors = values.addmm(loadings, given.means, alpha=-1).norm(dim=1) / (1 - leverages)
            found.append((errors[varies].square() / values.shape[1]).log().mean())
        return -torch.stack(found).nan_to_num(0).diff()


def share_gaps(views: Sequence[Tensor]) -> bool:
    """Whether two of these (rows, ...) views have related patterns of missing cells."""
    patterns = []
    for view in filter(lambda view: not is_complete([view]).all(), views):
        missing = (view.isnan().flatten(1) & present(view)[:, None]).double()
        missing -= missing.mean(dim=0)
        found = torch.cat(
            [missing.sum(dim=1, keepdim=True), missing @ leading_axes(missing, 1)[1]], 1
        )
        patterns.append(torch.nn.functional.normalize(found, dim=0))
    pairs = combinations(patterns, 2)
    return any((a.T @ b).abs().max() > 3.5 / len(a) ** 0.5 for a, b in pairs)


def _thinned(values: Tensor) -> Tensor:
    """As many of the (rows, ...) values as a factor model needs."""
    return values[:: -(-len(values) // min(FEW_ROWS, quick_rows(values[0].numel())))]


def fit_cell_factors(view: Tensor, cells: Callable[[Tensor], Tensor]) -> Factors:
    """Of the (cells, rows) that ``cells`` makes of a view. Images and windows are too large to be
    worth a model, unless they do have missing cells."""
    if view.ndim > 2 and is_complete([view]).all():
        return Factors.independent(view[0].numel())
    return fit_factors(cells(_thinned(view)))


def fit_factors(values: Tensor, rank: int = MAX_RANK) -> Factors:
    """At most ``rank`` factors of values of about unit variance, in which missing cells are NaN.

    It takes a few rounds of EM from probabilistic PCA.
    """
    values = values[:, present(values.T)] if may_have_gaps(values) else values
    if not values.numel():
        return Factors.independent(len(values))
    values = _thinned(values.T).T
    (width, n_rows), seen = values.shape, ~values.isnan()
    rank = max(1, min(rank, width, n_rows // 5, math.isqrt(QUICK_VALUES // width)))
    means = values.nanmean(dim=1, keepdim=True).nan_to_num()
    known, counts = (values - means).nan_to_num(), seen.sum(dim=1, keepdim=True).clamp_min(1)
    power = known.square().sum(dim=1, keepdim=True) / counts
    variances, axes = leading_axes(known.T / n_rows**0.5, rank)
    rest = (known.square().sum() / n_rows - variances.sum()) / max(1, width - rank)
    loadings = axes * (variances - rest).clamp_min(0).sqrt()
    noise = rest.clamp_min(_LEAST_NOISE).expand_as(power)
    weights = seen[:, :1].double() if seen.all() else seen.double()
    for _ in range(_EM_ROUNDS):
        given = Posterior(loadings, weights / noise, known)
        scores, covariances = given.means, given.covariances
        second = covariances.mean(dim=0) + scores @ scores.T / n_rows
        normal = n_rows * second
        if len(covariances) > 1:
            normal = (weights @ (covariances.flatten(1) + outer_rows(scores.T))).view(
                width, rank, -1
            )
        products = known @ scores.T
        loadings = times(invert(normal + 1e-9 * torch.eye(rank)), products)
        noise = power - (loadings * products).sum(dim=1, keepdim=True) / counts
        # Rescaling the factors to their fitted covariance speeds EM up greatly where noise is low.
        loadings, noise = loadings @ torch.linalg.cholesky(second), noise.clamp_min(_LEAST_NOISE)
    return Factors(means, loadings, noise)
