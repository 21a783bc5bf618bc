"""One curve for each channel of views whose rows are windows of time: lags, or whole trials."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nmca_lightning._data.rows import Rows
from nmca_lightning._data.viewset import ViewSet
from nmca_lightning._numerics.moments import ViewMoments, blank_missing
from nmca_lightning._numerics.splines import Curves, growth, log_slope_penalty
from nmca_lightning.solvers import robust
from nmca_lightning.solvers.knots import Marginals
from nmca_lightning.solvers.linear import RidgeChoice, RidgePath
from nmca_lightning.solvers.subspace import row_space

_PIECES, _ROUNDS, _PATIENCE = 10, 15, 2
# The sample's values, and its fewest and most rows.
_VALUES, _FEWEST_ROWS, _MOST_ROWS = 2**21, 500, 8000
# Limits for learned curves: the sum of the views' ranks, their channels, and the sample's values.
_MOST_RANK, _MOST_CHANNELS, _MOST_VALUES = 1000, 256, 2**22


def along_channels(curves: Curves, view: Tensor) -> Tensor:
    """Each cell of a (rows, channels, ...) view through its channel's curve."""
    by_channel = view.transpose(0, 1)
    return curves(by_channel.flatten(1)).reshape(by_channel.shape).transpose(0, 1)


def _standardised(curves: Curves, values: Marginals) -> Curves:
    heights = Marginals(curves(values.values))
    return Curves(curves.basis, heights.standardise(curves.coefficients)).only(values.varies)


class _Trial:
    """Ridge CCA behind some curves, fitted without the sample's held-out rows.

    Attributes:
        features: Each view's (rows, features), in its ``bases`` if it is wider than it is long.
        losses: The held-out rows' ``row_losses``.
    """

    def __init__(self, sample: "_Sample", curves: Sequence[Curves]) -> None:
        self.curves, fitting = list(curves), sample.fitting
        full = sample.features(curves)
        self.bases = [row_space(x[fitting]) for x in full]
        self.features = [x if b is None else x @ b for x, b in zip(full, self.bases, strict=True)]
        moments = ViewMoments([x.shape[1] for x in self.features])
        moments.add([x[fitting] for x in self.features])
        path = RidgePath(moments, sample.n_components, sample.names)
        self.components = path.solve(sample.ridges)(self.features)
        self.losses = robust.row_losses(self.components[:, ~fitting])

    @property
    def score(self) -> float:
        return 1 - float(self.losses.mean())


class _Sample:
    """Standardised (rows, channels, times) views, of which a fifth of the rows is held out."""

    def __init__(self, views: Sequence[Tensor], rows: Rows, n_components: int) -> None:
        self.views = [view.reshape(*view.shape[:2], -1) for view in views]
        self.values = [Marginals(view.transpose(0, 1).flatten(1)) for view in self.views]
        self.n_components, self.names, self.fitting = (
            n_components,
            rows.data.names,
            rows.folds() > 0,
        )
        self.ranks = [_standardised(own.matching(_PIECES), own) for own in self.values]
        self.lines = [own.straight().only(own.varies) for own in self.values]
        index, blank = np.arange(rows.count), [None] * len(views)
        arrays = [x.numpy() for x in self.features(self.ranks)]
        data = ViewSet(arrays, self.names, list(blank), index, groups=rows.groups)
        self.ridges = RidgeChoice(list, Rows(data, index), n_components).ridges

    def features(self, curves: Sequence[Curves]) -> list[Tensor]:
        return [
            blank_missing(along_channels(own, view).flatten(1).nan_to_num(), view)
            for own, view in zip(curves, self.views, strict=True)
        ]


