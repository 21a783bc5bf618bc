"""Tests of dependence between white components, on cosines of their ranks."""

from collections.abc import Iterator
from itertools import combinations
from math import comb

import numpy as np
from scipy.fft import irfft, next_fast_len, rfft
from scipy.special import chdtri, ndtr, ndtri

from nmca_lightning.isa.signals import ranks, subsample

# Few cosines have the power against smooth dependence, and more of them against fine patterns.
_ORDERS = (2, 4, 8)
_FALSE_ALARMS = 1e-3
# Mean squared contingencies: one too small to matter, and one that counts even in a slow signal.
_NEGLIGIBLE, _UNMISTAKABLE = 0.005, 0.3
# A pair with more than this is plainly dependent.
_PAIRED = 0.1
_MAX_LAG = 1000
_SCREEN_ROWS, _MAX_PRODUCTS, _SCREEN_DEVIATIONS = 2000, 20_000, 7.0


def _cosines(places: np.ndarray) -> np.ndarray:
    """(components, orders, rows) functions that are orthonormal for uniform ``places``."""
    frequencies = np.pi * np.arange(1, _ORDERS[-1] + 1, dtype=np.float32)[:, None]
    return np.cos(frequencies * places.astype(np.float32)[:, None]) * np.float32(np.sqrt(2))


def _redundancy(cosines: np.ndarray) -> np.ndarray:
    """(D, D) how many rows of a time series are worth one independent row."""
    slow = cosines[:, :2]
    n_rows = slow.shape[-1]
    length = next_fast_len(n_rows + _MAX_LAG)
    power = np.abs(rfft(slow, length)) ** 2
    echoes = irfft(power, length)[..., 1 : min(_MAX_LAG, n_rows // 4) + 1] / n_rows
    # Twice Bartlett's correction: a few rhythms carry the statistic, which fattens its tail.
    return 1 + 4 * np.einsum("ial,jbl->ijab", echoes, echoes).clip(0).max(axis=(2, 3))


def _contingencies(
    signals: np.ndarray, places: np.ndarray, cosines: np.ndarray, ignore_leaks: bool
) -> Iterator[tuple[np.ndarray, int]]:
    """(D, D) sums of squared correlations between functions of each pair, and their number."""
    count, n_rows = signals.shape
    # A shared amplitude, the usual dependence in real signals, shows best in the tails.
    amplitudes = np.abs(ndtri(places)) ** 1.5
    if ignore_leaks:
        centred = signals - signals.mean(axis=1, keepdims=True)
        amplitudes -= (
            centred * (np.vecdot(amplitudes, centred) / np.vecdot(centred, centred))[:, None]
        )
    yield np.atleast_2d(np.corrcoef(amplitudes)) ** 2, 1
    flat = cosines.reshape(-1, n_rows)
    moments = (flat @ flat.T / n_rows).reshape(count, -1, count, _ORDERS[-1]).swapaxes(1, 2)
    slopes = np.vecdot(cosines, signals[:, None].astype(np.float32))
    for order in _ORDERS:
        block = moments[..., :order, :order]
        if ignore_leaks:
            lines = slopes[:, :order] / np.linalg.norm(slopes[:, :order], axis=1, keepdims=True)
            curved = np.eye(order) - lines[:, :, None] * lines[:, None]
            block = curved[:, None] @ block @ curved
        yield np.square(block, dtype=float).sum(axis=(2, 3)), (order - ignore_leaks) ** 2


def pairwise(signals: np.ndarray, ignore_leaks: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """(D, D) mean squared contingency of each pair, and (D, D) whether it is beyond chance.

    Args:
        ignore_leaks: Leave out the terms that are linear in either component. To first order they
            are all that an error of unmixing adds.
    """
    count, n_rows = signals.shape
    places = ranks(signals)
    cosines = _cosines(places)
    redundancy = _redundancy(cosines)
    strength, significant = np.zeros((count, count)), np.zeros((count, count), dtype=bool)
    for total, freedom in _contingencies(signals, places, cosines, ignore_leaks):
        chance = chdtri(freedom, _FALSE_ALARMS / count**2) / n_rows
        bar = np.maximum(chance, np.minimum(chance * redundancy, _UNMISTAKABLE))
        excess = total - freedom / n_rows
        significant |= (total > bar) & (excess > _NEGLIGIBLE)
        strength = np.maximum(strength, excess)
    return strength, significant


def dependence_matrix(signals: np.ndarray) -> np.ndarray:
    """(D, D) Pearson's contingency coefficients: 0 for independent pairs, 1 on the diagonal."""
    strength = pairwise(signals)[0]
    matrix = np.sqrt(strength / (1 + strength))
    np.fill_diagonal(matrix, 1)
    return matrix


def _products(waves: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """All (sets, size) sets of components, and their waves' (sets × 2^size, rows) products."""
    sets = np.array(list(combinations(range(len(waves)), size)))
    products = waves[sets[:, 0]]
    for members in sets.T[1:]:
        products = products[:, None] * waves[members][:, :, None]
        products = products.reshape(len(sets), -1, waves.shape[-1])
    return sets, products.reshape(-1, waves.shape[-1])


def suspect_sets(signals: np.ndarray) -> Iterator[list[int]]:
    """Sets of three to five components that may depend on each other only as a whole.

    Independence makes the mean product of one wave from each member zero. One matrix product gives
    that mean for every set, where a joint entropy for each would take minutes.
    """
    signals = subsample(signals, _SCREEN_ROWS)
    phases = (2 * np.pi * ranks(signals)).astype(np.float32)
    waves = np.stack([np.cos(phases), np.sin(phases)], axis=1) * np.float32(np.sqrt(2))
    # Two dependent pairs also have a non-zero product, so larger sets leave such pairs out.
    unpaired = np.flatnonzero((pairwise(signals)[0] > _PAIRED).sum(axis=1) <= 1)
    for size, pool in ((3, np.arange(len(signals))), (4, unpaired), (5, unpaired)):
        half = (size + 1) // 2
        if len(pool) < size or comb(len(pool), half) * 2**half > _MAX_PRODUCTS:
            continue
        (heads, left), (tails, right) = (_products(waves[pool], n) for n in (size - half, half))
        deviations = np.abs(left @ right.T) / signals.shape[1] ** 0.5
        rows, columns = np.nonzero(deviations > _SCREEN_DEVIATIONS)
        sets = np.hstack([heads[rows >> (size - half)], tails[columns >> half]])
        yield from pool[np.unique(sets[(np.diff(sets) > 0).all(axis=1)], axis=0)].tolist()


def looks_gaussian(signals: np.ndarray) -> np.ndarray:
    """(D,) whether each white component passes Neyman's smooth test of normality."""
    count, n_rows = signals.shape
    statistic = n_rows * np.square(_cosines(ndtr(signals)).mean(axis=2)).sum(axis=1)
    # ICA has searched all directions for the least Gaussian, which adds degrees of freedom.
    return statistic < chdtri(_ORDERS[-1] + count, _FALSE_ALARMS / count)
