"""How far each view's components can be trusted on each row, and their best combination.

A channel's error has a part that the curve's slope magnifies (sensor noise), a constant part, a
part where the value sits at the channel's limit, and a part where values are rare and the curve is
less sure. B carries these errors into the components.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from nmca_lightning.numerics.splines import Curves

_ROUNDS = 15
_TAIL_DEGREES = 4
# The error of a straight tail, per unit of height gained beyond the last knot.
_TAIL_ERROR = 0.1
_LEAST_VARIANCE = 1e-16


def view_variances(components: Tensor) -> Tensor:
    """(views, K) each view's error variance, from (views, rows, K) components.

    Two views' errors add up in their difference. Three or more views settle each one's share;
    two are taken to be equally good.
    """
    n_views = len(components)
    pairs = torch.stack([(components - own).square().nanmean(dim=1) for own in components])
    totals = torch.where(pairs.isnan(), pairs.nanmean(dim=(0, 1)), pairs).sum(dim=1)
    mean = totals.sum(dim=0) / (2 * n_views * (n_views - 1))
    shares = mean.expand(2, -1) if n_views == 2 else (totals - n_views * mean) / (n_views - 2)
    return shares.maximum(mean / 10).clamp_min(_LEAST_VARIANCE)


def _precisions(components: Tensor, covariances: Tensor) -> Tensor:
    """(views, rows, K, K) inverse covariances; zero where a view is missing."""
    variances = covariances.diagonal(dim1=-2, dim2=-1)
    # One channel's error can outweigh all others', which leaves a matrix of rank one.
    inverses = torch.linalg.inv(covariances + torch.diag_embed(1e-12 * variances + _LEAST_VARIANCE))
    return torch.where(components[..., :1, None].isnan(), 0, inverses)


def fuse(components: Tensor, covariances: Tensor) -> Tensor:
    """(rows, K) the precision-weighted mean of (views, rows, K); NaN where a row has no view.

    Args:
        covariances: (views, rows or 1, K, K) of each view's error.
    """
    precisions = _precisions(components, covariances)
    # Solving for the small correction keeps the digits that a huge precision would cancel.
    mean = components.nanmean(dim=0)
    pulls = (precisions @ (components - mean).nan_to_num()[..., None]).sum(dim=0)
    return mean + torch.linalg.solve_ex(precisions.sum(dim=0), pulls).result[..., 0]


def error_terms(curves: Curves, values: Tensor) -> tuple[Tensor, Tensor]:
    """What a channel's error variance is made of, at (channels, rows) values with NaN gaps.

    Returns:
        (4, channels, rows) terms whose levels are learned, and (channels, rows) the variance
        that gaps and extrapolation add.
    """
    knots, ends = curves.basis.knots, curves.coefficients
    heights, slopes = curves.evaluate(values)
    at_limit = (values <= knots[:, :1]) | (values >= knots[:, -1:])
    rarity = (heights.nan_to_num().square().clamp_max(14) / 2).exp()
    terms = torch.stack([slopes.nan_to_num().square(), torch.ones_like(slopes), at_limit, rarity])
    beyond = heights - heights.clamp(ends[:, :1], ends[:, -1:])
    return terms, (_TAIL_ERROR * beyond).square().nan_to_num(1)


def _outer(weights: Tensor) -> Tensor:
    return (weights[:, :, None] * weights[:, None]).flatten(1)


@dataclass(frozen=True)
class Errors:
    """The learned sizes of the errors.

    Attributes:
        levels: (4, channels, 1) of the ``error_terms``.
        unshared: (views, K) variance that no channel explains; all of a surplus component's.
    """

    levels: Tensor
    unshared: Tensor

    def covariances(self, terms: Tensor, known: Tensor, weights: Sequence[Tensor]) -> Tensor:
        """(views, rows, K, K) from ``error_terms`` and each view's (channels, K) B."""
        variances = ((self.levels * terms).sum(dim=0) + known).split([len(w) for w in weights])
        carried = torch.stack([v.T @ _outer(w) for v, w in zip(variances, weights, strict=True)])
        return carried.unflatten(2, (weights[0].shape[1], -1)) + self.unshared.diag_embed()[:, None]


def fit_errors(
    terms: Tensor, known: Tensor, power: Tensor, weights: Sequence[Tensor], components: Tensor
) -> Errors:
    """The errors that best explain how (views, rows, K) components disagree.

    Multiplicative updates of a Student-t likelihood. They start from equal relative noise on
    every sensor, which decides whatever the disagreement cannot.

    Args:
        terms, known: From ``error_terms``.
        power: (channels, 1) each channel's variance in its own units.
    """
    offsets = (components - components.nanmean(dim=0))[..., None]
    typical = offsets.square().nanmean(dim=0).median(dim=0).values[:, 0].clamp_min(_LEAST_VARIANCE)
    magnified = power * terms[0].mean(dim=1, keepdim=True)
    carried = (magnified * torch.cat(list(weights)).square()).sum(dim=0) / len(weights)
    levels = (
        torch.stack([power, magnified / 10, magnified, magnified / 100])
        * (4 * typical / carried).min()
    )
    errors = Errors(levels, (typical / 1000).repeat(len(weights), 1))
    offsets, degrees = offsets.nan_to_num(), components.shape[2] * (len(components) - 1)
    for _ in range(_ROUNDS):
        precisions = _precisions(components, errors.covariances(terms, known, weights))
        pooled = torch.linalg.inv(precisions.sum(dim=0))
        residuals = offsets - pooled @ (precisions @ offsets).sum(dim=0)
        scaled = precisions @ residuals
        trust = (degrees + _TAIL_DEGREES) / (
            _TAIL_DEGREES + (residuals * scaled).sum(dim=(0, 2, 3))
        )
        seen = scaled * scaled.mT * trust[:, None, None]
        expected = precisions - precisions @ pooled @ precisions

        def totals(matrices: Tensor) -> tuple[Tensor, Tensor]:
            per_channel = [
                _outer(w) @ m.flatten(1).T for w, m in zip(weights, matrices, strict=True)
            ]
            return (
                (terms * torch.cat(per_channel).clamp_min(0)).sum(dim=2, keepdim=True),
                matrices.diagonal(dim1=2, dim2=3).sum(dim=1),
            )

        growth = [
            (over / under).nan_to_num(1, 1).clamp(1e-3, 1e3)
            for over, under in zip(totals(seen), totals(expected), strict=True)
        ]
        errors = Errors(errors.levels * growth[0], errors.unshared * growth[1])
    return errors
