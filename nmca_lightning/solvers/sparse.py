"""Sparse CCA: each component reads only a few channels of each view."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any, Literal

import numpy as np
import torch
from scipy.stats import t as student
from sklearn.linear_model import RidgeCV
from torch import Tensor

from nmca_lightning._data.rows import Rows
from nmca_lightning._numerics.columns import Scale
from nmca_lightning.errors import CollapseError, InputError
from nmca_lightning.solvers.linear import Directions, Features, tuning_rows

NSelected = int | Literal["auto"] | list[int | Literal["auto"]] | None

_FALSE_DISCOVERY_RATE = 0.05
_STARTS_PER_VIEW, _ROUNDS = 6, 8
# One channel is too noisy a target, so the first half of the rounds keep at least this many.
_FEWEST_AT_FIRST = 5
_RIDGES = np.logspace(-5, 1, 7)


def checked_sizes(n_selected: Any, widths: Sequence[int]) -> list[int] | None:
    """How many channels each view keeps, with 0 for "auto"."""
    if n_selected is None:
        return None
    given: Any = [n_selected] * len(widths) if np.isscalar(n_selected) else list(n_selected)
    if len(given) != len(widths) or not all(
        own == "auto" or (hasattr(own, "__index__") and own > 0) for own in given
    ):
        raise InputError(
            f"n_selected must be 'auto' or a positive whole number, for all {len(widths)} views or "
            f"for each, not {n_selected!r}"
        )
    return [0 if own == "auto" else min(int(own), w) for own, w in zip(given, widths, strict=True)]


def _unit(columns: np.ndarray) -> np.ndarray:
    norms = np.sqrt(np.einsum("ij,ij->j", columns, columns))
    return columns / np.where(norms > 1e-9, norms, np.inf)


def _starts(views: list[np.ndarray]) -> list[np.ndarray]:
    """Each view's (rows, starts) components. A start is one channel that correlates with many of
    the other views' channels, and is zero in those views."""
    n_rows, scores = len(views[0]), [np.zeros(view.shape[1]) for view in views]
    for a, b in combinations(range(len(views)), 2):
        other = views[b].astype(np.float32)
        for first in range(0, views[a].shape[1], 1024):
            block = slice(first, first + 1024)
            squares = np.square(views[a][:, block].T.astype(np.float32) @ other)
            # Correlations within 2.5 standard errors of zero would only add noise.
            excess = (squares - 2.5**2 / n_rows).clip(0)
            scores[a][block] += excess.sum(axis=1)
            scores[b] += excess.sum(axis=0)
    best = [np.argsort(-own, kind="stable")[:_STARTS_PER_VIEW] for own in scores]
    owners = np.repeat(np.arange(len(views)), [len(own) for own in best])
    channels = np.hstack([view[:, own] for view, own in zip(views, best, strict=True)])
    return [channels * (owners == index) for index in range(len(views))]


def _discovery_limits(width: int, n_rows: int) -> np.ndarray:
    """(width, 1) the correlation that Benjamini and Hochberg ask of each rank of channel."""
    t = student.isf(_FALSE_DISCOVERY_RATE / 2 * np.arange(1, width + 1) / width, n_rows - 2)
    return (t / np.sqrt(n_rows - 2 + t**2))[:, None]


def _strongest(correlations: np.ndarray, limits: np.ndarray | None, fewest: int) -> np.ndarray:
    """(channels, starts) True for the ``fewest`` strongest, and for all that pass ``limits``."""
    sizes = np.abs(correlations)
    ranked, counts = -np.sort(-sizes, axis=0), np.full(sizes.shape[1], min(fewest, len(sizes)))
    if limits is not None:
        ranks = np.arange(1, len(sizes) + 1)[:, None]
        counts = np.maximum(counts, ((ranked >= limits) * ranks).max(axis=0))
    return (sizes >= ranked[counts - 1, np.arange(len(counts))]) & (sizes > 0)


def _target(components: list[np.ndarray], index: int) -> np.ndarray:
    return _unit(np.sum(components[:index] + components[index + 1 :], axis=0))


