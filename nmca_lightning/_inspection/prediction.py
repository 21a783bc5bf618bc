"""One view, in its own units, from the others.

Ridge regression maps the others' linearized channels to the target's, and a fitted link leads back
to its units. Each channel blends that route with ridge regression on the raw channels. Penalties
and blends are cross-validated, and a prediction stays within its channel's training range.
"""

from collections.abc import Iterator, Sequence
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

# A view enters by this many principal axes, and many views together by twice as many.
_MOST_AXES = 64
# In units of the features' mean variance; the last predicts the mean.
_PENALTIES = np.r_[np.logspace(-6, 2, 9), 1e9]
_MOST_KNOTS, _ROWS_PER_KNOT = 7, 50
# Values of the link's basis that stay in the processor's cache.
_STRIP_VALUES = 2**14


def _fit_axes(values: np.ndarray) -> Arrays:
    found = scale_of(values) | {"axes": None, "loses": min(values.shape) > _MOST_AXES}
    if values.shape[1] > _MOST_AXES:
        found["axes"] = principal_axes(_on_axes(values, found), _MOST_AXES)[1]
    return found


def _on_axes(values: np.ndarray, axes: Arrays) -> np.ndarray:
    """Gaps count as the mean."""
    scaled = zero_gaps(standardise(values, axes))
    return scaled if axes["axes"] is None else scaled @ axes["axes"]


