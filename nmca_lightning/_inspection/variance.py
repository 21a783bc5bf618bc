"""Each view as the sum of what it shares, what it has alone, and the rest."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.utils.extmath import randomized_svd

from nmca_lightning._data.rows import Rows, in_float64
from nmca_lightning._data.splits import codes, means_by
from nmca_lightning._data.viewset import component_names
from nmca_lightning._inspection.loadings import bounded, linearized_arrays
from nmca_lightning._numerics.columns import Scale, column_correlations, known_mean, zero_gaps
from nmca_lightning._predictor.adjustment import view_terms
from nmca_lightning._predictor.predictor import Predictor

_MOST_PRIVATE, _MOST_VALUES, _FILTER_AXES = 10, 2**24, 64
# A private component has less of its variance than this in another view's, beyond chance.
_ELSEWHERE = 0.1


def regress(inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """(inputs, targets) least-squares coefficients, without the attenuation of missing targets."""
    inverse, gaps = np.linalg.pinv(inputs, rcond=1e-10), np.isnan(targets)
    if not gaps.any():
        return inverse @ targets
    return inverse @ np.where(gaps, 0, targets) / (1 - gaps.mean(axis=0)).clip(1e-9)


@dataclass
class Parts:
    """How one view's standardised, linearized channels divide.

    Attributes:
        slopes: (terms, channels) what the covariates and the depth explain.
        patterns: (K, channels) what the view's own components explain.
        axes: (channels, R) from what is left to private components of unit variance.
    """

    index: int
    scale: Scale
    slopes: np.ndarray = field(init=False)
    patterns: np.ndarray = field(init=False)
    axes: np.ndarray = field(init=False)

    def channels(self, model: Predictor, views: Any) -> np.ndarray:
        """(rows, channels) without the covariates; NaN where a cell is missing."""
        alone = [view if index == self.index else None for index, view in enumerate(views)]
        terms = view_terms(model.record, self.index, views).numpy()
        return self.scale(linearized_arrays(model, alone)[self.index]) - terms @ self.slopes

    def private(self, model: Predictor, views: Any, components: torch.Tensor) -> np.ndarray:
        """(rows, R) given the view's own components; NaN in rows that lack the view."""
        own = components.numpy()
        left = self.channels(model, views) - own @ self.patterns
        found, gaps = zero_gaps(left) @ self.axes, np.isnan(left)
        if gaps.any():
            # A row keeps its scale however many of its channels are missing.
            seen = ~gaps @ np.square(self.axes) / np.square(self.axes).sum(axis=0)
            found /= np.where(seen > 0, seen, np.nan)
        return found


def _strong_axes(left: np.ndarray, rank: int) -> tuple[np.ndarray, np.ndarray]:
    """The (channels, R) principal axes of residuals that stand out from the noise, whitened,
    and the (R,) variance of each less that of the noise."""
    (n_rows, width), variances = left.shape, np.square(left).mean(axis=0)
    if min(rank, n_rows - 1) < 1 or variances.max() < 1e-6:
        return np.zeros((width, 0)), np.zeros(0)
    count = min(_MOST_PRIVATE, rank, n_rows - 1)
    _, strengths, axes = randomized_svd(left, count, n_iter=3, random_state=0)
    found = strengths**2 / n_rows
    # Marchenko and Pastur's edge, were all channels as noisy as the noisiest, with a margin.
    edge = (variances.max() ** 0.5 + (variances.sum() / n_rows) ** 0.5) ** 2
    count = int(np.sum(found > 1.1 * edge))
    noise = (variances.sum() - found[:count].sum()) / max(1, rank - count)
    axes = axes[:count].T / found[:count] ** 0.5
    return axes, (found[:count] - noise * (1 + width / n_rows)).clip(0)


def _unshared(own: np.ndarray, others: np.ndarray) -> np.ndarray:
    """(R, fewer) the directions of white (rows, R) scores that the other views' scores lack.

    Some of what K components leave may still be shared.
    """
    fitted = others @ np.linalg.lstsq(others, own)[0]
    squares, axes = np.linalg.eigh(fitted.T @ fitted / len(own))
    # Wachter's edge: the largest squared canonical correlation of unrelated scores.
    a, b = (min(0.5, each.shape[1] / len(own)) for each in (own, others))
    edge = ((a * (1 - b)) ** 0.5 + (b * (1 - a)) ** 0.5) ** 2
    return axes[:, squares < edge + _ELSEWHERE]


