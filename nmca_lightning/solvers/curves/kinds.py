"""The list of kinds, and the two that follow from each channel's own values.

To add a kind, write a function that returns a ``Candidate``, and put it in ``KINDS``. One that
needs only a view's own values is a ``Shape``, which ``fixed_kind`` turns into a kind.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from nmca_lightning._numerics.budgets import QUICK_VALUES
from nmca_lightning._numerics.splines import Basis, Curves
from nmca_lightning._numerics.threads import in_parallel
from nmca_lightning.solvers.curves import fine, forward, smooth, windows
from nmca_lightning.solvers.curves.linearizer import NO_RATES, Linearizer, by_channel, compress
from nmca_lightning.solvers.curves.sample import Candidate, Sample, Solution
from nmca_lightning.solvers.marginals import Marginals

# Standard errors of a clear win, which chance gives under once in a hundred trials.
MARGIN = 2.5
# Enough to follow the ranks of a channel.
_BLEND_PIECES = 6
# A signed channel has long tails if it reaches this many times its median size.
_LONG_TAIL = 30
# Amounts, such as counts, are not negative, are skewed, and vary by a good share of their mean.
_SKEWED, _VARIED = 0.5, 0.15
# Twice a normal channel's kurtosis.
_LONG_TAILED = 6


@dataclass(frozen=True)
class Kind:
    """An entry in the contest, which hands it the sample and the best candidate so far.

    Attributes:
        name: As the results show it.
        refusal: Why it is not worth trying, if that is so. An empty reason is not reported.
        margin: By how many standard errors it must win.
    """

    name: str
    propose: Callable[[Sample, Candidate], Candidate]
    refusal: Callable[[Sample, Candidate], str | None] = lambda *_: None
    margin: Callable[[Sample, Candidate], float] = lambda *_: MARGIN


@dataclass(frozen=True)
class Shape:
    """Curves that need no other view.

    Attributes:
        curves: Rising ones, from the channels' distributions. Their scale does not matter.
        compresses: Whether the values first pass asinh, at the ``log_rates``.
    """

    name: str
    curves: Callable[[Marginals], Curves]
    compresses: bool = False

    def fit(self, view: Tensor) -> Linearizer:
        """A channel's deviation is 1, and less the more of it is tied or missing."""
        values = by_channel(view)
        rates = log_rates(values) if self.compresses else NO_RATES
        # Strips of channels stay in the processor's cache.
        step, knots, heights = max(1, QUICK_VALUES // 8 // len(values)), [], []
        for first in range(0, values.shape[1], step):
            strip = slice(first, first + step)
            marginals = Marginals(compress(values[:, strip], rates[strip]).contiguous())
            curves = marginals.standardised(self.curves(marginals))
            knots.append(curves.basis.knots)
            heights.append(curves.coefficients * marginals.information)
        counts = (~values.isnan()).sum(dim=0)[:, None].double()
        known = (counts / counts.max().clamp_min(1)).sqrt()
        return Linearizer.of(
            view, rates, Curves(Basis(torch.cat(knots)), torch.cat(heights) * known)
        )


def log_rates(view: Tensor) -> Tensor:
    """(channels, 1) for ``compress``, or ``NO_RATES`` if all are 0.

    A non-negative channel's is one over a small positive value, such as a count of 1. A signed
    channel's is one over its median size if its tails are long, and otherwise 0.
    """
    values = view.T.double()
    sizes = values.abs().where(values != 0, torch.nan)
    small, median = sizes.nanquantile(sizes.new_tensor([0.1, 0.5]), 1, True, interpolation="lower")
    is_long = (sizes > _LONG_TAIL * median).any(dim=1, keepdim=True)
    rates = torch.where((values < 0).any(dim=1, keepdim=True), is_long / median, 1 / small)
    return rates.nan_to_num(0) if rates.nan_to_num(0).any() else NO_RATES


def _blend(values: Marginals) -> Curves:
    """The mean of the standardised values and their standardised ranks."""
    scores = values.matching(_BLEND_PIECES)
    ranks = torch.special.ndtr(scores.coefficients) * 12**0.5 / values.information.clamp_min(1e-9)
    return Curves(scores.basis, values.standardise(scores.basis.sites) + ranks)


LINEAR, BLEND = Shape("linear", Marginals.straight), Shape("blend", _blend, compresses=True)


def _moment(view: Tensor, power: int) -> tuple[Marginals, Tensor]:
    values = Marginals(by_channel(view).T.double())
    return values, values.standardise(values.values).pow(power).nanmean(dim=1)


def suggested(view: Tensor) -> Shape:
    """The blend for a view of amounts. Signed long tails may be bursts that mix linearly."""
    values, skews = _moment(view, 3)
    is_varied = (values.deviations > _VARIED * values.means)[:, 0] & (values.range[:, 0] >= 0)
    are_amounts = (is_varied & (skews.abs() > _SKEWED))[values.varies]
    return BLEND if 2 * are_amounts.sum() > len(are_amounts) else LINEAR


def _blend_margin(sample: Sample, _: Candidate) -> float:
    """Where straight lines are the truth, the blend stays within one standard error of them. With
    long tails it is then clearly behind, so there any lead will do."""
    return float(any(_moment(view, 4)[1].nanmedian() < _LONG_TAILED for view in sample.views))


def _joint_margin(_: Sample, best: Candidate) -> float:
    """It does not aim at agreement, so it needs little margin over other curves. Against straight
    lines it must be clear, as it would flatten bursts."""
    return MARGIN if set(best.kinds) == {"linear"} else 1


def fixed(sample: Sample, shapes: Sequence[Shape]) -> Candidate:
    """These shapes, one a view. In the end they get more rows, so that rare channels show."""

    def fit(views: Sequence[Tensor]) -> Solution:
        return Solution(in_parallel(Shape.fit, shapes, views, size=sample.view_size))

    on_sample = cache(lambda: fit(sample.views))

    def solve(rows: Tensor) -> Solution:
        if rows.all() and sample.rows.count < (ample := sample.whole.ample()).count:
            return fit(ample.take().views)
        return on_sample()

    return Candidate(sample, [shape.name for shape in shapes], solve)


def fixed_kind(shape: Shape) -> Kind:
    return Kind(
        shape.name,
        lambda sample, _: fixed(sample, [shape] * len(sample.views)),
        lambda _, best: "" if set(best.kinds) == {shape.name} else None,
    )


# In the order of their trials, which is from the simplest.
KINDS = {
    "linear": fixed_kind(LINEAR),
    "blend": replace(fixed_kind(BLEND), margin=_blend_margin),
    "sensor": Kind("sensor", forward.each_view, forward.each_view_refusal),
    "joint": Kind("joint sensor", forward.joint, forward.joint_refusal, margin=_joint_margin),
    "fine": Kind("fine", fine.propose, fine.refusal),
    "smooth": Kind("smooth", smooth.propose, smooth.refusal),
    "windows": Kind("smooth", windows.propose, windows.refusal),
}
