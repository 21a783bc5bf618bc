"""An outcome, from whichever views a row has.

Each view enters by the principal axes of its linearized channels, which hold both what it shares
and what it has alone. A channel counts by how well it goes with the outcome. The model is the
covariance of those scores with each other and with the outcome: ridge regression for numbers, and
shrunken discriminant analysis for classes. That of fewer views is a block of the same matrices.
"""

from typing import Any

import numpy as np
import pandas as pd
import torch

from nmca_lightning._data.rows import Rows, in_float64
from nmca_lightning._inspection.loadings import principal_axes
from nmca_lightning._inspection.variance import standard_channels
from nmca_lightning._numerics.columns import Arrays, known_mean, regress, zero_gaps
from nmca_lightning._predictor.predictor import Predictor
from nmca_lightning.errors import InputError

_MOST_AXES = 128
# Over the rows, as a share of a view's whole variance. A choice by few rows would do worse.
_PENALTY = 0.7
# Numbers are classes, as doses are, if they take few values and each is common.
_MOST_LEVELS, _ROWS_PER_LEVEL = 10, 5
_TOP_CHANNELS = 5


def _targets(values: np.ndarray) -> tuple[np.ndarray, list[Any] | None]:
    """(rows, classes) indicators and the classes, or (rows, 1) numbers and None."""
    series = pd.Series(values).infer_objects()
    codes, levels = pd.factorize(series, sort=True)
    if len(levels) < 2:
        raise InputError("The outcome must vary among the rows that have two views or more")
    is_few = _ROWS_PER_LEVEL * len(levels) <= len(codes) and len(levels) <= _MOST_LEVELS
    if series.dtype.kind in "iuf" and not is_few:
        return series.to_numpy(float)[:, None], None
    if 2 * len(levels) > len(codes):
        raise InputError(f"The outcome has {len(levels)} classes in only {len(codes)} rows")
    return np.eye(len(levels))[codes], levels.tolist()


def _shares(view: np.ndarray, y: np.ndarray) -> np.ndarray:
    """(channels,) the share of each one's variance that the (rows, columns) targets explain."""
    centred = zero_gaps(view - known_mean(view))
    fitted = (y - y.mean(axis=0)) @ regress(y - y.mean(axis=0), centred)
    return np.square(fitted).sum(axis=0) / np.square(centred).sum(axis=0).clip(1e-300)


def _axes(view: np.ndarray, y: np.ndarray) -> np.ndarray:
    """(channels, axes) to scores whose variances sum to about 1."""
    weights = _shares(view, y) + max(1, y.shape[1] - 1) / len(y)
    weighted = zero_gaps(view - known_mean(view)) * weights
    size = max(1e-150, np.sqrt(np.square(weighted).sum() / len(view)))
    return weights[:, None] * principal_axes(weighted, min(_MOST_AXES, *view.shape))[1] / size


def _fit(channels: list[np.ndarray], y: np.ndarray) -> Arrays:
    """Every class counts alike, and one that these rows lack is never predicted."""
    x = np.hstack(_scores(channels, axes := [_axes(view, y) for view in channels]))
    counts = (~np.isnan(x)).sum(axis=0).clip(1)
    if y.shape[1] == 1:
        centre, offsets = known_mean(x), y.mean(axis=0)
        rest = zero_gaps(x - centre)
        signal = rest.T @ (y - offsets) / counts[:, None]
    else:
        means = np.stack([known_mean(x[members > 0]) for members in y.T])
        centre, offsets = means[y.any(axis=0)].mean(axis=0), np.where(y.any(axis=0), 0, -np.inf)
        rest, signal = zero_gaps(x - y @ means), (means - centre).T
    rest = rest / np.sqrt(counts)
    covariance = rest.T @ rest + _PENALTY / len(y) * np.eye(x.shape[1])
    moments = {"centre": centre, "covariance": covariance, "signal": signal, "offsets": offsets}
    return moments | {"axes": axes}


