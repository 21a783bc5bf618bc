"""Fits that leave rows out, so that those rows can judge them."""

from dataclasses import dataclass
from typing import Literal

from nmca_lightning.data.order import looks_serial
from nmca_lightning.data.rows import Rows
from nmca_lightning.errors import InputError
from nmca_lightning.evidence.candidates import Candidates
from nmca_lightning.evidence.fitter import Fitter
from nmca_lightning.evidence.plan import MANY_ROWS, Plan, plan_folds
from nmca_lightning.evidence.selection import count_shared, propose
from nmca_lightning.models.base import MultiviewModel
from nmca_lightning.notices import notify
from nmca_lightning.progress import Progress

# Cross-validation is for fits within these sizes: rows times rank, and rows times channels.
_CHEAP_SOLVE, _CHEAP_DATA = 60_000, 1_000_000
# What the final model may do without. Only a few huge groups make a plan hold out more.
_SPARE_SHARE, _SPARE_ROWS = 0.25, 15_000


@dataclass(frozen=True)
class Trial:
    """The final model, and the fits that stand in for it on held-out rows.

    Attributes:
        n_components: K. If it is 0, the model has one component all the same.
        n_reported: K, and one more if a candidate was rejected.
        fits: One for each of the plan's folds; none if the rows could not be spared.
    """

    model: MultiviewModel
    n_components: int
    n_reported: int
    plan: Plan
    fits: list[Candidates]


def _plan(fitter: Fitter, rows: Rows) -> Plan:
    rank = min(rows.count, rows.row_values)
    cheap = rows.count * rank <= _CHEAP_SOLVE and rows.count * rows.row_values <= _CHEAP_DATA
    return plan_folds(rows, looks_serial(rows), fitter.kind.is_solved and cheap)


def _choose(fitter: Fitter, rows: Rows, bar: Progress) -> Trial:
    plan, models = _plan(fitter, rows).bounded(), []
    bar.title = "Choosing K"
    for number, (train, _) in enumerate(plan.folds, 1):
        bar.detail = f"fold {number} of {len(plan.folds)}"
        models.append(propose(fitter, train, plan.serial))
    count, fits = count_shared(models, plan)
    bar.title, bar.detail = "Fitting all rows", f"K = {count}"
    n_reported = min(count + 1, *(fit.count for fit in fits))
    return Trial(fitter(rows, max(1, count)), count, n_reported, plan, fits)


def _check(fitter: Fitter, rows: Rows, n_components: int | None, bar: Progress) -> Trial:
    plan = _plan(fitter, rows)
    train = plan.folds[0][0]
    spared = rows.count - train.count
    if rows.count > MANY_ROWS and spared <= min(_SPARE_SHARE * rows.count, _SPARE_ROWS):
        model = fitter(train, n_components)
        return Trial(model, model.n_components, model.n_components, plan, [Candidates(model)])
    untouched, plan, fits = fitter.spare(), plan.bounded(), []
    model = fitter(rows, n_components)
    try:
        for number, (train, _) in enumerate(plan.folds, 1):
            bar.title = f"Fit {number} of {len(plan.folds)} for the p-values"
            fits.append(Candidates(untouched.spare()(train, model.n_components)))
    except InputError as error:
        notify(f"There are no held-out figures, as a fit to part of the rows failed. {error}")
        fits = []
    return Trial(model, model.n_components, model.n_components, plan, fits)


def run_trial(fitter: Fitter, rows: Rows, n_components: int | Literal["auto"] | None) -> Trial:
    """Fit the final model and its stand-ins. Of very many rows, the final model leaves some out
    itself, unless it has to wait for K."""
    with Progress("Fitting the model") as bar:
        if n_components == "auto":
            return _choose(fitter, rows, bar)
        return _check(fitter, rows, n_components, bar)
