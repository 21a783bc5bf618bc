"""Each fold's heads, and what they make of the rows that they never saw."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np

from nmca_lightning._data.rows import Rows
from nmca_lightning._data.viewset import value_codes
from nmca_lightning._numerics.budgets import AMPLE_VALUES, QUICK_VALUES
from nmca_lightning._numerics.groups import codes
from nmca_lightning._numerics.threads import in_parallel
from nmca_lightning._pipeline.learner import Learner
from nmca_lightning._predictor.adjustment import Adjustment
from nmca_lightning._predictor.predictor import Predictor
from nmca_lightning.evidence.matching import consensus
from nmca_lightning.evidence.significance import HeldOut

# Five sets of heads are quick while the views' ranks sum to no more than this, and rows times that.
_SMALL_RANK, _SMALL_SOLVE = 400, 200_000

Folds = Sequence[tuple[Rows, Rows]]


def is_small(rows: Rows) -> bool:
    rank = sum(min(rows.count, math.prod(view.shape[1:])) for view in rows.data.views)
    is_narrow = rank <= _SMALL_RANK and rows.count * rank <= _SMALL_SOLVE
    return is_narrow and rows.count * rows.row_values <= QUICK_VALUES


@dataclass(frozen=True)
class Candidates:
    """The components that are tested in the final model's place.

    Attributes:
        probe, probes: Some rows, and (folds, views, those rows, n) every fold's components there.
    """

    folds: Folds
    held: HeldOut
    probe: Rows
    probes: np.ndarray

    @property
    def count(self) -> int:
        return self.probes.shape[3]


def _strata(folds: Folds, model: Predictor) -> np.ndarray:
    """(held-out rows,) codes of the groups whose offset no fit could have removed from them."""
    data, design, parts = folds[0][0].data, folds[0][0].design, []
    assert design is not None
    for number, (train, test) in enumerate(folds):
        columns = [np.full(test.count, number * (design.serial or design.strata is not None))]
        columns += [] if design.strata is None else [design.strata[test.index]]
        for name in (
            covariate["name"] for covariate in model.record.covariates if not covariate["knots"]
        ):
            # A level may be held out whole, as a small site is.
            seen, levels = (
                value_codes(data.covariates[name][rows.index]) for rows in (train, test)
            )
            columns.append(np.where(np.isin(levels, seen), np.inf, levels))
        parts.append(np.column_stack(columns))
    return np.unique(np.vstack(parts), axis=0, return_inverse=True)[1]


def hold_out(learner: Learner, models: Sequence[Predictor], folds: Folds, count: int) -> Candidates:
    """At most ``count`` components from each fold's features in ``models``.

    The adjustment for covariates is fitted without the test rows too. Residuals of one regression
    mirror each other, which a fit would learn.
    """
    first, probe = folds[0][0], folds[0][0].few()
    # The table also serves the final fit, so it takes every row if there is room.
    tabled = folds if first.count * first.row_values <= AMPLE_VALUES else None
    folds = [(train.ample(), test) for train, test in folds]
    parts = [probe, *chain(*(tabled or folds))]
    used = np.unique(np.concatenate([rows.index for rows in parts]))
    for model in dict.fromkeys(models):
        model.tabulate(first.at(used))

    def fit_fold(model: Predictor, fold: tuple[Rows, Rows]) -> list[np.ndarray]:
        (train, test), adjustment = fold, Adjustment()
        adjustment.fit(model.unadjusted, train, model.record)
        features = partial(model.features, adjustment=adjustment)
        heads, strengths = learner.heads(model, features, train, count)
        found = [rows.collect(lambda views: heads(features(views)), 1) for rows in (test, probe)]
        return [part.numpy(force=True) for part in (*found, strengths)]

    found = in_parallel(fit_fold, models, folds, size=first.count * first.row_values // 4)
    room = min(count, *(fold[0].shape[2] for fold in found))
    tested, probed, strengths = zip(*([x[..., :room] for x in fold] for fold in found), strict=True)
    signs = [np.where((consensus(z) * consensus(probed[0])).sum(axis=0) < 0, -1, 1) for z in probed]
    assert first.design is not None
    held = HeldOut(
        components=np.hstack(list(map(np.multiply, tested, signs))),
        strengths=np.stack(strengths),
        sizes=[test.count for _, test in folds],
        units=codes(np.concatenate([first.design.units[test.index] for _, test in folds])),
        strata=_strata(folds, models[0]),
        serial=first.design.serial,
    )
    return Candidates(folds, held, probe, np.stack(list(map(np.multiply, probed, signs))))
