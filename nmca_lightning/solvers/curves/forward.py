"""Curves from a forward model of noisy sensors: one for each view, or one for all views."""

from collections.abc import Sequence
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from nmca_lightning._numerics.budgets import FEW_ROWS
from nmca_lightning._numerics.moments import present, spans
from nmca_lightning._numerics.splines import side_by_side
from nmca_lightning._numerics.threads import in_parallel
from nmca_lightning.solvers.curves import fine
from nmca_lightning.solvers.curves.linearizer import NO_RATES, Linearizer, linearize
from nmca_lightning.solvers.curves.sample import (
    MOST_COMPONENTS,
    Candidate,
    Sample,
    Solution,
    count_real,
)
from nmca_lightning.solvers.factors import MAX_RANK, Factors, fit_factors
from nmca_lightning.solvers.linear import FEWEST_COMPLETE, Directions
from nmca_lightning.solvers.marginals import Marginals
from nmca_lightning.solvers.sensors import Sensors, fit_sensors

# Channels times rows that a forward model is fitted to.
_CELLS = 200_000
# The least that a source lowers the log variance of the channels' prediction errors.
_WEAK_GAIN = 0.025
# Channels in all, up to which the views may get one model together.
_JOINT_WIDTH = 56

# Some (channels, rows) of a view, their normal scores, and the factors of those.
Sources = tuple[Tensor, Tensor, Factors]


def _linearizer(values: Tensor, guesses: Tensor, sensors: Sensors) -> Linearizer:
    """That of a model which was fitted to (channels, rows) values from these ``guesses``."""
    marginals, mixtures = Marginals(values), sensors.infer(values, guesses)
    # The inverse of g would blow noise up where g is flat; matching quantiles does not.
    target = Marginals(torch.where(values.isnan(), torch.nan, mixtures))
    curves = marginals.matching(sensors.response.basis.size, target)
    return Linearizer(NO_RATES, curves.only(marginals.varies), sensors.factors, sensors)


