"""Few enough coordinates for the ridge CCA of wide views.

Where a view is some strong directions plus a bulk of noise, its ridge weights lie in the span of
those directions and of its covariances with the other views.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from nmca_lightning._numerics.budgets import FEW_ROWS
from nmca_lightning._numerics.linalg import leading_axes, leading_eigenvectors, principal_axes
from nmca_lightning._numerics.moments import without_gaps

RANK = 128
# Rows or channels up to which a view is solved for in full.
FULL_RANK = 5 * RANK
# A view is cut if its last strong direction lies this near the Marchenko-Pastur edge of the rest:
# noise reaches 0.8 of it, and a mixture of many sources passes 1. If the rest is a slight share of
# the variance it may be what a distortion adds, which reaches 1.3.
_FLAT, _NEARLY_FLAT, _SLIGHT_REST = 0.85, 1.5, 0.1


def in_bases(views: Sequence[Tensor], bases: Sequence[Tensor | None]) -> list[Tensor]:
    pairs = zip(views, bases, strict=True)
    return [v if basis is None else (v.to(basis) @ basis).double() for v, basis in pairs]


def row_space(view: Tensor) -> Tensor | None:
    """(width, rank) an orthonormal basis of the rows, if it is smaller than the view is wide."""
    if view.shape[1] <= len(view):
        return None
    filled = without_gaps(view)
    variances, axes = principal_axes(filled @ filled.T)
    return filled.T @ (axes * variances.rsqrt())


def strong_axes(view: Tensor, n_components: int, is_rough: bool) -> Tensor | None:
    """(width, rank) the leading principal axes of a large view; None if it is to be kept whole.

    CCA can find a component among faint directions, so those go only if they look like noise, or
    if the whole problem would take minutes.

    Args:
        is_rough: Cut it whatever they look like, as in a trial.
    """
    (n_rows, width), rank = view.shape, max(RANK, 2 * n_components)
    if min(n_rows, width) <= max(FULL_RANK, 2 * rank):
        return None
    filled = without_gaps(view)
    squares, axes = leading_axes(filled.float(), rank, n_iter=1)
    total = filled.norm().square()
    rest = total - squares.sum()
    # Marchenko and Pastur's edge. The floor is the rounding error of single precision.
    edge = rest * (n_rows**0.5 + width**0.5) ** 2 / (n_rows * (width - rank)) + 1e-6 * squares[0]
    is_flat = squares[-1] < edge * (_NEARLY_FLAT if rest < _SLIGHT_REST * total else _FLAT)
    return axes if is_flat or is_rough or min(n_rows, width) >= FEW_ROWS else None


def with_partners(
    axes: Sequence[Tensor | None], sample: Sequence[Tensor], blocks: Iterable[Sequence[Tensor]]
) -> list[Tensor | None]:
    """Orthonormal bases for the views that have ``axes``, from one pass over ``blocks`` of rows.

    Each spans a view's covariances with its own leading scores and with the other views'. Single
    precision is enough, as it rounds far below the noise that is left out.
    """
    if all(strong is None for strong in axes):
        return list(axes)
    leading = list(axes)
    for index, view in enumerate(sample):
        if leading[index] is None and view.shape[1] > RANK:
            leading[index] = leading_axes(without_gaps(view).float(), min(RANK, len(view)))[1]
    sizes = [(v if own is None else own).shape[1] for v, own in zip(sample, leading, strict=True)]
    products = {
        n: own.new_zeros(len(own), sum(sizes)) for n, own in enumerate(axes) if own is not None
    }
    for block in blocks:
        views = [without_gaps(view.float()) for view in block]
        scores = [v if own is None else v @ own for v, own in zip(views, leading, strict=True)]
        joined = torch.cat(scores, dim=1)
        for index, total in products.items():
            total.addmm_(views[index].T, joined)
    bases: list[Tensor | None] = [None] * len(axes)
    for index, total in products.items():
        parts = list(total.split(sizes, dim=1))
        own, others = parts.pop(index), torch.cat(parts, dim=1)
        if others.shape[1] > own.shape[1]:
            others = leading_axes(others.T, own.shape[1])[1]
        bases[index] = torch.linalg.qr(torch.cat([own, others], dim=1).double()).Q.float()
    return bases


def principal_directions(view: Tensor, count: int) -> Tensor:
    """(width, count) a view's directions of most variance, or as many as it has."""
    centred = without_gaps(view - view.nanmean(dim=0))
    return leading_eigenvectors(centred.T, count, squared=True)
