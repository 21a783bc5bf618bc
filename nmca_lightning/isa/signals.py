"""Small operations on (components, rows) signals and on partitions of their components."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

Groups = list[list[int]]

# Detail finer than this share of a deviation is hidden from ranks. Otherwise the order of tied
# values, as discrete sources have, would be set by the faintest leak from other components.
_DITHER = 0.2
# Groups are settled on this many rows.
SEARCH_ROWS = 20_000


def consecutive(sizes: Sequence[int]) -> Groups:
    return [list(range(*ends)) for ends in pairwise(accumulate(sizes, initial=0))]


def from_labels(labels: np.ndarray) -> Groups:
    return sorted(np.flatnonzero(labels == label).tolist() for label in np.unique(labels))


def to_labels(groups: Groups) -> np.ndarray:
    labels = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
    return labels[np.argsort(np.concatenate(groups))]


def join(groups: Groups, members: np.ndarray) -> Groups:
    """The groups, with those merged that hold any of ``members``."""
    labels = to_labels(groups)
    return from_labels(np.where(np.isin(labels, labels[members]), -1, labels))


def subsample(signals: np.ndarray, limit: int) -> np.ndarray:
    """At most ``limit`` rows, in order. They are irregular, so as not to alias a rhythm."""
    if signals.shape[1] <= limit:
        return signals
    rows = np.random.default_rng(0).choice(signals.shape[1], limit, replace=False)
    return signals.take(np.sort(rows), axis=1)


def dithered(signals: np.ndarray, deviation: float = _DITHER) -> np.ndarray:
    """The signals plus Gaussian noise that is the same at every call."""
    # A seed that no caller is likely to have drawn the data itself from.
    noise = np.random.default_rng(0x15A_D17E).normal(0, deviation, signals.shape)
    return np.add(noise, signals, out=noise)


def ranks(signals: np.ndarray) -> np.ndarray:
    """Each row's place in (0, 1) within each component."""
    places = np.empty(signals.shape)
    levels = (np.arange(signals.shape[1]) + 0.5) / signals.shape[1]
    np.put_along_axis(places, np.argsort(dithered(signals), axis=1), levels, axis=1)
    return places
