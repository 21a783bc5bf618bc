"""Cautions about where a shared component may come from, other than the thing under study."""

from itertools import combinations

import numpy as np
import pandas as pd

from nmca_lightning._data.rows import Rows
from nmca_lightning._design.order import autocorrelations, course_of
from nmca_lightning._notices import some
from nmca_lightning._numerics.columns import column_correlations
from nmca_lightning._numerics.groups import codes, group_means
from nmca_lightning.evidence.matching import consensus

# Two channels whose ranks correlate above this are one variable, unless others come near: within
# so many times the gap to 1.
_SAME_VARIABLE, _NEAR = 0.98, 5
# The total of fewer channels is just one more mixture of them.
_FEWEST_COUNTED = 10
# A component is slow if the whole series holds fewer independent values than this.
_FEW_STRETCHES = 30


def _order(signal: np.ndarray, rows: Rows) -> str:
    assert rows.design is not None
    if rows.design.serial:
        memory = 2 * np.square(autocorrelations(signal)).sum() * (np.ptp(rows.index) / rows.count)
        if memory > min(np.ptp(rows.index) / _FEW_STRETCHES, rows.data.rate or np.inf):
            return (
                "is slow drift or one steady rhythm, which unrelated series can share by chance; "
                "if it is drift, high-pass filter the views"
            )
    if rows.design.order != "sorted":
        return ""
    units = codes(rows.design.units[rows.index])
    if (starts := course_of(group_means(signal, units))) is None:
        return ""
    if not len(starts):
        return (
            "follows the order of the rows, as sorted rows or a drift would; if it is drift, give "
            'the time as a covariate, and if not, state cv="independent"'
        )
    ids = rows.data.row_ids[rows.index[np.unique(units, return_index=True)[1][starts]]]
    return (
        f"steps at row{'s' * (len(ids) > 1)} {some(ids)}, as sorted classes or sessions would; "
        'give sessions as a covariate, or state cv="independent" for classes'
    )


def _channels(components: np.ndarray, views: list[np.ndarray], rows: Rows) -> str:
    """For one component's (views, rows) values."""
    if np.triu(column_correlations(components.T, components.T), 1).max() < _SAME_VARIABLE**2:
        return ""
    leaders = []
    for index, (values, view) in enumerate(zip(components, views, strict=True)):
        ranks = pd.DataFrame(np.c_[values, view]).rank().to_numpy()
        gaps = 1 - np.abs(column_correlations(ranks[:, :1], ranks[:, 1:])[0])
        best = int(gaps.argmin())
        if np.sum(gaps <= _NEAR * gaps[best]) == 1 and gaps[best] < 1 - _SAME_VARIABLE:
            name = (rows.data.columns[index] or range(len(gaps)))[best]
            leaders.append((f"{name!r} of {rows.data.names[index]}", ranks[:, best + 1, None]))
    for (first, a), (second, b) in combinations(leaders, 2):
        if abs(column_correlations(a, b).item()) > _SAME_VARIABLE:
            return f"rests on the channels {first} and {second}, which may be one variable twice"
    return ""


def log_totals(view: np.ndarray) -> np.ndarray | None:
    """(rows, 1) if the view is a table of counts."""
    known = view[~np.isnan(view)]
    if (
        view.shape[1] < _FEWEST_COUNTED
        or (known < 0).any()
        or (known % 1).any()
        or (known < 2).all()
    ):
        return None
    totals = np.log1p(np.nansum(view, axis=1, keepdims=True))
    return np.where(np.isnan(view).all(axis=1, keepdims=True), np.nan, totals)


def mark_origins(components: np.ndarray, rows: Rows) -> list[list[str]]:
    """The cautions for each of the (views, rows, K) components of rising ``rows``."""
    views, shared = (
        [view.flatten(1).numpy(force=True) for view in rows.take().views],
        consensus(components),
    )
    marks = [
        [_order(shared[:, k], rows), _channels(components[..., k], views, rows)]
        for k in range(shared.shape[1])
    ]
    depths = rows.data.depth or [False] * len(views)
    for name, view, is_removed in zip(rows.data.names, views, depths, strict=True):
        if not is_removed and (totals := log_totals(view)) is not None:
            for k in np.flatnonzero(column_correlations(totals, shared)[0] ** 2 > 1 / 2):
                marks[k].append(
                    f"follows the rows' totals in {name}; if that is depth of sequencing, set depth"
                )
    return marks
