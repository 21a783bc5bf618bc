"""Correlations of held-out components, with intervals and p-values."""

from dataclasses import dataclass

import numpy as np
from scipy.stats import t as student

from nmca_lightning.evidence.order import autocorrelations
from nmca_lightning.evidence.plan import Plan
from nmca_lightning.evidence.result import LEVEL
from nmca_lightning.splits import means_by, sums_by

_FEWEST_BLOCKS, _ROWS_ALONE = 10, 50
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


def _beyond_earlier(components: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """Each view's components, rid of the signal that its earlier ones share with other views.

    Regression on a noisy earlier component would leave some of its signal behind, to be found a
    second time. So the other views serve as instruments, steadied by a little of the view itself.
    """
    values = components.transpose(1, 0, 2)
    known = np.isfinite(values)
    values = _unit(np.where(known, values - means_by(values, strata, known), 0))
    steadying = 3 / np.sqrt(len(values))
    for k in range(values.shape[2] - 1):
        own = _unit(values[..., k])
        instrument = _unit(own.sum(axis=1, keepdims=True) - own) + steadying * own
        strength = (instrument * own).sum(axis=0).clip(steadying)
        later = values[..., k + 1 :]
        later -= own[..., None] * np.einsum("rv,rvk->vk", instrument / strength, later)
    return np.where(known, values * np.sqrt(len(values)), np.nan).transpose(1, 0, 2)


def _residuals(components: np.ndarray, plan: Plan) -> np.ndarray:
    """Each fold mixes the signal in its own way, so it is treated alone if it has the rows."""
    sizes = [held.count for _, held in plan.folds]
    cuts = np.cumsum(sizes)[:-1] if min(sizes) >= _ROWS_ALONE else []
    parts = zip(np.split(components, cuts, axis=1), np.split(plan.strata, cuts), strict=True)
    return np.hstack([_beyond_earlier(*part) for part in parts])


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
    """How many times the variance of one held-out set that of pooled folds is.

    Each fold trains the others' models, so a chance agreement of two folds counts twice, and one
    of three more often still. The growth past 2 is set by simulated nulls of ridge CCA.
    """
    n_folds = len(plan.folds)
    return 1.0 if n_folds == 1 else 2 + 0.7 * np.log2(n_folds / 2)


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
    residuals = _residuals(components, plan)
    table = np.array(
        [_test(components[..., k], residuals[..., k], k, plan) for k in range(components.shape[2])]
    )
    # A component counts only if all before it do, which bounds the chance of any false one.
    p_values = np.maximum.accumulate(table[:, 0])
    return Tests(correlations(components, plan), table[:, 2:], p_values, table[:, 1])
