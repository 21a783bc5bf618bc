"""Curves that are learned from all views together, on a sample with a fifth held out."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from nmca_lightning._data.rows import Rows
from nmca_lightning._numerics.moments import ViewMoments, is_complete, present, spans
from nmca_lightning._numerics.splines import (
    DEGREE,
    Curves,
    interpolate,
    log_slope_penalty,
    side_by_side,
)
from nmca_lightning.solvers import robust
from nmca_lightning.solvers.factors import fit_factors
from nmca_lightning.solvers.gauss_newton import Disagreement, Objective, agreement, likelihood
from nmca_lightning.solvers.knots import Marginals, refine
from nmca_lightning.solvers.linear import (
    FEWEST_COMPLETE,
    Directions,
    RidgePath,
    fit_linear,
    tuning_rows,
)
from nmca_lightning.solvers.linearizer import (
    FEW_PIECES,
    NO_RATES,
    Linearizer,
    compress,
    from_sensors,
    linearize,
)
from nmca_lightning.solvers.sensors import fit_sensors

# The covariance of this many spline coefficients takes half a gigabyte.
MAX_COEFFICIENTS = 8000
# The pieces of fine curves at their first stage, on the widest views and on the narrowest.
FIRST_PIECES = 10, 20
# Smooth curves can make noisy channels cancel in ways that do not outlast a drift.
_SMOOTH_RIDGE = 0.03
# A fit may take its training residual this far below the last held-out one.
_FLOOR = 0.03

Solution = tuple[list[Linearizer], Directions]


@dataclass(frozen=True)
class Candidate:
    """A fit that has not seen the held-out rows.

    Attributes:
        components: (views, sample rows, K).
        refit: Gives the same kind of fit with those rows too.
    """

    components: Tensor
    refit: Callable[[], Solution]


def curve_rows(rows: Rows) -> Rows:
    """Those that curves are learned from. A row costs the square of its channels."""
    return tuning_rows(rows).sample(max(2000, 2_000_000 // rows.row_values))


class Sample:
    """The rows on which curves are learned and compared, and the views' starting curves."""

    def __init__(self, rows: Rows, n_components: int, starts: list[Linearizer]) -> None:
        self.rows, self.n_components, self.starts = rows, n_components, starts
        self._chosen = curve_rows(rows)
        self.widths = [view.shape[1] for view in rows.data.views]
        self.fitting = self._chosen.folds() > 0
        self.everything = torch.ones_like(self.fitting)

    @cached_property
    def views(self) -> list[Tensor]:
        return self._chosen.take().views

    @cached_property
    def exact(self) -> Tensor:
        """(rows,) the complete ones, if they are enough: a filled cell hides how closely curves
        can agree."""
        return self.if_enough(is_complete(self.views), self.everything)

    def if_enough(self, rows: Tensor, otherwise: Tensor) -> Tensor:
        """The (rows,) mask, if it leaves enough to learn fine curves from and to score them."""
        counts = [int(rows[part].sum()) for part in (self.fitting, ~self.fitting)]
        enough = min(counts[0], 4 * counts[1]) >= max(FEWEST_COMPLETE, 4 * sum(self.widths))
        return rows if enough else otherwise

    def held_out(self, fit: Candidate) -> Tensor:
        """(views, held-out rows, K)."""
        return fit.components[:, ~self.fitting & self.exact]

    def residuals(self, fit: Candidate) -> Tensor:
        return robust.robust_residuals(self.held_out(fit))

    def log_residual(self, fit: Candidate) -> float:
        return float(self.residuals(fit).log().mean())

    def losses(self, fit: Candidate) -> Tensor:
        return robust.row_losses(self.held_out(fit))

    def heads(
        self, features: Sequence[Tensor], weights: Tensor, ridges: Sequence[float] | None = None
    ) -> Directions:
        """Ridge CCA of (rows, channels) features a view, with (rows,) weights."""
        moments = ViewMoments([own.shape[1] for own in features]).add(features, weights.double())
        path = RidgePath(moments, self.n_components, self.rows.data.names)
        return path.solve(ridges or [1e-11] * len(features))

    def by_view(self, values: Tensor) -> list[Tensor]:
        return list(values.T.split(self.widths, dim=1))

    def filled(self, rates: Sequence[Tensor]) -> Tensor:
        """(channels, rows) compressed values, with each missing cell where its start expects it."""
        parts = [compress(view, own) for view, own in zip(self.views, rates, strict=True)]
        for index, (start, view) in enumerate(zip(self.starts, self.views, strict=True)):
            if not is_complete([view]).all():
                known, heights = Marginals(parts[index]), Marginals(start.heights(view))
                guesses = interpolate(start(view).T, heights.quantiles[0], known.quantiles[0])
                guesses = guesses.clamp(*known.range.split(1, dim=1))
                guesses = guesses.where(known.varies[:, None], known.means)
                parts[index] = guesses.where(known.values.isnan() & present(view), known.values)
        return torch.cat(parts)

    def linearizers(self, curves: Curves, rates: Sequence[Tensor]) -> list[Linearizer]:
        """From all views' standardised curves."""
        found = []
        for view, own, span in zip(self.views, rates, spans(self.widths), strict=True):
            values = Marginals(compress(view, own))
            part = curves.select(span).only(values.varies)
            # A steep tail makes a gross error far larger still.
            found.append(Linearizer(own, part, fit_factors(part(values.values).clamp(-8, 8))))
        return found


