"""Each view as the sum of what it shares, what it has alone, and the rest."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch

from nmca_lightning._data.rows import Rows, in_float64
from nmca_lightning._data.viewset import component_names
from nmca_lightning._inspection.loadings import linearized_arrays, principal_axes
from nmca_lightning._numerics.columns import (
    Arrays,
    column_correlations,
    known_mean,
    regress,
    scale_of,
    standardise,
    zero_gaps,
)
from nmca_lightning._numerics.groups import within_groups
from nmca_lightning._numerics.linalg import weighted_mean
from nmca_lightning._predictor.adjustment import view_terms
from nmca_lightning._predictor.predictor import Predictor

_MOST_PRIVATE = 10
# The nearest linear filter of a wide view lies within this many of its principal axes.
_FILTER_AXES = 256
# A private component has less of its variance than this in another view's, beyond chance.
_ELSEWHERE = 0.1


def standard_channels(parts: Arrays, index: int, model: Predictor, views: Any) -> np.ndarray:
    """(rows, channels) linearized and standardised, without the covariates; NaN where missing."""
    alone = [view if number == index else None for number, view in enumerate(views)]
    explained = view_terms(model.record, index, views).numpy() @ parts["slopes"]
    return standardise(linearized_arrays(model, alone)[index], parts) - explained


def private_components(
    parts: Arrays, index: int, model: Predictor, views: Any, components: torch.Tensor
) -> np.ndarray:
    """(rows, R) given the view's own components; NaN in rows that lack the view."""
    left = standard_channels(parts, index, model, views) - components.numpy() @ parts["patterns"]
    # A row keeps its scale however many of its channels are missing.
    seen = ~np.isnan(left) @ np.square(parts["axes"]) / np.square(parts["axes"]).sum(axis=0)
    return zero_gaps(left) @ parts["axes"] / np.where(seen > 0, seen, np.nan)


def _strong_axes(left: np.ndarray, rank: int) -> tuple[np.ndarray, np.ndarray]:
    """The (channels, R) principal axes of residuals that stand out from the noise, whitened,
    and (R,) the share of the residuals' variance in each, less that of the noise."""
    (n_rows, width), variances = left.shape, np.square(left).mean(axis=0)
    if min(rank, n_rows - 1) < 1 or variances.max() < 1e-6:
        return np.zeros((width, 0)), np.zeros(0)
    squares, axes = principal_axes(left, min(_MOST_PRIVATE, rank, n_rows - 1))
    found = squares / n_rows
    # Marchenko and Pastur's edge, were all channels as noisy as the noisiest, with a margin.
    edge = (variances.max() ** 0.5 + (variances.sum() / n_rows) ** 0.5) ** 2
    count = int(np.sum(found > 1.1 * edge))
    noise = (variances.sum() - found[:count].sum()) / max(1, rank - count)
    axes = axes[:, :count] / found[:count] ** 0.5
    return axes, (found[:count] - noise * (1 + width / n_rows)).clip(0) / variances.sum()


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
    axes = principal_axes(
        channels, _FILTER_AXES if min(channels.shape) <= _FILTER_AXES else _FILTER_AXES // 4
    )[1]
    return axes @ np.linalg.lstsq(channels @ axes, components)[0]


def _whitened(values: np.ndarray) -> np.ndarray:
    """The uncorrelated (rows, K) columns of unit variance that are nearest to centred ones."""
    left, strengths, right = np.linalg.svd(zero_gaps(standardise(values)), False)
    return left * (strengths > 1e-9) @ right * len(values) ** 0.5


def _others(components: np.ndarray, members: np.ndarray, index: int) -> np.ndarray:
    """(rows, K) the mean of the other views that share each component, or else of all others."""
    counted, values = np.delete(members, index, axis=0), np.delete(components, index, axis=0)
    mean = weighted_mean(torch.from_numpy(values), torch.from_numpy(counted | ~counted.any(axis=0)))
    return np.where(np.isnan(values).all(axis=0), np.nan, mean.numpy())


