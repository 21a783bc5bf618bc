"""Correlations of held-out components, with intervals and p-values."""

from dataclasses import dataclass

import numpy as np
from scipy.stats import t as student

from nmca_lightning.evidence.order import autocorrelations
from nmca_lightning.evidence.plan import Plan
from nmca_lightning.evidence.result import LEVEL
from nmca_lightning.splits import means_by, sums_by

# Each fold trains the others' models, so a chance agreement between two folds counts twice, and one
# among three more often still. Simulated nulls of ridge CCA need a little over 2.
_POOLED_VARIANCE = 2.5
_FEWEST_BLOCKS = 10
_NEARLY_ONE = 1 - 1e-15


@dataclass(frozen=True)
class Tests:
    """(n,) each, and (n, 2) intervals; ``Evidence`` describes them."""

    correlations: np.ndarray
    intervals: np.ndarray
    p_values: np.ndarray
    null: np.ndarray


def _pairs(components: np.ndarray, strata: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Both members of each pair of views as (rows, 2, pairs, ...), centred in each stratum and 0
    where either is missing, and whether each of those values is known."""
    members = np.moveaxis(components[np.array(np.triu_indices(len(components), 1))], 2, 0)
    known = np.isfinite(members).all(axis=1, keepdims=True)
    return np.where(known, members - means_by(members, strata, known), 0), known


def _unit(members: np.ndarray) -> np.ndarray:
    """Scaled so that products sum to a correlation. Rounding error is not scaled up."""
    norms = np.linalg.norm(members, axis=0)
    return members / np.where(norms > 1e-9, norms, np.inf)


def _shares(known: np.ndarray) -> np.ndarray:
    """(pairs, ...) each pair of views counts by the rows that it has."""
    counts = known.sum(axis=(0, 1))
    return counts / counts.sum(axis=0).clip(1)


def correlations(components: np.ndarray, plan: Plan) -> np.ndarray:
    """(n,) of (views, held-out rows, n) components, averaged over pairs of views."""
    members, known = _pairs(components, plan.strata)
    return (_unit(members).prod(axis=1).sum(axis=0) * _shares(known)).sum(axis=0)


def _beyond_earlier(components: np.ndarray) -> np.ndarray:
    """Each view's components, less what its earlier ones predict of them."""
    residuals = components.copy()
    for own in residuals:
        has = np.isfinite(own).all(axis=1)
        if has.sum() > own.shape[1] + 1:
            axes, triangle = np.linalg.qr(own[has] - own[has].mean(axis=0))
            own[has] = axes * triangle.diagonal()
    return residuals


def _memory(members: np.ndarray) -> np.ndarray:
    """(pairs,) how many rows of two series are worth one independent row: Bartlett's formula."""
    products = autocorrelations(members)[1:].prod(axis=1)
    return np.maximum(1, 1 + 2 * products.sum(axis=0))


def _blocks(plan: Plan, memory: float) -> np.ndarray:
    """(rows,) codes of sets of rows that are nearly independent of each other."""
    units = np.arange(len(plan.strata)) if plan.groups is None else plan.groups
    if not plan.serial:
        return units
    n_units = units.max() + 1
    count = min(n_units, max(_FEWEST_BLOCKS, int(len(units) / (4 * memory))))
    return units * count // n_units


def _widening(plan: Plan) -> float:
    return _POOLED_VARIANCE if len(plan.folds) > 1 else 1.0


def _interval(own: np.ndarray, plan: Plan, blocks: np.ndarray, free: float) -> list[float]:
    """On Fisher's scale, the wider of the jackknife over blocks and the normal theory."""
    members, known = _pairs(own, plan.strata)
    parts = sums_by(np.hstack([members.prod(axis=1, keepdims=True), members**2]), blocks)
    left_out = np.concatenate([np.zeros_like(parts[:1]), parts])
    cross, first, second = np.moveaxis(parts.sum(axis=0) - left_out, 1, 0)
    found = cross / np.sqrt((first * second).clip(1e-18)) @ _shares(known)
    found = np.arctanh(found.clip(-_NEARLY_ONE, _NEARLY_ONE))
    whole, others = found[0], len(parts) - 1
    reach = np.sqrt(_widening(plan)) * max(
        student.isf(LEVEL / 2, others) * np.sqrt(others) * found[1:].std(),
        student.isf(LEVEL / 2, free) / np.sqrt(free),
    )
    return [np.tanh(whole - reach), np.tanh(whole + reach)]


def _test(own: np.ndarray, residual: np.ndarray, n_earlier: int, plan: Plan) -> list[float]:
    """One component's p-value, null and interval, from its (views, rows) values and residuals.

    Two tests must agree. One takes the views to be independent, and holds for skewed data. The
    other asks only that products be as often negative as positive in each block of rows, and
    holds for heavy tails, groups, and views that share a variance but not a value.
    """
    widen = _widening(plan)
    members, known = _pairs(residual, plan.strata)
    members, shares = _unit(members), _shares(known)
    products = members.prod(axis=1) @ shares
    found = float(products.sum().clip(-_NEARLY_ONE, _NEARLY_ONE))
    memory = _memory(members) if plan.serial else np.ones(len(shares))
    blocks = _blocks(plan, float(memory.max()))
    sums = sums_by(products, blocks)
    if len(sums) < 3 or not sums.any():
        return [1.0, 1.0, -1.0, 1.0]

    free_rows = (known.sum(axis=(0, 1)) - n_earlier - plan.strata.max() - 1).clip(1)
    free = max(0.5, 1 / (shares**2 * memory / free_rows).sum() - 1)
    error = max(1e-300, np.sqrt(widen * len(sums)) * sums.std(ddof=1))
    p_value = max(
        student.sf(found * np.sqrt(free / widen / (1 - found**2)), free),
        student.sf(found / error, len(sums) - 1),
        0.5 ** len(sums),
    )
    critical = student.isf(LEVEL, free)
    null = max(
        critical / np.sqrt(free / widen + critical**2), student.isf(LEVEL, len(sums) - 1) * error
    )
    return [p_value, min(1.0, null), *_interval(own, plan, blocks, free)]


def run_tests(components: np.ndarray, plan: Plan) -> Tests:
    """Test each of the (views, held-out rows, n) components, given the earlier ones."""
    residuals = _beyond_earlier(components)
    table = np.array(
        [_test(components[..., k], residuals[..., k], k, plan) for k in range(components.shape[2])]
    )
    # A component counts only if all before it do, which bounds the chance of any false one.
    p_values = np.maximum.accumulate(table[:, 0])
    return Tests(correlations(components, plan), table[:, 2:], p_values, table[:, 1])