def smooth_curves(sample: Sample, start: Candidate, ridges: Sequence[float]) -> Candidate:
    """Curves of few pieces that leave their starts only as far as the views' agreement pays.

    Returns:
        The best of a few falling stiffnesses, or ``start`` if none is sound.
    """
    rates, widths = [own.rates for own in sample.starts], sample.widths
    values, ridges = sample.filled(rates), [max(ridge, _SMOOTH_RIDGE) for ridge in ridges]
    basis = Marginals(values).matching(FEW_PIECES).basis
    sites = zip(sample.starts, basis.sites.split(widths), strict=True)
    reference = torch.cat([own.curves(x) for own, x in sites]).diff()
    reference = reference.where(reference > 0, basis.gaps)
    criterion = agreement(widths, _FLOOR * sample.residuals(start))

    def solve(data: Disagreement, stiffness: float, steps: Tensor) -> Curves:
        penalty = log_slope_penalty(basis.size - 1, stiffness, stiffness**0.5 / 10)
        # A full Jacobian term would pull every channel to its normal scores.
        return Objective(data, criterion, 0.003, penalty, reference).minimise(steps, 3e-4)

    def refit(stiffness: float, steps: Tensor) -> Solution:
        data = Disagreement(basis, values, widths, sample.everything, ridges)
        found = sample.linearizers(solve(data, stiffness, steps), rates)
        fit = fit_linear(partial(linearize, found), sample.rows, sample.n_components, ridges)
        return found, fit.directions

    data, steps = Disagreement(basis, values, widths, sample.fitting, ridges), reference
    stages, least = [], robust.independence(start.components) / 4
    for stiffness in (100, 10, 1):
        curves = solve(data, stiffness, steps)
        features, steps = sample.by_view(curves(values)), curves.steps
        components = sample.heads(features, sample.fitting, ridges)(features)
        # Curves can split one source into its high and its low values, or hand a component to one
        # extreme row. The views then agree better, and share nothing more.
        if robust.independence(components) < least:
            break
        stages.append(Candidate(components, partial(refit, stiffness, steps)))
    return min(stages, key=lambda fit: float(sample.losses(fit).mean()), default=start)


