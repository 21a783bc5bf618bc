"""The final model, the candidates that are tested in its place, and the choice of K."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from nmca_lightning._data.rows import Rows
from nmca_lightning._notices import notify
from nmca_lightning.errors import InputError
from nmca_lightning.evidence.candidates import Candidates, has_cca_heads, straight_lines
from nmca_lightning.evidence.fitter import Fitter
from nmca_lightning.evidence.plan import MANY_ROWS, Design, Plan, plan_folds
from nmca_lightning.evidence.result import FURTHER_LEVEL, LEVEL
from nmca_lightning.models import MultiviewModel, SplineNMCA
from nmca_lightning.progress import Progress
from nmca_lightning.solvers.search import curve_rows

# Cross-validation is for fits within these sizes: the views' ranks, rows times that, and values.
_CHEAP_RANK, _CHEAP_SOLVE, _CHEAP_DATA = 400, 200_000, 1_000_000
# What the final model may do without. Only a few huge groups make a plan hold out more.
_SPARE_SHARE, _SPARE_ROWS = 0.25, 15_000
_LOOK_AHEAD = 4
# Curves are not learned again once they have seen so many rows, and nearly all that any fit would
# give them. Those with few parameters need only most, if a fit is costly.
_ENOUGH_ROWS, _NEARLY_ALL, _MOST = 1000, 0.8, 0.6
# More components than this slow a spline fit greatly and hardly change its curves.
_MOST_FOR_CURVES, _MOST_REFITS = 10, 2


@dataclass(frozen=True)
class Selection:
    """The final model and its stand-ins.

    Attributes:
        n_components: K. If it is 0, the model has one component all the same.
        candidates: K of them, or more under "auto". None if no rows could be held out.
        is_refitted: False if the final model is itself the one that was tested.
    """

    model: MultiviewModel
    n_components: int
    candidates: Candidates | None
    is_refitted: bool = True


def _is_cheap(rows: Rows) -> bool:
    rank = sum(min(rows.count, math.prod(view.shape[1:])) for view in rows.data.views)
    return (
        rank <= _CHEAP_RANK
        and rows.count * rank <= _CHEAP_SOLVE
        and rows.count * rows.row_values <= _CHEAP_DATA
    )


def _has_unpaired_features(model: MultiviewModel) -> bool:
    """Whether each view's features were fitted to it alone, so that only the heads saw pairs."""
    return has_cca_heads(type(model)) and not any(own["paired"] for own in model.record.curves)


def _count(
    models: Sequence[MultiviewModel], plan: Plan, most: int | None = None
) -> tuple[int, Candidates]:
    """How many components in a row pass, among the models' own and the next directions."""
    total = most or max(model.n_components for model in models) + _LOOK_AHEAD
    while True:
        extends = has_cca_heads(type(models[0]))
        candidates = Candidates.of(models, plan, total if extends else None)
        p_values = candidates.tests().p_values
        count = int(np.sum(p_values[0] < LEVEL) + np.sum(p_values[1:] < FURTHER_LEVEL))
        if count < total or most or not extends:
            return count, candidates
        total *= 3


def _propose(fitter: Fitter, rows: Rows, serial: bool) -> MultiviewModel:
    """A model of ``rows`` with as many components as these rows alone suggest."""
    if has_cca_heads(fitter.kind) and fitter.kind is not SplineNMCA:
        return fitter(rows, 1)
    try:
        plan = plan_folds(Design(rows, serial, rows.groups, rows.groups))
        linear = straight_lines(plan.folds[0][0])
        if fitter.kind is SplineNMCA:
            count = max(1, _count([linear], plan, _MOST_FOR_CURVES)[0])
        else:
            # Only its own components can be tested, and it may find more than straight lines do.
            count, found = _count([linear], plan)
            count = min(count + max(3, count // 2), found.held.shape[2])
    except InputError:
        return fitter.spare()(rows, 1)
    model = fitter.spare()(rows, count)
    for _ in range(_MOST_REFITS * (fitter.kind is SplineNMCA)):
        # Curves that were fitted to a few components usually show all the others.
        if _has_unpaired_features(model) or model.n_components == _MOST_FOR_CURVES:
            break
        if (count := _count([model], plan, _MOST_FOR_CURVES)[0]) in (0, model.n_components):
            break
        model = fitter(rows, count)
    return model


def _choose(fitter: Fitter, rows: Rows, design: Design, bar: Progress) -> Selection:
    bar.title, cheap = "Choosing K", _is_cheap(design.rows)
    plan = plan_folds(
        design, cheap and fitter.kind.is_solved and not has_cca_heads(fitter.kind)
    ).bounded()
    models = [_propose(fitter, train, design.serial) for train, _ in plan.folds]
    tested, n_seen = models[0], plan.folds[0][0].count
    if cheap and design.splitter is None and _has_unpaired_features(tested):
        plan = plan_folds(design, cross_validate=True)
        models *= len(plan.folds)
    count, candidates = _count(models, plan)
    bar.title, bar.detail = "Fitting all rows", f"K = {count}"
    if isinstance(tested, SplineNMCA) and not count:
        return Selection(fitter(rows, 1, curves_of=tested), count, candidates)
    if isinstance(tested, SplineNMCA) and not tested.lacks_rows and n_seen >= _ENOUGH_ROWS:
        share = n_seen / curve_rows(rows).count
        if tested.has_plain_heads and share >= (_NEARLY_ALL if cheap else _MOST):
            return Selection(fitter(rows, count, curves_of=tested), count, candidates)
        if count == tested.n_components and share >= _NEARLY_ALL:
            return Selection(tested, count, candidates, is_refitted=False)
    return Selection(fitter(rows, max(1, count)), count, candidates)


def _check(
    fitter: Fitter, rows: Rows, design: Design, count: int | None, bar: Progress
) -> Selection:
    plan = plan_folds(design)
    spared = rows.count - (train := plan.folds[0][0]).count
    if (
        rows.count > MANY_ROWS
        and len(plan.folds) == 1
        and spared <= min(_SPARE_SHARE * rows.count, _SPARE_ROWS)
    ):
        model = fitter(train, count)
        return Selection(model, model.n_components, Candidates.of([model], plan, None), False)
    untouched, model = fitter.spare(), fitter(rows, count)
    count, unpaired = model.n_components, _has_unpaired_features(model)
    is_quick = unpaired or (model.is_solved and not has_cca_heads(fitter.kind))
    plan, bar.title = plan_folds(design, is_quick and _is_cheap(rows)).bounded(), "Testing"
    try:
        models = [model if unpaired else untouched.spare()(own, count) for own, _ in plan.folds]
        candidates = Candidates.of(models, plan, count if unpaired else None)
        if candidates.held.shape[2] < count:
            raise InputError(f"They leave room for only {candidates.held.shape[2]} components")
    except InputError as error:
        notify(f"There are no held-out figures, as a fit to part of the rows failed. {error}")
        return Selection(model, count, None)
    return Selection(model, count, candidates)


def select(
    fitter: Fitter, rows: Rows, design: Design, n_components: int | Literal["auto"] | None
) -> Selection:
    """Fit the final model to ``rows``, and its stand-ins to the design's folds. Of very many rows,
    the final model leaves some out itself, unless it has to wait for K."""
    with Progress("Fitting the model") as bar:
        if n_components == "auto":
            return _choose(fitter, rows, design, bar)
        return _check(fitter, rows, design, n_components, bar)
