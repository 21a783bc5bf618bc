"""The components of different fits, matched on rows that all of them were applied to."""

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment

from nmca_lightning._numerics.columns import column_correlations
from nmca_lightning._numerics.linalg import weighted_mean
from nmca_lightning.evidence.result import FURTHER_LEVEL
from nmca_lightning.evidence.significance import HeldOut


def consensus(components: np.ndarray, strengths: np.ndarray | None = None) -> np.ndarray:
    """(rows, n) the centred mean of (views, rows, n) components, given (views, n) strengths."""
    weights = None if strengths is None else torch.as_tensor(np.square(strengths))
    mean = weighted_mean(torch.as_tensor(np.ascontiguousarray(components)), weights).numpy(
        force=True
    )
    return mean - mean.mean(axis=0)


def best_match(wanted: np.ndarray, offered: np.ndarray) -> np.ndarray:
    """(K,) for each column of (rows, K) ``wanted``, another of the columns ``offered``."""
    return linear_sum_assignment(np.abs(column_correlations(wanted, offered)), maximize=True)[1]


def as_final(held: HeldOut, probes: np.ndarray, final: np.ndarray, count: int) -> np.ndarray:
    """(views, held-out rows, K) each fold's first ``count`` components, mixed to match the final
    model's. All views get one mixture, so it owes nothing to their pairing.

    Args:
        probes, final: (folds, views, rows, n) and (views, rows, K) components of the same rows.
    """
    parts = []
    for components, probe in zip(held.folds(), probes[..., :count], strict=True):
        mixture = np.linalg.lstsq(consensus(probe), consensus(final))[0]
        parts.append((components[..., :count] - np.nanmean(probe, axis=(0, 1))) @ mixture)
    return np.hstack(parts)


def find_members(held: HeldOut, probes: np.ndarray, count: int) -> np.ndarray:
    """(views, count) True where a view agrees with the others in a component of the first fold.

    A component belongs at least to the two views in which it is strongest.
    """
    means, pairs = list(map(consensus, probes, held.strengths)), []
    for components, strengths, mean in zip(held.folds(), held.strengths, means, strict=True):
        match = best_match(means[0][:, :count], mean)
        values, weights = components[..., match], strengths[:, match]
        rest = [
            consensus(np.delete(values, v, 0), np.delete(weights, v, 0)) for v in range(len(values))
        ]
        pairs.append(np.stack([values, rest], axis=1))
    tests = [held.each(pair) for pair in np.concatenate(pairs, axis=2)]
    found = np.array([[test.p_values[0] < FURTHER_LEVEL for test in view] for view in tests])
    np.put_along_axis(found, np.argsort(held.strengths[0, :, :count], axis=0)[-2:], True, axis=0)
    return found
