"""Rows that repeat, and so must stay on one side of a split."""

from functools import cached_property

import numpy as np
import pandas as pd
from scipy.sparse.csgraph import connected_components
from sklearn.neighbors import kneighbors_graph

from nmca_lightning._data.order import rank_signals
from nmca_lightning._data.rows import Rows
from nmca_lightning._data.splits import codes

_MOST_VALUES_COMPARED, _CHANCE_ROWS = 50_000_000, 2000
# Equal rows must be this many times as common as independent parts would make them.
_EXCESS = 10
# A value that more of the rows hold is a class, or a resting state, and not one sample.
_COMMON_SHARE = 0.1
# A near copy lies within this share of the usual distance to the twentieth neighbour. In four
# dimensions or more, under one independent row in ten has such a neighbour.
_NEAR, _NEIGHBOURS, _FEWEST_SIGNALS, _MOST_ROWS = 0.25, 20, 4, 10_000


def row_keys(values: np.ndarray) -> np.ndarray:
    """(rows,) a hash of each row's values, in which their places count."""
    odd = pd.util.hash_array(np.arange(values.shape[1])) | np.uint64(1)
    words = np.ascontiguousarray(np.where(np.isnan(values), np.inf, values + 0.0)).view(np.uint64)
    return pd.util.hash_array(((words ^ (words >> np.uint64(32))) * odd).sum(axis=1))


def _chance(values: np.ndarray) -> float:
    """That two of the (rows,) values are equal."""
    counts = np.bincount(codes(values))
    return float(counts @ (counts - 1.0)) / len(values) ** 2


def _without_common(sets: np.ndarray) -> np.ndarray:
    """(rows,) codes, in which each row of a very large set stands alone."""
    is_common = np.bincount(sets)[sets] > _COMMON_SHARE * len(sets)
    return codes(np.where(is_common, -1 - np.arange(len(sets)), sets))


def near_copies(rows: Rows) -> np.ndarray | None:
    """(rows,) codes of rows that are far closer in every view than neighbours usually are, as
    technical replicates are. None if there are hardly any."""
    most = min(_MOST_ROWS, _MOST_VALUES_COMPARED / rows.row_values)
    if not 4 * _NEIGHBOURS <= rows.count <= most:
        return None
    if (signals := np.hstack(rank_signals(rows))).shape[1] < _FEWEST_SIGNALS:
        return None
    graph = kneighbors_graph(signals, _NEIGHBOURS, mode="distance")
    reach = np.median(graph.data.reshape(rows.count, -1).max(axis=1))
    graph.data = graph.data < _NEAR * reach
    graph.eliminate_zeros()
    sets = _without_common(connected_components(graph, directed=False)[1])
    return sets if sets.max() < 0.93 * rows.count else None


class Repeats:
    """Each property is (rows,) codes under which equal rows are alike. It is None if there are no
    more of those than few distinct values would give by chance."""

    def __init__(self, rows: Rows) -> None:
        self._rows, self._keys = rows, np.zeros((0, rows.count), np.uint64)
        if 0 < rows.count * rows.row_values <= _MOST_VALUES_COMPARED:
            self._keys = np.hstack(
                [[row_keys(v.flatten(1).double().numpy()) for v in block.views] for block in rows]
            )

    @cached_property
    def copies(self) -> np.ndarray | None:
        """Rows that are equal in every view."""
        whole = codes(row_keys((self._keys.T >> np.uint64(12)).astype(float)))
        is_excess = _chance(whole) > _EXCESS * np.prod([_chance(own) for own in self._keys])
        return whole if is_excess else None

    @cached_property
    def samples(self) -> np.ndarray | None:
        """Rows that are equal in the view that repeats most, as a genotype is at each visit."""
        found = [] if self.copies is None else [self.copies]
        sample = self._rows.sample(_CHANCE_ROWS).take().views if len(self._keys) else []
        for view, keys in zip(sample, self._keys, strict=True):
            own = _without_common(codes(keys))
            if chance := _chance(own):
                channels = view.flatten(1).numpy()
                found += [own] * bool(chance > _EXCESS * np.prod(list(map(_chance, channels.T))))
        return min(found, key=np.max, default=None)
