"""Estimates of differential entropy, in nats."""

from collections.abc import Callable
from functools import cache

import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.special import entr, ndtri
from sklearn.neighbors import NearestNeighbors

from nmca_lightning.isa.signals import ranks, subsample

_REACH, _BINS = 8.0, 512
_NEIGHBOURS, _JOINT_ROWS = 5, 2000
# In more dimensions than this, a tree is slower than comparing all rows.
_MAX_TREE_SIZE = 4


def marginal_entropies(signals: np.ndarray) -> np.ndarray:
    """(components,) entropies of unit-variance signals, from smoothed histograms."""
    count, n_rows = signals.shape
    width = 2 * _REACH / _BINS
    bins = (signals / width + _BINS / 2).clip(0, _BINS - 1).astype(np.intp)
    bins += _BINS * np.arange(count)[:, None]
    shares = np.bincount(bins.ravel(), minlength=count * _BINS).reshape(count, _BINS) / n_rows
    return entr(gaussian_filter1d(shares, 0.6 * n_rows**-0.2 / width)).sum(axis=1) + np.log(width)


def joint_entropy(signals: np.ndarray) -> Callable[[tuple[int, ...]], float]:
    """A function from some components to their joint entropy less their marginal entropies.

    The marginal entropies sum to the same under every grouping, so its sum over groups is
    equation 11 up to a constant. It is the nearest-neighbour estimate on normal scores, less that
    on shuffled scores, which has the same bias.
    """
    scores = ndtri(ranks(subsample(signals, _JOINT_ROWS)))
    shuffled = np.random.default_rng(0).permuted(scores, axis=1)

    def estimate(points: np.ndarray) -> float:
        method = "kd_tree" if len(points) <= _MAX_TREE_SIZE else "brute"
        neighbours = NearestNeighbors(n_neighbors=_NEIGHBOURS, algorithm=method).fit(points.T)
        distances = neighbours.kneighbors()[0][:, -1]
        return len(points) * float(np.log(distances).mean())

    independent = cache(lambda size: estimate(shuffled[:size]))
    return cache(lambda members: estimate(scores[list(members)]) - independent(len(members)))


def joint_entropy_noise(n_rows: int) -> float:
    """The least difference between values of ``joint_entropy`` that is not chance."""
    return 3 / np.sqrt(min(n_rows, _JOINT_ROWS))
