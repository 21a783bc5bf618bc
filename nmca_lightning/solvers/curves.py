"""The kinds of curve, and their contest on held-out rows."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from nmca_lightning._data.rows import Rows
from nmca_lightning._numerics.linalg import component_correlations
from nmca_lightning._numerics.splines import DEGREE
from nmca_lightning.solvers.linear import Directions, LinearFit, fit_linear
from nmca_lightning.solvers.linearizer import FEW_PIECES, Linearizer, linearize
from nmca_lightning.solvers.robust import beats
from nmca_lightning.solvers.search import (
    FIRST_PIECES,
    MAX_COEFFICIENTS,
    Candidate,
    Sample,
    fine_curves,
    joint_sensors,
    smooth_curves,
)
from nmca_lightning.solvers.starts import MIN_ROWS, Choice, choose_starts

# One minus a correlation, below which noise is too slight to be worth a model.
_NOISELESS = 1e-4
# Channels in all, up to which the views may get one forward model together.
_JOINT_WIDTH = 56


@dataclass(frozen=True)
class SplineFit:
    """Each view's curves, and the linear heads that follow them.

    Attributes:
        held_out: (K,) correlations on rows that chose the curves.
        curves: For each view, its ``kind`` of curve, the ``reason``, and the kinds ``not_tried``,
            each with its reason. ``paired`` says whether the curves were fitted to the other views.
        lacks_rows: Whether more rows would allow a further kind.
    """

    linearizers: list[Linearizer]
    directions: Directions
    held_out: Tensor
    curves: list[dict[str, Any]]
    lacks_rows: bool

    @property
    def kinds(self) -> set[str]:
        return {own["kind"] for own in self.curves}


def _too_large(width: int, n_rows: float, rows_per_channel: int, pieces: int) -> str | None:
    """Why curves of so many pieces cannot be learned, if that is so."""
    if width > (most := MAX_COEFFICIENTS // (pieces + DEGREE - 1)):
        return f"they take at most {most:,} channels in all, and there are {width:,}"
    if n_rows < (needed := max(MIN_ROWS, rows_per_channel * width)):
        return f"{width:,} channels need {needed * 5 // 4:,} rows"
    return None


def _refusals(
    width: int, n_rows: float, choices: list[Choice], linear: LinearFit, smooth: bool
) -> dict[str, str]:
    """The kinds of learned curve that are not to be tried, with the reasons."""
    found = {"smooth": _too_large(width, n_rows, 1, FEW_PIECES)}
    found["fine"] = _too_large(width, n_rows, 4, FIRST_PIECES[0])
    if not smooth:
        found["smooth"] = "they would hide detail from a network that mixes the channels"
    if all(choice.kind == "sensor" for choice in choices):
        found["smooth"] = "the sensor model has learned the curves"
        if 1 - linear.held_out.min() > _NOISELESS and width > _JOINT_WIDTH:
            found["fine"] = "they cannot allow for the noise that the sensor model found"
    return {kind: reason for kind, reason in found.items() if reason}


def _learn(
    sample: Sample,
    linear: LinearFit,
    is_straight: bool,
    refusals: dict[str, str],
    progress: Callable[[], object],
) -> tuple[str, dict[str, Candidate]]:
    """The kind that wins, or "start", and every kind's candidate."""
    features = linearize(sample.starts, sample.views)
    components = sample.heads(features, sample.fitting, linear.ridges)(features)
    tried = {"start": Candidate(components, lambda: (sample.starts, linear.directions))}

    def winner(kind: str, holder: str, errors: float = 1) -> str:
        # Gross errors can hide even an exact fit from a correlation, but not from the residuals.
        gain = sample.log_residual(tried[holder]) - sample.log_residual(tried[kind])
        wins = gain > 1 or beats(sample.losses(tried[kind]), sample.losses(tried[holder]), errors)
        return kind if wins else holder

    best = "start"
    if "smooth" not in refusals:
        tried["smooth"] = smooth_curves(sample, tried["start"], linear.ridges)
        best = winner("smooth", best)
        progress()
    if "fine" in refusals:
        return best, tried
    tried["fine"], curves = fine_curves(sample, tried[best], progress)
    is_noisy = sample.residuals(tried["fine"]).max() > _NOISELESS
    # Behind straight lines, a forward model would only repeat ridge CCA.
    is_curved = not is_straight or winner("fine", "start") == "fine"
    if sum(sample.widths) <= _JOINT_WIDTH and is_noisy and is_curved:
        tried["sensor"] = joint_sensors(sample, curves)
        # Fine curves are fitted to make the views agree, noise and all, so they must lead by far.
        if sample.log_residual(tried["sensor"]) < sample.log_residual(tried["fine"]) + 1:
            # The sensor model does not aim at agreement, so it needs no margin in that.
            return winner("sensor", best, errors=0), tried
    return winner("fine", best), tried


def _compared(scores: dict[str, float]) -> str:
    return ", ".join(f"{kind} {score:.3f}" for kind, score in scores.items())


def fit_spline(
    rows: Rows,
    n_components: int,
    progress: Callable[[], object] = lambda: None,
    smooth: bool = True,
) -> SplineFit:
    """Fit monotone curves and B to ``rows``, as flexibly as held-out rows allow.

    Args:
        progress: Called after each stage.
        smooth: False leaves out the curves that make the views agree only roughly.
    """
    choices = choose_starts(rows, n_components)
    starts = [choice.linearizer for choice in choices]
    progress()
    linear = fit_linear(partial(linearize, starts), rows, n_components)
    progress()
    sample = Sample(rows, n_components, starts)
    refusals, at_best = (
        _refusals(rows.row_values, n_rows, choices, linear, smooth)
        for n_rows in (int(sample.fitting.sum()), math.inf)
    )
    lacks_rows = len(at_best) < len(refusals)
    best, tried = "start", dict[str, Candidate]()
    if {"smooth", "fine"} - set(refusals):
        is_straight = all(choice.kind == "linear" for choice in choices)
        best, tried = _learn(sample, linear, is_straight, refusals, progress)

    learned = {kind: 1 - float(sample.losses(fit).mean()) for kind, fit in tried.items()}
    curves = []
    for choice in choices:
        reason = f"Held-out correlation as a start: {_compared(choice.scores)}."
        if learned:
            reason += f" With curves learned from all views: {_compared(learned)}."
        not_tried = {k: why for k, why in (choice.not_tried | refusals).items() if k not in tried}
        kind = choice.kind if best == "start" else best
        curves.append(
            {"kind": kind, "reason": reason, "not_tried": not_tried, "paired": best != "start"}
        )
    if best == "start":
        return SplineFit(starts, linear.directions, linear.held_out, curves, lacks_rows)
    held_out = component_correlations(sample.held_out(tried[best]))
    return SplineFit(*tried[best].refit(), held_out, curves, lacks_rows)
