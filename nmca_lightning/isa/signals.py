"""Small operations on (components, rows) signals and on partitions of their components."""

from collections.abc import Iterable, Sequence
from itertools import accumulate

import numpy as np
from scipy.sparse.csgraph import connected_components

Groups = list[list[int]]

# Detail finer than this share of the spread is hidden from ranks. Otherwise the order of tied
# values, as discrete sources have, would be set by the faintest leak from other components.
_DITHER = 0.12


def consecutive(sizes: Sequence[int]) -> Groups:
    return [
        list(range(end - size, end)) for size, end in zip(sizes, accumulate(sizes), strict=True)
    ]


def from_labels(labels: np.ndarray) -> Groups:
    return sorted(np.flatnonzero(labels == label).tolist() for label in np.unique(labels))


def to_labels(groups: Groups) -> np.ndarray:
    labels = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
    return labels[np.argsort(np.concatenate(groups))]


def join(groups: Groups, links: Iterable[Sequence[int]]) -> Groups:
    """The groups, with any merged that a link (a set of components) reaches across."""
    adjacent = np.eye(sum(map(len, groups)), dtype=bool)
    for members in (*groups, *links):
        adjacent[members[0], members] = True
    return from_labels(connected_components(adjacent, directed=False)[1])


def subsample(signals: np.ndarray, limit: int) -> np.ndarray:
    """At most ``limit`` rows, in order. They are irregular, so as not to alias a rhythm."""
    if signals.shape[1] <= limit:
        return signals
    rows = np.random.default_rng(0).choice(signals.shape[1], limit, replace=False)
    return signals.take(np.sort(rows), axis=1)


def dithered(signals: np.ndarray, deviation: float) -> np.ndarray:
    """The signals plus Gaussian noise that is the same at every call."""
    # A seed that no caller is likely to have drawn the data itself from.
    noise = np.random.default_rng(0x15A_D17E).normal(0, deviation, signals.shape)
    return np.add(noise, signals, out=noise)


def ranks(signals: np.ndarray) -> np.ndarray:
    """Each row's place in (0, 1) within each component."""
    # The mean magnitude, as heavy tails would inflate a deviation.
    signals = signals / np.abs(signals).mean(axis=1, keepdims=True)
    places = np.empty(signals.shape)
    levels = (np.arange(signals.shape[1]) + 0.5) / signals.shape[1]
    np.put_along_axis(places, np.argsort(dithered(signals, _DITHER), axis=1), levels, axis=1)
    return places
