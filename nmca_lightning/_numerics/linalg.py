"""Small dense linear algebra shared by solvers, losses and metrics."""

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from nmca_lightning._numerics.moments import spans

# Variances below this share of the largest are rounding error, such as an average reference leaves.
RANK_CUTOFF = 1e-12
# Up to this size a whole eigendecomposition is as quick as a Krylov space of half the size.
_WHOLE_EIGENPROBLEM = 480
# From this many small systems on, vector operations beat a call of LAPACK for each.
_VECTOR = 64


def sort_rows(values: Tensor) -> Tensor:
    """Each row in rising order, with NaN last."""
    # NumPy sorts the same memory on one thread, and several times as fast as torch does.
    return torch.from_numpy(np.sort(values.numpy())) if values.is_cpu else values.sort().values


def mid_ranks(values: Tensor, rising: Tensor | None = None) -> Tensor:
    """(..., n) for each value, the share of the known ones below it, with half of its equals.

    Args:
        rising: The values sorted, if that has been done.
    """
    rising = (sort_rows(values) if rising is None else rising).nan_to_num(torch.inf).contiguous()
    ends = [torch.searchsorted(rising, values.contiguous(), right=side) for side in (False, True)]
    shares = (ends[0] + ends[1]).to(values) / (2 * (~values.isnan()).sum(dim=-1, keepdim=True))
    return shares.masked_fill_(values.isnan(), torch.nan)


def seeded_normal(like: Tensor, *shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu").to(like)


def principal_axes(covariance: Tensor) -> tuple[Tensor, Tensor]:
    """Falling variances (rank,) and their axes (width, rank), without the null space."""
    variances, axes = torch.linalg.eigh(covariance)
    kept = variances > RANK_CUTOFF * variances[-1].clamp_min(0)
    return variances[kept].flip(0), axes[:, kept].flip(1)


def leading_axes(matrix: Tensor, count: int, n_iter: int = 2) -> tuple[Tensor, Tensor]:
    """The largest sums of squares (count,) of a (rows, width) matrix, and their axes (width,
    count), by a randomized SVD. It mixes rows, so the order of the columns changes nothing."""
    axes = torch.linalg.qr(matrix.T @ seeded_normal(matrix, len(matrix), count + 10)).Q
    for _ in range(n_iter):
        axes = torch.linalg.qr(matrix.T @ torch.linalg.qr(matrix @ axes).Q).Q
    _, strengths, turn = torch.linalg.svd(matrix @ axes, full_matrices=False)
    return strengths[:count].square(), axes @ turn[:count].T


def leading_eigenvectors(matrices: Tensor, count: int, squared: bool = False) -> Tensor:
    """(..., size, count) of symmetric matrices or, if ``squared``, of each times its transpose."""
    size, width = matrices.shape[-2], count + 8
    if size <= max(_WHOLE_EIGENPROBLEM, 12 * width):
        whole = matrices @ matrices.mT if squared else matrices
        return torch.linalg.eigh(whole)[1].flip(-1)[..., :count]
    # Block Lanczos. The second pass restores the orthogonality that rounding loses.
    basis, images = matrices[..., :0], [seeded_normal(matrices, size, width)]
    # Single precision only compares settings, for which half the steps are enough.
    span = _WHOLE_EIGENPROBLEM // (4 if matrices.dtype == torch.float32 else 2)
    for _ in range(max(6, span // width)):
        block = images[-1]
        for _ in range(2):
            block = torch.linalg.qr(block - basis @ (basis.mT @ block)).Q
        basis = torch.cat([basis, block], dim=-1)
        images.append(matrices @ (matrices.mT @ block if squared else block))
    turn = torch.linalg.eigh(basis.mT @ torch.cat(images[1:], dim=-1))[1]
    return basis @ turn.flip(-1)[..., :count]


def weighted_mean(components: Tensor, weights: Tensor | None = None) -> Tensor:
    """(rows, K) of (views, rows, K) components, over the views that each row has.

    Args:
        weights: (views, K), 0 for a view that has no part in a component. Where no view counts,
            the mean is 0.
    """
    known = (~components.isnan()).to(components) * (1 if weights is None else weights[:, None])
    return (known * components.nan_to_num()).sum(dim=0) / known.sum(dim=0).clamp_min(1e-300)


def _eliminate(matrices: Tensor, sides: Tensor) -> Tensor:
    """Solve (count, n, n) positive definite matrices for (count, n, m) right-hand sides.

    LAPACK would take the matrices one by one. Here each step of a Gauss-Jordan elimination is one
    vector operation on all of them.
    """
    size = matrices.shape[-1]
    system = torch.cat([matrices.movedim(0, -1), sides.movedim(0, -1)], dim=1).contiguous()
    for index in range(size):
        rest = system[:, index + 1 :]
        row = rest[index] / system[index, index]
        rest.addcmul_(system[:, index, None], row, value=-1)
        rest[index] = row
    return system[:, size:].movedim(-1, 0)


def _are_many(matrices: Tensor) -> bool:
    """An exported graph has an inverse of its own, and autograd cannot follow steps in place."""
    is_plain = not (torch.compiler.is_exporting() or matrices.requires_grad)
    return is_plain and matrices[..., 0, 0].numel() >= _VECTOR


def invert(matrices: Tensor) -> Tensor:
    """The inverses of (..., n, n) positive definite matrices."""
    if not _are_many(matrices):
        return torch.linalg.inv_ex(matrices).inverse
    flat, size = matrices.flatten(0, -3), matrices.shape[-1]
    identity = torch.eye(size, dtype=flat.dtype, device=flat.device).expand_as(flat)
    return _eliminate(flat, identity).unflatten(0, matrices.shape[:-2])


def solve(matrices: Tensor, vectors: Tensor) -> Tensor:
    """(rows, n) from (rows or 1, n, n) positive definite matrices and (rows, n) vectors."""
    if _are_many(matrices):
        return _eliminate(matrices, vectors[..., None])[..., 0]
    return times(invert(matrices), vectors)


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
    upper = columns.index_select(0, first).mul_(columns.index_select(0, second)) @ weights
    return upper.index_select(0, places).unflatten(0, (width, width)).movedim(-1, 0)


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
