"""The curves that a view can have from its own values alone, and the choice among them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor
from torch.nn.functional import pad

from nmca_lightning._data.rows import Rows
from nmca_lightning._numerics.linalg import leading_axes
from nmca_lightning._numerics.moments import blank_missing, may_have_gaps, present, without_gaps
from nmca_lightning._numerics.splines import Basis, Curves
from nmca_lightning.errors import CollapseError
from nmca_lightning.solvers.factors import MAX_RANK, Factors, factor_rows, fit_factors
from nmca_lightning.solvers.knots import Marginals
from nmca_lightning.solvers.linear import CrossValidation, tuning_rows
from nmca_lightning.solvers.linearizer import (
    FEW_PIECES,
    NO_RATES,
    Linearizer,
    compress,
    from_sensors,
)
from nmca_lightning.solvers.robust import beats, component_losses
from nmca_lightning.solvers.sensors import fit_sensors

# The fewest rows that any curve is learned from.
MIN_ROWS = 100
# Channels times rows that a view's forward model is fitted to.
_SENSOR_CELLS = 200_000
# Channels are treated in strips of this size, which bounds the memory.
_STRIP_CELLS = 2**19
# The least that a source lowers the log variance of the channels' prediction errors.
_WEAK_GAIN = 0.025
# Of many views, so many choose the kind that all begin with.
_JUDGED_VIEWS = 6
# Later components are the noisier, and what is left of a distortion adds to them.
_JUDGED_COMPONENTS = 5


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
    """(channels, 1) for ``compress``, or ``NO_RATES`` if all are 0.

    A non-negative channel's is one over a small positive value, such as a count of 1. A signed
    channel's is one over its median size if its tails are long, and otherwise 0.
    """
    values = view.T.double()
    sizes = values.abs().where(values != 0, torch.nan)
    small, median = sizes.nanquantile(sizes.new_tensor([0.1, 0.5]), 1, True, interpolation="lower")
    is_long = (sizes > 30 * median).any(dim=1, keepdim=True)
    rates = torch.where((values < 0).any(dim=1, keepdim=True), is_long / median, 1 / small)
    return rates.nan_to_num(0) if rates.nan_to_num(0).any() else NO_RATES


def _standardised(kind: str, compressed: Tensor) -> tuple[Tensor, Tensor]:
    """The knots and coefficients of curves that give (channels, rows) values unit variance."""
    values = Marginals(compressed)
    curves = values.straight().only(values.varies)
    if kind == "ranks":
        curves = values.matching(FEW_PIECES).only(values.varies)
        heights = Marginals(curves(compressed))
        curves = Curves(curves.basis, heights.standardise(curves.coefficients)).only(heights.varies)
    return curves.basis.knots, curves.coefficients


def fixed_curves(kind: str, view: Tensor, rates: Tensor) -> Linearizer:
    """Standardised "linear", "log" or "ranks" curves of a (rows, channels) view."""
    rates, step = NO_RATES if kind == "linear" else rates, max(1, _STRIP_CELLS // len(view))
    strips = (
        _standardised(kind, compress(view[:, n : n + step], rates[n : n + step]).contiguous())
        for n in range(0, view.shape[1], step)
    )
    knots, coefficients = map(torch.cat, zip(*strips, strict=True))
    curves = Curves(Basis(knots), coefficients)
    view = view[present(view)] if may_have_gaps(view) else view
    sample = view[:: max(1, -(-len(view) // factor_rows(view.shape[1])))]
    return Linearizer(rates, curves, fit_factors(curves(compress(sample, rates))))


def _few_sources(values: Tensor, factors: Factors, fewest: int) -> Factors | None:
    """Fewer ``factors`` of (channels, rows) values, if a clear number of them is enough. There are
    at least ``fewest``, since each component needs a direction of its own."""
    if factors.loadings.shape[1] > (most := 2 * len(values) // 3):
        factors = fit_factors(values, most)
    gains = factors.gains(values)
    totals = gains.cumsum(dim=0)
    ahead = pad(gains[1:], (0, 1)).maximum(pad(gains[2:], (0, 2))[: len(gains)]).clamp_min(0)
    # The last source predicts far more than the next two factors, and leaves little to the rest.
    drops = (gains / (ahead + 0.01) * (totals > 0.8 * totals.max()))[:-1]
    if len(gains) < max(4, fewest) or totals.max() < 0.4:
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
    return factors.leading(max(rank, fewest))


def _candidates(view: Tensor, n_components: int) -> tuple[dict[str, Linearizer], dict[str, str]]:
    """A (rows, channels) view's linearizers by kind, simplest first, and why others are lacking."""
    rates, not_tried = log_rates(view), {}
    if not rates.any():
        not_tried["log"] = "every channel has negative values and short tails"
    kinds = [kind for kind in ("linear", "log", "ranks") if kind not in not_tried]
    tried = {kind: fixed_curves(kind, view, rates) for kind in kinds}
    view = view[present(view)]
    view = view[:: max(1, len(view) // max(3 * MIN_ROWS, _SENSOR_CELLS // view.shape[1]))]
    guesses = tried["ranks"].heights(view)
    if len(view) < MIN_ROWS:
        not_tried["sensor"] = f"it needs {MIN_ROWS} rows"
    elif (factors := _few_sources(guesses, tried["ranks"].factors, n_components)) is None:
        not_tried["sensor"] = "the channels do not clearly outnumber their sources"
    else:
        sensors = fit_sensors(view.T.double(), guesses, factors, pieces=12)
        tried["sensor"] = from_sensors(view, guesses, sensors)
    return tried, not_tried


def _summary(view: Tensor, linearizer: Linearizer) -> Tensor:
    """(rows, rank) what its factors explain of the linearized view, on orthonormal axes."""
    root = torch.linalg.qr(linearizer.factors.loadings).R
    return blank_missing(linearizer.scores(view) @ root.T, view)


def _as_one(summaries: Sequence[Tensor]) -> Tensor:
    joined = torch.cat(list(summaries), dim=1)
    known = without_gaps(joined)
    if joined.shape[1] > 2 * MAX_RANK:
        known = known @ leading_axes(known.float(), MAX_RANK, n_iter=1)[1].double()
    return blank_missing(known, joined)


class _Contest:
    """Cross-validates the views' candidates by their ``summaries``, a dict by kind a view."""

    def __init__(self, summaries: list[dict[str, Tensor]], sample: Rows, n_components: int) -> None:
        self.summaries, self.folds, self.n_components = summaries, sample.folds(), n_components
        self.ridges = [view.shape[1] / sample.count for view in sample.data.views]

    def _kind(self, index: int, kind: str) -> Tensor:
        return self.summaries[index].get(kind, self.summaries[index]["linear"])

    def losses(self, index: int, kinds: Sequence[str], others: Sequence[str]) -> dict[str, Tensor]:
        """The (rows, K) losses of one view's ``kinds`` beside the other views' ``others``."""
        rest = [n for n in range(len(others)) if n != index]
        partner = _as_one([self._kind(n, others[n]) for n in rest])
        ridges = [self.ridges[index], fmean(self.ridges[n] for n in rest)]
        count = min(self.n_components, partner.shape[1], self._kind(index, "linear").shape[1])
        found = {}
        for kind in kinds:
            found[kind] = torch.ones(len(self.folds), count, dtype=torch.float64)
            # With fewer than K directions a kind cannot win. The linear fit reports such a view.
            with suppress(CollapseError):
                pair = [self._kind(index, kind), partner]
                validation = CrossValidation(pair, self.folds, count, ["", ""], enough=len(partner))
                found[kind][validation.rows.sort().values] = component_losses(
                    validation.components(ridges)
                )
        return found

    def common_kind(self) -> str:
        """The best for all views alike. Few rows can show that far more surely than each view's."""
        n_views, found = len(self.summaries), {}
        for kind in ("linear", "log", "ranks"):
            # With two views, the second comparison would be the first again.
            each = [
                self.losses(n, [kind], [kind] * n_views)[kind]
                for n in (range(0, n_views, -(-n_views // _JUDGED_VIEWS)) if n_views > 2 else [0])
            ]
            found[kind] = torch.cat(each, dim=1)
        return _winner(found, "linear", errors=1)


def _winner(losses: dict[str, Tensor], holder: str, errors: float) -> str:
    """By the mean of (rows, K) losses. The noise of weak components can hide a gain in those near
    1, so a kind also wins by what its correlations add to a likelihood."""
    for kind, own in losses.items():
        rival = losses[holder]
        lost = ((own + rival).mean(dim=0) / 2).clamp(1e-9, 0.99)
        weights = torch.nn.functional.normalize((1 - lost) / (lost * (2 - lost)), 1, dim=0)
        if beats(own.mean(dim=1), rival.mean(dim=1), errors) or beats(
            own @ weights, rival @ weights, errors=2
        ):
            holder = kind
    return holder


def choose_starts(rows: Rows, n_components: int) -> list[Choice]:
    """The kind that suits all views best, and then for each view any kind that beats it.

    A candidate is summarised by its factors, so the cost is linear in the channels.
    """
    sample, tuning = rows.sample(factor_rows(rows.row_values)), tuning_rows(rows)
    views = sample.take().views
    candidates = [_candidates(view, n_components) for view in views]
    summaries = [
        {kind: _summary(view, linearizer) for kind, linearizer in tried.items()}
        for view, (tried, _) in zip(views, candidates, strict=True)
    ]
    contest, scores = _Contest(summaries, sample, min(n_components, _JUDGED_COMPONENTS)), []
    common = contest.common_kind()
    kinds = [common if common in own else "linear" for own in summaries]
    for index, own in enumerate(summaries):
        losses = contest.losses(index, list(own), kinds)
        kinds[index] = _winner(losses, kinds[index], errors=2)
        scores.append({kind: 1 - float(found.mean()) for kind, found in losses.items()})

    choices = []
    for index, view in enumerate(tuning.take().views):
        (tried, not_tried), kind = candidates[index], kinds[index]
        linearizer = tried[kind]
        if tuning.count > sample.count and kind != "sensor":
            linearizer = fixed_curves(kind, view, linearizer.rates)
        choices.append(Choice(kind, linearizer, scores[index], not_tried))
    return choices
