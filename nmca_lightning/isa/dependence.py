"""Tests of dependence and normality of white components, on cosines of their ranks."""

from collections.abc import Iterator
from itertools import combinations

import numpy as np
from scipy.fft import irfft, next_fast_len, rfft
from scipy.special import chdtri, ndtr, ndtri

from nmca_lightning.isa.signals import Groups, dithered, join, ranks, subsample, to_labels

# Few cosines have the power against smooth dependence, and more of them against fine patterns.
_ORDERS = (2, 4, 8)
_FALSE_ALARMS = 1e-3
# Mean squared contingencies: too small to matter, plain, and enough even in a slow signal.
_NEGLIGIBLE, PLAIN, _UNMISTAKABLE = 0.005, 0.1, 0.2
# More rows than _TEST_ROWS would reveal only dependence that is too small to matter.
_MAX_LAG, _BATCHES, _SCREEN_ROWS, _TEST_ROWS = 1000, 20, 1000, 6000
# For each size of set, the most components among which it is sought.
_POOLS = {3: 300, 4: 100, 5: 30}
# The size of a mean product that matters, and its distance from zero in standard errors.
_LEAST_PRODUCT, _DEVIATIONS = 0.17, 6.0


def _cosines(places: np.ndarray) -> np.ndarray:
    """(components, orders, rows) functions that are orthonormal for uniform ``places``."""
    phases = np.arange(1, _ORDERS[-1] + 1, dtype="f")[:, None] * np.pi * places.astype("f")[:, None]
    return np.multiply(np.cos(phases, out=phases), 2**0.5, out=phases)


