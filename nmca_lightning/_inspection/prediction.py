"""One view, in its own units, from the others.

Ridge regression maps the other views' linearized channels to the target's, and the inverse of each
channel's curve leads back to its units. Amounts are predicted as logarithms. Either gives a
skewed channel's typical value, not its mean.

A prediction is a sum over such *routes*. A fit makes one, and a file of format 2 holds a second
that reads the raw channels.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from nmca_lightning._data.rows import Rows, in_float64
from nmca_lightning._inspection.loadings import flat_arrays, linearized_arrays, principal_axes
from nmca_lightning._notices import some
from nmca_lightning._numerics.budgets import FEW_ROWS
from nmca_lightning._numerics.columns import Arrays, known_mean, scale_of, standardise, zero_gaps
from nmca_lightning._numerics.threads import in_parallel
from nmca_lightning._predictor.adjustment import covariate_terms
from nmca_lightning._predictor.predictor import Predictor
from nmca_lightning.errors import InputError
from nmca_lightning.solvers.factors import MAX_RANK, Factors, fit_factors

# A view enters by at most this many principal axes, and so do many views together.
_MOST_AXES = 128
# In units of the features' mean variance; the last predicts the mean.
_PENALTIES = np.r_[np.logspace(-6, 2, 17), 1e9]
# Straight pieces of the way back to a channel's units.
_PIECES = 16


def _fit_axes(values: np.ndarray) -> Arrays:
    """They keep the scale that the curves gave each channel, which is small for a rare one."""
    found: Arrays = scale_of(values) | {"axes": None, "loses": False}
    found["deviation"] = (found["deviation"] > 0) * found["deviation"].max(initial=0)
    if values.shape[1] > _MOST_AXES:
        found["axes"] = principal_axes(_on_axes(values, found), min(_MOST_AXES, len(values)))[1]
    return found


def _on_axes(values: np.ndarray, axes: Arrays) -> np.ndarray:
    """Gaps count as the mean."""
    scaled = zero_gaps(standardise(values, axes))
    return scaled if axes["axes"] is None else scaled @ axes["axes"]


def _ridge(x: np.ndarray, y: np.ndarray, folds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Regress standardised (rows, channels) targets with gaps on features.

    Returns:
        The (features + 1, channels) weights, and the predictions of fits without each row's fold.
    """
    known, x, y = ~np.isnan(y), np.c_[x, np.ones(len(x))], zero_gaps(y)
    gram, paths = x.T @ x, []
    penalties = _PENALTIES * gram.diagonal().mean()
    # This penalty matters only where the rows are few for the features.
    y = _refilled(x, y, known, gram + gram.trace() / len(x) * len(gram) * np.eye(len(gram)) / 10)
    cross, errors = x.T @ y, np.zeros((len(penalties), y.shape[1]))
    for part in (np.flatnonzero(folds == fold) for fold in np.unique(folds)):
        variances, axes = np.linalg.eigh(gram - x[part].T @ x[part])
        products = axes.T @ (cross - x[part].T @ y[part])
        paths.append((part, variances[:, None], axes, products))
        scored = part[:: -(-len(y) // FEW_ROWS)]
        turned = x[scored] @ axes
        for total, penalty in zip(errors, penalties, strict=True):
            gaps = ((turned / (variances + penalty)) @ products - y[scored]) * known[scored]
            total += np.einsum("rc,rc->c", gaps, gaps)
    # A channel's own errors are noisy, so with few rows its choice leans on all channels' errors.
    pooled = errors + FEW_ROWS / len(x) * errors.mean(axis=1, keepdims=True)
    chosen = penalties[pooled.argmin(axis=0)]
    held_out = np.zeros_like(y)
    for part, variances, axes, products in paths:
        held_out[part] = x[part] @ axes @ (products / (variances + chosen))
    variances, axes = np.linalg.eigh(gram)
    return axes @ (axes.T @ cross / (variances[:, None] + chosen)), held_out


def _refilled(x: np.ndarray, y: np.ndarray, known: np.ndarray, gram: np.ndarray) -> np.ndarray:
    """Gaps that read as the mean would weaken the fit. Refilling them with its own predictions
    converges on each channel's fit to the rows that have it."""
    inverse = np.linalg.inv(gram)
    for _ in range(0 if known.all() else 8):
        y = np.where(known, y, x @ (inverse @ (x.T @ y)))
    return y


def _units(values: np.ndarray) -> np.ndarray:
    """(channels,) 1 or, if that is less, the least positive value; 0 for a signed channel."""
    least = np.where(values > 0, values, 1).min(axis=0, initial=1)
    return np.where((values < 0).any(axis=0), 0, least)


def _logs(raw: np.ndarray, units: np.ndarray, otherwise: np.ndarray) -> np.ndarray:
    """``log1p`` of the channels that have units."""
    return np.where(units > 0, np.log1p(raw.clip(0) / np.where(units > 0, units, 1)), otherwise)


def _fit_link(heights: np.ndarray, raw: np.ndarray) -> Arrays:
    """Each channel's broken line from its (rows, channels) linearized values back to raw ones."""
    low, high = np.nan_to_num([np.fmin.reduce(heights), np.fmax.reduce(heights)])
    grid = np.linspace(low, high, _PIECES + 1)
    values = np.zeros_like(grid)
    for channel, (x, y) in enumerate(zip(heights.T, raw.T, strict=True)):
        if len(order := np.argsort(x)[: np.sum(~np.isnan(x))]):
            values[:, channel] = np.interp(grid[:, channel], x[order], y[order])
    slopes = np.diff(values, axis=0) / np.diff(grid, axis=0).clip(1e-300)
    terms = [values[0] - slopes[0] * grid[0], slopes[0], *np.diff(slopes, axis=0)]
    return {"knots": grid[1:-1], "link": np.stack(terms, axis=1)}


def _linked(heights: np.ndarray, regression: Arrays) -> np.ndarray:
    constant, slope, *bends = regression["link"].T
    found = constant + slope * heights
    for knot, bend in zip(regression["knots"], bends, strict=True):
        found += bend * np.maximum(heights - knot, 0)
    units = regression["units"]
    return np.where(units > 0, units * np.expm1(found.clip(0, 700)), found)


def _terms(model: Predictor, views: Any) -> np.ndarray:
    """(rows, terms) of the model's covariates, which help to predict a view too."""
    if covariates := model.record.covariates:
        return covariate_terms(covariates, views.context).numpy()
    return np.zeros((next(len(view) for view in views if view is not None), 0))


def _features(route: Arrays, model: Predictor, views: Any, components: np.ndarray) -> list[Any]:
    """Each view's (rows, features); 0 for one that is absent."""
    found, is_raw = [], route["is_raw"]
    channels = flat_arrays(views) if is_raw else linearized_arrays(model, views)
    for scores, values, axes in zip(components, channels, route["axes"], strict=True):
        absent = np.full((len(scores), len(axes["mean"])), np.nan)
        features = _on_axes(absent if values is None else values, axes)
        # The components have seen the target, so they join only what cannot stand in for them.
        adds_components = not is_raw and (axes["loses"] or not model.linearizes)
        found.append(np.c_[features, zero_gaps(scores)] if adds_components else features)
    return found


def _inputs(route: Arrays, features: list[Any], components: np.ndarray, target: int) -> np.ndarray:
    """The other views' features. One that a row lacks takes those that its components imply."""
    others = [index for index in range(len(features)) if index != target]
    absent, shared = np.isnan(components[..., :1]), known_mean(components[others])
    parts = [np.where(absent[v], shared @ route["stand_ins"][v], features[v]) for v in others]
    if route["joint"] is None:
        return np.hstack(parts)
    return np.hstack(parts) @ np.vstack([route["joint"][view] for view in others])


@torch.no_grad()
def fit_prediction(model: Predictor, rows: Rows) -> Arrays:
    """What ``predict_view`` and ``impute`` need, from a bounded sample of the training rows.

    Each regression also has its channels' held-out ``scores``, and the factors of its
    ``residuals``. No row is kept.
    """
    views, folds = in_float64(rows.quick().take().views), rows.quick().folds().numpy()
    raw, heights, terms = flat_arrays(views), linearized_arrays(model, views), _terms(model, views)
    components = model.aligned(views).cpu().numpy()
    present, covariates = ~np.isnan(components[..., 0]), scale_of(terms) | {"axes": None}
    route: Arrays = {"is_raw": False, "axes": [*map(_fit_axes, heights)], "joint": None}
    for axes, network, view in zip(route["axes"], model.networks, heights, strict=True):
        axes["loses"] = network.mixes
        axes |= {} if model.linearizes else scale_of(view)
    features = _features(route, model, views, components)
    route["stand_ins"] = [
        np.linalg.lstsq(scores[has], part[has])[0]
        for scores, has, part in zip(components, present, features, strict=True)
    ]
    widths = [part.shape[1] for part in features]
    if sum(sorted(widths)[1:]) > 3 * _MOST_AXES:
        joint = principal_axes(np.hstack(features), _MOST_AXES)[1]
        route["joint"] = np.split(joint, np.cumsum(widths[:-1]))

    def regress(target: int) -> Arrays | None:
        usable = present[target] & (present.sum(axis=0) > 1)
        if not usable.any():
            return None
        x = np.c_[_inputs(route, features, components, target), _on_axes(terms, covariates)]
        curves = model.record.curves
        units = _units(raw[target]) * bool(curves and curves[target]["kind"] == "blend")
        wanted = _logs(raw[target], units, heights[target])
        y = standardise(wanted, scale := scale_of(wanted))
        weights, held_out = _ridge(x[usable], y[usable], folds[usable])
        errors = y[usable] - held_out
        scores = 1 - known_mean(np.square(errors)) / known_mean(np.square(y[usable])).clip(1e-300)
        # Factors that few rows cannot pin down would fill gaps with noise.
        rank = min(MAX_RANK, round(np.sum(~np.isnan(errors)) / sum(errors.shape) / 4))
        factors = fit_factors(torch.from_numpy(errors.T), min(rank, errors.shape[1] // 2))
        return _fit_link(y, _logs(raw[target], units, raw[target])) | {
            "units": units,
            "weights": weights,
            "scale": scale,
            "scores": np.where(scale["deviation"] > 0, scores, np.nan),
            "residuals": {name: part.numpy() for name, part in vars(factors).items()},
        }

    found = in_parallel(regress, range(len(views)), size=views[0].numel())
    route["regressions"] = {target: each for target, each in enumerate(found) if each}
    limits = [(np.fmin.reduce(view), np.fmax.reduce(view)) for view in raw]
    return {"routes": [route], "limits": limits, "covariates": covariates}


def view_number(target: int | str, names: list[str]) -> int:
    if target not in [*names, *range(len(names))]:
        raise InputError(
            f"target must be a view's number from 0 or name ({some(names)}), not {target!r}"
        )
    return names.index(target) if isinstance(target, str) else int(target)


@torch.no_grad()
def predict_view(
    fit: Arrays, model: Predictor, views: Sequence[Any], index: int, imputes: bool = False
) -> np.ndarray:
    """(rows, *shape) view ``index`` from the others; NaN where no other is given.

    Args:
        imputes: Keep the view's own cells, and let them correct the prediction of the rest.
    """
    given, name = in_float64(views), model.record.names[index]
    if imputes and given[index] is not None:
        raw, heights = flat_arrays(given)[index], linearized_arrays(model, given)[index]
    else:
        given[index], imputes = None, False
    if all(view is None for view in given):
        raise InputError(f"To predict {name}, give at least one other view")
    if index not in fit["routes"][0]["regressions"]:
        raise InputError(f"No sampled training row has {name} beside another view")
    components, values = model.aligned(given).cpu().numpy(), np.zeros(())
    terms = _on_axes(_terms(model, given), fit["covariates"])
    for route in fit["routes"]:
        regression, features = (
            route["regressions"][index],
            _features(route, model, given, components),
        )
        x = np.c_[_inputs(route, features, components, index), terms]
        expected = x @ regression["weights"][:-1] + regression["weights"][-1]
        if imputes:
            wanted = _logs(raw, regression["units"], heights)
            errors = torch.from_numpy((standardise(wanted, regression["scale"]) - expected).T)
            factors = Factors(**{k: torch.as_tensor(v) for k, v in regression["residuals"].items()})
            expected += (factors.loadings @ factors.given(errors).means).T.numpy()
        values = values + _linked(expected, regression)
    values = np.where(np.isnan(components[..., :1]).all(axis=0), np.nan, values)
    values = values.clip(*fit["limits"][index])
    return (np.where(np.isnan(raw), values, raw) if imputes else values).reshape(
        -1, *model.shapes[index]
    )
