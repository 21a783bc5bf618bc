"""How many components to fit, and how many to keep."""

from collections.abc import Sequence

import numpy as np

from nmca_lightning.data.rows import Rows
from nmca_lightning.evidence.candidates import Candidates, can_extend, pool
from nmca_lightning.evidence.fitter import Fitter
from nmca_lightning.evidence.plan import Plan, plan_folds
from nmca_lightning.evidence.result import FURTHER_LEVEL, LEVEL
from nmca_lightning.evidence.significance import run_tests
from nmca_lightning.models.base import MultiviewModel
from nmca_lightning.models.checks import MIN_ROWS
from nmca_lightning.models.classical import CCA
from nmca_lightning.models.spline_nmca import SplineNMCA

_LOOK_AHEAD = 4
# Up to this many channels in all, a spline fit is cheap enough to repeat.
_NARROW, _MOST_REFITS = 48, 2
_SEARCH_ROWS = 4000
# More components than this slow a wide spline fit greatly and hardly change its curves.
_MOST_BENDING = 10


def _most_components(rows: Rows) -> int:
    return max(1, (rows.count - 2) // 2)


def count_shared(models: Sequence[MultiviewModel], plan: Plan) -> tuple[int, list[Candidates]]:
    """How many components in a row pass on the plan's held-out rows, and each fold's candidates.

    Args:
        models: One for each fold.
    """
    most = min(_most_components(train) for train, _ in plan.folds)
    total = max(model.n_components for model in models) + _LOOK_AHEAD
    while True:
        fits = [
            Candidates.extending(model, train, min(total, most))
            for model, (train, _) in zip(models, plan.folds, strict=True)
        ]
        p_values = run_tests(pool(fits, plan.folds), plan).p_values
        count = int(np.sum(p_values[0] < LEVEL) + np.sum(p_values[1:] < FURTHER_LEVEL))
        if count < total:
            return count, fits
        total *= 3


def _leap(fitter: Fitter, rows: Rows, serial: bool) -> MultiviewModel:
    """One spline component usually straightens the channels well enough to show all the others,
    so the search leaps to their number instead of refitting for each."""
    plan, model = plan_folds(rows, serial), fitter(rows, 1)
    for _ in range(_MOST_REFITS):
        if (count := count_shared([model], plan)[0]) <= model.n_components:
            break
        model = fitter(rows, count)
    return model


def propose(fitter: Fitter, rows: Rows, serial: bool) -> MultiviewModel:
    """A model of ``rows`` with as many components as these rows alone suggest."""
    if rows.count < 3 * MIN_ROWS:
        return fitter.spare()(rows, 1)
    is_spline = fitter.kind is SplineNMCA
    if is_spline and rows.row_values <= _NARROW:
        pilot = rows.sample(_SEARCH_ROWS)
        model = _leap(fitter, pilot, serial)
        return model if pilot is rows else fitter(rows, model.n_components)
    plan = plan_folds(rows, serial)
    count, (linear,) = count_shared([Fitter(CCA)(plan.folds[0][0], 1)], plan)
    if is_spline:
        count = min(count, _MOST_BENDING)
    elif not can_extend(fitter.kind):
        # Only its own components can be tested, and it may find more than straight lines do.
        count = min(count + max(3, count // 2), linear.count)
    return fitter.spare()(rows, max(1, count))