def _select(
    views: list[np.ndarray], sizes: Sequence[int], limits: list[np.ndarray]
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Each view's chosen channels and (rows, 1) component, by truncated power iteration.

    A component's length is its correlation with the others, so a view that takes no part fades.
    """
    components = _starts(views)
    for step in range(_ROUNDS):
        chosen: list[np.ndarray] = []
        gains = []
        for index, (view, size) in enumerate(zip(views, sizes, strict=True)):
            target = _target(components, index)
            correlations = view.T @ target
            fewest = size or (_FEWEST_AT_FIRST if 2 * step < _ROUNDS else 1)
            kept = _strongest(correlations, None if size else limits[index], fewest)
            own = _unit(view @ (correlations * kept))
            own *= (own * target).sum(axis=0)
            components[index] = np.where(target.any(axis=0), own, components[index])
            # Each channel's log likelihood ratio, less the price of having searched for it.
            ratios = -len(view) / 2 * np.log1p(-np.square(correlations).clip(max=0.99))
            gain = ((ratios - np.log(view.shape[1])) * kept).sum(axis=0)
            gains.append(np.where(kept.any(axis=0), gain, -np.inf))
            chosen.append(kept)
    best = np.sum(gains, axis=0).argmax()
    return [np.flatnonzero(own[:, best]) for own in chosen], [z[:, [best]] for z in components]


def sparse_weights(
    views: Sequence[np.ndarray], sizes: np.ndarray
) -> tuple[list[np.ndarray], np.ndarray]:
    """Each view's (channels, K) weights, and (views, K) how strongly it takes part.

    Channels are chosen by their correlation with the other views' component, once the earlier
    components are regressed out, and weighed by ridge regression on it.

    Args:
        sizes: (views, K) how many channels to keep. 0 leaves that to the false discovery rate.
    """
    scales = [Scale(view) for view in views]
    n_rows, strengths = len(views[0]), np.zeros(sizes.shape)
    scaled = [np.nan_to_num(s(v)) / n_rows**0.5 for s, v in zip(scales, views, strict=True)]
    rest, earlier = [own.copy() for own in scaled], [np.zeros((n_rows, 0)) for _ in views]
    weights = [np.zeros((view.shape[1], sizes.shape[1])) for view in views]
    limits = [_discovery_limits(view.shape[1], n_rows) for view in views]
    for k, own_sizes in enumerate(sizes.T):
        chosen, components = _select([*map(_unit, rest)], own_sizes, limits)
        if not all(map(len, chosen)):
            raise CollapseError(f"The views vary in too few directions for {k + 1} components")
        for index in [*range(len(views))] * 2:
            channels, target = scaled[index][:, chosen[index]], _target(components, index)[:, 0]
            ridge = RidgeCV(_RIDGES * len(chosen[index]), fit_intercept=False).fit(channels, target)
            own, basis = channels @ ridge.coef_, earlier[index]
            weights[index][chosen[index], k] = ridge.coef_ / np.linalg.norm(own)
            own = _unit((own - basis @ (basis.T @ own))[:, None])
            strengths[index, k] = own[:, 0] @ target
            components[index] = own * strengths[index, k]
        for index, own in enumerate(map(_unit, components)):
            earlier[index] = np.c_[earlier[index], own]
            rest[index] -= own @ (own.T @ rest[index])
    units = [np.where(scale.deviation > 0, scale.deviation, 1)[:, None] for scale in scales]
    return list(map(np.divide, weights, units)), strengths


def fit_sparse(
    features: Features, rows: Rows, n_components: int, sizes: Sequence[int]
) -> tuple[Directions, Tensor]:
    """``sparse_weights`` of the features of ``rows``, with one size for each view."""
    sample = features(tuning_rows(rows).take().views)
    weights, strengths = sparse_weights(
        [own.numpy() for own in sample], np.repeat(np.array(sizes)[:, None], n_components, axis=1)
    )
    heads = Directions.centred([*map(torch.from_numpy, weights)], [x.nanmean(0) for x in sample])
    return heads.standardised(sample), torch.from_numpy(strengths)
