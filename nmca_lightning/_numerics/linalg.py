"""Small dense linear algebra shared by solvers, losses and metrics."""

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import torch
from sklearn.utils.extmath import randomized_svd
from torch import Tensor

from nmca_lightning._numerics.moments import spans

# Variances below this share of the largest are rounding error, such as an average reference leaves.
RANK_CUTOFF = 1e-12


def sort_rows(values: Tensor) -> tuple[Tensor, Tensor]:
    """Each row of a matrix in rising order, and where its values came from."""
    # NumPy's vectorised sort is several times as fast as torch's on a CPU.
    order = torch.from_numpy(values.numpy().argsort()) if values.is_cpu else values.argsort()
    return values.gather(1, order), order


def principal_axes(covariance: Tensor) -> tuple[Tensor, Tensor]:
    """Falling variances (rank,) and their axes (width, rank), without the null space."""
    variances, axes = torch.linalg.eigh(covariance)
    kept = variances > RANK_CUTOFF * variances[-1].clamp_min(0)
    return variances[kept].flip(0), axes[:, kept].flip(1)


def leading_axes(matrix: Tensor, count: int, n_iter: int = 2) -> tuple[Tensor, Tensor]:
    """The largest sums of squares (count,) of a (rows, width) matrix, and their axes (width,
    count), by a seeded randomized SVD."""
    _, strengths, axes = randomized_svd(matrix.numpy(), count, n_iter=n_iter, random_state=0)
    return torch.from_numpy(strengths).square(), torch.from_numpy(axes.T.copy())


def invert(matrices: Tensor) -> Tensor:
    """The inverses of (..., n, n) positive definite matrices."""
    if torch.compiler.is_exporting() or matrices.shape[-1] < 12:
        return torch.linalg.inv_ex(matrices).inverse
    whiteners = cholesky_whitener(matrices)
    return whiteners @ whiteners.mT


def solve(matrices: Tensor, vectors: Tensor) -> Tensor:
    """(rows, n) from (rows or 1, n, n) positive definite matrices and (rows, n) vectors."""
    # An exported graph has only the inverse.
    if torch.compiler.is_exporting() or len(matrices) == 1:
        return times(invert(matrices), vectors)
    return torch.cholesky_solve(vectors[..., None], torch.linalg.cholesky_ex(matrices).L)[..., 0]


def times(matrices: Tensor, vectors: Tensor) -> Tensor:
    """(..., m) from (..., m, n) matrices and (..., n) vectors."""
    return (vectors[..., None, :] @ matrices.mT)[..., 0, :]


def outer_rows(matrix: Tensor) -> Tensor:
    """(rows, width²) each row's outer product with itself."""
    return (matrix[:, :, None] * matrix[:, None]).flatten(1)


