"""How many components to fit, and how many to keep."""

from collections.abc import Sequence

import numpy as np

from nmca_lightning.evidence.candidates import Candidates, pool
from nmca_lightning.evidence.fitter import Fitter
from nmca_lightning.evidence.plan import Plan, plan_folds
from nmca_lightning.evidence.result import LEVEL
from nmca_lightning.evidence.significance import Tests, run_tests
from nmca_lightning.models.base import MultiviewModel
from nmca_lightning.models.classical import CCA
from nmca_lightning.rows import Rows

_FIRST_BATCH = 4


def count_shared(models: Sequence[MultiviewModel], plan: Plan) -> tuple[int, np.ndarray, Tests]:
    """How many candidates pass on the plan's held-out rows, their values, and their tests."""
    total = max(model.n_components for model in models) + _FIRST_BATCH
    while True:
        fits = [
            Candidates.extending(model, train, total)
            for model, (train, _) in zip(models, plan.folds, strict=True)
        ]
        components = pool(fits, plan.folds)
        tests = run_tests(components, plan)
        count = int((tests.p_values < LEVEL).sum())
        if count < total:
            return count, components, tests
        total *= 3


def propose(fitter: Fitter, rows: Rows, serial: bool) -> MultiviewModel:
    """A model whose K these rows alone have chosen."""
    plan = plan_folds(rows, serial, False)
    count = count_shared([Fitter(CCA)(plan.folds[0][0], 1)], plan)[0]
    return fitter.spare()(rows, max(1, count))
