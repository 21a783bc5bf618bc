"""The score function, −∇ log density, of one group.

A Gaussian mixture follows strokes and clusters, but not cusps, heavy tails or hard edges. Score
matching combines its score with fields that do: it minimises E[|ψ|² − 2 div ψ], which is the
squared distance to the true score up to a constant.
"""

from collections.abc import Callable

import numpy as np

from nmca_lightning.isa.mixture import Mixture

Score = Callable[[np.ndarray], np.ndarray]

# (c, p) in the gain (r² + c)^−p.
_DECAYS = [(0.01, 0.5), (0.3, 0.5), (0.003, 1), (0.03, 1), (0.3, 1), (3, 1), (0, -1)]
# Edges on a contour (the share of rows beyond it, and a width), and widths of a box's walls.
_EDGES, _WALLS = [(0.003, 0.4), (0.015, 0.4), (0.05, 0.6)], (0.06, 0.2, 0.6)
# Standard errors by which a field must improve the fit.
_EVIDENCE, _MAX_FIELDS, _NUDGE = 3.0, 7, 1e-5


def _candidates(points: np.ndarray, heights: np.ndarray) -> list[Callable[..., np.ndarray]]:
    """Functions of (d, rows) points y, and of the mixture's score s and log density h at them."""
    reach = np.quantile(points**2, 0.99, axis=1, keepdims=True) + _NUDGE
    edges = [(np.quantile(heights, share), width) for share, width in _EDGES]
    radial = _DECAYS if len(points) > 1 else []
    return [
        lambda y, s, h: y,
        lambda y, s, h: s,
        *(lambda y, s, h, c=c, p=p: y * (y * y + c) ** -p for c, p in _DECAYS),
        *(lambda y, s, h, c=c, p=p: y * ((y * y).sum(axis=0) + c) ** -p for c, p in radial),
        *(lambda y, s, h, w=w: y * (1 + np.tanh((y * y / reach - 1) / w)) for w in _WALLS),
        *(lambda y, s, h, at=at, w=w: s * (1 + np.tanh((at - h) / w)) for at, w in edges),
    ]


def fit_score(points: np.ndarray, mixture: Mixture) -> tuple[Score, np.ndarray]:
    """The score of white (d, rows) points, and its (d, d) mean Jacobian, the Fisher information."""
    n_rows, given = points.shape[1], mixture.evaluate(points)
    fields = _candidates(points, given[1])
    # Each axis is measured against its own sharpness, or a thin one would drown the others.
    precision = np.tensordot(mixture.weights, np.linalg.inv(mixture.covariances), 1)
    sharpness, axes = np.linalg.eigh(precision)
    frame = axes.T / np.sqrt(sharpness)[:, None]
    values = np.stack([frame @ field(points, *given) for field in fields])
    # Hutchinson's estimate: one random direction a row serves for the whole Jacobian.
    probes = np.random.default_rng(0).choice([-1.0, 1.0], points.shape)
    nudged = points + _NUDGE * frame.T @ probes
    given = mixture.evaluate(nudged)
    changes = (np.stack([frame @ field(nudged, *given) for field in fields]) - values) / _NUDGE
    divergences = np.einsum("fdr,dr->fr", changes, probes)
    jacobians = np.linalg.inv(frame) @ (changes @ probes.T / n_rows) @ np.linalg.inv(frame.T)
    flat = values.reshape(len(fields), -1)
    gram, targets = flat @ flat.T / n_rows, divergences.mean(axis=1)
    gram += 1e-9 * np.diag(gram.diagonal() + 1)
    chosen = [0]
    while True:
        overlaps = np.linalg.solve(gram[np.ix_(chosen, chosen)], gram[chosen])
        weights = np.linalg.solve(gram[np.ix_(chosen, chosen)], targets[chosen])
        # Stein's identity makes these average zero for the true score.
        fitted = np.tensordot(weights, values[chosen], 1)
        misfits = divergences - np.einsum("fdr,dr->fr", values, fitted)
        misfits -= overlaps.T @ misfits[chosen]
        means, errors = misfits.mean(axis=1), np.sqrt(np.vecdot(misfits, misfits)) / n_rows
        novelty = gram.diagonal() - np.vecdot(overlaps.T, gram[chosen].T)
        useful = (np.abs(means) > _EVIDENCE * errors) & (novelty > 1e-6 * gram.diagonal())
        if not useful.any() or len(chosen) == _MAX_FIELDS:
            break
        chosen.append(int(np.flatnonzero(useful)[np.argmax(means[useful] ** 2 / novelty[useful])]))

    def score(y: np.ndarray) -> np.ndarray:
        given = mixture.evaluate(y)
        return np.tensordot(weights, [fields[index](y, *given) for index in chosen], 1)

    return score, np.tensordot(weights, jacobians[chosen], 1)
