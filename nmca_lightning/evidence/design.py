"""How the rows depend on each other, and so how they must be held out and compared."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.stats import f as snedecor
from scipy.stats import rankdata

from nmca_lightning._data.order import MANY_GROUPS, Explain, find_order, rank_signals
from nmca_lightning._data.repeats import Repeats, near_copies, row_keys
from nmca_lightning._data.rows import Rows
from nmca_lightning._data.splits import codes, means_by, sums_by
from nmca_lightning._data.viewset import ViewSet, default_names
from nmca_lightning._notices import notify
from nmca_lightning._predictor.adjustment import covariate_terms, describe_covariates
from nmca_lightning.errors import CollapseError
from nmca_lightning.evidence.plan import MANY_ROWS, Design, plan_folds
from nmca_lightning.evidence.result import FURTHER_LEVEL, LEVEL
from nmca_lightning.evidence.significance import run_tests
from nmca_lightning.solvers.linear import fit_linear

_SCREENED_ROWS, _SCREENED_SIGNALS, _SCREENED_COMPONENTS = 4000, 48, 5
# Offsets that hold less of a view's variance than this do no harm.
_SLIGHT_OFFSETS = 0.03
_FEWEST_UNITS, _MOST_CLASSES = 10, 64
_KEYED_CHANNELS = 32


def _in_canonical_order(rows: Rows) -> Rows:
    """In an order that follows from their ranks alone, so that the given one does not matter."""
    if rows.count > MANY_ROWS or not all(isinstance(view, np.ndarray) for view in rows.data.views):
        return rows
    keys = np.zeros(rows.count, np.uint64)
    for view in rows.data.views:
        flat = view.reshape(len(view), -1)
        values = flat[:, :: -(-flat.shape[1] // _KEYED_CHANNELS)][rows.index]
        keys += row_keys(rankdata(np.nan_to_num(values, nan=np.inf), axis=0).astype(float))
    groups = np.arange(rows.count) if rows.groups is None else codes(rows.groups)
    by_group = pd.Series(keys).groupby(groups).transform("min").to_numpy()
    return Rows(rows.data, rows.index[np.lexsort([keys, by_group])])


def _linear_components(
    signals: list[np.ndarray], design: Design, most: int = _SCREENED_COMPONENTS
) -> tuple[int, Any]:
    """How many components ridge CCA finds in (rows, signals) views, and all that it tried."""
    names, index = default_names(len(signals)), np.arange(len(signals[0]))
    rows = Rows(ViewSet(signals, names, [None] * len(signals), index), index)
    count = min(most, rows.count // 8, *(np.linalg.matrix_rank(x) for x in signals))
    if count < 1:
        return 0, None
    plan = plan_folds(replace(design, rows=rows), cross_validate=True)
    try:
        held = [
            fit_linear(list, train, count).directions(own.take().views) for train, own in plan.folds
        ]
    except CollapseError:
        # A fold can lack a direction that only a few rows have.
        return _linear_components(signals, design, count - 1)
    found = int(np.sum(run_tests(np.hstack(held), plan).p_values < FURTHER_LEVEL))
    return found, fit_linear(list, rows, count).directions if found else None


def _offsets_are_shared(means: np.ndarray, level: float) -> bool:
    """Whether (views, groups, K) means agree, along directions that were fitted without them."""
    n_views, n_groups, count = means.shape
    common, free = means.mean(axis=0), (n_groups - 1) * count
    ratio = n_views * (n_views - 1) * np.square(common).sum() / np.square(means - common).sum()
    return snedecor.sf(ratio, free, free * (n_views - 1)) < level


@dataclass(frozen=True)
class _Screen:
    """What ridge CCA of ranks shows about grouped rows."""

    shares_within: bool
    must_centre: bool


def _screen(rows: Rows, groups: np.ndarray, serial: bool, level: float) -> _Screen:
    """A group's mean may be signal or a session's offset. It is taken out only where views agree
    within groups, and the groups' means are large and show no such agreement."""
    step = -(-rows.count // _SCREENED_ROWS)
    # Of too many rows, small groups are sampled whole and large ones are thinned.
    kept = (groups if groups.max() > _SCREENED_ROWS / 10 else np.arange(rows.count)) % step == 0
    groups, sample = codes(groups[kept]), Rows(rows.data, rows.index[kept])
    sizes, signals = np.bincount(groups), rank_signals(sample, _SCREENED_SIGNALS)
    within = [x - means_by(x, groups) for x in signals]
    if not (free := sample.count - len(sizes)) or not all(x.size for x in signals):
        return _Screen(False, False)
    many = len(sizes) >= MANY_GROUPS
    design = Design(sample, serial, groups, groups if many else None, groups)
    found, directions = _linear_components(within, design)
    offsets = [1 - np.square(x).sum(axis=0).mean() / free for x in within]
    if not found or sorted(offsets)[-2] < _SLIGHT_OFFSETS:
        return _Screen(bool(found), False)
    means = [sums_by(x, groups) / sizes[:, None] for x in signals]
    means = [x - x.mean(axis=0) for x in means]
    along = np.stack([x @ w.numpy() for x, w in zip(means, directions.weights, strict=True)])
    # Classes differ along weaker directions too, which the rows within them barely confirm.
    is_signal = (
        _offsets_are_shared(along[..., :found], level)
        or _offsets_are_shared(along, FURTHER_LEVEL)
        or (many and _linear_components(means, Design(sample))[0])
    )
    return _Screen(True, not is_signal)


def _explainer(rows: Rows) -> Explain | None:
    if not (covariates := describe_covariates(rows)):
        return None
    context = torch.as_tensor(rows.data.context)
    return lambda some: covariate_terms(covariates, context[some.index]).numpy()


def find_design(rows: Rows, splitter: Any = None) -> tuple[Rows, Design]:
    """The rows for the final fit, and the design under which its components are tested.

    Args:
        splitter: A scikit-learn splitter, by which the user states the design.
    """
    if splitter is not None:
        return rows, Design(rows, units=rows.groups, splitter=splitter)
    data, repeats, tested = rows.data, Repeats(rows), rows
    if (copies := repeats.copies) is not None:
        tested = Rows(data, rows.index[np.unique(copies, return_index=True)[1]])
    has_classes = data.labels is not None and codes(data.labels).max() < _MOST_CLASSES
    order = find_order(tested, data.labels if has_classes else None, _explainer(rows))
    if not order.serial and order.runs is None:
        tested = _in_canonical_order(tested)
    groups = order.runs if tested.groups is None else codes(tested.groups)
    if groups is None or not groups.any():
        if order.serial:
            return rows, Design(tested, serial=True)
        if (sets := near_copies(rows) if repeats.samples is None else repeats.samples) is None:
            return rows, Design(tested)
        data = _grouped(data, rows, sets)
        samples = codes(np.asarray(data.groups)[tested.index])
        design = Design(tested, whole=samples, units=samples, noun="set of repeated rows")
        rows = Rows(data, rows.index) if samples.max() < 0.9 * rows.count else rows
        return rows, design if samples.max() + 1 < tested.count else Design(tested)
    are_runs, n_groups = order.runs is not None, groups.max() + 1
    screen = _screen(tested, groups, order.serial, LEVEL if are_runs else FURTHER_LEVEL)
    if screen.must_centre:
        notify(
            f"The rows come in {n_groups} {'runs' if are_runs else 'groups'} whose means the views "
            "do not share, so each one's offset is removed" + ". Give classes as labels" * are_runs
        )
        if are_runs:
            runs = groups if copies is None else groups[copies]
            data = _grouped(data, rows, np.char.add("run ", runs.astype(str)))
        data = replace(data, centres_groups=True)
        rows, tested = Rows(data, rows.index), Rows(data, tested.index)
    are_units = n_groups >= (MANY_GROUPS if screen.shares_within else _FEWEST_UNITS)
    if are_runs and not screen.must_centre and (screen.shares_within or not are_units):
        return rows, Design(tested, runs=groups)
    strata = groups if screen.must_centre or not are_units else None
    noun = "run" if are_runs else "group"
    return rows, Design(
        tested, order.serial, groups, groups if are_units else None, strata, noun=noun
    )


def _grouped(data: ViewSet, rows: Rows, groups: np.ndarray) -> ViewSet:
    """``data`` with these groups for ``rows``, and none for the others."""
    every = np.full(len(data), None, object)
    every[rows.index] = groups
    return replace(data, groups=every)
