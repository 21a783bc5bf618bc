"""Components of three or more views, each of which belongs to as few views as it can."""

import math
from collections.abc import Sequence
from itertools import combinations

import numpy as np
import torch
from torch import Tensor

from nmca_lightning._numerics.linalg import principal_axes
from nmca_lightning._numerics.moments import spans
from nmca_lightning.solvers.linear import Directions

# Components whose strengths differ by much more than this share are left unmixed.
_EQUAL_STRENGTH = 0.5
_SWEEPS = 6


def _diagonalise_jointly(matrices: np.ndarray) -> np.ndarray:
    """The rotation that makes (n, K, K) symmetric matrices most nearly diagonal (Cardoso and
    Souloumiac, 1996)."""
    turn = np.eye(matrices.shape[1])
    for _ in range(_SWEEPS):
        largest = 0.0
        for a, b in combinations(range(len(turn)), 2):
            gap, cross = matrices[:, a, a] - matrices[:, b, b], 2 * matrices[:, a, b]
            angle = math.atan2(2 * gap @ cross, gap @ gap - cross @ cross) / 4
            if abs(angle) > 1e-3:
                cos, sin, pair = math.cos(angle), math.sin(angle), [a, b]
                givens = np.array([[cos, -sin], [sin, cos]])
                matrices[:, :, pair] = matrices[:, :, pair] @ givens
                matrices[:, pair] = givens.T @ matrices[:, pair]
                turn[:, pair] = turn[:, pair] @ givens
            largest = max(largest, abs(angle))
        if largest < 0.01:
            break
    return turn


def separate(
    directions: Directions, components: Tensor, ridges: Sequence[float]
) -> tuple[Directions, Tensor]:
    """Solve generalised CCA again within each view's components, and rotate the result.

    Its eigenvectors are mixed wherever their strengths are about equal. Sources that belong to
    different views are told apart by how each view's block of them is laid out.

    Args:
        components: (views, rows, K) what ``directions`` make of the training rows.
        ridges: Each view's penalty on its squared weights.

    Returns:
        Directions of unit variance, and (views, K) how strongly each view takes part in each.
    """
    _, n_rows, count = components.shape
    centred = (components - components.nanmean(dim=1, keepdim=True)).nan_to_num()
    own = centred.mT @ centred / n_rows
    whiteners = []
    for covariance, weights, ridge in zip(own, directions.weights, ridges, strict=True):
        variances, axes = principal_axes(covariance + ridge * weights.T @ weights)
        whiteners.append(axes * variances.rsqrt())
    white = torch.cat([view @ w for view, w in zip(centred, whiteners, strict=True)], dim=1)
    coupling, where = white.T @ white / n_rows, spans([w.shape[1] for w in whiteners])
    for span in where:
        coupling[span, span] = 0
    values, vectors = (x[..., -count:] for x in torch.linalg.eigh(coupling))
    strengths = values.clamp_min(1e-6).log().diag() / _EQUAL_STRENGTH
    layouts = torch.stack([strengths, *(vectors[s].T @ vectors[s] for s in where)])
    vectors = vectors @ torch.from_numpy(_diagonalise_jointly(layouts.numpy()))
    vectors = vectors[:, (coupling @ vectors * vectors).sum(dim=0).argsort(descending=True)]
    mixes = torch.stack([w @ vectors[span] for w, span in zip(whiteners, where, strict=True)])
    present = (~components[..., :1].isnan()).double().mean(dim=1)
    deviations = ((own @ mixes * mixes).sum(dim=1) / present).sqrt().clamp_min(1e-150)
    mixes = mixes / deviations[:, None]
    mixed = [
        [part @ mix for part, mix in zip(parts, mixes, strict=True)]
        for parts in vars(directions).values()
    ]
    return Directions(*mixed), torch.stack([vectors[span].norm(dim=0) for span in where])
