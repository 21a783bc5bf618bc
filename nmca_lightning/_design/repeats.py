"""Rows that repeat, exactly or nearly, and so must stay on one side of a split."""

import numpy as np
import pandas as pd
from scipy.sparse.csgraph import connected_components
from sklearn.neighbors import NearestNeighbors

from nmca_lightning._numerics.budgets import FEW_ROWS
from nmca_lightning._numerics.groups import codes

# Equal rows must be this many times as common as independent channels would make them.
_EXCESS = 10
# In one view, a value that more of the rows hold is a class or a resting state, not one sample.
_COMMON_SHARE = 0.1
# A near copy lies within this share of the usual distance to the twentieth neighbour. With four
# signals or more, under one independent row in seven has such a neighbour.
_NEAR, _NEIGHBOURS, _FEWEST_SIGNALS, _BY_CHANCE = 0.25, 20, 4, 0.14


def _chance(values: np.ndarray) -> float:
    """That two of the (rows,) values are equal."""
    counts = np.bincount(codes(values))
    return float(counts @ (counts - 1.0)) / len(values) ** 2


def _apart(sets: np.ndarray, alone: np.ndarray, largest: float = _COMMON_SHARE) -> np.ndarray:
    """(rows,) codes, in which the rows ``alone``, and those of a very large set, have no mate."""
    alone = alone | (np.bincount(sets)[sets] > max(2, largest * len(sets)))
    return codes(np.where(alone, -1 - np.arange(len(sets)), sets))


def equal_rows(table: np.ndarray, largest: float = _COMMON_SHARE) -> np.ndarray | None:
    """(rows,) codes of the equal rows of a table; None if chance explains them."""
    hashes = pd.util.hash_pandas_object(pd.DataFrame(table), index=False).to_numpy()
    sets = _apart(codes(hashes), np.isnan(table).all(axis=1), largest)
    if not (found := _chance(sets)):
        return None
    return sets if found > _EXCESS * np.prod([*map(_chance, table[:FEW_ROWS].T)]) else None


def near_copies(signals: np.ndarray, is_whole: np.ndarray) -> np.ndarray | None:
    """(rows,) codes of rows that are far closer than neighbours usually are, as technical
    replicates are. None if there are hardly any.

    Args:
        is_whole: (rows,) False for those that lack a view, and would seem close for that reason.
    """
    points = signals[is_whole]
    if len(points) < 4 * _NEIGHBOURS or points.shape[1] < _FEWEST_SIGNALS:
        return None
    # A few rows tell whether the search among all of them is needed.
    probes = points[:: -(-len(points) // (FEW_ROWS // 8))]
    distances = (
        NearestNeighbors(algorithm="brute").fit(points).kneighbors(probes, _NEIGHBOURS + 1)[0]
    )
    reach = _NEAR * np.median(distances[:, -1])
    if np.mean(distances[:, 1] < reach) < _BY_CHANCE:
        return None
    graph = NearestNeighbors(n_neighbors=_NEIGHBOURS).fit(signals).kneighbors_graph(mode="distance")
    graph.data = graph.data < reach
    graph.eliminate_zeros()
    return _apart(connected_components(graph, directed=False)[1], ~is_whole)
