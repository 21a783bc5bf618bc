"""Measures of agreement between views that a few rows can neither win nor spoil."""

import torch
from torch import Tensor

from nmca_lightning.numerics.linalg import cholesky_whitener, sort_rows

_SUSPECT_DEVIATIONS = 6
_RUNS = 8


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
    totals = torch.stack([sort_rows(x.T)[0].T for x in (disagreement(components), spread)]).cumsum(
        1
    )
    ratios = (totals[0] / totals[1])[[int(0.9 * (len(spread) - 1)), int(0.75 * (len(spread) - 1))]]
    return (ratios.nan_to_num(1, 1).prod(dim=0).sqrt() / _novelty(components)).clamp(1e-14, 2)


def gain_over(components: Tensor, rival: Tensor) -> tuple[float, float]:
    """How much lower the mean log residual is than a rival's on the same rows, and its error.

    The jackknife leaves out runs of neighbouring rows, so the error grows if the gain drifts.
    """

    def gain(rows: Tensor) -> Tensor:
        return (
            (robust_residuals(rival[:, rows]) / robust_residuals(components[:, rows])).log().mean()
        )

    runs = torch.arange(components.shape[1]) * _RUNS // components.shape[1]
    partial = torch.stack([gain(runs != run) for run in range(_RUNS)])
    return float(gain(runs >= 0)), float(partial.std(correction=0)) * (_RUNS - 1) ** 0.5


def largest_share(components: Tensor) -> float:
    """The most that one row carries of the variance of any of the (views, rows, K) components."""
    squares = (components - components.nanmean(dim=1, keepdim=True)).square().nan_to_num()
    return float((squares.amax(dim=1) / squares.sum(dim=1)).nan_to_num().max())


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
