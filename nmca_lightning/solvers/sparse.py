"""Sparse CCA: each component reads only a few channels of each view."""

from collections.abc import Sequence
from itertools import combinations
from typing import Literal

import numpy as np
import torch
from scipy.stats import t as student
from torch import Tensor

from nmca_lightning._numerics.linalg import sort_rows
from nmca_lightning.errors import InputError
from nmca_lightning.solvers.linear import Directions

NSelected = int | Literal["auto"] | list[int | Literal["auto"]] | None

_FALSE_DISCOVERY_RATE = 0.05
_STARTS_PER_VIEW, _ROUNDS = 6, 8
# One channel is too noisy a target, so the first half of the rounds keep at least this many.
_FEWEST_AT_FIRST = 5


def checked_sizes(n_selected: NSelected, widths: Sequence[int]) -> list[int] | None:
    """How many channels each view keeps, with 0 for "auto"."""
    if n_selected is None:
        return None
    given = np.ravel(np.array(n_selected, object)).tolist() * (
        1 if np.ndim(n_selected) else len(widths)
    )
    if len(given) != len(widths) or not all(
        size == "auto" or (hasattr(size, "__index__") and size > 0) for size in given
    ):
        raise InputError(
            f"n_selected must be 'auto' or a positive whole number, for all {len(widths)} views or "
            f"for each, not {n_selected!r}"
        )
    return [
        0 if size == "auto" else min(int(size), w) for size, w in zip(given, widths, strict=True)
    ]


def _unit(columns: Tensor) -> Tensor:
    norms = columns.square().sum(dim=0).sqrt()
    return columns / torch.where(norms > 1e-9, norms, torch.inf)


def _starts(views: list[Tensor]) -> list[Tensor]:
    """Each view's (rows, starts) components. A start is one channel that correlates with many of
    the other views' channels, and is zero in those views."""
    scores = [view.new_zeros(view.shape[1]) for view in views]
    for a, b in combinations(range(len(views)), 2):
        other = views[b].float()
        for block, total in zip(views[a].split(1024, dim=1), scores[a].split(1024), strict=True):
            # Correlations within 2.5 standard errors of zero would only add noise.
            excess = (block.T.float() @ other).square_().sub_(2.5**2 / len(other)).relu_()
            total += excess.sum(dim=1)
            scores[b] += excess.sum(dim=0)
    best = [
        v[:, (-s).argsort(stable=True)[:_STARTS_PER_VIEW]]
        for v, s in zip(views, scores, strict=True)
    ]
    return [torch.cat([part * (part is kept) for part in best], dim=1) for kept in best]


def _discovery_limits(view: Tensor) -> Tensor:
    """(channels,) the correlation that Benjamini and Hochberg ask of each rank of channel."""
    n_rows, width = view.shape
    t = student.isf(_FALSE_DISCOVERY_RATE / 2 * np.arange(1, width + 1) / width, n_rows - 2)
    return view.new_tensor(t / np.sqrt(n_rows - 2 + t**2))


def _strongest(correlations: Tensor, limits: Tensor, fewest: int) -> Tensor:
    """(channels, starts) True for the ``fewest`` strongest, and for all that pass ``limits``."""
    sizes = correlations.abs()
    ranked, ranks = sort_rows(sizes.T).flip(1), torch.arange(len(sizes), device=sizes.device)
    last = ((ranked >= limits) * ranks).amax(dim=1, keepdim=True).clamp(fewest - 1, len(sizes) - 1)
    return (sizes >= ranked.gather(1, last).T) & (sizes > 0)


def _target(components: list[Tensor], index: int) -> Tensor:
    return _unit(torch.stack(components[:index] + components[index + 1 :]).sum(dim=0))


def _select(
    views: list[Tensor], sizes: Sequence[int], limits: list[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    """Each view's mask of channels and (rows, 1) component, by truncated power iteration.

    A component's length is its correlation with the others, so a view that takes no part fades.
    """
    components = _starts(views)
    for step in range(_ROUNDS):
        chosen: list[Tensor] = []
        gains = []
        for index, (view, size) in enumerate(zip(views, sizes, strict=True)):
            target = _target(components, index)
            correlations = view.T @ target
            fewest = size or (_FEWEST_AT_FIRST if 2 * step < _ROUNDS else 1)
            kept = _strongest(correlations, limits[index] + size, fewest)
            found = _unit(view @ (correlations * kept))
            found *= (found * target).sum(dim=0)
            components[index] = torch.where(target.any(dim=0), found, components[index])
            # Each channel's log likelihood ratio, less the price of having searched for it.
            ratios = -len(view) / 2 * (-correlations.square().clamp_max(0.99)).log1p()
            gain = ((ratios - np.log(view.shape[1])) * kept).sum(dim=0)
            gains.append(torch.where(kept.any(dim=0), gain, -torch.inf))
            chosen.append(kept)
    best = int(torch.stack(gains).sum(dim=0).argmax())
    return [kept[:, best] for kept in chosen], [z[:, best, None] for z in components]


def _ridge_regression(channels: Tensor, target: Tensor) -> Tensor:
    """(channels, 1) the weights for a (rows, 1) target with the least leave-one-out error."""
    left, sizes, right = torch.linalg.svd(channels, full_matrices=False)
    ridges = channels.shape[1] * torch.logspace(-5, 1, 7).to(sizes)
    gains, along = sizes[:, None] / (sizes[:, None] ** 2 + ridges), left.T @ target
    kept = sizes[:, None] * gains
    errors = (target - left @ (kept * along)) / (1 - left.square() @ kept)
    return right.T @ (gains * along)[:, errors.square().sum(dim=0).argmin(), None]


def fit_sparse(
    features: Sequence[Tensor], sizes: Sequence[Sequence[int]]
) -> tuple[Directions, Tensor]:
    """As many of the components as there is room for, and (views, K) each view's part in them.

    Channels are chosen by their correlation with the other views' component, once the earlier
    components are regressed out, and weighed by ridge regression on it.

    Args:
        sizes: (K, views) how many channels to keep. 0 leaves that to the false discovery rate.
    """
    means = [view.nanmean(dim=0) for view in features]
    centred = [(view - mean).nan_to_num() for view, mean in zip(features, means, strict=True)]
    scaled = [*map(_unit, centred)]
    rest, limits = [view.clone() for view in scaled], [*map(_discovery_limits, scaled)]
    weights = [view.new_zeros(view.shape[1], len(sizes)) for view in scaled]
    earlier, strengths = (
        [view[:, :0] for view in scaled],
        scaled[0].new_zeros(len(scaled), len(sizes)),
    )
    for k, counts in enumerate(sizes):
        chosen, components = _select([*map(_unit, rest)], counts, limits)
        if not all(kept.any() for kept in chosen):
            break
        for index in [*range(len(scaled))] * 2:
            kept, target = chosen[index], _target(components, index)
            found = _ridge_regression(scaled[index][:, kept], target)
            weights[index][kept, k] = found[:, 0] / centred[index][:, kept].norm(dim=0)
            component = scaled[index][:, kept] @ found
            component = _unit(component - earlier[index] @ (earlier[index].T @ component))
            strengths[index, k] = (component * target).sum()
            components[index] = component * strengths[index, k]
        for index, component in enumerate(map(_unit, components)):
            earlier[index] = torch.cat([earlier[index], component], dim=1)
            rest[index] -= component @ (component.T @ rest[index])
    count = earlier[0].shape[1]
    heads = Directions.centred([view[:, :count] for view in weights], means)
    return heads.standardised(features), strengths[:, :count]
