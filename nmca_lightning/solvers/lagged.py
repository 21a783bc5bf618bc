"""Ridge CCA of long lagged series, without their lagged matrix."""

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from nmca_lightning._data.lags import without_lags
from nmca_lightning._data.rows import Rows, as_tensor
from nmca_lightning._numerics.lagged import LaggedMoments
from nmca_lightning._numerics.moments import may_have_gaps
from nmca_lightning.solvers.linear import LinearFit, RidgeChoice, RidgePath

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
        and rows.count > max(rows.ample().count, rows.row_values)
        and rows.count > _SHORTEST_RUN * int(np.sum(np.diff(rows.index) != 1))
    )


def fit_lagged(
    steps: Steps, rows: Rows, count: int, ridges: Sequence[float] | None
) -> LinearFit | None:
    """As ``fit_linear``, with one fold to choose the ridges. None if the rows need that function's
    general route."""
    if not _suits(rows):
        return None
    is_held = rows.folds().numpy(force=True) == 0
    parts = [
        part for held in (is_held, ~is_held) if (part := _moments(steps, rows, rows.index[held]))
    ]
    if len(parts) < 2:
        return None
    # The channels are standardised, so shares of their variance need no scaling.
    choice, path = RidgeChoice(parts, 1, count, ridges), RidgePath(parts[0] + parts[1])
    directions = path.require(count, rows.data.names).solve(choice.ridges, count)
    return LinearFit(directions, choice.ridges, choice.held_out, choice.held_out[:0])