def _fine_stages(sample: Sample) -> Iterator[tuple[Candidate, Curves]]:
    """Each stage's candidate and curves. The ridge follows the held-out residuals down."""
    widths, rates = sample.widths, [NO_RATES] * len(sample.widths)
    values, width = sample.filled(rates), sum(widths)
    marginals = Marginals(values)
    # No curve can undo clipping.
    usable = sample.if_enough(sample.exact & ~marginals.clipped().any(dim=0), sample.exact)

    def solve(start: Curves, weights: Tensor, ridge: float) -> tuple[Curves, Directions, Tensor]:
        data = Disagreement(start.basis, values, widths, weights, [ridge] * len(widths))
        penalty = log_slope_penalty(start.basis.size - 1, 0, 0.2)
        objective = Objective(data, likelihood, 1, penalty, start.basis.gaps)
        curves = objective.minimise(start.steps, 5e-4 * width)
        features = sample.by_view(curves.only(marginals.varies)(values))
        directions = sample.heads(features, weights)
        return curves, directions, directions(features)

    def row_weights(components: Tensor) -> Tensor:
        errors = robust.disagreement(components)
        typical = errors[sample.fitting & usable].median(dim=0).values.clamp_min(1e-14)
        # Rows in the tails disagree at first, the more so in wide views, and the curves need them.
        return usable / (1 + (errors / typical).mean(dim=1) / max(100, width**2 / 10))

    def refit(curves: Curves, weights: Tensor, ridge: float) -> Solution:
        curves, directions, _ = solve(curves, weights, ridge)
        return sample.linearizers(curves, rates), directions

    pieces, ridge = min(max(FIRST_PIECES[0], 1000 // width), FIRST_PIECES[1]), 1e-3
    scores = marginals.matching(pieces).only(marginals.varies)(values).nan_to_num()
    weights = (usable & ~robust.suspect_rows(scores)).double()
    curves = Marginals(values[:, weights > 0]).matching(pieces)
    for _ in range(8):
        curves, directions, components = solve(curves, weights * sample.fitting, ridge)
        weights = row_weights(components)
        residuals = robust.robust_residuals(components[:, ~sample.fitting & usable])
        sizes = torch.cat(directions.weights).square().sum(dim=0) / len(widths)
        ridge = max(1e-12, _FLOOR * float((residuals / sizes).min()))
        yield Candidate(components, partial(refit, curves, weights, ridge)), curves
        pieces = min(pieces * 8 // 5, 64, MAX_COEFFICIENTS // width - DEGREE + 1)
        curves = refine(curves, pieces, marginals.range)


def fine_curves(
    sample: Sample, rival: Candidate, progress: Callable[[], object]
) -> tuple[Candidate, Curves]:
    """The curves under which all channels are likeliest to be jointly normal.

    They start from normal scores. Each stage has more pieces, placed where the curves rise or
    bend, and the stages go on while the held-out rows agree better.
    """
    # The first stage is coarse, so it may be a little behind the rival.
    stages, last = [], sample.log_residual(rival) + 0.2
    for fit, curves in _fine_stages(sample):
        progress()
        stages.append((fit, curves))
        gain, last = last - sample.log_residual(fit), sample.log_residual(fit)
        # At the largest size a further stage only moves the knots, and takes many seconds.
        needed = 1.0 if curves.steps.numel() > 0.9 * MAX_COEFFICIENTS else 0.1
        if gain < needed or sample.residuals(fit).max() < 1e-8:
            break
    return min(stages, key=lambda stage: sample.log_residual(stage[0]))


def _common_heads(sample: Sample, linearizers: Sequence[Linearizer], rows: Tensor) -> Directions:
    """Heads with which every view estimates the same K combinations of a joint model's factors.

    CCA alone would turn each view's components by its own noise, and they could not be fused.
    """
    features = linearize(linearizers, sample.views)
    inverses = [torch.linalg.pinv(own.factors.loadings).T for own in linearizers]
    # The ridge acts on the factors, so that none which a view hardly sees is blown up.
    found = sample.heads(list(map(torch.matmul, features, inverses)), rows, [0.03] * len(features))
    common = sum(torch.linalg.pinv(own).T for own in found.weights)
    return Directions([own @ common for own in inverses], found.offsets).standardised(features)


def joint_sensors(sample: Sample, curves: Curves) -> Candidate:
    """One forward model of all views, with K sources in common, starting from their fine curves."""
    values, where = Marginals(side_by_side(sample.views)), spans(sample.widths)
    heights = Marginals(curves.only(values.varies)(values.values).clamp(-5, 5))
    guesses = heights.standardise(heights.values)
    most = len(guesses) - sample.n_components * (len(where) - 1)
    # There are at most so many sources, and fewer where further factors predict no channel.
    gains = fit_factors(guesses, most).gains(guesses)
    rank = max(sample.n_components, 1 + int(((gains > 0.05) * torch.arange(len(gains))).max()))
    # Noise can hide the last few sources from that test, and a weak shared one among them.
    rank = most if most - rank < 5 else rank

    def solve(chosen: Tensor) -> Solution:
        rows = chosen.nonzero()[:: -(-int(chosen.sum()) // 5000), 0]
        own = guesses[:, rows]
        sensors = fit_sensors(values.values[:, rows], own, fit_factors(own, rank), pieces=24)
        linearizers = [
            from_sensors(view[rows], own[span], sensors.select(span))
            for view, span in zip(sample.views, where, strict=True)
        ]
        return linearizers, _common_heads(sample, linearizers, chosen)

    linearizers, directions = solve(sample.fitting)
    components = directions(linearize(linearizers, sample.views))
    return Candidate(components, partial(solve, sample.everything))
