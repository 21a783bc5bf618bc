"""Views without some of their components, in their own units."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from scipy.stats import median_abs_deviation

from nmca_lightning._data.lags import with_lags
from nmca_lightning._data.rows import Rows, in_float64
from nmca_lightning._data.streams import blocks, sample_rows
from nmca_lightning._data.windows import Windows
from nmca_lightning._numerics.columns import (
    Arrays,
    known_mean,
    regress,
    scale_of,
    standardise,
    zero_gaps,
)
from nmca_lightning._numerics.linalg import weighted_mean
from nmca_lightning._numerics.moments import present
from nmca_lightning._numerics.threads import in_parallel
from nmca_lightning._predictor.predictor import Predictor
from nmca_lightning.solvers.linear import fit_linear

# How far the estimate of a component may lean from the views' mean to one view's own.
_LEANS = (0.2, 0.4, 0.6, 0.8, 0.999)
_GRID, _GRID_ROWS = 400, 10_000
# Where sensors do distort, more than this share of the channels are cleaned behind their curves.
_CURVED_SHARE = 0.5
_STRETCHES, _CAUTION = 20, 2
_MOST_KNOTS, _ROWS_PER_KNOT, _LEAST_SPREAD = 5, 100, 0.3


def _mixed(components: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return weighted_mean(torch.from_numpy(components), torch.from_numpy(weights)).numpy()


def _magnitudes(values: np.ndarray) -> np.ndarray:
    return np.abs(values - np.median(values, axis=0)) / values.std(axis=0).clip(1e-300)


def _view_weights(components: np.ndarray, members: np.ndarray) -> np.ndarray:
    """(views, K) equal for the views that share a component, unless others make it sparser.

    Two views' correlation cannot tell which is the noisier. Between blinks or heartbeats, though,
    only noise is left, so the sparsest mixture is the cleanest.
    """
    counted = members | ~members.any(axis=0)
    equal = (counted + 1e-6) / counted.sum(axis=0)
    start, best, most = _magnitudes(_mixed(components, equal)), equal, np.zeros(counted.shape[1])
    for alone in np.eye(len(components))[..., None] * counted:
        for lean in _LEANS:
            weights = (1 - lean) * equal + lean * alone
            gains = start - _magnitudes(_mixed(components, weights))
            gain, error = gains.mean(axis=0), gains.std(axis=0) / len(gains) ** 0.5
            wins = gain > np.maximum(most, 3 * error)
            best, most = np.where(wins, weights, best), np.where(wins, gain, most)
    return best


class _Inverse:
    """Each channel's curve as a table that covers a view's values, to be read backwards."""

    def __init__(self, model: Predictor, index: int, view: Any) -> None:
        sample = np.asarray(view[sample_rows(view, _GRID_ROWS)], float).swapaxes(0, 1)
        sample = np.nan_to_num(np.sort(sample.reshape(len(sample), -1)))
        dense = sample[:, :: -(-sample.shape[1] // _GRID)].T
        ends = [sample.min(axis=1), sample.max(axis=1), *(model.record.ranges[index] or ())]
        low, high = np.min(ends, axis=0), np.max(ends, axis=0)
        # Curves go on as straight lines past their data.
        beyond = 2.0 ** np.arange(-4, 12)
        shares = np.r_[-beyond, np.linspace(0, 1, _GRID), 1 + beyond][:, None]
        self._grid = np.sort(np.vstack([dense, low + shares * (high - low)]), axis=0)
        heights = _heights(model, index, self._grid)
        self._signs = np.sign(heights[-1] - heights[0])
        self._table = np.maximum.accumulate(heights * self._signs)

    def __call__(self, channel: int, heights: np.ndarray) -> np.ndarray:
        table, grid = self._table[:, channel], self._grid[:, channel]
        return np.interp(heights * self._signs[channel], table, grid)


def _fit_effects(terms: np.ndarray, values: np.ndarray) -> Arrays:
    """How (rows, cells) values depend on the components: their mean is a sum of broken lines, and
    their spread about it is linear in that mean. Bends and changes of spread make up for what a
    channel's curve has left of its distortion. They are shrunk to 0 unless the rows show them.

    Args:
        terms: (rows, K, 1 + knots) each component, and then its bends.

    Returns:
        Also ``log_spreads``: (cells,) the mean log of the spread, by which scales can be compared.
    """
    effects = {"centre": terms.mean(axis=0), "mean": known_mean(values)}
    terms, values, n_rows = terms - effects["centre"], values - effects["mean"], len(values)
    lines, bends = terms[..., 0], terms[..., 1:].reshape(n_rows, -1)
    slopes, overlap = regress(lines, values), regress(lines, bends)
    bends, left = bends - lines @ overlap, values - lines @ slopes
    extra = regress(bends, left) * _shrinkage(np.linalg.qr(bends).Q, left)
    extras = extra.reshape(lines.shape[1], -1, values.shape[1])
    effects["slopes"] = np.concatenate([(slopes - overlap @ extra)[:, None], extras], axis=1)
    fitted = np.tensordot(terms, effects["slopes"])
    errors = np.abs(values - fitted)
    products = (errors / known_mean(errors).clip(1e-150) - 1) * fitted
    trend = known_mean(products) * _shrinkage(np.ones((n_rows, 1)), products)
    effects["widening"] = trend / np.square(fitted).mean(axis=0).clip(1e-300)
    spreads = _spread(effects, fitted)
    typical = known_mean(errors / spreads).clip(1e-150)
    return effects | {"log_spreads": np.log(spreads).mean(axis=0) + np.log(typical)}


def _spread(effects: Arrays, fitted: np.ndarray) -> np.ndarray:
    return (1 + effects["widening"] * fitted).clip(_LEAST_SPREAD)


def _excess(
    effects: Arrays, values: np.ndarray, terms: np.ndarray, wanted: np.ndarray
) -> np.ndarray:
    """How much less the (rows, ...) values would be with the ``wanted`` terms."""
    now, then = (np.tensordot(t - effects["centre"], effects["slopes"]) for t in (terms, wanted))
    rest = values.reshape(now.shape) - effects["mean"] - now
    return (now - then + rest * (1 - _spread(effects, then) / _spread(effects, now))).reshape(
        values.shape
    )


def _shrinkage(axes: np.ndarray, values: np.ndarray) -> np.ndarray:
    """(cells,) James and Stein's factor for the values' projection on orthogonal (rows, n) axes.
    Its variance is taken over stretches of rows, as neighbours in time are alike."""
    parts = (np.array_split(own, _STRETCHES) for own in (axes, np.nan_to_num(values)))
    sums = np.stack([own.T @ part for own, part in zip(*parts, strict=True)])
    chance = _STRETCHES * sums.var(axis=0, ddof=1).sum(axis=0)
    return (1 - _CAUTION * chance / np.square(sums.sum(axis=0)).sum(axis=0).clip(1e-300)).clip(0)


@torch.no_grad()
def _heights(model: Predictor, index: int, values: np.ndarray) -> np.ndarray:
    return model.linearized(index, torch.from_numpy(values)).double().numpy()


def _nearest_lag(lags: list[int]) -> int:
    return min(lags, key=abs)


def _terms(estimate: np.ndarray, knots: np.ndarray) -> np.ndarray:
    return np.concatenate([estimate[..., None], (estimate[..., None] - knots).clip(0)], axis=2)


def _straight_maps(views: list[torch.Tensor], rows: Rows, estimate: np.ndarray) -> list[Arrays]:
    """For each view, the linear map of its raw channels that stands for the (rows, K) estimate.
    It lies among ridge CCA's components, as a plain regression would suppress the bursts."""
    scales = [scale_of(view.numpy()) for view in views]

    def features(block: list[torch.Tensor]) -> list[torch.Tensor]:
        pairs = zip(in_float64(block), scales, strict=True)
        return [torch.from_numpy(zero_gaps(standardise(x.numpy(), s))) for x, s in pairs]

    heads = fit_linear(features, rows, estimate.shape[1] + 1, alike=True).directions
    mix = regress(heads(features(views)).mean(dim=0).numpy(), estimate)
    return [s | {"weights": w.numpy() @ mix} for s, w in zip(scales, heads.weights, strict=True)]


