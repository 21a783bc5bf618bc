"""Correlations of held-out components, with the interval, chance level and p-value of each."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.stats import t as student

from nmca_lightning._design.order import autocorrelations
from nmca_lightning._numerics.groups import sums_by, within_groups
from nmca_lightning.evidence.result import FURTHER_LEVEL, LEVEL

# A time series is cut into at least so many blocks, and a fold needs so many rows to stand alone.
_FEWEST_BLOCKS, _ROWS_ALONE = 10, 50
# Folds train each other's models, so their pooled correlation varies more than one set's would.
# On unrelated Gaussian views, ridge CCA's 95th percentile is 1.2 to 1.6 times as high.
_POOLING = 1.55
_NEARLY_ONE = 1 - 1e-15


@dataclass(frozen=True)
class HeldOut:
    """Components from fits that never saw their rows, and how those rows depend on each other.

    Attributes:
        components: (views, rows, n), fold after fold; NaN where a row lacks a view.
        strengths: (folds, views, n) how strongly each view takes part, on the training rows.
        sizes: Each fold's number of rows.
        units: (rows,) codes of what is independent, unless the rows are ``serial``.
        strata: (rows,) codes of the groups about whose own means correlations are taken.
    """

    components: np.ndarray
    strengths: np.ndarray
    sizes: list[int]
    units: np.ndarray
    strata: np.ndarray
    serial: bool

    def folds(self) -> list[np.ndarray]:
        return np.split(self.components, np.cumsum(self.sizes)[:-1], axis=1)

    def each(self, components: np.ndarray) -> list["Tests"]:
        """Tests of other (views, rows, n) components of the same rows, each on its own."""
        ones = np.ones((len(self.sizes), len(components), 1))
        singles = np.split(components, components.shape[2], axis=2)
        return [run_tests(replace(self, components=z, strengths=ones)) for z in singles]


@dataclass(frozen=True)
class Tests:
    """(n,) each, and (n, 2) intervals; ``Evidence`` describes them."""

    correlations: np.ndarray
    intervals: np.ndarray
    p_values: np.ndarray
    null: np.ndarray

    @property
    def n_kept(self) -> int:
        """How many components in a row pass."""
        return int(np.sum(self.p_values[0] < LEVEL) + np.sum(self.p_values[1:] < FURTHER_LEVEL))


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
        current = values[..., k] = _standardised(values[..., k], known[..., k])
        others = (current * weights[:, k] ** 2).sum(axis=1, keepdims=True) - current * weights[
            :, k
        ] ** 2
        instrument = _standardised(others, known[..., k]) / len(current)
        strength = (instrument * current).sum(axis=0)
        gain = strength**3 / (strength**4 + (9 / len(current)) ** 2)
        later = values[..., k + 1 :]
        later -= current[..., None] * np.einsum("rv,rvk->vk", instrument * gain, later)
    return _standardised(values, known)


def _variance_inflation(values: np.ndarray, held: HeldOut) -> float:
    """How many rows are worth one independent row, if the (rows, views) values are unrelated."""

    def of_pairs(each: np.ndarray) -> np.ndarray:
        n_views = each.shape[-1]
        return (each.sum(axis=-1) ** 2 - np.square(each).sum(axis=-1)) / (n_views * (n_views - 1))

    # Bartlett's formula; and the same with one correlation for any two rows of a group.
    in_time = 1 + 2 * of_pairs(autocorrelations(values)[1:]).sum() if held.serial else 1
    mates = max(1e-9, np.square(np.bincount(held.units)).sum() / len(values) - 1)
    together = np.square(sums_by(values, held.units)).sum(axis=0) / len(values)
    in_groups = 1 + mates * of_pairs(((together - 1) / mates).clip(0, 1))
    return max(1, float(in_time), float(in_groups))


def _test(values: np.ndarray, weights: np.ndarray, n_fitted: int, held: HeldOut) -> list[float]:
    """One component's correlation, p-value, chance level and interval, from one standard error.

    That is the larger of two. One takes the views to be independent. The other asks only that
    blocks of rows be, and so allows for heavy tails, and for views that share a variance.

    Args:
        values: (rows, views) standardised values.
        weights: (rows, views) what each counts for; 0 where it is missing.
    """
    scaled, rest = values * weights, weights.sum(axis=1, keepdims=True) - weights
    products = scaled.sum(axis=1) ** 2 - np.square(scaled).sum(axis=1)
    squares = (scaled * values * rest).sum(axis=1)
    inflation, blocks = _variance_inflation(values, held), held.units
    if held.serial:
        n_units = blocks.max() + 1
        blocks = (
            blocks * min(n_units, max(_FEWEST_BLOCKS, int(len(values) / inflation / 4))) // n_units
        )
    products, squares = sums_by(products, blocks), sums_by(squares, blocks)
    if (n_blocks := len(products)) < 2 or (total := squares.sum()) <= 0:
        return [0.0, 1.0, 1.0, -1.0, 1.0]
    correlation = products.sum() / total
    spare = max(1, len(values) - held.strata.max() - 1 - n_fitted)
    pairs = np.square(weights).sum(axis=1) ** 2 - (weights**4).sum(axis=1)
    independent = (
        2 * pairs.sum() / total**2 * inflation * len(values) / spare * (1 - correlation**2)
    )
    shares = np.bincount(blocks) / len(blocks)
    by_blocks = np.square(products / total - correlation * shares).sum() / (1 - shares @ shares)
    pooling = _POOLING if len(held.sizes) > 1 else 1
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


def run_tests(held: HeldOut) -> Tests:
    """Test each component, given the earlier ones.

    A pair of views counts by the product of their strengths. A view with under half the second
    highest would only dilute the component, and is left out.
    """
    values, sizes = held.components.transpose(1, 0, 2), held.sizes
    strengths = held.strengths * (2 * held.strengths >= np.sort(held.strengths, axis=1)[:, -2:-1])
    known = np.isfinite(values)
    values = np.nan_to_num(within_groups(values, held.strata))
    if min(sizes) < _ROWS_ALONE:
        values = _beyond_earlier(values, known, strengths.mean(axis=0))
    else:
        # Each fold mixes the signal in its values way.
        parts = (np.split(each, np.cumsum(sizes[:-1], dtype=int)) for each in (values, known))
        values = np.vstack(list(map(_beyond_earlier, *parts, strengths)))
    weights = np.repeat(strengths, sizes, axis=0) * known
    table = np.array(
        [_test(values[..., k], weights[..., k], k, held) for k in range(values.shape[2])]
    )
    # A component counts only if all before it do, which bounds the chance of any false one.
    return Tests(table[:, 0], table[:, 3:], np.maximum.accumulate(table[:, 1]), table[:, 2])
