"""Statistics of the columns of arrays that have gaps."""

from typing import Any

import numpy as np

# Named arrays, or lists and dicts of them. The names are part of the format of saved fits.
Arrays = dict[str, Any]


def zero_gaps(values: np.ndarray) -> np.ndarray:
    """With 0 for NaN. It may be ``values`` itself."""
    return np.where(np.isnan(values), 0, values) if np.isnan(values.sum()) else values


def known_mean(values: np.ndarray) -> np.ndarray:
    """The mean over the first axis, without gaps; 0 where there are only gaps."""
    if len(values) and not np.isnan(totals := values.sum(axis=0)).any():
        return totals / len(values)
    return np.nansum(values, axis=0) / np.maximum((~np.isnan(values)).sum(axis=0), 1)


def scale_of(values: np.ndarray) -> Arrays:
    """The ``mean`` and ``deviation`` of (rows, channels) values; the latter is 0 if constant."""
    mean = known_mean(values)
    deviation = np.sqrt(known_mean((values - mean) ** 2))
    return {"mean": mean, "deviation": np.where(deviation > 1e-13 * np.abs(mean), deviation, 0)}


def standardise(values: np.ndarray, scale: Arrays | None = None) -> np.ndarray:
    """By default on their own scale. Gaps stay NaN, and a constant channel becomes 0."""
    scale = scale or scale_of(values)
    return (values - scale["mean"]) / np.where(scale["deviation"] > 0, scale["deviation"], np.inf)


def regress(inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """(inputs, targets) least-squares coefficients, without the attenuation of missing targets."""
    known = 1 - np.isnan(targets).mean(axis=0)
    return np.linalg.pinv(inputs, rcond=1e-10) @ zero_gaps(targets) / known.clip(1e-9)


def column_correlations(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """(A, B) correlations of (rows, A) with (rows, B), each pair on its own rows; 0 if constant."""
    a, b = (zero_gaps(standardise(values)) for values in (first, second))
    if not np.isnan(first.sum() + second.sum()):
        return a.T @ b / max(1, len(a))
    has_a, has_b = (~np.isnan(first)).astype(float), (~np.isnan(second)).astype(float)
    count, sum_a, sum_b = np.maximum(has_a.T @ has_b, 1), a.T @ has_b, has_a.T @ b
    spread = ((a * a).T @ has_b - sum_a**2 / count) * (has_a.T @ (b * b) - sum_b**2 / count)
    products = a.T @ b - sum_a * sum_b / count
    return products / np.sqrt(np.where(spread > 1e-9, spread, np.inf))