def _straight(view: Any, line: Arrays) -> np.ndarray:
    """(rows, K); NaN in a row that lacks the view."""
    found = np.empty((len(view), line["weights"].shape[1]))
    for start, block in blocks(view):
        scores = zero_gaps(standardise(block, line)) @ line["weights"]
        is_absent = np.isnan(block).all(axis=1, keepdims=True)
        found[start : start + len(block)] = np.where(is_absent, np.nan, scores)
    return found


def _fit(
    model: Predictor,
    views: list[torch.Tensor],
    components: np.ndarray,
    members: np.ndarray,
    has_curves: Sequence[bool],
) -> Arrays:
    """The removal of these (views, rows, K) components."""
    estimate = _mixed(components, weights := _view_weights(components, members))
    n_knots = min(_MOST_KNOTS, len(estimate) // (_ROWS_PER_KNOT * estimate.shape[1]))
    low, rest, high = np.quantile(estimate, [0.02, 0.5, 0.98], axis=0)
    knots = np.linspace(low, high, n_knots + 2, axis=1)[:, 1:-1]

    def of_view(index: int) -> tuple[list[Arrays], np.ndarray]:
        has = present(views[index]).numpy() | ~present(views[index]).any().numpy()
        x, terms = views[index].numpy()[has], _terms(estimate[has], knots)
        effects, is_curved = (
            [_fit_effects(terms, x.reshape(len(x), -1))],
            np.zeros(x.shape[1], bool),
        )
        if has_curves[index]:
            heights = _heights(model, index, x)
            effects.append(_fit_effects(terms, heights.reshape(len(x), -1)))
            step = 1e-4 * np.exp(effects[0]["log_spreads"]).reshape(x.shape[1:])
            slopes = np.abs(_heights(model, index, x + step) - heights) / step
            gains = known_mean(np.log(slopes.clip(1e-300))).ravel()
            gains += effects[0]["log_spreads"] - effects[1]["log_spreads"]
            is_curved = gains.reshape(x.shape[1], -1).mean(axis=1) > 0
        return effects, is_curved

    size = 0 if model.record.encoder else views[0].numel()
    effects, is_curved = zip(*in_parallel(of_view, range(len(views)), size=size), strict=True)
    found = {"weights": weights, "rest": rest, "knots": knots}
    return found | {"effects": list(effects), "is_curved": list(is_curved)}


@torch.no_grad()
def fit_removal(model: Predictor, rows: Rows, members: np.ndarray) -> Arrays:
    """What the components add to each channel, learned on a bounded sample of the training rows.

    Curves that only make the views agree need not undo a distortion, and their inverse would then
    add one. So a channel is cleaned behind its curve only if the rows are likelier that way. If few
    channels are, the curves have merely squashed bursts, and straight lines estimate those better.

    Args:
        members: (views, K) which views share each component.

    Returns:
        weights: (views, K) each view's share in the estimate of a component.
        rest, knots: The components' medians, which stand for their absence, and where they bend.
        effects: For each view, those in its own units and, if it has curves, those behind them.
        is_curved: For each view, (channels,) which of the two is used.
        lines: Each view's map to the components, if straight lines replace the model's.
    """
    nearest = [lags and [_nearest_lag(lags)] for lags in rows.data.lags]
    sample = Rows(with_lags(rows.data, nearest), rows.index, rows.design).quick()
    views = model.readings(in_float64(sample.take().views))
    components = rows.at(sample.index).collect(lambda x: torch.stack(model(in_float64(x))), 1)
    kinds = [choice["kind"] for choice in model.record.curves] or ["linear"] * len(views)
    has_curves = [model.linearizes and (bool(model.record.encoder) or k != "linear") for k in kinds]
    found = _fit(model, views, components.numpy(), members, has_curves)
    is_plain = not (
        model.record.adjusts or model.networks[0].mixes or any(v.ndim > 2 for v in views)
    )
    if is_plain and any(has_curves) and np.concatenate(found["is_curved"]).mean() < _CURVED_SHARE:
        lines = _straight_maps(views, sample, _mixed(components.numpy(), found["weights"]))
        straight = np.stack(
            [_straight(x.numpy(), line) for x, line in zip(views, lines, strict=True)]
        )
        return _fit(model, views, straight, members, [False] * len(views)) | {"lines": lines}
    return found


def _cleaned(
    removal: Arrays,
    model: Predictor,
    index: int,
    view: Any,
    estimate: np.ndarray,
    chosen: list[int],
) -> np.ndarray:
    wanted, found, effects = estimate.copy(), np.empty(view.shape), removal["effects"][index]
    wanted[:, chosen] = removal["rest"][chosen]
    curved = np.flatnonzero(removal["is_curved"][index])
    inverse = _Inverse(model, index, view) if len(curved) else None
    for start, block in blocks(view):
        rows, x = slice(start, start + len(block)), block.astype(float)
        terms = [_terms(values[rows], removal["knots"]) for values in (estimate, wanted)]
        excess = _excess(effects[0], x, *terms)
        if inverse is not None:
            heights = _heights(model, index, x)
            lowered = heights - _excess(effects[1], heights, *terms)
            for c in curved.tolist():
                # The difference of two readings cancels most of the table's own error.
                excess[:, c] = inverse(c, heights[:, c]) - inverse(c, lowered[:, c])
        found[rows] = x - excess
    return found


def remove_components(
    removal: Arrays,
    model: Predictor,
    views: list[Any],
    components: list[Any],
    chosen: list[int],
    above: float = 0,
) -> list[Any]:
    """``views`` without the ``chosen`` of their (rows, K) ``components``; None for None."""
    given = [index for index, view in enumerate(views) if view is not None]
    if lines := removal.get("lines"):
        components = [
            v if v is None else _straight(v, line) for v, line in zip(views, lines, strict=True)
        ]
    stacked, found = np.stack([components[index] for index in given]), list(views)
    estimate = _mixed(stacked, removal["weights"][given])
    estimate = np.where(np.isnan(stacked).all(axis=0), removal["rest"], estimate)
    if above:
        offsets = estimate - removal["rest"]
        limits = above * median_abs_deviation(offsets, scale="normal").clip(1e-12)
        # A smooth gate, so that no step enters the channels.
        estimate = removal["rest"] - offsets * np.expm1(-((offsets / limits) ** 4))
    for index in given:
        view, scores = views[index], estimate
        if isinstance(view, Windows):
            # A sample is cleaned by the row that holds it at the lag nearest to 0.
            later = np.asarray(Windows(estimate, [-_nearest_lag(view.lags)], view.segments))[..., 0]
            view, scores = view.series, np.where(np.isnan(later), removal["rest"], later)
        found[index] = _cleaned(removal, model, index, view, scores, chosen)
    return found
