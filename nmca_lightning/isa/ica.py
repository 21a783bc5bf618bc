"""The theorem's first step: the rotation that minimises the sum of marginal entropies (20)."""

import warnings
from itertools import combinations

import numpy as np
from sklearn.decomposition import FastICA
from sklearn.exceptions import ConvergenceWarning

from nmca_lightning.isa.entropy import marginal_entropies
from nmca_lightning.isa.signals import Groups

_ANGLES = np.arange(12) * np.pi / 24
_TURNS = np.array([[[np.cos(a), np.sin(a)], [-np.sin(a), np.cos(a)]] for a in _ANGLES], np.float32)
_MAX_SWEEPS = 8
# A turn must gain this many nats over all rows, which chance seldom does.
_MIN_GAIN = 6.0


def fast_ica(signals: np.ndarray, seed: int, **settings: object) -> np.ndarray:
    """(D, features) scikit-learn's unmixing."""
    with warnings.catch_warnings():
        # Inside a spherical group every rotation is as good, so there is nothing to converge to.
        warnings.simplefilter("ignore", ConvergenceWarning)
        return FastICA(random_state=seed, **settings).fit(signals.T).components_


def turn_pairs(signals: np.ndarray, groups: Groups) -> np.ndarray:
    """(D, D) rotation within groups that gives each pair of components its best angle.

    FastICA's one contrast is blind to some directions, and has local minima that mix sources.
    """
    signals = signals.astype(np.float32)
    rotation = np.eye(len(signals))
    unsettled = set(range(len(signals)))
    for _ in range(_MAX_SWEEPS):
        turned: set[int] = set()
        for pair in (list(pair) for group in groups for pair in combinations(group, 2)):
            if unsettled.isdisjoint(pair):
                continue
            options = _TURNS.reshape(-1, 2) @ signals[pair]
            costs = marginal_entropies(options).reshape(-1, 2).sum(axis=1)
            best = costs.argmin()
            if (costs[0] - costs[best]) * signals.shape[1] > _MIN_GAIN:
                signals[pair] = options[2 * best : 2 * best + 2]
                rotation[pair] = _TURNS[best] @ rotation[pair]
                turned.update(pair)
        unsettled = turned
    return rotation
