"""The score function, −∇ log density, of one group.

A Gaussian mixture follows strokes and clusters, but not cusps, heavy tails or hard edges. Score
matching combines its score with fields that do: it minimises E[|ψ|² − 2 div ψ], which is the
squared distance to the true score up to a constant.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from nmca_lightning.isa.mixture import Mixture

Field = Callable[[np.ndarray], np.ndarray]

# (c, p) in the gain (r² + c)^−p, and the widths of an outer edge as shares of its radius.
_DECAYS = [(0.01, 0.5), (0.3, 0.5), (0.003, 1), (0.03, 1), (0.3, 1), (3, 1), (0, -1)]
_EDGE_WIDTHS = (0.03, 0.1, 0.3)
# Standard errors by which a field must improve the fit.
_EVIDENCE, _MAX_FIELDS = 3.0, 7
_NUDGE = 1e-5


@dataclass(frozen=True)
class Score:
    """A weighted sum of fields, and its (d, d) mean Jacobian, the Fisher information."""

    fields: list[Field]
    weights: np.ndarray
    information: np.ndarray

    def __call__(self, points: np.ndarray) -> np.ndarray:
        terms = (w * field(points) for w, field in zip(self.weights, self.fields, strict=True))
        return sum(terms, np.zeros(points.shape))


def _squared_radius(points: np.ndarray) -> np.ndarray:
    return np.square(points).sum(axis=0)


def _decay(square: Field, offset: float, power: float, points: np.ndarray) -> np.ndarray:
    return points * (square(points) + offset) ** -power


def _edge(square: Field, reach: np.ndarray, width: float, points: np.ndarray) -> np.ndarray:
    return points * (1 + np.tanh((square(points) / reach - 1) / (2 * width)))


def _candidates(points: np.ndarray, mixture: Mixture) -> list[Field]:
    fields: list[Field] = [np.positive, mixture.score]
    # Gains that follow the group's radius, and gains that follow each coordinate.
    squares: list[Field] = [_squared_radius, np.square]
    for square in squares[: len(points)]:
        reach = np.quantile(square(points), 0.99, axis=-1, keepdims=True) + _NUDGE
        fields += [partial(_decay, square, offset, power) for offset, power in _DECAYS]
        fields += [partial(_edge, square, reach, width) for width in _EDGE_WIDTHS]
    return fields


def fit_score(points: np.ndarray, mixture: Mixture) -> Score:
    """Start from the Gaussian's score, and add the fields that white (d, rows) points need."""
    size, n_rows = points.shape
    fields = _candidates(points, mixture)
    # Each axis is measured against its own sharpness, or a thin one would drown the others.
    precision = np.tensordot(mixture.weights, np.linalg.inv(mixture.covariances), 1)
    sharpness, axes = np.linalg.eigh(precision)
    frame = axes.T / np.sqrt(sharpness)[:, None]
    values = np.stack([frame @ field(points) for field in fields])
    divergences, jacobians = np.zeros((len(fields), n_rows)), np.empty((len(fields), size, size))
    for axis, direction in enumerate(frame):
        nudged = points + _NUDGE * direction[:, None]
        for index, field in enumerate(fields):
            change = frame @ field(nudged) - values[index]
            divergences[index] += change[axis] / _NUDGE
            jacobians[index, :, axis] = change.mean(axis=1) / _NUDGE
    jacobians = np.linalg.inv(frame) @ jacobians @ np.linalg.inv(frame.T)
    flat = values.reshape(len(fields), -1)
    gram, targets = flat @ flat.T / n_rows, divergences.mean(axis=1)
    gram += 1e-9 * np.diag(gram.diagonal() + 1)
    chosen = [0]
    while True:
        overlaps = np.linalg.solve(gram[np.ix_(chosen, chosen)], gram[chosen])
        weights = np.linalg.solve(gram[np.ix_(chosen, chosen)], targets[chosen])
        # Stein's identity makes these average zero for the true score.
        misfits = divergences - np.einsum(
            "fdr,dr->fr", values, np.tensordot(weights, values[chosen], 1)
        )
        misfits -= overlaps.T @ misfits[chosen]
        means = misfits.mean(axis=1)
        errors = np.sqrt(np.vecdot(misfits, misfits)) / n_rows
        novelty = gram.diagonal() - np.vecdot(overlaps.T, gram[chosen].T)
        useful = (np.abs(means) > _EVIDENCE * errors) & (novelty > 1e-6 * gram.diagonal())
        if not useful.any() or len(chosen) == _MAX_FIELDS:
            information = np.tensordot(weights, jacobians[chosen], 1)
            return Score([fields[i] for i in chosen], weights, (information + information.T) / 2)
        candidates = np.flatnonzero(useful)
        chosen.append(int(candidates[np.argmax(means[useful] ** 2 / novelty[useful])]))