def _ridge(x: np.ndarray, y: np.ndarray, folds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Regress (rows, channels) targets with gaps on features, each at the penalty that does best.

    Returns:
        The (features + 1, channels) weights, and the predictions of fits without each row's fold.
    """
    known, x, y = ~np.isnan(y), np.c_[x, np.ones(len(x))], zero_gaps(y)
    gram = x.T @ x
    penalties = _PENALTIES * gram.diagonal().mean()
    # Refilling gaps from a lightly penalised fit converges on each channel's fit to its own rows.
    inverse = np.linalg.inv(gram + penalties[3] * np.eye(len(gram)))
    for _ in range(0 if known.all() else 8):
        y = np.where(known, y, x @ (inverse @ (x.T @ y)))
    cross, errors, paths = x.T @ y, np.zeros((len(penalties), y.shape[1])), []
    for part in (np.flatnonzero(folds == fold) for fold in np.unique(folds)):
        variances, axes = np.linalg.eigh(gram - x[part].T @ x[part])
        paths.append(
            (part, variances[:, None], axes, products := axes.T @ (cross - x[part].T @ y[part]))
        )
        scored = part[:: -(-len(y) // FEW_ROWS)]
        turned, wanted, counted = x[scored] @ axes, y[scored], known[scored]
        for total, penalty in zip(errors, penalties, strict=True):
            gaps = ((turned / (variances + penalty)) @ products - wanted) * counted
            total += np.einsum("rc,rc->c", gaps, gaps)
    chosen, held_out = penalties[errors.argmin(axis=0)], np.zeros_like(y)
    for part, variances, axes, products in paths:
        held_out[part] = x[part] @ axes @ (products / (variances + chosen))
    variances, axes = np.linalg.eigh(gram)
    return axes @ (axes.T @ cross / (variances[:, None] + chosen)), held_out


def _broken_lines(t: np.ndarray, knots: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """Strips of the (rows, channels) values, and their (channels, terms, rows) bases."""
    step = max(1, _STRIP_VALUES // max(1, len(t)))
    for strip in (slice(first, first + step) for first in range(0, t.shape[1], step)):
        line = np.ascontiguousarray(t[:, strip].T)
        bends = [np.maximum(line - knot[strip, None], 0) for knot in knots]
        yield strip, np.stack([np.ones_like(line), line, *bends], axis=1)


def _linked(t: np.ndarray, fit: Arrays) -> np.ndarray:
    return np.vstack(
        [(fit["link"][s].mT @ basis)[:, 0] for s, basis in _broken_lines(t, fit["knots"])]
    ).T


def _fit_regression(
    inputs: list[np.ndarray], wanted: list[np.ndarray], folds: np.ndarray
) -> Arrays:
    """The link is each channel's mean, as a broken line in its linearized prediction. The inverse
    of the learned curve would give the median, and blow up where the curve is flat."""
    (plain_weights, plain), (curved_weights, inner) = map(_ridge, inputs, wanted, [folds] * 2)
    n_knots, raw = min(_MOST_KNOTS, len(inner) // _ROWS_PER_KNOT), wanted[0]
    knots, link = np.quantile(inner, np.linspace(0, 1, n_knots + 2)[1:-1], axis=0), []
    for strip, basis in _broken_lines(inner, knots):
        targets = raw[:, strip].T
        counted = basis * ~np.isnan(targets)[:, None] if np.isnan(targets.sum()) else basis
        gram = counted @ basis.mT + 1e-3 * np.eye(n_knots + 2)
        link.append(np.linalg.solve(gram, counted @ zero_gaps(targets)[..., None]))
    fit = {"weights": [plain_weights, curved_weights], "knots": knots, "link": np.vstack(link)}
    step = np.where(np.isnan(raw), np.nan, _linked(inner, fit) - plain)
    return fit | {
        "share": np.clip(known_mean(step * (raw - plain)) / (known_mean(step**2) + 1e-30), 0, 1)
    }


def _terms(model: Predictor, views: Any) -> np.ndarray:
    """(rows, terms) of the model's covariates, which help to predict a view too."""
    if covariates := model.record.covariates:
        return covariate_terms(covariates, views.context).numpy()
    return np.zeros((next(len(view) for view in views if view is not None), 0))


def _features(
    fit: Arrays, model: Predictor, views: Any
) -> tuple[list[list[np.ndarray]], np.ndarray]:
    """Each view's raw and linearized features, and the (views, rows, K) components."""
    components, features = model.aligned(views).cpu().numpy(), []
    for scores, raw, straight, (raw_axes, straight_axes) in zip(
        components, flat_arrays(views), linearized_arrays(model, views), fit["axes"], strict=True
    ):
        if raw is None:
            raw = straight = np.full((len(scores), len(raw_axes["mean"])), np.nan)
        bent = _on_axes(straight, straight_axes)
        # Otherwise the channels span the components, whose fit would flatter the folds.
        if straight_axes["loses"] or not model.linearizes:
            bent = np.c_[bent, zero_gaps(scores)]
        features.append([_on_axes(raw, raw_axes), bent])
    return features, components


def _inputs(
    fit: Arrays,
    features: list[list[np.ndarray]],
    components: np.ndarray,
    target: int,
    terms: np.ndarray,
) -> tuple[list[np.ndarray], np.ndarray]:
    """For each route, the other views' features side by side; and (rows,) whether a row has any.

    A view that a row lacks takes the features that the row's components imply.
    """
    others = [index for index in range(len(features)) if index != target]
    absent, shared, inputs = np.isnan(components[..., :1]), known_mean(components[others]), []
    for route in range(2):
        parts = [
            np.where(absent[v], shared @ fit["stand_ins"][v][route], features[v][route])
            if absent[v].any()
            else features[v][route]
            for v in others
        ]
        x = np.hstack(parts)
        if fit["joint"] is not None:
            x = x @ np.vstack([fit["joint"][route][v] for v in others])
        inputs.append(np.c_[x, _on_axes(terms, fit["covariates"])])
    return inputs, ~absent[others].all(axis=0)[:, 0]


@torch.no_grad()
def fit_prediction(model: Predictor, rows: Rows) -> Arrays:
    """What ``predict_view`` needs, from a bounded sample of the training rows. It keeps no row."""
    views, folds = in_float64(rows.quick().take().views), rows.quick().folds().numpy()
    routes, terms = (flat_arrays(views), linearized_arrays(model, views)), _terms(model, views)
    fit: Arrays = {
        "axes": [[*map(_fit_axes, pair)] for pair in zip(*routes, strict=True)],
        "limits": [(np.fmin.reduce(view), np.fmax.reduce(view)) for view in routes[0]],
        "covariates": _fit_axes(terms),
        "joint": None,
        "regressions": {},
    }
    features, components = _features(fit, model, views)
    present = ~np.isnan(components[..., 0])
    fit["stand_ins"] = [
        [np.linalg.lstsq(scores[has], part[has])[0] for part in parts]
        for scores, has, parts in zip(components, present, features, strict=True)
    ]
    if sum(sorted(parts[0].shape[1] for parts in features)[1:]) > 4 * _MOST_AXES:
        fit["joint"] = [
            np.split(
                principal_axes(np.hstack(route), 2 * _MOST_AXES)[1],
                np.cumsum([x.shape[1] for x in route[:-1]]),
            )
            for route in zip(*features, strict=True)
        ]

    def regress(target: int) -> Arrays | None:
        inputs, usable = _inputs(fit, features, components, target, terms)
        if not (usable := usable & present[target]).any():
            return None
        pairs = zip(routes, fit["axes"][target], strict=True)
        wanted = [standardise(route[target], axes)[usable] for route, axes in pairs]
        return _fit_regression([x[usable] for x in inputs], wanted, folds[usable])

    found = in_parallel(regress, range(len(views)), size=views[0].numel())
    fit["regressions"] = {target: each for target, each in enumerate(found) if each}
    return fit


def view_number(target: int | str, names: list[str]) -> int:
    if target not in [*names, *range(len(names))]:
        raise InputError(
            f"target must be a view's number from 0 or name ({some(names)}), not {target!r}"
        )
    return names.index(target) if isinstance(target, str) else int(target)


@torch.no_grad()
def predict_view(fit: Arrays, model: Predictor, views: Sequence[Any], index: int) -> np.ndarray:
    """(rows, *shape) view ``index``, whose own entry is ignored; NaN where no other is given."""
    given, name = in_float64(views), model.record.names[index]
    given[index] = None
    if all(view is None for view in given):
        raise InputError(f"To predict {name}, give at least one other view")
    if (regression := fit["regressions"].get(index)) is None:
        raise InputError(f"No sampled training row has {name} beside another view")
    inputs, usable = _inputs(fit, *_features(fit, model, given), index, _terms(model, given))
    plain, inner = (x @ w[:-1] + w[-1] for x, w in zip(inputs, regression["weights"], strict=True))
    scale, blend = (
        fit["axes"][index][0],
        plain + regression["share"] * (_linked(inner, regression) - plain),
    )
    values = np.where(usable[:, None], scale["mean"] + scale["deviation"] * blend, np.nan)
    return values.clip(*fit["limits"][index]).reshape(-1, *model.shapes[index])
