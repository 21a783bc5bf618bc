"""A Gaussian mixture of one group's density, grown by splitting its bumps.

scikit-learn's loops over bumps and gives no gradient. Here an EM step is two matrix products.
"""

from typing import NamedTuple

import numpy as np

_MAX_BUMPS, _EM_STEPS, _MIN_VARIANCE = 64, 6, 1e-5


def _monomials(points: np.ndarray) -> np.ndarray:
    """(1 + d + d², rows): one, the coordinates and their products."""
    products = (points[:, None] * points).reshape(-1, points.shape[1])
    return np.vstack([np.ones_like(points[0]), points, products])


class Mixture(NamedTuple):
    """(bumps,) weights, (bumps, d) means and (bumps, d, d) covariances."""

    weights: np.ndarray
    means: np.ndarray
    covariances: np.ndarray

    def _shares(self, monomials: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """(bumps, rows) posteriors, (rows,) log densities, and each bump's log density's terms."""
        precisions = np.linalg.inv(self.covariances)
        pulls = np.einsum("kij,kj->ki", precisions, self.means)
        spread = np.linalg.slogdet(self.covariances)[1] + np.vecdot(pulls, self.means)
        quadratic = -precisions.reshape(len(pulls), -1) / 2
        terms = np.column_stack([np.log(self.weights) - spread / 2, pulls, quadratic])
        shares = terms.astype(monomials.dtype) @ monomials
        peak = shares.max(axis=0)
        shares -= peak
        # The floor keeps clear of subnormal numbers, which are slow.
        shares = np.exp(np.maximum(shares, -40, out=shares), out=shares)
        total = shares.sum(axis=0)
        shares *= 1 / total
        return shares, peak + np.log(total), terms

    def evaluate(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(d, rows) −∇ log density, and (rows,) log density up to a constant."""
        size = len(points)
        shares, heights, terms = self._shares(_monomials(points))
        local = terms[:, 1:].T @ shares
        return -local[:size] - 2 * (local[size:].reshape(size, size, -1) * points).sum(1), heights

    def improved(self, points: np.ndarray, n_steps: int) -> tuple["Mixture", float]:
        """The mixture after some EM steps, and its penalised log likelihood."""
        size, monomials, mixture = len(points), _monomials(points.astype(np.float32)), self
        for _ in range(n_steps):
            shares, heights, _ = mixture._shares(monomials)
            sums = (shares @ monomials.T).astype(float)
            sums = sums[sums[:, 0] >= min(size + 2, sums[:, 0].max())]
            counts, moments = sums[:, 0], sums[:, 1:] / sums[:, :1]
            means = moments[:, :size]
            scatter = moments[:, size:].reshape(-1, size, size) - means[:, None] * means[..., None]
            # A bump must not become thin by chance, or by rounding far from the centre.
            floor = np.trace(scatter, axis1=1, axis2=2) / (size * counts)
            floor += _MIN_VARIANCE * (1 + np.vecdot(means, means))
            scatter += floor[:, None, None] * np.eye(size)
            mixture = Mixture(counts / counts.sum(), means, scatter)
        # Akaike's criterion: a parameter must earn one nat.
        return mixture, heights.sum(dtype=float) - len(counts) * (size + 1) * (size + 2) / 2

    def split(self) -> "Mixture":
        """Each bump as two along its longest axis, with the same mean and covariance."""
        variances, axes = np.linalg.eigh(self.covariances)
        shifts = 0.8 * np.sqrt(variances[:, -1:]) * axes[..., -1]
        return Mixture(
            np.tile(self.weights / 2, 2),
            np.vstack([self.means + shifts, self.means - shifts]),
            np.tile(self.covariances - shifts[:, None] * shifts[..., None], (2, 1, 1)),
        )


def fit_mixture(points: np.ndarray, start: Mixture | None = None) -> Mixture:
    """The mixture of white (d, rows) points, from ``start``, or else grown while bumps pay."""
    size, n_rows = points.shape
    gaussian, grow = Mixture(np.ones(1), np.zeros((1, size)), np.eye(size)[None]), start is None
    best, merit = latest, _ = (start or gaussian).improved(points, 4)
    limit = min(_MAX_BUMPS, n_rows / (3 * (size + 1) * (size + 2)))
    # One doubling may gain nothing where the next does, as in a ring.
    misses = 0
    while grow and misses < 2 and 2 * len(latest.weights) <= limit:
        before = len(latest.weights)
        latest, value = latest.split().improved(points, _EM_STEPS)
        best, merit, misses = (latest, value, 0) if value > merit else (best, merit, misses + 1)
        grow = len(latest.weights) > before
    return best