def _step(sample: _Sample, fit: _Trial, index: int, isplines: Tensor, reference: Tensor) -> Curves:
    """A Gauss-Newton step of one view's curves towards the other views' components, with its
    weights projected out. A prior keeps the log-slopes smoothly near those of ``reference``.

    Args:
        isplines: (channels, steps, rows, times) the centred I-spline basis.
        reference: (channels, steps).
    """
    curves, basis = fit.curves[index], fit.bases[index]
    others = torch.cat([fit.components[:index], fit.components[index + 1 :]]).nanmean(dim=0)
    rows = sample.fitting & ~(others[:, 0] + fit.components[index, :, 0]).isnan()
    x, target = fit.features[index][rows], others[rows] - others[rows].mean(dim=0)
    x, (n_channels, size) = x - x.mean(dim=0), reference.shape
    ridge = len(x) * max(sample.ridges[index], 1e-8) * torch.eye(x.shape[1])
    factor = torch.linalg.cholesky(x.T @ x + ridge)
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
    found = Curves.from_steps(curves.basis, steps * growth(change))
    return _standardised(found, sample.values[index])


def _learned(sample: _Sample, start: _Trial) -> Iterator[_Trial]:
    """Rounds of a step for each view, while the components stay apart."""
    curves, isplines = [], []
    for own, ranks, values, view in zip(
        start.curves, sample.ranks, sample.values, sample.views, strict=True
    ):
        basis = ranks.basis
        steps = own(basis.sites).diff()
        steps = steps.where(steps > 0, 1e-3 * basis.gaps)
        curves.append(_standardised(Curves.from_steps(basis, steps), values))
        rising = basis.isplines(values.values)
        rising = (rising - rising.nanmean(dim=2, keepdim=True)).nan_to_num_()
        isplines.append(rising.unflatten(2, (len(view), -1)))
    references = [own.steps.clamp_min(1e-12) for own in curves]
    fit, least = _Trial(sample, curves), robust.independence(start.components) / 4
    for _ in range(_ROUNDS):
        for index, own in enumerate(isplines):
            curves[index] = _step(sample, fit, index, own, references[index])
            fit = _Trial(sample, curves)
        if robust.independence(fit.components) < least:
            return
        yield fit


def _refusal(sample: _Sample) -> str | None:
    """Why no curves can be learned, if that is so."""
    rank = sum(min(len(view), view[0].numel()) for view in sample.views)
    if rank > _MOST_RANK or sum(view.numel() for view in sample.views) > _MOST_VALUES:
        return f"the rows hold {sum(view[0].numel() for view in sample.views):,} values each"
    if (width := sum(view.shape[1] for view in sample.views)) > _MOST_CHANNELS:
        return f"they take at most {_MOST_CHANNELS} channels in all, and there are {width:,}"
    return None


def fit_window_curves(
    steps: Sequence[Callable[[Tensor], Tensor]],
    rows: Rows,
    n_components: int,
    progress: Callable[[], object],
) -> tuple[list[Curves], dict[str, Any]]:
    """Straight lines, normal scores or learned curves, whichever does best on held-out rows.

    Args:
        steps: Each standardises a view, and leaves its missing cells NaN.

    Returns:
        Each view's curves for those values, and their description as in ``SplineFit.curves``.
    """
    rows = rows.sample(min(_MOST_ROWS, max(_FEWEST_ROWS, _VALUES // rows.row_values)))
    views = [step(view) for step, view in zip(steps, rows.take().views, strict=True)]
    sample = _Sample(views, rows, n_components)
    tried = {"linear": _Trial(sample, sample.lines), "ranks": _Trial(sample, sample.ranks)}
    kind = "ranks" if robust.beats(tried["ranks"].losses, tried["linear"].losses) else "linear"
    if not (refusal := _refusal(sample)):
        best, waited = tried[kind], 0
        for fit in _learned(sample, best):
            progress()
            waited = 0 if 1 - fit.score < 0.99 * (1 - best.score) else waited + 1
            best = max(best, fit, key=lambda own: own.score)
            if waited >= _PATIENCE:
                break
        tried["smooth"] = best
        kind = "smooth" if robust.beats(best.losses, tried[kind].losses) else kind
    scores = ", ".join(f"{name} {fit.score:.3f}" for name, fit in tried.items())
    return tried[kind].curves, {
        "kind": kind,
        "reason": f"Held-out correlation: {scores}.",
        "not_tried": {"smooth": refusal} if refusal else {},
        "paired": kind == "smooth",
    }
