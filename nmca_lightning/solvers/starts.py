"""The curves that a view can have from its own values alone, and the choice among them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from nmca_lightning.data.rows import Rows
from nmca_lightning.errors import CollapseError
from nmca_lightning.numerics.linalg import leading_axes
from nmca_lightning.numerics.moments import blank_missing, present
from nmca_lightning.numerics.splines import Curves
from nmca_lightning.solvers.factors import MAX_RANK, Factors, factor_rows, fit_factors
from nmca_lightning.solvers.knots import Marginals
from nmca_lightning.solvers.linear import CrossValidation, pilot_rows
from nmca_lightning.solvers.linearizer import (
    FEW_PIECES,
    NO_RATES,
    Linearizer,
    compress,
    from_sensors,
)
from nmca_lightning.solvers.robust import beats, row_losses
from nmca_lightning.solvers.sensors import fit_sensors

# That any curve is learned from.
MIN_ROWS = 100
# Channels times rows that a view's forward model is fitted to.
_SENSOR_CELLS = 200_000


@dataclass(frozen=True)
class Choice:
    """One view's starting curves.

    Attributes:
        scores: Each kind's cross-validated correlation with the other views.
        not_tried: The reason for each other kind.
    """

    kind: str
    linearizer: Linearizer
    scores: dict[str, float]
    not_tried: dict[str, str]


def log_rates(view: Tensor) -> Tensor:
    """(channels, 1) one over a small positive value of each channel, such as a count of 1. It is 0
    for a channel that has negative values, and ``NO_RATES`` if all have."""
    values = view.T.double()
    if (signed := (values < 0).any(dim=1, keepdim=True)).all():
        return NO_RATES
    positive = values.where(values > 0, torch.nan)
    small = positive.nanquantile(0.1, dim=1, keepdim=True, interpolation="lower")
    return (1 / small).nan_to_num(0) * ~signed


def fixed_curves(kind: str, view: Tensor, rates: Tensor) -> Linearizer:
    rates = NO_RATES if kind == "linear" else rates
    values = Marginals(compress(view, rates))
    curves = values.matching(FEW_PIECES) if kind == "ranks" else values.straight()
    heights = Marginals(curves.only(values.varies)(values.values))
    curves = Curves(curves.basis, heights.standardise(curves.coefficients))
    factors = fit_factors(heights.standardise(heights.values))
    return Linearizer(rates, curves.only(heights.varies), factors)


def _few_sources(values: Tensor) -> Factors | None:
    """The factors of (channels, rows) standardised values, if a clear number of them is enough."""
    factors = fit_factors(values, 2 * len(values) // 3)
    errors = factors.prediction_errors(values)
    gains = -errors.diff(prepend=errors.new_zeros(1))
    # The last source predicts far more than the next factor, and leaves little to all the rest.
    drops = gains[:-1] / (gains[1:].clamp_min(0) + 0.01) * (errors[:-1] < 0.8 * errors.min())
    if len(errors) < 4 or drops.max() < 1.5 or errors.min() > -0.4:
        return None
    # A weak source may follow the drop, and leaving it out costs more than one factor too many.
    rank = int(drops.argmax()) + 1
    return factors.leading(rank + int((gains[rank:] > 0.025).cumprod(dim=0).sum()))


def _candidates(view: Tensor) -> tuple[dict[str, Linearizer], dict[str, str]]:
    """A (rows, channels) view's linearizers by kind, simplest first, and why others are lacking."""
    rates, not_tried = log_rates(view), {}
    if not rates.any():
        not_tried["log"] = "every channel has negative values"
    kinds = [kind for kind in ("linear", "log", "ranks") if kind not in not_tried]
    tried = {kind: fixed_curves(kind, view, rates) for kind in kinds}
    view = view[present(view)]
    view = view[:: max(1, len(view) // max(3 * MIN_ROWS, _SENSOR_CELLS // view.shape[1]))]
    guesses = tried["ranks"].heights(view)
    if len(view) < MIN_ROWS:
        not_tried["sensor"] = f"it needs {MIN_ROWS} rows"
    elif (factors := _few_sources(guesses)) is None:
        not_tried["sensor"] = "the channels do not clearly outnumber their sources"
    else:
        sensors = fit_sensors(view.T.double(), guesses, factors, pieces=12)
        tried["sensor"] = from_sensors(view, guesses, sensors)
    return tried, not_tried


def _summary(view: Tensor, linearizer: Linearizer) -> Tensor:
    """(rows, rank) what its factors explain of the linearized view, on orthonormal axes."""
    root = torch.linalg.qr(linearizer.factors.loadings).R
    return blank_missing((root @ linearizer.posterior(view)[0]).T, view)


def _as_one(summaries: Sequence[Tensor]) -> Tensor:
    joined = torch.cat(list(summaries), dim=1)
    known = joined.nan_to_num()
    if joined.shape[1] > 2 * MAX_RANK:
        known = known @ leading_axes(known, MAX_RANK)[1]
    return blank_missing(known, joined)


def _losses(
    own: dict[str, Tensor], others: Tensor, ridges: list[float], folds: Tensor, n_components: int
) -> dict[str, Tensor]:
    """The cross-validated ``row_losses`` of each of a view's summaries beside the other views'."""
    count = min(n_components, others.shape[1], own["linear"].shape[1])
    found = {}
    for kind, summary in own.items():
        # With fewer than K directions a kind is no candidate. The linear fit reports such a view.
        with suppress(CollapseError):
            validation = CrossValidation([summary, others], folds, count, ["", ""])
            found[kind] = row_losses(validation.components(ridges))
    return found


def choose_starts(rows: Rows, n_components: int) -> list[Choice]:
    """For each view, the simplest kind that no other beats in agreement with the other views.

    A candidate is summarised by its factors, so the cost is linear in the channels.
    """
    sample, pilot = rows.sample(factor_rows(rows.row_values)), pilot_rows(rows)
    views, folds = sample.take().views, sample.folds()
    candidates = [_candidates(view) for view in views]
    summaries = [
        {kind: _summary(view, linearizer) for kind, linearizer in tried.items()}
        for view, (tried, _) in zip(views, candidates, strict=True)
    ]
    kinds, scores = ["ranks"] * len(views), {}
    # The first view is chosen again at the end, once the others are known.
    for index in [*range(len(views)), 0]:
        others = _as_one([summaries[n][kind] for n, kind in enumerate(kinds) if n != index])
        width = views[index].shape[1]
        ridges = [width / len(folds), (rows.row_values - width) / (len(views) - 1) / len(folds)]
        losses, best = _losses(summaries[index], others, ridges, folds, n_components), "linear"
        for kind, own in losses.items():
            if best in losses and len(own) == len(losses[best]) and beats(own, losses[best]):
                best = kind
        kinds[index], scores[index] = best, {k: 1 - float(v.mean()) for k, v in losses.items()}

    choices = []
    for index, view in enumerate(pilot.take().views):
        (tried, not_tried), kind = candidates[index], kinds[index]
        linearizer = tried[kind]
        if pilot.count > sample.count and kind != "sensor":
            linearizer = fixed_curves(kind, view, linearizer.rates)
        choices.append(Choice(kind, linearizer, scores[index], not_tried))
    return choices
