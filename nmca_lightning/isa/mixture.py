"""A Gaussian mixture of one group's density, grown by splitting its bumps.

scikit-learn's loops over bumps and gives no gradient. Here an EM step is two matrix products.
"""

from dataclasses import dataclass

import numpy as np

_MAX_BUMPS, _EM_STEPS = 64, 12
# Nats that a parameter must earn, between AIC's 1 and BIC's.
_PRICE = 2.0
_MIN_VARIANCE = 1e-5


def _monomials(points: np.ndarray) -> np.ndarray:
    """(1 + d + d², rows): one, the coordinates and their products."""
    products = (points[:, None] * points).reshape(-1, points.shape[1])
    return np.vstack([np.ones(points.shape[1]), points, products])


@dataclass(frozen=True)
class Mixture:
    """(bumps,) weights, (bumps, d) means and (bumps, d, d) covariances."""

    weights: np.ndarray
    means: np.ndarray
    covariances: np.ndarray

    def _shares(self, monomials: np.ndarray) -> tuple[np.ndarray, float, np.ndarray]:
        """(bumps, rows) posteriors, the log likelihood, and each bump's log density's terms."""
        precisions = np.linalg.inv(self.covariances)
        pulls = np.einsum("kij,kj->ki", precisions, self.means)
        spread = np.linalg.slogdet(self.covariances)[1] + np.vecdot(pulls, self.means)
        terms = np.column_stack(
            [np.log(self.weights) - spread / 2, pulls, -precisions.reshape(len(pulls), -1) / 2]
        )
        shares = terms @ monomials
        peak = shares.max(axis=0)
        shares -= peak
        # The floor keeps clear of subnormal numbers, which are slow.
        shares = np.exp(np.maximum(shares, -60, out=shares), out=shares)
        total = shares.sum(axis=0)
        shares *= 1 / total
        return shares, float(np.sum(peak + np.log(total))), terms

    def score(self, points: np.ndarray) -> np.ndarray:
        """(d, rows) −∇ log density."""
        size = len(points)
        shares, _, terms = self._shares(_monomials(points))
        local = terms[:, 1:].T @ shares
        return -local[:size] - 2 * (local[size:].reshape(size, size, -1) * points).sum(axis=1)

    def improved(self, points: np.ndarray, n_steps: int) -> tuple["Mixture", float]:
        """The mixture after some EM steps, and its penalised log likelihood."""
        size, monomials, mixture = len(points), _monomials(points), self
        for _ in range(n_steps):
            shares, likelihood, _ = mixture._shares(monomials)
            sums = shares @ monomials.T
            sums = sums[sums[:, 0] >= min(size + 2, sums[:, 0].max())]
            counts, moments = sums[:, 0], sums[:, 1:] / sums[:, :1]
            means = moments[:, :size]
            scatter = moments[:, size:].reshape(-1, size, size) - means[:, None] * means[..., None]
            # A bump of few rows must not become thin by chance.
            floor = _MIN_VARIANCE + np.trace(scatter, axis1=1, axis2=2) / (size * counts)
            mixture = Mixture(
                counts / counts.sum(), means, scatter + floor[:, None, None] * np.eye(size)
            )
        return mixture, likelihood - _PRICE * len(counts) * (size + 1) * (size + 2) / 2

    def split(self) -> "Mixture":
        """Each bump as two along its longest axis, with the same mean and covariance."""
        variances, axes = np.linalg.eigh(self.covariances)
        shifts = 0.8 * np.sqrt(variances[:, -1:]) * axes[..., -1]
        return Mixture(
            np.tile(self.weights / 2, 2),
            np.vstack([self.means + shifts, self.means - shifts]),
            np.tile(self.covariances - shifts[:, None] * shifts[..., None], (2, 1, 1)),
        )


def fit_mixture(points: np.ndarray, start: Mixture | None, grow: bool) -> Mixture:
    """The mixture of white (d, rows) points, with more bumps than ``start`` if they pay."""
    size, n_rows = points.shape
    start = start or Mixture(np.ones(1), np.zeros((1, size)), np.eye(size)[None])
    best, merit = latest, _ = start.improved(points, 4)
    limit = min(_MAX_BUMPS, n_rows / (3 * (size + 1) * (size + 2)))
    # One doubling may gain nothing where the next does, as in a ring.
    misses = 0
    while grow and misses < 2 and 2 * len(latest.weights) <= limit:
        before = len(latest.weights)
        latest, value = latest.split().improved(points, _EM_STEPS)
        if value > merit:
            best, merit, misses = latest, value, 0
        else:
            misses += 1
        grow = len(latest.weights) > before
    return best
