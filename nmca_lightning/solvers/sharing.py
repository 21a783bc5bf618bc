"""Components of three or more views, each of which belongs to as few views as it can."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nmca_lightning._numerics.linalg import principal_axes
from nmca_lightning._numerics.moments import spans
from nmca_lightning.solvers.linear import Directions

# Components whose strengths differ by much more than this share are left unmixed.
_EQUAL_STRENGTH = 0.5
_SWEEPS = 6


def _diagonalise_jointly(matrices: Tensor) -> Tensor:
    """The rotation that makes (n, K, K) symmetric matrices most nearly diagonal (Cardoso and
    Souloumiac, 1996). Each round turns disjoint pairs of axes, and K rounds meet every pair."""
    identity = turn = torch.eye(size := matrices.shape[1]).to(matrices)
    axes, angles = torch.arange(size, device=matrices.device), []
    for total in range(_SWEEPS * size):
        mates, diagonals = (total - axes) % size, matrices.diagonal(dim1=1, dim2=2)
        gaps, crosses = diagonals - diagonals[:, mates], 2 * matrices[:, axes, mates]
        angle = torch.atan2(2 * (gaps * crosses).sum(0), (gaps**2 - crosses**2).sum(0)) / 4
        angle = torch.where(axes < mates, angle, -angle[mates]) * (axes != mates)
        givens = identity * angle.cos() + identity[mates] * angle.sin()
        matrices, turn = givens.T @ matrices @ givens, turn @ givens
        angles.append(float(angle.abs().max()))
        if total >= size and max(angles[-size:]) < 0.01:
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
    vectors = vectors @ _diagonalise_jointly(layouts)
    vectors = vectors[:, (coupling @ vectors * vectors).sum(dim=0).argsort(descending=True)]
    mixes = torch.stack([w @ vectors[span] for w, span in zip(whiteners, where, strict=True)])
    present = (~components[..., :1].isnan()).double().mean(dim=1)
    deviations = ((own @ mixes * mixes).sum(dim=1) / present).sqrt().clamp_min(1e-150)
    strengths = torch.stack([vectors[span].norm(dim=0) for span in where])
    return directions.mixed(mixes / deviations[:, None]), strengths