@cache
def _triangle(width: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The row and column of each cell of an upper triangle, and each cell's place in that list."""
    first, second = np.triu_indices(width)
    places = np.zeros((width, width), int)
    places[first, second] = places[second, first] = np.arange(len(first))
    return first, second, places.ravel()


def weighted_grams(matrix: Tensor, weights: Tensor) -> Tensor:
    """(n, width, width) ``matrix' diag(w) matrix`` for each column w of (rows, n) ``weights``."""
    width, columns = matrix.shape[1], matrix.T.contiguous()
    if torch.compiler.is_exporting():
        return (weights.T @ outer_rows(matrix)).unflatten(1, (width, width))
    if weights.shape[1] == 1:
        return (columns @ (weights * matrix))[None]
    # Each product is taken once, and not again for its mirror image.
    first, second, places = (torch.as_tensor(x, device=matrix.device) for x in _triangle(width))
    upper = weights.T @ columns.index_select(0, first).mul_(columns.index_select(0, second)).T
    return upper.gather(1, places.expand(len(upper), -1)).unflatten(1, (width, width))


def quadratic_forms(vectors: Tensor, matrices: Tensor) -> Tensor:
    """(m, n) v' M v for each of (m, width) ``vectors`` and (n, width, width) ``matrices``."""
    return outer_rows(vectors) @ matrices.flatten(1).T


def conjugate_gradients(
    product: Callable[[Tensor], Tensor], blocks: Tensor, target: Tensor
) -> Tensor:
    """Roughly solve ``product(x) = target`` for (channels, n) x, as a Newton step needs.

    Args:
        blocks: (channels, n, n) the matrix's diagonal blocks, which precondition it.
    """
    inverses = invert(blocks)
    solution, residual = torch.zeros_like(target), target
    direction = times(inverses, residual)
    size, gained = (residual * direction).sum(), 0.0
    for iteration in range(1, 200):
        image = product(direction)
        length = size / (direction * image).sum()
        if not length > 0:
            break
        solution, residual = solution + length * direction, residual - length * image
        gained += float(length * size)
        # Nash's rule: stop once an iteration adds little to the predicted gain.
        if iteration * length * size < 0.1 * gained:
            break
        preconditioned = times(inverses, residual)
        previous, size = size, (residual * preconditioned).sum()
        direction = preconditioned + size / previous * direction
    return solution


def cholesky_whitener(covariance: Tensor) -> Tensor:
    """Upper triangular W with W' C W = I. Its gradient is finite at repeated eigenvalues."""
    factor = torch.linalg.cholesky_ex(covariance).L
    identity = torch.eye(covariance.shape[-1], dtype=factor.dtype, device=factor.device)
    return torch.linalg.solve_triangular(factor.mT, identity, upper=True)


def whiten_views(covariance: Tensor, widths: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The covariance of views side by side once each is white, and the matrix that does it."""
    whitener = torch.block_diag(*[cholesky_whitener(covariance[s, s]) for s in spans(widths)])
    return whitener.T @ covariance @ whitener, whitener


def canonical_correlations(covariance: Tensor, width: int) -> Tensor:
    """Falling correlations between the first ``width`` columns and the rest.

    A direction that either side lacks has correlation 0.
    """
    deviations = covariance.diagonal().clamp_min(0).sqrt()
    scale = torch.where(deviations > 0, 1 / deviations, 0)
    covariance = covariance * scale * scale[:, None]
    sides = [principal_axes(covariance[s, s]) for s in (slice(width), slice(width, None))]
    first, second = (axes * variances.rsqrt() for variances, axes in sides)
    found = torch.linalg.svdvals(first.T @ covariance[:width, width:] @ second).clamp_max(1)
    return torch.nn.functional.pad(found, (0, min(width, len(covariance) - width) - len(found)))


def mean_pairwise(products: Tensor) -> Tensor:
    """(..., K) each component's correlation, averaged over pairs of views.

    Args:
        products: (..., K, views, views) covariances or sums of products.
    """
    n_views = products.shape[-1]
    norms = products.diagonal(dim1=-2, dim2=-1).clamp_min(0).sqrt()
    scale = norms[..., :, None] * norms[..., None, :]
    correlations = torch.where(scale > 0, products / scale, 0)
    return correlations.triu(1).sum(dim=(-2, -1)) / (n_views * (n_views - 1) / 2)


def component_correlations(components: Tensor) -> Tensor:
    """(K,) mean correlations of (views, rows, K) components, each pair on the rows it has."""
    values = components.double().permute(2, 0, 1)
    known = (~values.isnan()).double()
    values = (values - values.nanmean(dim=2, keepdim=True)).nan_to_num()
    # Entry (a, b) sums view a over the rows that view b has too.
    counts, sums = (known @ known.mT).clamp_min(1), values @ known.mT
    squares = (values.square() @ known.mT - sums.square() / counts).clamp_min(0)
    scale = (squares * squares.mT).sqrt()
    correlations = torch.where(scale > 0, (values @ values.mT - sums * sums.mT / counts) / scale, 0)
    return correlations.triu(1).sum(dim=(1, 2)) / math.comb(len(components), 2)
