"""Smooth curves for views whose rows are windows of time. A channel's basis is tied over its lags.

The covariance of every lag's I-splines would be too large, so each view takes a step in turn.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from nmca_lightning._numerics.splines import Curves, growth, log_slope_penalty
from nmca_lightning.solvers import robust
from nmca_lightning.solvers.curves.linearizer import (
    FINE_PIECES,
    NO_RATES,
    Linearizer,
    by_channel,
    linearize,
)
from nmca_lightning.solvers.curves.sample import Candidate, Sample, Solution
from nmca_lightning.solvers.linear import Directions
from nmca_lightning.solvers.marginals import Marginals
from nmca_lightning.solvers.subspace import in_bases, row_space

_ROUNDS = 15
# Each step solves for all of a view's ranks, and all of its channels' pieces.
_MOST_RANK, _MOST_CHANNELS = 1000, 256


def refusal(sample: Sample, _: Candidate) -> str | None:
    if not sample.has_windows:
        return ""
    if sum(min(len(view), view[0].numel()) for view in sample.views) > _MOST_RANK:
        return f"the rows hold {sample.rows.row_values:,} values each"
    if (width := sum(sample.widths)) > _MOST_CHANNELS:
        return f"they take at most {_MOST_CHANNELS} channels in all, and there are {width:,}"
    return None


class _Trial:
    """Ridge CCA behind some curves, fitted without the sample's held-out rows.

    Attributes:
        features: Each view's (rows, features), in its ``bases`` if it is wider than it is long.
    """

    def __init__(
        self, sample: Sample, linearizers: Sequence[Linearizer], ridges: list[float]
    ) -> None:
        self.linearizers, full = list(linearizers), linearize(linearizers, sample.views)
        self.bases = [row_space(view[sample.fitting]) for view in full]
        self.features = in_bases(full, self.bases)
        self.heads = sample.heads(self.features, sample.fitting, ridges)
        self.components = self.heads(self.features)
        self.loss = float(robust.component_losses(self.components[:, ~sample.fitting]).mean())

    def solution(self) -> Solution:
        pairs = zip(self.heads.weights, self.bases, strict=True)
        weights = [weights if basis is None else basis @ weights for weights, basis in pairs]
        return Solution(self.linearizers, Directions(weights, self.heads.offsets))


def _step(
    fit: _Trial, index: int, rows: Tensor, ridge: float, isplines: Tensor, reference: Tensor
) -> Curves:
    """A Gauss-Newton step of one view's curves towards the other views' components, with its
    weights projected out. A prior keeps the log-slopes smoothly near those of ``reference``.

    Args:
        isplines: (channels, steps, rows, times) the centred I-spline basis.
        reference: (channels, steps).
    """
    curves, basis = fit.linearizers[index].curves, fit.bases[index]
    others = torch.cat([fit.components[:index], fit.components[index + 1 :]]).nanmean(dim=0)
    rows = rows & ~(others[:, 0] + fit.components[index, :, 0]).isnan()
    x, target = fit.features[index][rows], others[rows] - others[rows].mean(dim=0)
    x, (n_channels, size) = x - x.mean(dim=0), reference.shape
    factor = torch.linalg.cholesky(x.T @ x + len(x) * max(ridge, 1e-8) * torch.eye(x.shape[1]))
    weights = torch.cholesky_solve(x.T @ target, factor)
    residual = target - x @ weights
    noise = residual.square().mean(dim=0).clamp_min(1e-8)
    filters = (weights if basis is None else basis @ weights).unflatten(0, (n_channels, -1))
    steps = curves.steps.clamp_min(1e-12)
    slopes = (isplines @ filters[:, None] * steps[..., None, None]).flatten(0, 1)[:, rows]
    slopes = ((slopes - slopes.mean(dim=1, keepdim=True)) * noise.rsqrt()).permute(0, 2, 1)
    explained = torch.linalg.solve_triangular(factor.T, slopes @ x, upper=True, left=False)
    slopes, explained = slopes.flatten(1), explained.flatten(1)
    prior = torch.block_diag(*[log_slope_penalty(size, 1, 0.2)] * n_channels)
    normal = slopes @ slopes.T - explained @ explained.T + prior + torch.eye(len(prior))
    gradient = slopes @ (residual * noise.rsqrt()).T.flatten()
    gradient -= prior @ (steps / reference).log().flatten()
    change = torch.linalg.solve(normal, gradient).view_as(steps)
    # A channel's scale belongs to its weights.
    change -= (change * steps).sum(dim=1, keepdim=True) / steps.sum(dim=1, keepdim=True)
    return Curves.from_steps(curves.basis, steps * growth(change))


def propose(sample: Sample, start: Candidate) -> Candidate:
    """Rounds of a step for each view, while held-out rows gain and the components stay apart."""
    ridges, current, isplines = start.linear.ridges, [], []
    marginals = [Marginals(by_channel(view).T.double().contiguous()) for view in sample.views]
    for linearizer, values in zip(start.tested.linearizers, marginals, strict=True):
        basis = values.matching(FINE_PIECES).basis
        steps = linearizer.along(basis.sites.T).diff()
        curves = Curves.from_steps(basis, steps.where(steps > 0, 1e-3 * basis.gaps))
        current.append(replace(linearizer, rates=NO_RATES, curves=values.standardised(curves)))
        rising = basis.isplines(values.values)
        rising = (rising - rising.nanmean(dim=2, keepdim=True)).nan_to_num_()
        isplines.append(rising.unflatten(2, (sample.rows.count, -1)))
    references = [linearizer.curves.steps.clamp_min(1e-12) for linearizer in current]
    trials = [fit := _Trial(sample, current, ridges)]
    least = robust.independence(fit.components) / 4
    for _ in range(_ROUNDS):
        sample.progress()
        for index, values in enumerate(marginals):
            curves = _step(
                fit, index, sample.fitting, ridges[index], isplines[index], references[index]
            )
            current[index] = replace(current[index], curves=values.standardised(curves))
            fit = _Trial(sample, current, ridges)
        if robust.independence(fit.components) < least:
            break
        trials = [*trials[-2:], fit]
        if len(trials) > 2 and fit.loss > 0.99 * trials[0].loss:
            break
    best = min(trials, key=lambda trial: trial.loss).solution()
    # Windows are many, so the curves do without the held-out ones. The heads will get all rows.
    return Candidate(
        sample,
        ["smooth"] * len(current),
        lambda rows: Solution(best[0]) if rows.all() else best,
        True,
    )
