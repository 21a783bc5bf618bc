"""The contest of curves: one start, one scorer and one rule."""

import math
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from typing import TypedDict

import torch
from torch import Tensor

from nmca_lightning._data.rows import Rows
from nmca_lightning._numerics.budgets import FEW_ROWS
from nmca_lightning._numerics.linalg import component_correlations
from nmca_lightning.solvers.curves.fine import NOISELESS
from nmca_lightning.solvers.curves.kinds import (
    BLEND,
    KINDS,
    LINEAR,
    MARGIN,
    Shape,
    fixed,
    suggested,
)
from nmca_lightning.solvers.curves.sample import Candidate, Sample, Solution, count_real
from nmca_lightning.solvers.robust import component_losses, robust_residuals

# Stretches of held-out rows, whose spread gives the standard error of a gain even if it drifts.
_STRETCHES = 16


class Choice(TypedDict):
    """One view's curves: their ``kind``, the ``reason``, and why other kinds were ``not_tried``.

    ``paired`` says whether they were fitted to the other views. From the ``start`` and the
    keys of the ``winners``, which took the lead in turn, the same curves can be fitted again.
    """

    kind: str
    reason: str
    not_tried: dict[str, str]
    paired: bool
    start: str
    winners: list[str]


def beats(new: Tensor, old: Tensor, margin: float) -> bool:
    """Whether held-out (views, rows, K) components agree better than others, on the rows of both.

    Their ranks must, by ``margin`` standard errors, so that no curve wins by what it does to the
    tails. If the values lose more than the ranks gain, that counts against it, so that bursts stay
    whole. Values that agree less than their ranks are bent, which ranks cannot see, so there a gain
    in both together wins too. Gross errors can hide even an exact fit from both, so residuals that
    shrink e-fold win.
    """
    rows = ~(new[..., 0].isnan().all(dim=0) | old[..., 0].isnan().all(dim=0))
    new, old = new[:, rows], old[:, rows]
    losses = torch.stack([component_losses(old), component_losses(new)])
    # A component counts by what a gain in its correlation adds to the likelihood.
    lost = losses.mean(dim=(0, 1, 2)).clamp(1e-9, 0.99)
    weights = torch.nn.functional.normalize((1 - lost) / (lost * (2 - lost)), 1, dim=0)
    before, after = losses @ weights
    # Among unrelated views, the luckiest fit is no better than the first.
    if not 1 - after.mean() > 2.5 / max(1, after.shape[1]) ** 0.5:
        return False
    if (robust_residuals(old) / robust_residuals(new)).log().mean() > 1:
        return True
    of_values, of_ranks = before - after
    parts = torch.stack([of_ranks, (of_values + of_ranks) / 2]).tensor_split(
        min(_STRETCHES, len(of_ranks)), dim=1
    )
    gains = torch.stack([part.mean(dim=1) for part in parts])
    # The fits differ by the chance of their training rows too, which no held-out row shows.
    chance = (losses[0, 1].mean(dim=0) * weights / 2).square().sum() / len(of_ranks)
    errors = (gains.var(dim=0) / len(gains) + chance).sqrt()
    in_ranks, in_both = gains.mean(dim=0) / errors
    is_bent = before[0].mean() > before[1].mean()
    is_straighter = is_bent and in_ranks > 0 and in_both > max(margin, MARGIN)
    return bool(in_ranks + in_both.clamp_max(0) > margin or is_straighter)


@dataclass(frozen=True)
class Contest:
    """The ``best`` candidate, and what is to be said of each view's curves."""

    best: Candidate
    choices: list[Choice]

    def solve(self) -> Solution:
        """On all of the sample, unless its held-out rows would add little to a costly fit."""
        best = self.best
        is_costly = best.paired and "smooth" not in best.kinds
        has_rows = best.sample.fitting.sum() >= 2 * FEW_ROWS
        # Without noise, every row in the tails still counts.
        if is_costly and has_rows and best.residuals.min() > NOISELESS:
            return best.tested
        return best.solve(best.sample.everything)


def _score(candidate: Candidate) -> str:
    held = candidate.components[:, ~candidate.sample.fitting]
    return (
        f"{' and '.join(dict.fromkeys(candidate.kinds))} {component_correlations(held).mean():.3f}"
    )


def hold_contest(
    rows: Rows,
    count: int | None,
    kinds: Iterable[str] = KINDS,
    progress: Callable[[], object] = lambda: None,
    start: Shape | None = None,
) -> Contest:
    """Start from what each view's own values suggest, and leave that only for a kind that clearly
    beats the best so far and is behind no simpler one.

    Args:
        count: K; None leaves it to the starting curves.
        kinds: Keys of ``KINDS``.
        start: For every view, in place of the suggestion.
    """
    sample = Sample(rows, count, progress)
    best = fixed(sample, [start or suggested(view) for view in sample.views])
    if count is None:
        sample.count = count_real(best.components)
        best.components = best.components[..., : sample.count]
    tried, winners, not_tried = [best], list[str](), dict[str, str]()
    for key in kinds:
        progress()
        if (reason := KINDS[key].refusal(sample, best)) is not None:
            not_tried |= {KINDS[key].name: reason} if reason else {}
            continue
        new, margin = KINDS[key].propose(sample, best), KINDS[key].margin(sample, best)
        # Curves that are fitted to make the views agree, noise and all, must be far ahead of a
        # model that allows for the noise.
        margin = math.inf if "sensor" in best.kinds and "sensor" not in new.kinds else margin
        if all(
            beats(new.components[:, sample.exact], old.components[:, sample.exact], needed)
            for old, needed in [(best, margin), *((old, 0) for old in tried if old is not best)]
        ):
            best, winners = new, [*winners, key]
        tried.append(new)
    reason = f"Held-out correlation, from the start on: {', '.join(map(_score, tried))}."
    choices = [
        Choice(
            kind=kind,
            reason=reason,
            not_tried=not_tried,
            paired=best.paired,
            start=first,
            winners=winners,
        )
        for kind, first in zip(best.kinds, tried[0].kinds, strict=True)
    ]
    return Contest(best, choices)


def fit_again(
    rows: Rows,
    count: int,
    choices: list[Choice],
    kinds: Container[str] = KINDS,
    progress: Callable[[], object] = lambda: None,
) -> Contest:
    """The kinds that won a contest, fitted to other rows; or only those among ``kinds``."""
    sample = Sample(rows, count, progress)
    best = fixed(sample, [BLEND if choice["start"] == BLEND.name else LINEAR for choice in choices])
    for key in (winners := [key for key in choices[0]["winners"] if key in kinds]):
        best = KINDS[key].propose(sample, best)
    choices = [
        choice | {"kind": kind, "paired": best.paired, "winners": winners}
        for choice, kind in zip(choices, best.kinds, strict=True)
    ]
    return Contest(best, choices)
