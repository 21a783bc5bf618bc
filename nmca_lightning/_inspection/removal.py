"""Views without some of their components, in their own units."""

from typing import Any

import numpy as np
import torch

from nmca_lightning._data.lags import with_lags
from nmca_lightning._data.rows import Rows, in_float64
from nmca_lightning._data.streams import blocks, sample_rows
from nmca_lightning._data.windows import Windows
from nmca_lightning._inspection.loadings import bounded
from nmca_lightning._inspection.variance import regress
from nmca_lightning._numerics.columns import known_mean
from nmca_lightning._numerics.moments import present
from nmca_lightning._predictor.predictor import Predictor

# How far the estimate of a component may lean from the views' mean to one view's own.
_LEANS = (0.2, 0.4, 0.6, 0.8, 0.999)
_GRID, _GRID_ROWS = 400, 10_000
_STRETCHES, _CAUTION = 20, 2
_MOST_KNOTS, _ROWS_PER_KNOT, _LEAST_SPREAD = 5, 100, 0.3


def _mixed(components: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """(rows, K) the mean of (views, rows, K) components under (views, K) weights, or 0."""
    known = ~np.isnan(components) * weights[:, None]
    return (known * np.nan_to_num(components)).sum(axis=0) / known.sum(axis=0).clip(1e-300)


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


class _Effects:
    """How (rows, cells) values depend on the components: their mean is a sum of broken lines, and
    their spread about it is linear in that mean. Bends and changes of spread make up for what a
    channel's curve has left of its distortion. They are shrunk to 0 unless the rows show them.

    Args:
        terms: (rows, K, 1 + knots) each component, and then its bends.

    Attributes:
        log_spreads: (cells,) the mean log of the spread, by which scales can be compared.
    """

    def __init__(self, terms: np.ndarray, values: np.ndarray) -> None:
        self.centre, self.mean = terms.mean(axis=0), known_mean(values)
        terms, values, n_rows = terms - self.centre, values - self.mean, len(values)
        lines, bends = terms[..., 0], terms[..., 1:].reshape(n_rows, -1)
        slopes, overlap = regress(lines, values), regress(lines, bends)
        bends, left = bends - lines @ overlap, values - lines @ slopes
        extra = regress(bends, left)
        extra *= _shrinkage(np.linalg.qr(bends).Q, left)
        extras = extra.reshape(lines.shape[1], -1, values.shape[1])
        self.slopes = np.concatenate([(slopes - overlap @ extra)[:, None], extras], axis=1)
        fitted = np.tensordot(terms, self.slopes)
        errors = np.abs(values - fitted)
        typical, power = known_mean(errors).clip(1e-150), np.square(fitted).mean(axis=0)
        products = (errors / typical - 1) * fitted
        trend = known_mean(products) * _shrinkage(np.ones((n_rows, 1)), products)
        self.widening = trend / power.clip(1e-300)
        spreads = self._spread(fitted)
        self.log_spreads = np.log(spreads).mean(axis=0)
        self.log_spreads += np.log(known_mean(errors / spreads).clip(1e-150))

    def _spread(self, fitted: np.ndarray) -> np.ndarray:
        return (1 + self.widening * fitted).clip(_LEAST_SPREAD)

    def excess(self, values: np.ndarray, terms: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        """How much less the (rows, cells) values would be with the ``wanted`` terms."""
        now, then = (np.tensordot(own - self.centre, self.slopes) for own in (terms, wanted))
        return (
            now - then + (values - self.mean - now) * (1 - self._spread(then) / self._spread(now))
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


class Removal:
    """What the components add to each channel, learned on a bounded sample of the training rows.

    Curves that only make the views agree need not undo a distortion, and their inverse would then
    add one. So a channel is cleaned behind its curve only if the rows are likelier that way.

    Args:
        members: (views, K) which views share each component.

    Attributes:
        weights: (views, K) each view's share in the estimate of a component.
        rest: (K,) the components' medians, which stand for their absence.
        effects: For each view, those in its own units and, if it has curves, those behind them.
        is_curved: For each view, (channels,) which of the two is used.
    """

    @torch.no_grad()
    def __init__(self, model: Predictor, rows: Rows, members: np.ndarray) -> None:
        nearest = [own and [_nearest_lag(own)] for own in rows.data.lags]
        sample = bounded(Rows(with_lags(rows.data, nearest), rows.index))
        own = Rows(rows.data, sample.index).collect(lambda x: torch.stack(model(in_float64(x))), 1)
        self.weights = _view_weights(own.numpy(), members)
        estimate = _mixed(own.numpy(), self.weights)
        n_knots = min(_MOST_KNOTS, len(estimate) // (_ROWS_PER_KNOT * estimate.shape[1]))
        low, self.rest, high = np.quantile(estimate, [0.02, 0.5, 0.98], axis=0)
        self.knots = np.linspace(low, high, n_knots + 2, axis=1)[:, 1:-1]
        self.effects, self.is_curved = [], []
        kinds = [own["kind"] for own in model.record.curves]
        for index, view in enumerate(in_float64(sample.take().views)):
            has = present(view).numpy() | ~present(view).any().numpy()
            x, terms = view.numpy()[has], self._terms(estimate[has])
            effects, is_curved = (
                [_Effects(terms, x.reshape(len(x), -1))],
                np.zeros(x.shape[1], bool),
            )
            if model.linearizes and (model.record.encoder or (kinds and kinds[index] != "linear")):
                heights = _heights(model, index, x)
                effects.append(_Effects(terms, heights.reshape(len(x), -1)))
                step = 1e-4 * np.exp(effects[0].log_spreads).reshape(x.shape[1:])
                slopes = np.abs(_heights(model, index, x + step) - heights) / step
                gains = known_mean(np.log(slopes.clip(1e-300))).ravel()
                gains += effects[0].log_spreads - effects[1].log_spreads
                is_curved = gains.reshape(x.shape[1], -1).mean(axis=1) > 0
            self.effects.append(effects)
            self.is_curved.append(is_curved)

    def _terms(self, estimate: np.ndarray) -> np.ndarray:
        lines = estimate[..., None]
        return np.concatenate([lines, (lines - self.knots).clip(0)], axis=2)

    def _cleaned(
        self, model: Predictor, index: int, view: Any, estimate: np.ndarray, chosen: list[int]
    ) -> np.ndarray:
        wanted, found = estimate.copy(), np.empty(view.shape)
        wanted[:, chosen] = self.rest[chosen]
        curved = np.flatnonzero(self.is_curved[index])
        inverse = _Inverse(model, index, view) if len(curved) else None
        for start, block in blocks(view):
            rows, x = slice(start, start + len(block)), block.astype(float)
            terms = self._terms(estimate[rows]), self._terms(wanted[rows])
            excess = self.effects[index][0].excess(x.reshape(len(x), -1), *terms).reshape(x.shape)
            if inverse is not None:
                heights = _heights(model, index, x)
                drop = self.effects[index][1].excess(heights.reshape(len(x), -1), *terms)
                lowered = heights - drop.reshape(x.shape)
                for c in curved.tolist():
                    # The difference of two readings cancels most of the table's own error.
                    excess[:, c] = inverse(c, heights[:, c]) - inverse(c, lowered[:, c])
            found[rows] = x - excess
        return found

    def remove(
        self, model: Predictor, views: list[Any], components: list[Any], chosen: list[int]
    ) -> list[Any]:
        """``views`` without the ``chosen`` of their (rows, K) ``components``; None for None."""
        given = [index for index, view in enumerate(views) if view is not None]
        own = np.stack([components[index] for index in given])
        estimate, found = _mixed(own, self.weights[given]), list(views)
        estimate = np.where(np.isnan(own).all(axis=0), self.rest, estimate)
        for index in given:
            view, scores = views[index], estimate
            if isinstance(view, Windows):
                # A sample is cleaned by the row that holds it at the lag nearest to 0.
                later = np.asarray(Windows(estimate, [-_nearest_lag(view.lags)], view.segments))
                view, scores = (
                    view.series,
                    np.where(np.isnan(later[..., 0]), self.rest, later[..., 0]),
                )
            found[index] = self._cleaned(model, index, view, scores, chosen)
        return found


# All that a saved ``Removal`` is made of.
CLASSES = (Removal, _Effects)
