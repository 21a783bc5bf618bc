"""From a recording to white rows that suit ICA: outliers, serial dependence and sensor noise."""

import numpy as np
from scipy.stats import zscore

from nmca_lightning.isa.dependence import PLAIN, non_gaussianity, pairwise
from nmca_lightning.isa.ica import fast_ica
from nmca_lightning.isa.signals import SEARCH_ROWS, dithered, subsample

# An outlier's squared radius exceeds 4 D by this share of the rows, so it sways the covariance.
# Unless one row exceeds that _GROSS times, they are only a source's peaks, such as heartbeats.
_LEVERAGE, _GROSS, _PASSES = 0.01, 3, 3
_MAX_ORDER, _ROWS_PER_LAG, _GAP_EVIDENCE = 8, 5, 20.0
# Faint noise, so that an exactly predictable signal still has innovations.
_JITTER = 1e-4


def whiten(signals: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """White (D, rows) signals, their (D, D) whitener, and (rows,) which were outliers.

    Outliers are pulled toward the centre and not dropped, as a sparse source has nothing else.
    """
    count, n_rows = signals.shape
    limit = 4 * count + _LEVERAGE * min(n_rows, SEARCH_ROWS)
    whitener, outliers = np.eye(count), np.zeros(n_rows, dtype=bool)
    for remaining in range(_PASSES, -1, -1):
        signals = signals - signals.mean(axis=1, keepdims=True)
        variances, axes = np.linalg.eigh(signals @ signals.T / n_rows)
        step = axes / np.sqrt(variances.clip(1e-14)) @ axes.T
        signals, whitener = step @ signals, step @ whitener
        excess = np.einsum("dr,dr->r", signals, signals) / limit
        if not remaining or excess.max() < (1 if outliers.any() else _GROSS):
            break
        outliers |= (far := excess > 1)
        signals[:, far] /= 3 * excess[far]
    return signals, whitener, outliers


def innovations(signals: np.ndarray, outliers: np.ndarray) -> np.ndarray:
    """(D, rows − p) residuals of the vector autoregression whose order p has the best BIC.

    They have the signals' mixing, and the filter has not averaged them toward a Gaussian.
    """
    count, n_rows = signals.shape
    longest = min(_MAX_ORDER, n_rows // (_ROWS_PER_LAG * count))
    usable = np.flatnonzero(np.convolve(outliers, np.ones(longest + 1), "valid") == 0)
    rows = subsample(usable[None], SEARCH_ROWS)[0] + longest
    # A row that repeats the last is a held sample, and says nothing of the dynamics.
    rows = rows[np.abs(signals[:, rows] - signals[:, rows - 1]).max(axis=0) > 1e-9]
    best, filters, longest = np.inf, [], min(longest, len(rows) // (_ROWS_PER_LAG * count))
    for order in range(longest + 1) if longest else []:
        lagged = np.vstack([signals[:, rows - lag] for lag in range(order + 1)])
        moments = np.atleast_2d(np.cov(lagged)) + _JITTER**2 * np.eye(len(lagged))
        weights = np.linalg.solve(moments[count:, count:], moments[count:, :count]).T
        spread = np.linalg.slogdet(moments[:count, :count] - weights @ moments[count:, :count])[1]
        if (cost := len(rows) * spread + weights.size * np.log(len(rows))) >= best:
            break
        best, filters = cost, np.hsplit(weights, order) if order else []
    order = len(filters)
    past = (weights @ signals[:, order - lag : -lag] for lag, weights in enumerate(filters, 1))
    return dithered(signals[:, order:] - sum(past), _JITTER) if order else signals


def _short_ica(white: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """A rough (D, D) unmixing, and the (D,) non-Gaussianity of its components."""
    sample = subsample(white, SEARCH_ROWS)
    unmixing = fast_ica(sample, seed, whiten=False, max_iter=20)
    return unmixing, non_gaussianity(unmixing @ sample)


def prepare(signals: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The white innovations, or the white signals if those suit ICA better, and the whitener.

    They do if they are less Gaussian, as rhythms in noise are, or if one component's innovations
    depend on another's past, as in sorted rows. The innovations alone would hide that link.
    """
    white, whitener, outliers = whiten(signals)
    if (residuals := innovations(signals, outliers)) is signals:
        return white, whitener
    shocks, rewhitener, _ = whiten(residuals)
    (unmixing, shapes), (_, plain) = _short_ica(shocks, seed), _short_ica(white, seed)
    past = zscore(unmixing @ rewhitener @ signals[:, -1 - shocks.shape[1] : -1], axis=1)
    strength = pairwise(np.vstack([unmixing @ shocks, past]))[0]
    links = strength[: len(past), len(past) :] * (1 - np.eye(len(past)))
    better = np.log(shapes.clip(1) / plain.clip(1)).sum() >= 0 and links.max() < PLAIN
    return (shocks, rewhitener) if better else (white, whitener)


def above_noise(variances: np.ndarray, principal: np.ndarray, seed: int) -> int:
    """How many (D, rows) principal components lie above a flat floor of white Gaussian noise.

    Random mixing leaves a gap of ratio g above its m weakest variances with a chance of order
    g^(−m²/2), so a short floor needs a wide gap. ICA would overfit more than √rows of a floor.
    """
    gaps, below = variances[:-1] / variances[1:], np.arange(len(variances) - 1, 0, -1)
    spreads = variances[1:] / variances[-(below // 2).clip(1)]
    clear = (gaps > spreads) & (below**2 / 2 * np.log(gaps) > _GAP_EVIDENCE)
    for count in np.flatnonzero(clear & (below > 1)) + 1:
        floor, _, outliers = whiten(principal[count:][: int(principal.shape[1] ** 0.5)])
        if innovations(floor, outliers) is floor and (_short_ica(floor, seed)[1] < 1).all():
            return int(count)
    return len(variances)
