"""Beyond the theorem: Newton steps on equation 11 under each group's own learned density."""

import numpy as np

from nmca_lightning.isa.mixture import Mixture, fit_mixture
from nmca_lightning.isa.scores import fit_score
from nmca_lightning.isa.signals import Groups, dithered, subsample, to_labels

_CHUNK, _MAX_STEP = 4096, 0.25
# Keeps the step finite between near-Gaussian directions, where the cost is flat.
_DAMPING = 0.01
# Steps end once they are this small a share of the estimate's own sampling variance.
_TOLERANCE, _STEPS = 0.1, 3
# The rows that a density is learned from, and the noise that gives discrete sources a density.
# That starts above the error of ICA, or the density would learn the error as fine structure.
_ROUGH, _FINE = (3000, 0.05), (10_000, 0.005)


def whiten_groups(unmixing: np.ndarray, groups: Groups) -> np.ndarray:
    """The nearest unmixing of white signals that leaves each group white."""
    unmixing = unmixing.copy()
    for group in groups:
        left, _, right = np.linalg.svd(unmixing[group], full_matrices=False)
        unmixing[group] = left @ right
    return unmixing


def _newton_step(
    gradient: np.ndarray, groups: Groups, fishers: list[np.ndarray]
) -> tuple[np.ndarray, float]:
    """(D, D) relative step, and the mean decrement of its entries.

    On the axes of each group's Fisher information κ, the Hessian falls into 2 × 2 systems
    [[κᵢ, 1], [1, κⱼ]], one for each pair of entries (i, j) and (j, i) between groups.
    """
    axes, information = np.zeros(gradient.shape), np.empty(len(gradient))
    for group, fisher in zip(groups, fishers, strict=True):
        information[group], axes[np.ix_(group, group)] = np.linalg.eigh((fisher + fisher.T) / 2)
    information = information.clip(1) + _DAMPING
    labels = to_labels(groups)
    between = labels != labels[:, None]
    gradient = axes.T @ gradient @ axes * between
    step = (gradient.T - information * gradient) / (np.outer(information, information) - 1)
    decrement = -np.sum(step * gradient) / between.sum()
    step /= np.maximum(1, np.maximum(np.abs(step), np.abs(step.T)) / _MAX_STEP)
    # A norm below one keeps the unmixing invertible.
    step /= max(1, np.linalg.norm(step, 2) / (2 * _MAX_STEP))
    return axes @ step @ axes.T, decrement


def refine(white: np.ndarray, unmixing: np.ndarray, groups: Groups, fine: bool) -> np.ndarray:
    """(D, D) unmixing of (D, rows) white signals, re-estimated between groups.

    It need not stay orthogonal: independent sources are slightly correlated in any sample, and
    forcing that away is most of the error for sources with sharp detail.
    """
    unmixing = whiten_groups(unmixing, groups)
    density_rows, blur = _FINE if fine else _ROUGH
    white = dithered(white, blur)
    sample = subsample(white, density_rows)
    mixtures: list[Mixture | None] = [None] * len(groups)
    for _ in range(_STEPS if len(groups) > 1 else 0):
        fits, gradient = [], np.zeros(unmixing.shape)
        for index, group in enumerate(groups):
            points = unmixing[group] @ sample
            mixtures[index] = mixture = fit_mixture(points, mixtures[index])
            fits.append(fit_score(points, mixture))
        # E[ψ(y) yᵀ], whose blocks between groups vanish at the optimum.
        for start in range(0, white.shape[1], _CHUNK):
            signals = unmixing @ white[:, start : start + _CHUNK]
            for group, (score, _) in zip(groups, fits, strict=True):
                gradient[group] += score(signals[group]) @ signals.T / white.shape[1]
        step, decrement = _newton_step(gradient, groups, [fisher for _, fisher in fits])
        unmixing = whiten_groups(unmixing + step @ unmixing, groups)
        if decrement * white.shape[1] < _TOLERANCE:
            break
    return unmixing
