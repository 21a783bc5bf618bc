"""Rows that repeat exactly, and so must stay on one side of a split."""

from functools import cached_property

import numpy as np
import pandas as pd

from nmca_lightning.data.rows import Rows
from nmca_lightning.data.splits import codes

_MOST_VALUES_COMPARED, _CHANCE_ROWS = 50_000_000, 2000
# Equal rows must be this many times as common as independent parts would make them.
_EXCESS = 10
# A value that more of the rows hold is a class, or a resting state, and not one sample.
_COMMON_SHARE = 0.1


def row_keys(values: np.ndarray) -> np.ndarray:
    """(rows,) a hash of each row's values, in which their places count."""
    odd = pd.util.hash_array(np.arange(values.shape[1])) | np.uint64(1)
    words = np.ascontiguousarray(np.where(np.isnan(values), np.inf, values + 0.0)).view(np.uint64)
    return pd.util.hash_array(((words ^ (words >> np.uint64(32))) * odd).sum(axis=1))


def _chance(values: np.ndarray) -> float:
    """That two of the (rows,) values are equal."""
    counts = np.bincount(codes(values))
    return float(counts @ (counts - 1.0)) / len(values) ** 2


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
        for number, keys in enumerate(self._keys):
            own = codes(keys)
            is_common = np.bincount(own)[own] > _COMMON_SHARE * len(own)
            own = codes(np.where(is_common, -1 - np.arange(len(own)), own))
            if chance := _chance(own):
                channels = self._rows.sample(_CHANCE_ROWS).take().views[number].flatten(1).numpy()
                found += [own] * bool(chance > _EXCESS * np.prod(list(map(_chance, channels.T))))
        return min(found, key=np.max, default=None)
