"""One view, in its own units, from the others."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from sklearn.utils.extmath import randomized_svd

from nmca_lightning._data.rows import Rows, in_float64
from nmca_lightning._inspection.loadings import bounded, flat_arrays, linearized_arrays
from nmca_lightning._notices import some
from nmca_lightning._numerics.columns import Scale, known_mean, zero_gaps
from nmca_lightning._predictor.adjustment import covariate_terms
from nmca_lightning.errors import InputError

_MAX_AXES = 64
# Features of many views together are cut to this many, and so many rows choose a penalty.
_MAX_INPUTS, _SCORED_ROWS = 2 * _MAX_AXES, 2500
# In units of the features' mean variance; the last predicts the mean.
_PENALTIES = np.r_[np.logspace(-6, 2, 9), 1e9]
_MAX_KNOTS, _ROWS_PER_KNOT = 7, 50
_STRIP_VALUES = 2**14
_LIGHT, _FILL_ROUNDS = 3, 8


class _Axes:
    """At most ``_MAX_AXES`` principal axes of a standardised view. Gaps count as the mean."""

    def __init__(self, values: np.ndarray) -> None:
        self.scale, self.axes = Scale(values), None
        self.loses = min(values.shape) > _MAX_AXES
        if values.shape[1] > _MAX_AXES:
            self.axes = randomized_svd(self(values), _MAX_AXES, n_iter=2, random_state=0)[2].T

    def __call__(self, values: np.ndarray) -> np.ndarray:
        scaled = zero_gaps(self.scale(values))
        return scaled if self.axes is None else scaled @ self.axes


def _joint_axes(views: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Each view's block of the principal axes of (rows, features) views side by side."""
    axes = randomized_svd(np.hstack(views), _MAX_INPUTS, n_iter=2, random_state=0)[2].T
    return np.split(axes, np.cumsum([view.shape[1] for view in views])[:-1])


