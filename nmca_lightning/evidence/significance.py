"""Correlations of held-out components, with the interval, chance level and p-value of each."""

from dataclasses import dataclass

import numpy as np
from scipy.stats import t as student

from nmca_lightning._data.order import autocorrelations
from nmca_lightning._data.splits import means_by, sums_by
from nmca_lightning.evidence.plan import Plan
from nmca_lightning.evidence.result import LEVEL

_FEWEST_BLOCKS, _ROWS_ALONE = 10, 50
# Folds train each other's models, so their pooled correlation varies more than one set's would.
# On unrelated Gaussian views, ridge CCA's 95th percentile is 1.2 to 1.6 times as high.
_POOLING = 1.55
_NEARLY_ONE = 1 - 1e-15


@dataclass(frozen=True)
class Tests:
    """(n,) each, and (n, 2) intervals; ``Evidence`` describes them."""

    correlations: np.ndarray
    intervals: np.ndarray
    p_values: np.ndarray
    null: np.ndarray


def _standardised(values: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Centred (rows, ...) values at unit variance. Rounding error is not scaled up."""
    deviations = np.sqrt(np.square(values).sum(axis=0) / known.sum(axis=0).clip(1))
    return values / np.where(deviations > 1e-9, deviations, np.inf)


def _beyond_earlier(values: np.ndarray, known: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """(rows, views, n) components, each rid of the signal that its view's earlier ones share.

    Regression on a noisy earlier component would leave some of its signal behind, to be found a
    second time. So the other views serve as instruments, unless they are too weak to tell.
    """
    values = _standardised(values, known)
    for k in range(values.shape[2] - 1):
        own = values[..., k] = _standardised(values[..., k], known[..., k])
        others = (own * weights[:, k] ** 2).sum(axis=1, keepdims=True) - own * weights[:, k] ** 2
        instrument = _standardised(others, known[..., k]) / len(own)
        strength = (instrument * own).sum(axis=0)
        gain = strength**3 / (strength**4 + (9 / len(own)) ** 2)
        later = values[..., k + 1 :]
        later -= own[..., None] * np.einsum("rv,rvk->vk", instrument * gain, later)
    return _standardised(values, known)


def _variance_inflation(own: np.ndarray, plan: Plan) -> float:
    """How many rows are worth one independent row, if the (rows, views) values are unrelated."""

    def of_pairs(each: np.ndarray) -> np.ndarray:
        n_views = each.shape[-1]
        return (each.sum(axis=-1) ** 2 - np.square(each).sum(axis=-1)) / (n_views * (n_views - 1))

    # Bartlett's formula; and the same with one correlation for any two rows of a group.
    in_time = 1 + 2 * of_pairs(autocorrelations(own)[1:]).sum() if plan.serial else 1
    mates = max(1e-9, np.square(np.bincount(plan.units)).sum() / len(own) - 1)
    together = np.square(sums_by(own, plan.units)).sum(axis=0) / len(own)
    return max(1, in_time, 1 + mates * of_pairs(((together - 1) / mates).clip(0, 1)))


def _test(own: np.ndarray, weights: np.ndarray, n_fitted: int, plan: Plan) -> list[float]:
    """One component's correlation, p-value, chance level and interval, from one standard error.

    That is the larger of two. One takes the views to be independent. The other asks only that
    blocks of rows be, and so allows for heavy tails, and for views that share a variance.

    Args:
        own: (rows, views) standardised values.
        weights: (rows, views) what each counts for; 0 where it is missing.
    """
    scaled, rest = own * weights, weights.sum(axis=1, keepdims=True) - weights
    products = scaled.sum(axis=1) ** 2 - np.square(scaled).sum(axis=1)
    squares = (scaled * own * rest).sum(axis=1)
    inflation, blocks = _variance_inflation(own, plan), plan.units
    if plan.serial:
        n_units = blocks.max() + 1
        blocks = (
            blocks * min(n_units, max(_FEWEST_BLOCKS, int(len(own) / inflation / 4))) // n_units
        )
    products, squares = sums_by(products, blocks), sums_by(squares, blocks)
    if (n_blocks := len(products)) < 2 or (total := squares.sum()) <= 0:
        return [0.0, 1.0, 1.0, -1.0, 1.0]
    correlation = products.sum() / total
    spare = max(1, len(own) - plan.strata.max() - 1 - n_fitted)
    pairs = np.square(weights).sum(axis=1) ** 2 - (weights**4).sum(axis=1)
    independent = 2 * pairs.sum() / total**2 * inflation * len(own) / spare * (1 - correlation**2)
    shares = np.bincount(blocks) / len(blocks)
    by_blocks = np.square(products / total - correlation * shares).sum() / (1 - shares @ shares)
    pooling = _POOLING if len(plan.folds) > 1 else 1
    error = pooling * np.sqrt(max(independent, by_blocks, 1e-18))
    free = max(1, min(n_blocks, spare / inflation) - 1)

    # A high correlation varies less than that, as leaving out each block shows on Fisher's scale.
    left_out = (products.sum() - np.r_[0, products]) / (total - np.r_[0, squares]).clip(1e-18)
    z = np.arctanh(left_out.clip(-_NEARLY_ONE, _NEARLY_ONE))
    sides = student.isf(LEVEL / 2, free) * np.array([-1, 1])
    spread = max(z[1:].std() * np.sqrt(n_blocks - 1), np.sqrt(inflation / spare))
    interval = np.tanh(z[0] + sides * pooling * spread).clip(*(correlation + sides * error))
    chance = min(1, student.isf(LEVEL, free) * error)
    return [correlation, student.sf(correlation / error, free), chance, *interval]


def either_way(pooled: Tests, within: Tests) -> Tests:
    """The pooled correlations, with the error of whichever test is the less sure of each."""
    ratio = pooled.correlations.clip(1e-9) / within.correlations.clip(1e-9)
    lowest = np.minimum(pooled.intervals[:, 0], ratio * within.intervals[:, 0]).clip(-1)
    return Tests(
        pooled.correlations,
        np.c_[lowest, pooled.intervals[:, 1]],
        np.maximum(pooled.p_values, within.p_values),
        np.maximum(pooled.null, ratio * within.null).clip(max=1),
    )


def run_tests(components: np.ndarray, plan: Plan, strengths: np.ndarray | None = None) -> Tests:
    """Test each of the (views, held-out rows, n) components, given the earlier ones.

    Args:
        strengths: (folds, views, n) how strongly each view takes part. A pair of views counts by
            the product of theirs. A view with under half the second highest would only dilute the
            component, and is left out.
    """
    values, sizes = components.transpose(1, 0, 2), [held.count for _, held in plan.folds]
    strengths = np.ones((len(sizes), *values.shape[1:])) if strengths is None else strengths
    strengths = strengths * (2 * strengths >= np.sort(strengths, axis=1)[:, -2:-1])
    known = np.isfinite(values)
    values = np.where(known, values - means_by(values, plan.strata, known), 0)
    if min(sizes) < _ROWS_ALONE:
        values = _beyond_earlier(values, known, strengths.mean(axis=0))
    else:
        # Each fold mixes the signal in its own way.
        parts = (np.split(each, np.cumsum(sizes[:-1], dtype=int)) for each in (values, known))
        values = np.vstack(list(map(_beyond_earlier, *parts, strengths)))
    weights = np.repeat(strengths, sizes, axis=0) * known
    table = np.array(
        [_test(values[..., k], weights[..., k], k, plan) for k in range(values.shape[2])]
    )
    # A component counts only if all before it do, which bounds the chance of any false one.
    return Tests(table[:, 0], table[:, 3:], np.maximum.accumulate(table[:, 1]), table[:, 2])
