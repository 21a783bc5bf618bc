"""How far each view's components can be trusted on each row, and their best combination.

Part of a view's error is known: that of its filled cells, or of its forward model. Behind fine
curves, a channel's error also has a part that the slope magnifies (sensor noise), a constant part,
a part where the value sits at the channel's limit, and a part where values are rare and the curve
is less sure. B carries these errors into the components.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from nmca_lightning._numerics.linalg import invert, outer_rows, times
from nmca_lightning._numerics.splines import Curves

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
    inverses = invert(covariances + torch.diag_embed(1e-12 * variances + _LEAST_VARIANCE))
    return torch.where(components[..., :1, None].isnan(), 0, inverses)


def fuse(components: Tensor, covariances: Tensor) -> Tensor:
    """(rows, K) the precision-weighted mean of (views, rows, K); NaN where a row has no view.

    Args:
        covariances: (views, rows or 1, K, K) of each view's error.
    """
    precisions = _precisions(components, covariances)
    # Solving for the small correction keeps the digits that a huge precision would cancel.
    mean = components.nanmean(dim=0)
    pulls = times(precisions, (components - mean).nan_to_num()).sum(dim=0)
    return mean + times(invert(precisions.sum(dim=0)), pulls)


def error_terms(curves: Curves, values: Tensor) -> tuple[Tensor, Tensor]:
    """What a channel's error variance is made of, at (channels, rows) values, NaN if missing.

    Returns:
        (4, channels, rows) terms whose levels are learned, and (channels, rows) the variance
        that extrapolation adds.
    """
    knots, ends = curves.basis.knots, curves.coefficients
    heights, slopes = curves.evaluate(values)
    at_limit = (values <= knots[:, :1]) | (values >= knots[:, -1:])
    rarity = (heights.nan_to_num().square().clamp_max(14) / 2).exp()
    terms = torch.stack([slopes.nan_to_num().square(), torch.ones_like(slopes), at_limit, rarity])
    beyond = heights - heights.clamp(ends[:, :1], ends[:, -1:])
    return terms, (_TAIL_ERROR * beyond).square().nan_to_num(0)


def carry(variances: Tensor, weights: Sequence[Tensor]) -> Tensor:
    """(views, rows, K, K) from (channels, rows) variances and each view's (channels, K) B."""
    parts = zip(variances.split([len(own) for own in weights]), weights, strict=True)
    carried = torch.stack([part.T @ outer_rows(own) for part, own in parts])
    return carried.unflatten(2, (weights[0].shape[1], -1))


@dataclass(frozen=True)
class Errors:
    """The learned sizes of the errors.

    Attributes:
        levels: (4, channels, 1) of the ``error_terms``; empty where those are not used.
        unshared: (views, K) variance that no channel explains; all of a surplus component's.
    """

    levels: Tensor
    unshared: Tensor

    def covariances(self, known: Tensor, terms: Tensor, weights: Sequence[Tensor]) -> Tensor:
        """The ``known`` (views, rows or 1, K, K) covariances, with the learned errors added."""
        total = known + self.unshared.diag_embed()[:, None]
        return total + carry((self.levels * terms).sum(dim=0), weights) if len(terms) else total


def fit_errors(
    known: Tensor, terms: Tensor, power: Tensor, weights: Sequence[Tensor], components: Tensor
) -> Errors:
    """The errors that best explain how (views, rows, K) components disagree.

    Multiplicative updates of a Student-t likelihood. They start from equal relative noise on
    every sensor, which decides whatever the disagreement cannot.

    Args:
        known, terms, weights: As for ``Errors.covariances``.
        power: (channels, 1) each channel's variance in its own units, if there are terms.
    """
    offsets = (components - components.nanmean(dim=0))[..., None]
    typical = offsets.square().nanmean(dim=0).median(dim=0).values[:, 0].clamp_min(_LEAST_VARIANCE)
    errors = Errors(terms, typical.repeat(len(weights), 1))
    if len(terms):
        magnified = power * terms[0].mean(dim=1, keepdim=True)
        carried = (magnified * torch.cat(list(weights)).square()).sum(dim=0) / len(weights)
        levels = torch.stack([power, magnified / 10, magnified, magnified / 100])
        errors = Errors(levels * (4 * typical / carried).min(), errors.unshared / 1000)
    offsets, degrees = offsets.nan_to_num(), components.shape[2] * (len(components) - 1)
    for _ in range(_ROUNDS):
        precisions = _precisions(components, errors.covariances(known, terms, weights))
        pooled = invert(precisions.sum(dim=0))
        residuals = offsets - pooled @ (precisions @ offsets).sum(dim=0)
        scaled = precisions @ residuals
        trust = (degrees + _TAIL_DEGREES) / (
            _TAIL_DEGREES + (residuals * scaled).sum(dim=(0, 2, 3))
        )
        seen = scaled * scaled.mT * trust[:, None, None]
        expected = precisions - precisions @ pooled @ precisions

        both = torch.stack([seen, expected], dim=1)
        unshared = errors.unshared * _growth(*both.diagonal(dim1=3, dim2=4).sum(dim=2).unbind(1))
        levels = errors.levels
        if len(terms):
            parts = zip(weights, both.flatten(3), strict=True)
            by_channel = torch.cat([outer_rows(own) @ part.mT for own, part in parts], dim=1)
            totals = torch.einsum("tcr,bcr->btc", terms, by_channel.clamp_min(0))
            levels = levels * _growth(*totals[..., None])
        errors = Errors(levels, unshared)
    return errors


def _growth(seen: Tensor, expected: Tensor) -> Tensor:
    return (seen / expected).nan_to_num(1, 1).clamp(1e-3, 1e3)