def _with_constant(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Features with a constant, targets without gaps, and the ridge penalties that suit them."""
    known, x, y = ~np.isnan(y), np.c_[x, np.ones(len(x))], zero_gaps(y)
    penalties = _PENALTIES * np.square(x).sum(axis=0).mean()
    if not known.all():
        # Refilling gaps from the fit converges on each channel's fit to its own rows.
        inverse = np.linalg.inv(x.T @ x + penalties[_LIGHT] * np.eye(x.shape[1]))
        for _ in range(_FILL_ROUNDS):
            y = np.where(known, y, x @ (inverse @ (x.T @ y)))
    return x, y, penalties


class _Ridge:
    """Regresses (rows, channels) targets with gaps on (rows, features), all about centred.

    Each channel takes the penalty that does best across ``folds``.
    """

    def fit(self, x: np.ndarray, y: np.ndarray, folds: np.ndarray) -> np.ndarray:
        """Returns the (rows, channels) predictions of fits that left out each row's fold."""
        known = ~np.isnan(y)
        x, y, penalties = _with_constant(x, y)
        gram = x.T @ x
        cross = x.T @ y
        parts = [folds == fold for fold in np.unique(folds)]
        solved = [np.linalg.eigh(gram - x[p].T @ x[p]) for p in parts]
        paths = [
            (x[p] @ axes, variances[:, None], axes.T @ (cross - x[p].T @ y[p]))
            for p, (variances, axes) in zip(parts, solved, strict=True)
        ]
        errors, held_out = np.zeros((len(penalties), y.shape[1])), np.zeros_like(y)
        scored = slice(None, None, -(-len(y) // _SCORED_ROWS))
        for part, (turned, variances, products) in zip(parts, paths, strict=True):
            turned, wanted, counted = turned[scored], y[part][scored], known[part][scored]
            for total, penalty in zip(errors, penalties, strict=True):
                gaps = ((turned / (variances.T + penalty)) @ products - wanted) * counted
                total += np.einsum("rc,rc->c", gaps, gaps)
        chosen = penalties[errors.argmin(axis=0)]
        for part, (turned, variances, products) in zip(parts, paths, strict=True):
            held_out[part] = turned @ (products / (variances + chosen))
        variances, axes = np.linalg.eigh(gram)
        self.weights = axes @ (axes.T @ cross / (variances[:, None] + chosen))
        return held_out

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return x @ self.weights[:-1] + self.weights[-1]


class _Link:
    """Each channel's mean in its own units, as a broken line in its linearized prediction.

    The inverse of the learned curve would give the median, and blow up where the curve is flat.
    """

    def __init__(self, t: np.ndarray, y: np.ndarray) -> None:
        n_knots = min(_MAX_KNOTS, len(t) // _ROWS_PER_KNOT)
        self.knots = np.quantile(t, np.linspace(0, 1, n_knots + 2)[1:-1], axis=0)
        self.weights = np.empty((t.shape[1], n_knots + 2, 1))
        for strip, basis in self._bases(t):
            targets = y[:, strip].T
            counted = basis * ~np.isnan(targets)[:, None] if np.isnan(targets.sum()) else basis
            gram = counted @ basis.mT + 1e-3 * np.eye(n_knots + 2)
            self.weights[strip] = np.linalg.solve(gram, counted @ zero_gaps(targets)[..., None])

    def _bases(self, t: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        """Strips of channels that stay in the cache, and their (channels, terms, rows) bases."""
        step = max(1, _STRIP_VALUES // max(1, len(t)))
        for strip in (slice(first, first + step) for first in range(0, t.shape[1], step)):
            own = np.ascontiguousarray(t[:, strip].T)
            bends = [np.maximum(own - knot[strip, None], 0) for knot in self.knots]
            yield strip, np.stack([np.ones_like(own), own, *bends], axis=1)

    def __call__(self, t: np.ndarray) -> np.ndarray:
        return np.vstack([(self.weights[s].mT @ basis)[:, 0] for s, basis in self._bases(t)]).T


class _Regression:
    """One standardised view from features: a blend of the model's route and plain regression."""

    def __init__(
        self, inputs: list[np.ndarray], wanted: list[np.ndarray], folds: np.ndarray
    ) -> None:
        raw, straight = wanted
        self.plain, self.curved = _Ridge(), _Ridge()
        plain = self.plain.fit(inputs[0], raw, folds)
        inner = self.curved.fit(inputs[1], straight, folds)
        self.link = _Link(inner, raw)
        step = np.where(np.isnan(raw), np.nan, self.link(inner) - plain)
        self.share = np.clip(known_mean(step * (raw - plain)) / (known_mean(step**2) + 1e-30), 0, 1)

    def __call__(self, inputs: list[np.ndarray]) -> np.ndarray:
        plain = self.plain(inputs[0])
        return plain + self.share * (self.link(self.curved(inputs[1])) - plain)


class ViewPredictor:
    """Predicts any view, in its own units, from the others.

    Ridge regression maps the others' linearized channels to the target's, and a fitted curve
    leads back to its units. Each channel blends that with ridge regression on the raw channels.
    Penalties and blends are cross-validated on ``rows``, none of which are kept. A prediction
    stays within the range that its channel has there.

    Args:
        model: A fitted model, with any unmixing already set.
        rows: Its training rows; a bounded sample is used.
    """

    # For each route and view, the map from its features to those of all views together.
    _joint: list[list[np.ndarray]] | None = None

    @torch.no_grad()
    def __init__(self, model: Any, rows: Rows) -> None:
        model = getattr(model, "predictor", model)
        self.model, self.names, sample = model, rows.data.names, bounded(rows)
        views, folds = in_float64(sample.take().views), sample.folds().numpy()
        raw, straight = flat_arrays(views), linearized_arrays(model, views)
        self._axes = [(_Axes(a), _Axes(b)) for a, b in zip(raw, straight, strict=True)]
        self._limits = [(np.fmin.reduce(view), np.fmax.reduce(view)) for view in raw]
        self._covariates = _Axes(self._terms(views))
        features, components = self._features(views)
        present = ~np.isnan(components[..., 0])
        self._stand_ins = [
            [np.linalg.lstsq(own[has], part[has])[0] for part in parts]
            for own, has, parts in zip(components, present, features, strict=True)
        ]
        if sum(sorted(len(own[0].T) for own in features)[1:]) > 2 * _MAX_INPUTS:
            self._joint = [_joint_axes(route) for route in zip(*features, strict=True)]
        self._regressions: dict[int, _Regression] = {}
        for target, axes in enumerate(self._axes):
            inputs, usable = self._inputs(features, components, target, views)
            if not (usable := usable & present[target]).any():
                continue
            inputs = [x[usable] for x in inputs]
            wanted = [
                a.scale(v[target])[usable] for a, v in zip(axes, (raw, straight), strict=True)
            ]
            self._regressions[target] = _Regression(inputs, wanted, folds[usable])

    def _terms(self, views: Any) -> np.ndarray:
        """(rows, terms) of the model's covariates, which help to predict a view too."""
        if covariates := self.model.record.covariates:
            return covariate_terms(covariates, views.context).numpy()
        return np.zeros((next(len(view) for view in views if view is not None), 0))

    def _features(self, views: Sequence[Any]) -> tuple[list[list[np.ndarray]], np.ndarray]:
        """Each view's raw and linearized features, and the (views, rows, K) components."""
        components, features = self.model.aligned(views).cpu().numpy(), []
        for own, raw, straight, (raw_axes, straight_axes) in zip(
            components,
            flat_arrays(views),
            linearized_arrays(self.model, views),
            self._axes,
            strict=True,
        ):
            if raw is None:
                raw = straight = np.full((len(own), len(raw_axes.scale.mean)), np.nan)
            bent = straight_axes(straight)
            # Otherwise the channels span the components, whose fit would flatter the folds.
            if straight_axes.loses or not self.model.linearizes:
                bent = np.c_[bent, zero_gaps(own)]
            features.append([raw_axes(raw), bent])
        return features, components

    def _inputs(
        self, features: list[list[np.ndarray]], components: np.ndarray, target: int, views: Any
    ) -> tuple[list[np.ndarray], np.ndarray]:
        """The other views' features side by side, and (rows,) whether a row has any of them.

        A view that a row lacks takes the features that the row's components imply.
        """
        others = [index for index in range(len(features)) if index != target]
        absent = np.isnan(components[..., :1])
        shared = known_mean(components[others]) if absent[others].any() else None
        inputs = []
        for route in range(2):
            parts = [
                np.where(absent[v], shared @ self._stand_ins[v][route], features[v][route])
                if absent[v].any()
                else features[v][route]
                for v in others
            ]
            inputs.append(np.hstack(parts))
            if self._joint is not None:
                inputs[-1] = inputs[-1] @ np.vstack([self._joint[route][v] for v in others])
        terms = self._covariates(self._terms(views))
        return [np.c_[x, terms] for x in inputs], ~absent[others].all(axis=0)[:, 0]

    def number_of(self, target: int | str) -> int:
        if target not in [*self.names, *range(len(self.names))]:
            raise InputError(
                f"target must be a view's number from 0 or its name ({some(self.names)}), "
                f"not {target!r}"
            )
        return self.names.index(target) if isinstance(target, str) else int(target)

    @torch.no_grad()
    def predict(self, views: Sequence[Any], target: int | str) -> np.ndarray:
        """(rows, *shape) the view ``target``, by number or name; NaN where no other is given.

        Args:
            views: One array or tensor a view, or None. The target's own entry is ignored.
        """
        names, index = self.names, self.number_of(target)
        given = in_float64(views)
        given[index] = None
        if all(view is None for view in given):
            raise InputError(f"To predict {names[index]}, give at least one other view")
        if (regression := self._regressions.get(index)) is None:
            raise InputError(f"No sampled training row has {names[index]} beside another view")
        inputs, usable = self._inputs(*self._features(given), index, given)
        scale = self._axes[index][0].scale
        values = np.where(
            usable[:, None], scale.mean + scale.deviation * regression(inputs), np.nan
        )
        values = values.clip(*self._limits[index])
        return values.reshape(-1, *self.model.shapes[index])


# All that a saved ``ViewPredictor`` is made of.
CLASSES = (ViewPredictor, _Axes, _Link, _Regression, _Ridge)
