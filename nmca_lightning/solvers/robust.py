"""Measures of agreement between views that a few rows can neither win nor spoil."""

import torch
from torch import Tensor

from nmca_lightning._numerics.linalg import cholesky_whitener, mid_ranks, sort_rows

# A fit may take its training residual this far below the last held-out one.
FLOOR = 0.03
# How far a row's squared distance from the cloud must pass its mean, in its own deviations.
_SUSPECT_DEVIATIONS = 6


def disagreement(components: Tensor) -> Tensor:
    """(rows, K) the variance of (views, rows, K) components between the views that a row has."""
    gaps = (components - components.nanmean(dim=0)).square()
    return gaps.nansum(dim=0) / ((~gaps.isnan()).sum(dim=0) - 1).clamp_min(1)


def _novelty(components: Tensor) -> Tensor:
    """(K,) the share of each component's winsorised variance that earlier ones leave."""
    mean = components.nanmean(dim=0).nan_to_num()
    clipped = mean.clamp(*mean.quantile(mean.new_tensor([0.025, 0.975]), dim=0))
    unit = torch.nn.functional.normalize(clipped - clipped.mean(dim=0), dim=0)
    gram = unit.T @ unit + 1e-9 * torch.eye(unit.shape[1], device=unit.device)
    return torch.linalg.cholesky(gram).diagonal().square()


def robust_residuals(components: Tensor) -> Tensor:
    """(K,) about one minus each component's correlation.

    Disagreement over spread, each a mean of its lower values: the geometric mean of that ratio
    with 10% and with 25% of the rows trimmed. Spread that repeats an earlier component's does not
    count: one spike can make two components uncorrelated that are the same on all other rows.
    """
    spread = (components - components.nanmedian(dim=1, keepdim=True).values).square().nanmean(dim=0)
    totals = torch.stack([sort_rows(x.T).T for x in (disagreement(components), spread)]).cumsum(1)
    ratios = (totals[0] / totals[1])[[int(0.9 * (len(spread) - 1)), int(0.75 * (len(spread) - 1))]]
    return (ratios.nan_to_num(1, 1).prod(dim=0).sqrt() / _novelty(components)).clamp(1e-14, 2)


def component_losses(components: Tensor) -> Tensor:
    """(2, rows, K) whose means are one minus Pearson's correlation, and one minus Spearman's."""
    both = torch.cat([components, mid_ranks(components.mT).mT], dim=2)
    both = both - both.nanmean(dim=1, keepdim=True)
    deviations = both.square().nanmean(dim=1, keepdim=True).sqrt()
    losses = torch.where((deviations > 0).all(dim=0), disagreement(both / deviations), 1)
    return losses.unflatten(1, (2, -1)).transpose(0, 1)


def independence(components: Tensor) -> float:
    """The least share of a component's variance that a quartic in another one leaves, or that is
    left without its most extreme row."""
    mean = components.nanmean(dim=0).nan_to_num().T
    mean = torch.nn.functional.normalize(mean - mean.mean(dim=1, keepdim=True))
    quartics = torch.linalg.qr(mean[..., None] ** torch.arange(5)).Q
    explained = (mean @ quartics).square().sum(dim=2).fill_diagonal_(0)
    return 1 - max(float(explained.max()), float(mean.square().max()))


def suspect_rows(scores: Tensor) -> Tensor:
    """(rows,) True for rows of (channels, rows) normal scores that lie far off the joint cloud."""
    n_channels = len(scores)
    limit = n_channels + _SUSPECT_DEVIATIONS * (2 * n_channels) ** 0.5
    suspect = torch.zeros(scores.shape[1], dtype=torch.bool)
    for _ in range(4):
        covariance = scores[:, ~suspect].cov() + 1e-4 * torch.eye(n_channels)
        distances = (cholesky_whitener(covariance).T @ scores).square().sum(dim=0)
        suspect = distances > distances.quantile(0.95).clamp_min(limit)
    return suspect