def _nearest_filter(channels: np.ndarray, components: np.ndarray) -> np.ndarray:
    """(channels, K) by least squares, within the leading principal axes of a wide view."""
    channels, components = zero_gaps(channels), zero_gaps(components)
    if min(channels.shape) <= 4 * _FILTER_AXES:
        return np.linalg.lstsq(channels, components)[0]
    left, strengths, axes = randomized_svd(channels, _FILTER_AXES, n_iter=1, random_state=0)
    return axes.T @ np.linalg.lstsq(left * strengths, components)[0]


def _whitened(values: np.ndarray) -> np.ndarray:
    """The uncorrelated (rows, K) columns of unit variance that are nearest to centred ones."""
    left, strengths, right = np.linalg.svd(zero_gaps(Scale(values)(values)), False)
    return left * (strengths > 1e-9) @ right * len(values) ** 0.5


def _others(components: np.ndarray, members: np.ndarray, index: int) -> np.ndarray:
    """(rows, K) the mean of the other views that share each component, or else of all others."""
    counted = np.delete(members, index, axis=0)
    counted = (counted | ~counted.any(axis=0))[:, None]
    values = np.where(counted, np.delete(components, index, axis=0), np.nan)
    return np.where(np.isnan(values).all(axis=0), np.nan, known_mean(values))