def _autocorrelations(values: np.ndarray) -> np.ndarray:
    """(..., lags) from lag 1, of (..., rows) values with zero mean and unit variance."""
    n_rows = values.shape[-1]
    length = next_fast_len(n_rows + _MAX_LAG, real=True)
    power = np.abs(rfft(values, length)) ** 2
    return irfft(power, length)[..., 1 : min(_MAX_LAG, n_rows // 4) + 1] / n_rows


def _contingencies(
    signals: np.ndarray, places: np.ndarray, cosines: np.ndarray
) -> Iterator[tuple[np.ndarray, int]]:
    """(D, D) sums of squared correlations between functions of each pair, and their number.

    To first order, leftover mixing and correlated noise add only products of E[f(y) y] and
    E[f′(y)] to the moments of the functions f. Those terms are projected out.
    """
    count, n_rows = signals.shape
    centred = signals - signals.mean(axis=1, keepdims=True)
    # A shared amplitude, the usual dependence in real signals, shows best in the tails.
    by_rank = np.abs(ndtri((np.arange(n_rows) + 0.5) / n_rows)) ** 1.5
    amplitudes = by_rank[(places * n_rows).astype(np.intp)]
    amplitudes -= centred * (np.vecdot(amplitudes, centred) / np.vecdot(centred, centred))[:, None]
    yield np.atleast_2d(np.corrcoef(amplitudes)) ** 2, 1
    flat = cosines.reshape(-1, n_rows)
    moments = (flat @ flat.T / n_rows).reshape(count, -1, count, _ORDERS[-1]).swapaxes(1, 2)
    levels = (np.arange(min(n_rows, 200)) + 0.5) / min(n_rows, 200)
    quantiles = np.sort(dithered(signals))[:, (levels * n_rows).astype(np.intp)]
    up, down = (np.array([np.interp(q + h, q, levels) for q in quantiles]) for h in (0.1, -0.1))
    slopes = (_cosines(up) - _cosines(down)).mean(axis=2)
    leaks = np.stack([slopes, np.vecdot(cosines, centred[:, None].astype(np.float32))], axis=2)
    leaks /= np.linalg.norm(leaks, axis=1, keepdims=True)
    for order in _ORDERS:
        block, span = moments[..., :order, :order], leaks[:, :order]
        # The ridge leaves one direction where the two coincide, as they do for a Gaussian.
        onto = span @ np.linalg.solve(span.mT @ span + 0.003 * np.eye(2), span.mT)
        yield np.square(block - onto[:, None] @ block @ onto).sum(axis=(2, 3)), order**2 - 1


def pairwise(signals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(D, D) mean squared contingencies, and whether each is beyond chance and large enough."""
    signals = subsample(signals, _TEST_ROWS)
    (count, n_rows), places = signals.shape, ranks(signals)
    cosines = _cosines(places)
    lagged = _autocorrelations(cosines[:, :2])
    # Twice Bartlett's variance inflation: a few rhythms carry the statistic and fatten its tail.
    inflation = 1 + 4 * np.tensordot(lagged, lagged, (2, 2)).clip(0).max(axis=(1, 3))
    strength, dependent = np.zeros((count, count)), np.zeros((count, count), dtype=bool)
    for total, freedom in _contingencies(signals, places, cosines):
        chance = chdtri(freedom, _FALSE_ALARMS / count**2) / n_rows
        bar = np.maximum(chance, np.minimum(chance * inflation, _UNMISTAKABLE))
        excess = total - freedom / n_rows
        # Finer patterns pick up more of what is left of a leak.
        dependent |= (total > bar) & (excess > _NEGLIGIBLE * np.cbrt(freedom))
        strength = np.maximum(strength, excess)
    return strength, dependent


def dependence_matrix(signals: np.ndarray) -> np.ndarray:
    """(D, D) Pearson's contingency coefficients: 0 for independent pairs, 1 on the diagonal."""
    strength = pairwise(signals)[0]
    return np.maximum(np.sqrt(strength / (1 + strength)), np.eye(len(signals)))


def _chi_square(values: np.ndarray, ceiling: np.ndarray | float = np.inf) -> np.ndarray:
    """The squared z-score of each mean of (..., rows) values that should have unit variance.

    Batch means give the variance inflation of a time series, up to ``ceiling``.
    """
    size = max(1, values.shape[-1] // _BATCHES)
    batches = values[..., : values.shape[-1] // size * size].reshape(*values.shape[:-1], -1, size)
    variance = np.clip(size * batches.mean(axis=-1).var(axis=-1, ddof=1), 1, ceiling)
    return values.shape[-1] * values.mean(axis=-1) ** 2 / variance


def _suspects(waves: np.ndarray, pool: np.ndarray, size: int) -> Iterator[np.ndarray]:
    """The sets of a wave from each of ``size`` components whose mean product stands out."""
    pool, n_rows = np.ravel(2 * pool[:, None] + [0, 1]), waves.shape[1]
    heads, tails = (np.array([*combinations(pool, n)]) for n in ((size - 1) // 2, size // 2))
    left, right = waves[heads].prod(axis=1), waves[tails].prod(axis=1)
    bar = max(_LEAST_PRODUCT * n_rows, 5 * n_rows**0.5)
    for middle in pool:
        before, after = heads[:, -1] < middle, np.searchsorted(tails[:, 0], middle + 1)
        i, j = np.nonzero(np.abs(left[before] * waves[middle] @ right[after:].T) > bar)
        sets = np.column_stack([heads[before][i], np.full(len(i), middle), tails[after + j]])
        yield from sets[(np.diff(sets // 2) > 0).all(axis=1)]


def merge_joint(signals: np.ndarray, groups: Groups) -> Groups:
    """Merge the groups across which three to five components are dependent only as a whole.

    Independence makes the mean product of one wave from each member zero. Matrix products screen
    every set on a sample, and all rows confirm those that stand out.
    """
    phases = (2 * np.pi * ranks(signals)).astype(np.float32)
    waves = np.stack([np.cos(phases), np.sin(phases)], axis=1).reshape(-1, signals.shape[1])
    sample, labels = subsample(waves, _SCREEN_ROWS) * 2**0.5, to_labels(groups)
    # Two dependent pairs also have a non-zero product, so larger sets leave such pairs out.
    partners = (pairwise(subsample(signals, 2 * _SCREEN_ROWS))[0] > PLAIN).sum(axis=1)
    for size, limit in _POOLS.items():
        pool = np.flatnonzero((partners <= 1) | (size == 3))
        for members in _suspects(sample, pool, size) if size <= len(pool) <= limit else []:
            if len(set(owners := labels[members // 2])) > 1:
                parts = [waves[members[owners == owner]].prod(axis=0) for owner in set(owners)]
                product = np.prod([part - part.mean() for part in parts], axis=0)
                if _chi_square(product / product.std()) > _DEVIATIONS**2:
                    labels = to_labels(groups := join(groups, members // 2))
    return groups


def non_gaussianity(signals: np.ndarray) -> np.ndarray:
    """(D,) Neyman's smooth statistic of each white component, over its critical value."""
    # ICA has searched all directions for the least Gaussian, which adds degrees of freedom.
    critical = chdtri(_ORDERS[-1] + 1 + 2 * len(signals), _FALSE_ALARMS / len(signals))
    # A Gaussian series can show no more inflation than this. More comes from a changing variance.
    ceiling = 1 + 2 * np.sum(np.abs(_autocorrelations(signals)) ** 3, axis=1, keepdims=True)
    # The cosines are flat in the tails, which the fourth Hermite polynomial sees.
    squares = np.square(signals[:, None]).clip(max=16)
    features = np.hstack([_cosines(ndtr(signals)), (squares**2 - 6 * squares + 3) / np.sqrt(24)])
    return _chi_square(features, ceiling).sum(axis=1) / critical