class Decomposition:
    """A fitted model beside a bounded sample of its training rows.

    Args:
        members: (views, K) which views share each component.

    Attributes:
        channels: Each view's, linearized and standardised, without the covariates.
        parts: For each view, those channels' ``mean`` and ``deviation``; the ``slopes`` (terms,
            channels) on covariates and depth; the ``patterns`` (K, channels) of its components;
            and the ``axes`` (channels, R) from what is left to its private components.
        components: (views, rows, K) each view's own, or the others' where it has no part in one.
        private_shares: (views,) the share of what is left that lies in those.
    """

    @torch.no_grad()
    def __init__(self, model: Predictor, rows: Rows, members: np.ndarray) -> None:
        self.model, self.members, self.rows = model, members, rows.quick()
        views = in_float64(self.rows.take().views)
        components, self._unexplained = torch.stack(model(views)).numpy(), np.ones(len(views))
        foreign = ~members & members.any(axis=0)
        self.components = np.stack(
            [
                np.where(foreign[v], _others(components, members, v), z)
                for v, z in enumerate(components)
            ]
        )
        self.channels, self.parts, self._noise, scores, sizes = [], [], [], [], []
        for index, values in enumerate(linearized_arrays(model, views)):
            parts, has = scale_of(values), ~np.isnan(values).all(axis=1)
            values, terms = (
                standardise(values, parts),
                view_terms(model.record, index, views).numpy(),
            )
            parts["slopes"] = regress(terms[has], values[has])
            values -= (explained := terms @ parts["slopes"])
            kept = known_mean(np.square(values)).sum()
            self._unexplained[index] = kept / max(
                1e-300, kept + np.square(explained).mean(axis=0).sum()
            )
            inputs = (components[index] * members[index])[has]
            parts["patterns"] = regress(inputs, values[has])
            left = zero_gaps(values[has] - inputs @ parts["patterns"])
            parts["axes"], shares = _strong_axes(left, left.shape[1] - members[index].sum())
            scores.append(np.zeros((len(has), len(shares))))
            scores[-1][has] = found = left @ parts["axes"]
            power = np.square(left).mean(axis=0) - np.square(found.T @ left / len(left)).sum(axis=0)
            self._noise.append(power.clip(1e-12))
            self.channels.append(values)
            self.parts.append(parts)
            # Gaps, read as 0, weaken an axis by the share of the cells that are known.
            sizes.append(shares / max(shares.sum(), np.mean(~np.isnan(values[has]))))
        for index, parts in enumerate(self.parts):
            turn = _unshared(scores[index], np.hstack(scores[:index] + scores[index + 1 :]))
            sizes[index], axes = np.linalg.eigh(turn.T * sizes[index] @ turn)
            parts["axes"] = parts["axes"] @ turn @ axes[:, ::-1]
        self.private_shares = np.array([shares.sum() for shares in sizes])

    def centred(self, values: np.ndarray) -> np.ndarray:
        """(rows, columns) less each group's mean, if the model removes the groups' offsets."""
        design = self.rows.design
        if design is None or design.strata is None:
            return values
        return within_groups(values, design.strata[self.rows.index])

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
            own = own * parts["deviation"][:, None]
            if denoises and denoises[index] and not model.record.n_selected:
                # Its head reads denoised channels, so the nearest linear filter stands in.
                own = _nearest_filter(self.channels[index], self.components[index])
            found.append(own)
        return self._tables(found)

    def _own_errors(self, weights: Sequence[pd.DataFrame] | None) -> np.ndarray:
        """(views, K) how much of a view's disagreement with the others is due to its own noise."""
        noise = np.ones(self.members.shape)
        if weights is not None:
            noise = np.stack(
                [s @ w.to_numpy() ** 2 for s, w in zip(self._noise, weights, strict=True)]
            )
        rest = (noise * self.members).sum(axis=0) - noise * self.members
        theirs = rest / (self.members.sum(axis=0) - self.members).clip(1) ** 2
        ours, theirs = (-np.log1p(-each.clip(1e-12, 0.9)) for each in (noise, theirs))
        return ours / (theirs + ours)

    @torch.no_grad()
    def held_out_shares(
        self,
        rows: Rows,
        components: np.ndarray,
        strata: np.ndarray,
        weights: Sequence[pd.DataFrame] | None,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """What each view shares, on rows that its (views, rows, K) ``components`` never saw.

        A component's share is the channels' R² on the view's own estimate of it, times that
        estimate's reliability. Each is a part over a whole, so the shares sum to 1 at most.

        Args:
            strata: (rows,) codes of the groups within which correlations are taken.

        Returns:
            (views, K) those shares; (views,) the private shares; and (views, K) each view's
            correlation with the others.
        """
        components = within_groups(components.swapaxes(0, 1), strata).swapaxes(0, 1)
        (shares, agreement), errors = np.zeros((2, *self.members.shape)), self._own_errors(weights)
        kept = slice(None, None, -(-rows.count // self.rows.count))
        views = in_float64(rows.at(rows.index[kept]).take().views)
        for index, parts in enumerate(self.parts):
            others = _others(components, self.members, index)
            agreement[index] = np.diag(column_correlations(components[index], others))
            values = within_groups(standard_channels(parts, index, self.model, views), strata[kept])
            has = ~np.isnan(values).all(axis=1)
            scores = _whitened(np.where(self.members[index], components[index], others)[kept][has])
            slopes = regress(scores, values[has])
            left = known_mean(np.square(values[has] - scores @ slopes)).sum()
            explained = np.square(slopes).sum(axis=1)
            # An estimate explains one row's worth of the rest by chance.
            shares[index] = (explained - left / max(1, has.sum())).clip(0) / max(
                1e-300, explained.sum() + left
            )
        shares *= np.where(self.members, agreement.clip(0) ** (2 * errors), 1)
        private = (1 - shares.sum(axis=1)) * self.private_shares
        return shares * self._unexplained[:, None], private * self._unexplained, agreement