def _within(components: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """(views, rows, K) components about the means of their (rows,) strata."""
    by_row = components.swapaxes(0, 1)
    return components - means_by(by_row, strata, np.isfinite(by_row)).swapaxes(0, 1)


def correlations_with_rest(
    components: np.ndarray, members: np.ndarray, strata: np.ndarray
) -> np.ndarray:
    """(views, K) of each view's (rows, K) components with the others' mean, within ``strata``."""
    components = _within(components, strata)
    return np.stack(
        [
            np.diag(column_correlations(own, _others(components, members, index)))
            for index, own in enumerate(components)
        ]
    )


class Decomposition:
    """A fitted model beside a bounded sample of its training rows.

    Args:
        members: (views, K) which views share each component.

    Attributes:
        channels: Each view's ``Parts.channels``.
        components: (views, rows, K) each view's own, or the others' where it has no part in one.
        private_shares: (views,) the share of each view's variance in its private components.
    """

    @torch.no_grad()
    def __init__(self, model: Predictor, rows: Rows, members: np.ndarray) -> None:
        self.model, self.members, self.rows = model, members, bounded(rows, _MOST_VALUES)
        views = in_float64(self.rows.take().views)
        own = torch.stack(model(views)).numpy()
        foreign = ~members & members.any(axis=0)
        self.components = np.stack(
            [np.where(foreign[v], _others(own, members, v), z) for v, z in enumerate(own)]
        )
        self.channels, self.parts, self._noise, scores, sizes = [], [], [], [], []
        for index, values in enumerate(linearized_arrays(model, views)):
            parts, has = Parts(index, Scale(values)), ~np.isnan(values).all(axis=1)
            values, terms = parts.scale(values), view_terms(model.record, index, views).numpy()
            parts.slopes = regress(terms[has], values[has])
            values -= terms @ parts.slopes
            inputs = (own[index] * members[index])[has]
            parts.patterns = regress(inputs, values[has])
            left = zero_gaps(values[has] - inputs @ parts.patterns)
            parts.axes, variances = _strong_axes(left, left.shape[1] - members[index].sum())
            scores.append(np.zeros((len(has), len(variances))))
            scores[-1][has] = found = left @ parts.axes
            power = np.square(left).mean(axis=0) - np.square(found.T @ left / len(left)).sum(axis=0)
            self._noise.append(power.clip(1e-12))
            self.channels.append(values)
            self.parts.append(parts)
            # A missing cell counts as 0, which shrinks every covariance.
            sizes.append(variances / np.isfinite(values[has]).mean() ** 2)
        self._widths = np.array([max(1, np.count_nonzero(p.scale.deviation)) for p in self.parts])
        for index, parts in enumerate(self.parts):
            turn = _unshared(scores[index], np.hstack(scores[:index] + scores[index + 1 :]))
            variances, axes = np.linalg.eigh(turn.T * sizes[index] @ turn)
            parts.axes, sizes[index] = parts.axes @ turn @ axes[:, ::-1], variances
        self.private_shares = np.array([own.sum() for own in sizes]) / self._widths

    def within_groups(self, values: np.ndarray) -> np.ndarray:
        """(rows, columns) less each group's mean, if the model removes the groups' offsets."""
        if not self.model.record.centres_groups or self.rows.groups is None:
            return values
        return values - means_by(values, codes(self.rows.groups), ~np.isnan(values))

    def _tables(self, values: Sequence[np.ndarray]) -> list[pd.DataFrame]:
        titles = component_names(self.components.shape[2])
        named = zip(values, self.rows.data.columns, strict=True)
        return [pd.DataFrame(own, names, titles) for own, names in named]

    def loadings(self) -> list[pd.DataFrame]:
        """For each view, the (channels, K) correlations of its channels with its components."""
        return self._tables([*map(column_correlations, self.channels, self.components)])

    @torch.no_grad()
    def weights(self) -> list[pd.DataFrame] | None:
        """For each view, the (channels, K) map from its standardised, linearized channels to its
        components. None if the model mixes channels."""
        model, found = self.model, []
        maps = [
            own.channel_weights(head) for own, head in zip(model.networks, model.heads, strict=True)
        ]
        if not model.linearizes or any(own is None for own in maps):
            return None
        denoises = [step.linearizer.sensors is not None for step in model.preparation.curves]
        for index, (own, parts) in enumerate(zip(maps, self.parts, strict=True)):
            own = (own @ model.unmixing["weights"])[:, : model.record.n_found].numpy()
            own = own * parts.scale.deviation[:, None]
            if denoises and denoises[index] and not model.record.n_selected:
                # Its head reads denoised channels, so the nearest linear filter stands in.
                own = _nearest_filter(self.channels[index], self.components[index])
            found.append(own)
        return self._tables(found)

    def _error_shares(self, weights: Sequence[pd.DataFrame] | None) -> np.ndarray:
        """(views, K) how much of a view's disagreement with the others is due to their noise."""
        noise = np.ones(self.members.shape)
        if weights is not None:
            noise = np.stack(
                [s @ w.to_numpy() ** 2 for s, w in zip(self._noise, weights, strict=True)]
            )
        rest = (noise * self.members).sum(axis=0) - noise * self.members
        theirs = rest / (self.members.sum(axis=0) - self.members).clip(1) ** 2
        own, theirs = (-np.log1p(-each.clip(1e-12, 0.9)) for each in (noise, theirs))
        return theirs / (theirs + own)

    @torch.no_grad()
    def variance_explained(
        self,
        folds: Sequence[Rows],
        held_out: np.ndarray,
        strata: np.ndarray,
        weights: Sequence[pd.DataFrame] | None,
    ) -> np.ndarray:
        """(views, K) the share of each view's variance that each component explains.

        That is the variance along the component's pattern, times the share of it that the other
        views explain on held-out rows, with Spearman's correction for their own noise.

        Args:
            folds: The held-out rows.
            held_out: (views, their rows, K) components from fits that never saw them.
            strata: (their rows,) codes of the groups within which correlations are taken.
        """
        held_out = _within(held_out, strata)
        shares, errors = np.zeros(self.members.shape), self._error_shares(weights)
        for index, parts in enumerate(self.parts):
            along, sizes = zip(*[self._along_patterns(parts, rows) for rows in folds], strict=True)
            own, others = np.vstack(along), _others(held_out, self.members, index)
            usable = np.isfinite(own + others + held_out[index]).all(axis=1)
            if usable.sum() < 3:
                shares[index] = np.nan
                continue
            own, others = (own[usable] - means_by(own[usable], strata[usable])), others[usable]
            confirmed = np.diag(column_correlations(own, _whitened(others))).clip(0) ** 2
            agreement = np.diag(column_correlations(held_out[index, usable], others)).clip(0.25)
            reliability = np.where(self.members[index], agreement ** (2 * errors[index]), 1)
            shares[index] = np.mean(sizes, axis=0) * (confirmed / reliability).clip(max=1)
        return shares / self._widths[:, None]

    def _along_patterns(self, parts: Parts, held: Rows) -> tuple[np.ndarray, np.ndarray]:
        """The held-out rows (rows, K) along patterns that are fitted without them, and the (K,)
        variance of all rows there."""
        values, shared = (
            self.within_groups(self.channels[parts.index]),
            _whitened(known_mean(self.components)),
        )
        has = ~np.isnan(values).all(axis=1)
        values, shared = values[has], shared[has]
        trains = ~np.isin(self.rows.index[has], held.index)
        patterns = regress(shared[trains], values[trains]).T
        patterns /= np.linalg.norm(patterns, axis=0).clip(1e-12)

        def along(channels: np.ndarray) -> np.ndarray:
            seen = ~np.isnan(channels) @ np.square(patterns)
            return zero_gaps(channels) @ patterns / np.where(seen > 0, seen, np.nan)

        found = [along(parts.channels(self.model, in_float64(block.views))) for block in held]
        return np.vstack(found), known_mean(np.square(along(values)))
