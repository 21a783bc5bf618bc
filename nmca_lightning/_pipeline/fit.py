"""One fit, from top to bottom: the design, the features, each fold's heads, the test, the model."""

from dataclasses import dataclass, replace
from typing import Literal

import torch

from nmca_lightning._data.rows import Rows
from nmca_lightning._design.search import CV
from nmca_lightning._notices import notify
from nmca_lightning._numerics.budgets import MANY_ROWS
from nmca_lightning._pipeline.assessment import Assessment, assess, untested
from nmca_lightning._pipeline.held_out import Candidates, hold_out, is_small
from nmca_lightning._pipeline.learner import Learner, check_row_count
from nmca_lightning._predictor.predictor import Predictor
from nmca_lightning._predictor.readings import find_limits
from nmca_lightning.errors import InputError
from nmca_lightning.evidence.significance import run_tests
from nmca_lightning.progress import Progress

# Under "auto", this many components are tested beyond those that the features were fitted to.
_LOOK_AHEAD = 4


@dataclass(frozen=True)
class Fit:
    """The model of ``rows``. If K is 0 it has one component all the same."""

    model: Predictor
    rows: Rows
    n_components: int
    assessment: Assessment | None


def _test(
    learner: Learner, rows: Rows, count: int | None, is_last: bool
) -> tuple[Predictor, Rows, Candidates]:
    """The features, the training rows that chose them, and their held-out components."""
    folds = [(train if is_last else train.ample(), test) for train, test in rows.split()]
    train = folds[0][0]
    first = learner.features(train, count, is_last=is_last)
    if learner.saw_pairs(first):
        features = [
            first,
            *(learner.features(rest, first.n_components, first) for rest, _ in folds[1:]),
        ]
    else:
        # Only the heads can overfit the pairing, and they are quick, so every row is tested.
        folds = rows.split(every_row=True) if is_small(rows) else folds
        features = [first] * len(folds)
    total = count or first.n_components + _LOOK_AHEAD
    candidates = hold_out(learner, features, folds, total)
    while not count and run_tests(candidates.held).n_kept == total:
        candidates = hold_out(learner, features, folds, total := 3 * total)
    if count and candidates.count < count:
        raise InputError(f"They leave room for only {candidates.count} components")
    return first, train, candidates


@torch.no_grad()
def fit(
    learner: Learner, rows: Rows, n_components: int | Literal["auto"], cv: CV, tests: bool
) -> Fit:
    """Fit the learner's model to ``rows``, and unless ``tests`` is False, test its components."""
    count = None if n_components == "auto" else n_components
    check_row_count(rows, count or 1)
    rows = Rows(replace(rows.data, limits=find_limits(rows)), rows.index).with_design(cv)
    if count and not tests:
        return Fit(
            learner.finish(learner.features(rows, count, is_last=True), rows, count),
            rows,
            count,
            None,
        )

    # Of very many rows, the final features do without the few that test them.
    (_, test), *others = rows.split()
    is_last = bool(count) and not others and rows.count > max(MANY_ROWS, 4 * test.count)
    with Progress("Testing"):
        try:
            features, train, candidates = _test(learner, rows, count, is_last)
        except InputError as error:
            if count is None:
                raise
            model = learner.finish(learner.features(rows, count, is_last=True), rows, count)
            notify(f"There are no held-out figures, as a fit to part of the rows failed. {error}")
            return Fit(model, rows, count, untested(rows, count))
        count = count or run_tests(candidates.held).n_kept

    with Progress("Fitting all rows"):
        size, is_straight = max(1, count), learner.is_straight(features)
        if not (is_last or learner.keeps(features, train, rows, count)):
            features = learner.features(rows, size, like=features, is_last=True)
        model = learner.finish(features, rows, size)
        return Fit(
            model,
            rows,
            count,
            assess(learner, model, rows, candidates, count, is_straight, is_last),
        )
