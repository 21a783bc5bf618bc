"""The curves under which all channels are likeliest to be jointly normal."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from nmca_lightning._numerics.splines import DEGREE, Curves, log_slope_penalty
from nmca_lightning.solvers import robust
from nmca_lightning.solvers.curves.gauss_newton import Disagreement, Objective, likelihood
from nmca_lightning.solvers.curves.linearizer import FINE_PIECES, NO_RATES
from nmca_lightning.solvers.curves.sample import MAX_COEFFICIENTS, Candidate, Sample, Solution
from nmca_lightning.solvers.linear import Directions
from nmca_lightning.solvers.marginals import Marginals, refine

# One minus a correlation, below which noise is too slight to be worth a model.
NOISELESS = 1e-4
# The first stage has this many pieces in all channels together, and no stage more in one channel.
_FIRST_PIECES, _MOST_PIECES = 1000, 64
# No more than keeps repeated channels solvable.
NO_RIDGE = 1e-11


def refusal(sample: Sample, best: Candidate) -> str | None:
    if set(best.kinds) == {"sensor"} and not best.paired and best.residuals.max() > NOISELESS:
        return "they cannot allow for the noise that the sensor model found"
    return sample.too_large(4)


def _stages(sample: Sample, start: Candidate) -> Iterator[tuple[Candidate, Curves, Tensor]]:
    """Each stage's candidate, curves and held-out residuals. The ridge follows those down."""
    widths, rates = sample.widths, [NO_RATES] * len(sample.widths)
    values, width = sample.filled(start.tested.linearizers, rates), sum(widths)
    marginals = Marginals(values)
    # No curve can undo clipping.
    usable = sample.if_enough(sample.exact & ~marginals.clipped().any(dim=0), sample.exact)

    def learn(start: Curves, weights: Tensor, ridge: float) -> tuple[Curves, Directions, Tensor]:
        data = Disagreement(start.basis, values, widths, weights, values.new_full([width], ridge))
        penalty = log_slope_penalty(start.basis.size - 1, 0, 0.2)
        objective = Objective(data, likelihood, 1, penalty, start.basis.gaps)
        # Few channels can creep along a narrow valley, and their steps cost little.
        curves = objective.minimise(start.steps, 5e-6 * width * min(width, 100))
        features = sample.by_view(curves.only(marginals.varies)(values))
        directions = sample.heads(features, weights, [NO_RIDGE] * len(widths))
        return curves, directions, directions(features)

    def solve(
        curves: Curves, heads: Directions, weights: Tensor, ridge: float, rows: Tensor
    ) -> Solution:
        if rows.all():
            curves, heads, _ = learn(curves, weights, ridge)
        return Solution(sample.linearizers(curves, rates), heads)

    pieces, ridge = min(max(FINE_PIECES, _FIRST_PIECES // width), 2 * FINE_PIECES), 1e-3
    scores = marginals.matching(pieces).only(marginals.varies)(values).nan_to_num()
    weights = (usable & ~robust.suspect_rows(scores)).double()
    curves = Marginals(values[:, weights > 0]).matching(pieces)
    while True:
        curves, heads, components = learn(curves, weights * sample.fitting, ridge)
        errors = robust.disagreement(components)
        typical = errors[sample.fitting & usable].median(dim=0).values.clamp_min(1e-14)
        # Rows in the tails disagree at first, the more so in wide views, and the curves need them.
        weights = usable / (1 + (errors / typical).mean(dim=1) / max(100, width**2 / 10))
        residuals = robust.robust_residuals(components[:, ~sample.fitting & usable])
        sizes = torch.cat(heads.weights).square().sum(dim=0) / len(widths)
        ridge = max(1e-12, robust.FLOOR * float((residuals / sizes).min()))
        refit = partial(solve, curves, heads, weights, ridge)
        yield Candidate(sample, ["fine"] * len(widths), refit, paired=True), curves, residuals
        pieces = min(pieces * 8 // 5, _MOST_PIECES, MAX_COEFFICIENTS // width - DEGREE + 1)
        curves = refine(curves, pieces, marginals.range)


def best_stage(sample: Sample, rival: Candidate) -> tuple[Candidate, Curves]:
    """The curves start from normal scores. Each stage has more pieces, placed where the curves
    rise or bend, and the stages go on while the held-out rows agree better."""
    if sample.fine is None:
        # The first stage is coarse, so it may be a little behind the rival.
        stages, last = [], float(rival.residuals.log().mean()) + 0.2
        for candidate, curves, residuals in _stages(sample, rival):
            sample.progress()
            gain, last = last - (level := float(residuals.log().mean())), level
            stages.append((level, candidate, curves))
            # At the largest size a further stage only moves the knots, and takes many seconds.
            needed = 1.0 if curves.steps.numel() > 0.9 * MAX_COEFFICIENTS else 0.1
            if not gain >= needed or residuals.max() < NOISELESS**2:
                break
        sample.fine = min(stages, key=lambda stage: stage[0])[1:]
    return sample.fine


def propose(sample: Sample, rival: Candidate) -> Candidate:
    return best_stage(sample, rival)[0]
