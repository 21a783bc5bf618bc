"""The theorem's first step: the rotation that minimises the sum of marginal entropies (20)."""

import warnings

import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.special import entr
from sklearn.decomposition import FastICA
from sklearn.exceptions import ConvergenceWarning

from nmca_lightning.isa.dependence import pairwise
from nmca_lightning.isa.signals import Groups, subsample, to_labels

_ANGLES = np.arange(12) * np.pi / 24
_TURNS = np.array([[[np.cos(a), np.sin(a)], [-np.sin(a), np.cos(a)]] for a in _ANGLES], np.float32)
_MAX_SWEEPS, _TURN_ROWS, _PARTNERS = 8, 5000, 8
_REACH, _BINS = 8.0, 512
# A turn must gain this many nats over all rows, which chance seldom does.
_MIN_GAIN = 6.0


def fast_ica(signals: np.ndarray, seed: int, **settings: object) -> np.ndarray:
    """(D, features) scikit-learn's unmixing."""
    with warnings.catch_warnings():
        # Inside a spherical group every rotation is as good, so there is nothing to converge to.
        warnings.simplefilter("ignore", ConvergenceWarning)
        return FastICA(random_state=seed, **settings).fit(signals.T).components_


def marginal_entropies(signals: np.ndarray) -> np.ndarray:
    """(components,) entropies in nats of unit-variance signals, from smoothed histograms."""
    count, n_rows = signals.shape
    width = 2 * _REACH / _BINS
    bins = (signals / width + _BINS / 2).clip(0, _BINS - 1).astype(np.intp)
    bins += _BINS * np.arange(count)[:, None]
    shares = np.bincount(bins.ravel(), minlength=count * _BINS).reshape(count, _BINS) / n_rows
    return entr(gaussian_filter1d(shares, 0.6 * n_rows**-0.2 / width)).sum(axis=1) + np.log(width)


def turn_pairs(signals: np.ndarray, groups: Groups) -> np.ndarray:
    """(D, D) rotation within groups that gives the most dependent pairs their best angle.

    FastICA's one contrast is blind to some directions, and has local minima that mix sources.
    """
    signals = subsample(signals, _TURN_ROWS).astype(np.float32)
    rotation, labels = np.eye(len(signals)), to_labels(groups)
    unsettled = np.ones(len(signals), dtype=bool)
    for _ in range(_MAX_SWEEPS):
        strength = pairwise(signals)[0]
        close = strength >= np.sort(strength)[:, -_PARTNERS:][:, :1]
        pairs = (close | close.T) & (labels == labels[:, None]) & (unsettled | unsettled[:, None])
        unsettled[:] = False
        for pair in np.argwhere(np.triu(pairs, 1)):
            options = _TURNS.reshape(-1, 2) @ signals[pair]
            costs = marginal_entropies(options).reshape(-1, 2).sum(axis=1)
            best = costs.argmin()
            if (costs[0] - costs[best]) * signals.shape[1] > _MIN_GAIN:
                signals[pair] = options[2 * best : 2 * best + 2]
                rotation[pair] = _TURNS[best] @ rotation[pair]
                unsettled[pair] = True
        if not unsettled.any():
            break
    return rotation
