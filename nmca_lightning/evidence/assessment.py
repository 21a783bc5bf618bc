"""A fit, with the extra fits that show how far it can be trusted."""

from dataclasses import dataclass

from nmca_lightning.evidence.candidates import Candidates, pool
from nmca_lightning.evidence.fitter import Fitter
from nmca_lightning.evidence.marks import mark_components
from nmca_lightning.evidence.order import looks_serial
from nmca_lightning.evidence.plan import plan_folds
from nmca_lightning.evidence.result import Evidence
from nmca_lightning.evidence.selection import count_shared, propose
from nmca_lightning.evidence.significance import correlations, run_tests
from nmca_lightning.models.base import MultiviewModel
from nmca_lightning.models.classical import CCA
from nmca_lightning.rows import Rows


@dataclass(frozen=True)
class Assessment:
    model: MultiviewModel
    n_components: int
    evidence: Evidence


def assess(fitter: Fitter, rows: Rows, n_components: int | str | None) -> Assessment:
    serial = looks_serial(rows)
    plan = plan_folds(rows, serial, fitter.solved)
    if isinstance(n_components, str):
        trials = [propose(fitter, train, serial) for train, _ in plan.folds]
        count, components, tests = count_shared(trials, plan)
        model = fitter(rows, max(1, count))
        components = components[..., : count + 1]
    else:
        spare = fitter.spare()
        model = fitter(rows, n_components)
        count = model.n_components
        trials = [spare.spare()(train, count) for train, _ in plan.folds]
        components = pool([Candidates(trial) for trial in trials], plan.folds)
    tests, n = run_tests(components, plan), components.shape[2]
    linear = pool([Candidates(Fitter(CCA)(train, n)) for train, _ in plan.folds], plan.folds)
    evidence = Evidence(
        tests.correlations,
        tests.intervals,
        correlations(linear, plan),
        tests.p_values,
        tests.null,
        mark_components(components),
        plan.scheme,
        serial,
        components.shape[1],
    )
    return Assessment(model, count, evidence)
