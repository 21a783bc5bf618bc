"""The Amari index for blocks of unequal size."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from nmca_lightning.errors import InputError
from nmca_lightning.isa.signals import consecutive

Blocks = Sequence[int] | Sequence[Sequence[int]]


def _averager(blocks: Blocks, length: int) -> np.ndarray:
    """(M, length) weights that average over each block."""
    given: list = list(blocks)
    groups = consecutive(given) if all(np.ndim(block) == 0 for block in given) else given
    if sorted(i for group in groups for i in group) != list(range(length)) or not all(
        map(len, groups)
    ):
        raise InputError(f"The blocks {given} do not divide {length} components among them")
    return np.array([np.isin(np.arange(length), group) / len(group) for group in groups])


def amari_index(product: ArrayLike, sources: Blocks, found: Blocks | None = None) -> float:
    """0 when each found group holds one source and no other, and 1 when all are evenly mixed.

    With g the mean magnitude of each of the M × M blocks, it is
    [Σᵢ(Σⱼgᵢⱼ / maxⱼgᵢⱼ − 1) + Σⱼ(Σᵢgᵢⱼ / maxᵢgᵢⱼ − 1)] / (2M(M − 1)).

    Args:
        product: (D, D) unmixing × mixing.
        sources: The blocks of its columns: their sizes in order, or lists of column numbers.
        found: The blocks of its rows, such as ``ISA.groups_``. By default, as for the columns.
    """
    magnitudes = np.abs(np.asarray(product, dtype=float))
    if magnitudes.ndim != 2:
        raise InputError(f"Unmixing × mixing must be a matrix; got shape {magnitudes.shape}")
    rows = _averager(sources if found is None else found, magnitudes.shape[0])
    columns = _averager(sources, magnitudes.shape[1])
    count = len(columns)
    if len(rows) != count:
        raise InputError(f"The Amari index needs a group a source; got {len(rows)} for {count}")
    blocks = rows @ magnitudes @ columns.T
    excess = sum(np.sum(blocks.sum(axis) / blocks.max(axis) - 1) for axis in (0, 1))
    return float(excess / max(2 * count * (count - 1), 1))