def _few_sources(view: Tensor, fewest: int) -> Sources | None:
    """None unless a clear number of factors is enough. There are at least ``fewest``."""
    view = view[present(view)]
    if len(view) < FEWEST_COMPLETE or (most := 2 * view.shape[1] // 3) < max(4, fewest):
        return None
    view = view[:: -(-len(view) // min(FEW_ROWS, max(FEW_ROWS // 5, _CELLS // view.shape[1])))]
    values = Marginals(view.T.double().contiguous())
    guesses = values.standardised(values.matching(4))(values.values)
    gains = (factors := fit_factors(guesses, min(most, MAX_RANK))).gains(guesses)
    totals = gains.cumsum(dim=0)
    ahead = pad(gains[1:], (0, 1)).maximum(pad(gains[2:], (0, 2))[: len(gains)]).clamp_min(0)
    # The last source predicts far more than the next two factors, and leaves little to the rest.
    drops = (gains / (ahead + 0.01) * (totals > 0.8 * totals.max()))[:-1]
    if len(gains) < fewest or totals.max() < 0.4:
        return None
    if drops.max() > 1.5:
        rank = int(drops.argmax()) + 1
    elif totals.max() > 2 and ahead[-3] < _WEAK_GAIN:
        # Sources may also fade out, if the channels predict each other very well.
        rank = int((totals > 0.8 * totals.max()).int().argmax()) + 1
    else:
        return None
    # Weak sources may follow, and leaving one out costs more than one factor too many.
    rank += int((ahead[rank - 1 :] > _WEAK_GAIN).cumprod(dim=0).sum())
    return values.values, guesses, factors.leading(max(rank, fewest))


def _sources(sample: Sample) -> list[Sources | None]:
    if sample.sources is None:
        sample.sources = in_parallel(
            partial(_few_sources, fewest=sample.count), sample.views, size=sample.view_size
        )
    return sample.sources


def each_view_refusal(sample: Sample, _: Candidate) -> str | None:
    if sample.has_windows:
        return "the rows are windows of time"
    return None if any(_sources(sample)) else "the channels do not clearly outnumber their sources"


def each_view(sample: Sample, start: Candidate) -> Candidate:
    """A model of each view that has few sources. The others keep their curves."""

    def of_view(found: Sources | None, kept: Linearizer) -> Linearizer:
        return _linearizer(*found[:2], fit_sensors(*found, pieces=12)) if found else kept

    @cache
    def solve() -> Solution:
        starts = start.tested.linearizers
        return Solution(in_parallel(of_view, _sources(sample), starts, size=sample.view_size))

    kinds = [
        "sensor" if found else kind
        for found, kind in zip(_sources(sample), start.kinds, strict=True)
    ]
    return Candidate(sample, kinds, lambda _: solve())


def joint_refusal(sample: Sample, best: Candidate) -> str | None:
    if sum(sample.widths) > _JOINT_WIDTH or sample.too_large(4):
        return ""
    residuals = fine.propose(sample, best).residuals
    if residuals.max() < fine.NOISELESS:
        return "fine curves leave no noise"
    # Behind straight lines, a forward model would only repeat ridge CCA.
    is_straight = set(best.kinds) == {"linear"} and residuals.prod() > best.residuals.prod()
    return "the channels look undistorted" if is_straight else None


def _common_heads(sample: Sample, linearizers: Sequence[Linearizer], rows: Tensor) -> Directions:
    """Heads with which every view estimates the same K combinations of a joint model's factors.

    CCA alone would turn each view's components by its own noise, and they could not be fused.
    """
    features = linearize(linearizers, sample.views)
    inverses = [torch.linalg.pinv(view.factors.loadings).T for view in linearizers]
    # The ridge acts on the factors, so that none which a view hardly sees is blown up.
    found = sample.heads(list(map(torch.matmul, features, inverses)), rows, [0.003] * len(features))
    common = sum(torch.linalg.pinv(weights).T for weights in found.weights)
    return Directions([inverse @ common for inverse in inverses], found.offsets).standardised(
        features
    )


def joint(sample: Sample, start: Candidate) -> Candidate:
    """One model of all views, with K sources in common, starting from their fine curves."""
    values, where = Marginals(side_by_side(sample.views)), spans(sample.widths)
    curves = fine.best_stage(sample, start)[1]
    heights = Marginals(curves.only(values.varies)(values.values).clamp(-5, 5))
    guesses, count = heights.standardise(heights.values), sample.count
    if sample.is_guess:
        features, most = sample.by_view(guesses.nan_to_num()), min(MOST_COMPONENTS, *sample.widths)
        heads = sample.heads(features, sample.fitting, [fine.NO_RIDGE] * len(where), most)
        count = count_real(heads(features)[:, ~sample.fitting])
    most = len(guesses) - count * (len(where) - 1)
    # There are at most so many sources, and fewer where further factors predict no channel.
    gains = fit_factors(guesses, most).gains(guesses)
    rank = max(count, 1 + int(((gains > 2 * _WEAK_GAIN) * torch.arange(len(gains))).max()))
    # Noise can hide the last few sources from that test, and a weak shared one among them.
    rank = most if most - rank < 5 else rank

    def solve(chosen: Tensor) -> Solution:
        rows = chosen.nonzero()[:: -(-int(chosen.sum()) * _JOINT_WIDTH // _CELLS), 0]
        seen, guessed = values.values[:, rows], guesses[:, rows]
        sensors = fit_sensors(seen, guessed, fit_factors(guessed, rank), pieces=24)
        linearizers = [_linearizer(seen[s], guessed[s], sensors.select(s)) for s in where]
        return Solution(linearizers, _common_heads(sample, linearizers, chosen))

    return Candidate(sample, ["sensor"] * len(where), solve, paired=True)
