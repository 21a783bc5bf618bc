"""Correlations of held-out components, with intervals and p-values."""

from dataclasses import dataclass

import numpy as np
from scipy.stats import t as student

from nmca_lightning.data.order import autocorrelations
from nmca_lightning.data.splits import means_by, sums_by
from nmca_lightning.evidence.plan import Plan
from nmca_lightning.evidence.result import LEVEL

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
    cuts = np.cumsum(sizes[:-1] if min(sizes) >= _ROWS_ALONE else [], dtype=int)
    parts = zip(np.split(components, cuts, axis=1), np.split(plan.strata, cuts), strict=True)
    return np.hstack([_beyond_earlier(*part) for part in parts])


def _memory(members: np.ndarray, plan: Plan) -> np.ndarray:
    """(pairs,) how many rows are worth one independent row, if the two views are unrelated."""
    memory = np.ones(members.shape[2])
    if plan.serial:
        # Bartlett's formula.
        memory = np.maximum(memory, 1 + 2 * autocorrelations(members)[1:].prod(axis=1).sum(axis=0))
    if plan.groups is not None:
        # The same, with one correlation for any two rows of a group.
        mates = max(1e-9, np.square(np.bincount(plan.groups)).sum() / len(members) - 1)
        together = np.square(sums_by(_unit(members), plan.groups)).sum(axis=0)
        memory = np.maximum(memory, 1 + mates * ((together - 1) / mates).clip(0, 1).prod(axis=0))
    return memory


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
    return 1 + np.log2(len(plan.folds))


def _jackknife(values: np.ndarray, plan: Plan, blocks: np.ndarray) -> tuple[float, float]:
    """Fisher's z of (views, rows) values, and its error as shown by leaving out each block."""
    members, known = _pairs(values, plan.strata)
    parts = sums_by(np.hstack([members.prod(axis=1, keepdims=True), members**2]), blocks)
    left_out = np.concatenate([np.zeros_like(parts[:1]), parts])
    cross, first, second = np.moveaxis(parts.sum(axis=0) - left_out, 1, 0)
    found = cross / np.sqrt((first * second).clip(1e-18)) @ _shares(known)
    found = np.arctanh(found.clip(-_NEARLY_ONE, _NEARLY_ONE))
    return found[0], max(1e-9, found[1:].std() * np.sqrt((len(parts) - 1) * _widening(plan)))


def _test(own: np.ndarray, residual: np.ndarray, n_earlier: int, plan: Plan) -> list[float]:
    """One component's p-value, null and interval, from its (views, rows) values and residuals.

    Each is the more cautious of two. Student's test takes the views to be independent. The
    other asks only that blocks of rows be, and so allows for heavy tails, groups, and views
    that share a variance but not a value.
    """
    members, known = _pairs(residual, plan.strata)
    shares = _shares(known)
    memory = _memory(members, plan)
    blocks = _blocks(plan, float(memory.max()))
    if not (others := blocks.max()) or not members.any():
        return [1.0, 1.0, -1.0, 1.0]
    spare = known.sum(axis=(0, 1)) - n_earlier - plan.strata.max()
    free = max(0.5, 1 / (shares**2 / (spare / memory - 1).clip(1)).sum() - 1)
    # Student's t is sinh(z) over this.
    scale = np.sqrt(_widening(plan) / free)

    z, error = _jackknife(residual, plan, blocks)
    # One outlier that only lowers a high correlation inflates that error. The spread of the
    # blocks' products, carried to Fisher's scale, does not mind it.
    sums = sums_by(_unit(members).prod(axis=1) @ shares, blocks)
    spread = sums.std(ddof=1) * np.sqrt(len(sums) * _widening(plan))
    error = min(error, max(1e-9, spread * (z / np.tanh(z) if z else 1)))
    # No test of signs can tell more from this many blocks.
    least = 0.5 ** (others + 1)
    p_value = max(student.sf(np.sinh(z) / scale, free), student.sf(z / error, others), least)
    null = max(np.arcsinh(student.isf(LEVEL, free) * scale), student.isf(LEVEL, others) * error)

    z, error = _jackknife(own, plan, blocks)
    reach = max(student.isf(LEVEL / 2, free) * scale, student.isf(LEVEL / 2, others) * error)
    return [p_value, *np.tanh([null, z - reach, z + reach])]


def run_tests(components: np.ndarray, plan: Plan) -> Tests:
    """Test each of the (views, held-out rows, n) components, given the earlier ones."""
    residuals = _residuals(components, plan)
    table = np.array(
        [_test(components[..., k], residuals[..., k], k, plan) for k in range(components.shape[2])]
    )
    # A component counts only if all before it do, which bounds the chance of any false one.
    p_values = np.maximum.accumulate(table[:, 0])
    return Tests(correlations(components, plan), table[:, 2:], p_values, table[:, 1])