def _decisions(fit: Arrays, channels: list[Any]) -> np.ndarray:
    """(rows, 1) numbers, or (rows, classes) log likelihoods."""
    x = np.hstack(_scores(channels, fit["axes"])) - fit["centre"]
    found = np.full((len(x), len(fit["offsets"])), np.nan)
    patterns, places = np.unique(~np.isnan(x), axis=0, return_inverse=True)
    for index, has in enumerate(patterns):
        if has.any():
            signal = fit["signal"][has]
            weights = np.linalg.solve(fit["covariance"][np.ix_(has, has)], signal)
            sizes = (weights * signal).sum(axis=0) / 2 * (signal.shape[1] > 1)
            found[places == index] = x[places == index][:, has] @ weights - sizes + fit["offsets"]
    return found


def _trust(predicted: np.ndarray, y: np.ndarray) -> float:
    """By how much held-out (rows, 1) predictions of numbers are best drawn towards their mean."""
    offsets = zero_gaps(predicted - y.mean())
    return float(regress(offsets, y - y.mean()).clip(0, 1).item())


def _score(decisions: np.ndarray, y: np.ndarray) -> float:
    """R², or balanced accuracy, on the rows that have a decision."""
    decisions, y = (each[~np.isnan(decisions[:, 0])] for each in (decisions, y))
    if y.shape[1] == 1:
        errors = (decisions - y.mean()) * _trust(decisions, y) + y.mean() - y
        return float(1 - np.square(errors).mean() / y.var())
    hits = y * (decisions == decisions.max(axis=1, keepdims=True))
    return float(np.mean(hits.sum(axis=0)[y.any(axis=0)] / y.sum(axis=0)[y.any(axis=0)]))


def _channels(parts: list[Arrays], model: Predictor, views: Any) -> list[Any]:
    """At the scale that their curves give them, so that a rare channel counts for little."""
    return [
        None if view is None else standard_channels(each, index, model, views) * scale
        for index, (each, view) in enumerate(zip(parts, views, strict=True))
        for scale in [each["deviation"] if model.linearizes else 1]
    ]


def _scores(channels: list[Any], axes: list[np.ndarray]) -> list[np.ndarray]:
    n_rows = next(len(view) for view in channels if view is not None)
    return [
        np.full((n_rows, own.shape[1]), np.nan)
        if view is None
        else np.where(np.isnan(view).all(axis=1, keepdims=True), np.nan, zero_gaps(view) @ own)
        for view, own in zip(channels, axes, strict=True)
    ]


@torch.no_grad()
def fit_outcome(model: Predictor, parts: list[Arrays], rows: Rows, values: np.ndarray) -> Arrays:
    """What ``predict_outcome`` needs, from the (all rows,) ``values`` that are not missing.

    Returns:
        Also the held-out ``score``, the ``view_scores`` of each view alone, and each view's
        ``channels`` that go with the outcome most, by position, with the share that it explains.
    """
    rows = rows.at(rows.index[pd.notna(values[rows.index])]).quick()
    (y, classes), folds = _targets(values[rows.index]), rows.folds().numpy()
    channels = _channels(parts, model, in_float64(rows.take().views))
    # From all views, and then from each alone.
    held_out = np.full((1 + len(channels), *y.shape), np.nan)
    for held in (folds == fold for fold in np.unique(folds) if (folds != fold).any()):
        fit, given = _fit([view[~held] for view in channels], y[~held]), [v[held] for v in channels]
        alone = [[view if view is kept else None for view in given] for kept in given]
        held_out[:, held] = [_decisions(fit, views) for views in (given, *alone)]
    fit, (score, *view_scores) = _fit(channels, y), (_score(each, y) for each in held_out)
    fit["signal"] *= 1 if classes else _trust(held_out[0], y)
    shares = [_shares(view, y) for view in channels]
    strongest = [[[int(c), s[c]] for c in np.argsort(-s)[:_TOP_CHANNELS]] for s in shares]
    return fit | {
        "classes": classes,
        "score": score,
        "view_scores": view_scores,
        "channels": strongest,
    }


def decide(fit: Arrays, model: Predictor, parts: list[Arrays], views: Any) -> np.ndarray:
    """(rows,) numbers, or places among the classes; NaN where a row has no view."""
    found = _decisions(fit, _channels(parts, model, views))
    is_known = ~np.isnan(found[:, 0])
    return found[:, 0] if fit["classes"] is None else np.where(is_known, found.argmax(1), np.nan)
