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


def _candidates(
    learner: Learner, rows: Rows, count: int | None, is_last: bool
) -> tuple[Predictor, Rows, Candidates]:
    """The features, the training rows that chose them, and their held-out components."""
    folds = rows.split()
    train = folds[0][0] if is_last else folds[0][0].ample()
    features = learner.features(train, count, is_last=is_last)
    if learner.saw_pairs(features):
        rests = [rest.ample() for rest, _ in folds[1:]]
        refits = [learner.features(rest, features.n_components, features) for rest in rests]
        by_fold = [features, *refits]
    else:
        # Only the heads can overfit the pairing, and they are quick, so every row is tested.
        folds = rows.split(every_row=True) if is_small(rows) else folds
        by_fold = [features] * len(folds)
    total = count or features.n_components + _LOOK_AHEAD
    candidates = hold_out(learner, by_fold, folds, total)
    # If all of them pass, look further, until one fails or the views have no more room.
    while not count and run_tests(candidates.held).n_kept == total:
        total *= 3
        candidates = hold_out(learner, by_fold, folds, total)
    if count and candidates.count < count:
        raise InputError(f"Those rows leave room for only {candidates.count} components")
    return features, train, candidates


def _untested(learner: Learner, rows: Rows, count: int) -> Predictor:
    return learner.finish(learner.features(rows, count, is_last=True), rows, count)


@torch.no_grad()
def fit(
    learner: Learner, rows: Rows, n_components: int | Literal["auto"], cv: CV, tests: bool
) -> Fit:
    """Fit the learner's model to ``rows``. Its components are tested if ``tests`` is set or K is
    to be found."""
    count = None if n_components == "auto" else n_components
    check_row_count(rows, count or 1)
    # Gross errors are named first, so that every step reads them as missing.
    rows = Rows(replace(rows.data, limits=find_limits(rows)), rows.index)
    rows = rows.with_design(cv)
    if count and not tests:
        return Fit(_untested(learner, rows, count), rows, count, None)

    # A second fit to very many rows would gain little, if under a quarter were held out.
    (_, test), *other_folds = rows.split()
    fits_once = bool(count) and not other_folds and rows.count > max(MANY_ROWS, 4 * test.count)
    with Progress("Testing"):
        try:
            features, train, candidates = _candidates(learner, rows, count, is_last=fits_once)
        except InputError as error:
            if count is None:
                raise
            model = _untested(learner, rows, count)
            notify(f"There are no held-out figures, as a fit to part of the rows failed. {error}")
            return Fit(model, rows, count, untested(rows, count))
        count = count or run_tests(candidates.held).n_kept

    with Progress("Fitting all rows"):
        size, tested_straight = max(1, count), learner.is_straight(features)
        if not (fits_once or learner.keeps(features, train, rows, count)):
            features = learner.features(rows, size, like=features, is_last=True)
        model = learner.finish(features, rows, size)
        assessment = assess(learner, model, rows, candidates, count, tested_straight, fits_once)
    return Fit(model, rows, count, assessment)
