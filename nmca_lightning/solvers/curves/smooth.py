"""Curves of few pieces that leave their starts only as far as the views' agreement pays."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from nmca_lightning._numerics.splines import Curves, log_slope_penalty
from nmca_lightning.solvers import robust
from nmca_lightning.solvers.curves.gauss_newton import Disagreement, Objective, agreement
from nmca_lightning.solvers.curves.linearizer import linearize
from nmca_lightning.solvers.curves.sample import Candidate, Sample, Solution
from nmca_lightning.solvers.linear import fit_linear
from nmca_lightning.solvers.marginals import Marginals

# More pieces follow the training rows better, and new rows worse.
_PIECES = 4
# With less, curves can make noisy channels cancel in ways that do not outlast a drift.
_LEAST_RIDGE = 0.03
# A full Jacobian term would pull every channel to its normal scores.
_JACOBIAN = 0.003


def refusal(sample: Sample, best: Candidate) -> str | None:
    if best.paired or set(best.kinds) == {"sensor"}:
        return f"the {best.kinds[0]} model has learned the curves"
    return "" if sample.has_windows else sample.too_large(1)


def propose(sample: Sample, start: Candidate) -> Candidate:
    """The best of a few falling stiffnesses."""
    starts, widths = start.tested.linearizers, sample.widths
    rates, ridges = [s.rates for s in starts], [max(r, _LEAST_RIDGE) for r in start.linear.ridges]
    values = sample.filled(starts, rates)
    marginals = Marginals(values)
    basis, scales = marginals.matching(_PIECES).basis, marginals.information
    reference = torch.cat(
        [s.curves(x) for s, x in zip(starts, basis.sites.split(widths), strict=True)]
    )
    reference = reference.diff().where(reference.diff() > 0, basis.gaps)
    criterion = agreement(widths, robust.FLOOR * start.residuals)
    # A rare channel keeps its small scale, which is a large ridge on a curve of unit variance.
    penalties = values.new_tensor(ridges).repeat_interleave(torch.tensor(widths))
    penalties = penalties / scales[:, 0].square().clamp_min(1e-6)

    def learn(data: Disagreement, stiffness: float, steps: Tensor) -> Curves:
        penalty = log_slope_penalty(basis.size - 1, stiffness, stiffness**0.5 / 10)
        curves = Objective(data, criterion, _JACOBIAN, penalty, reference).minimise(steps, 3e-4)
        return replace(curves, coefficients=curves.coefficients * scales)

    data, steps = Disagreement(basis, values, widths, sample.fitting, penalties), reference
    stages: list[tuple[float, float, Curves]] = []
    least = robust.independence(start.components[:, ~sample.fitting]) / 4
    for stiffness in (100.0, 10.0, 1.0):
        curves = learn(data, stiffness, steps)
        features, steps = sample.by_view(curves(values)), curves.steps.clamp_min(1e-12)
        components = sample.heads(features, sample.fitting, ridges)(features)
        # Curves can split one source into its high and its low values, or hand a component to one
        # extreme row. The views then agree better, and share nothing more.
        if robust.independence(components) < least:
            break
        stages.append(
            (
                float(robust.component_losses(components[:, ~sample.fitting]).mean()),
                stiffness,
                curves,
            )
        )
    if not stages:
        return start
    _, stiffness, curves = min(stages, key=lambda stage: stage[0])

    def solve(rows: Tensor) -> Solution:
        if not rows.all():
            return Solution(
                sample.linearizers(curves, rates),
                sample.heads(sample.by_view(curves(values)), rows, ridges),
            )
        data = Disagreement(basis, values, widths, rows, penalties)
        found = sample.linearizers(learn(data, stiffness, curves.steps.clamp_min(1e-12)), rates)
        heads = fit_linear(partial(linearize, found), sample.whole, sample.count, ridges)
        return Solution(found, heads.directions)

    return Candidate(sample, ["smooth"] * len(widths), solve, paired=True)
