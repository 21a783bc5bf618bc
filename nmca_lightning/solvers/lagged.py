"""Ridge CCA of long lagged series, without their lagged matrix."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from nmca_lightning._data.lags import apart_from, without_lags
from nmca_lightning._data.rows import Rows, as_tensor
from nmca_lightning._numerics.lagged import LaggedMoments
from nmca_lightning._numerics.linalg import mean_pairwise
from nmca_lightning._numerics.moments import may_have_gaps, spans
from nmca_lightning.solvers.linear import RIDGES, LinearFit, RidgePath, best_ridges, tuning_rows

# Each maps a view's samples to its standardised channels, cell by cell.
Steps = Sequence[Callable[[Tensor], Tensor]]

# Samples that are prepared at a time, and the mean length of run below which little is saved.
_BLOCK_VALUES, _SHORTEST_RUN = 2**19, 32


def _runs(index: np.ndarray) -> list[np.ndarray]:
    return np.split(index, np.flatnonzero(np.diff(index) != 1) + 1) if len(index) else []


def _moments(steps: Steps, rows: Rows, index: np.ndarray) -> LaggedMoments | None:
    """Of the data's rows ``index``; None if one of them has a missing cell."""
    series, lags = without_lags(rows.data).views, rows.data.lags
    shapes = [(x.shape[1], len(own or [0])) for x, own in zip(series, lags, strict=True)]
    moments, size = LaggedMoments(shapes), max(256, _BLOCK_VALUES // sum(c for c, _ in shapes))
    for run in _runs(index):
        for part in np.array_split(run, -(-len(run) // size)):
            prepared = []
            for step, x, own in zip(steps, series, lags, strict=True):
                first, last = (own[0], own[-1]) if own else (0, 0)
                samples = as_tensor(x[np.arange(part[0] - last, part[-1] - first + 1)])
                prepared.append(step(samples[..., None] if own else samples).flatten(1))
            if any(map(may_have_gaps, prepared)):
                return None
            moments.add_run(prepared)
    return moments


def _suits(rows: Rows) -> bool:
    """Whether the rows are many, in long runs, and every view is a series at consecutive lags."""
    return (
        bool(rows.data.lags)
        and all(len(view.shape) == 2 for view in without_lags(rows.data).views)
        and all(own is None or own[-1] - own[0] < len(own) for own in rows.data.lags)
        and rows.count > max(tuning_rows(rows).count, rows.row_values)
        and rows.count > _SHORTEST_RUN * int(np.sum(np.diff(rows.index) != 1))
    )


def fit_lagged(
    steps: Steps, rows: Rows, n_components: int, ridges: Sequence[float] | None = None
) -> LinearFit | None:
    """As ``fit_linear``, with a fifth of the rows to choose the ridges. None if the rows need that
    function's general route."""
    if not _suits(rows):
        return None
    held = rows.index[rows.folds().numpy() == 0]
    train = apart_from(rows.data, np.setdiff1d(rows.index, held), held)
    between = np.setdiff1d(rows.index, np.r_[train, held])
    parts = []
    for index in (train, held, between):
        if (moments := _moments(steps, rows, index)) is None:
            return None
        parts.append(moments)
    path, tested = RidgePath(parts[0], n_components, rows.data.names), parts[1].covariance()
    where = spans(parts[0].widths)
    units = [float(v.sum()) / n for v, n in zip(path.variances, parts[0].widths, strict=True)]

    @cache
    def held_out(shares: tuple[float, ...]) -> Tensor:
        weights = torch.block_diag(*path.solve(np.multiply(shares, units).tolist()).weights)
        products = (weights.T @ tested @ weights).view(2 * [len(where), n_components])
        return mean_pairwise(products.diagonal(dim1=1, dim2=3).permute(2, 0, 1))

    def score(places: tuple[int, ...]) -> float:
        return float(held_out(tuple(RIDGES[place] for place in places)).mean())

    if ridges is None:
        ridges = [RIDGES[place] for place in best_ridges(score, len(where), len(held), False)]
    correlations = held_out(tuple(ridges))
    final = RidgePath(parts[0] + parts[1] + parts[2], n_components, rows.data.names)
    return LinearFit(final.solve(np.multiply(ridges, units).tolist()), tuple(ridges), correlations)
