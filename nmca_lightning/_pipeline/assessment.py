"""From the tested candidates to the figures that the user sees."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch

from nmca_lightning._data.rows import Rows
from nmca_lightning._pipeline.held_out import Candidates, hold_out
from nmca_lightning._pipeline.learner import Learner
from nmca_lightning._pipeline.solved import Linear
from nmca_lightning._predictor.predictor import Predictor
from nmca_lightning.errors import InputError
from nmca_lightning.evidence.marks import mark_components
from nmca_lightning.evidence.matching import as_final, best_match, consensus, find_members
from nmca_lightning.evidence.origins import mark_origins
from nmca_lightning.evidence.result import FURTHER_LEVEL, LEVEL, Evidence
from nmca_lightning.evidence.significance import run_tests

# Values in a row beyond which the linear baseline would need gigabytes, as for large images.
_WIDEST_BASELINE = 100_000


@dataclass(frozen=True)
class Assessment:
    """What held-out rows say of a model. All but the evidence is None if none could be held out.

    Attributes:
        members: (views, K) True where a view shares a component.
        matched: (views, held-out rows, K) the candidates, mixed to match the model's components.
    """

    evidence: Evidence
    candidates: Candidates | None = None
    members: np.ndarray | None = None
    matched: np.ndarray | None = None


def untested(rows: Rows, count: int) -> Assessment:
    assert rows.design is not None
    blank, scheme = np.full(count, np.nan), "No rows could be held out."
    ends, marks = np.c_[blank, blank], [""] * count
    return Assessment(Evidence(blank, ends, blank, blank, blank, marks, scheme, rows.design.serial))


def _components(model: Predictor, rows: Rows) -> np.ndarray:
    return rows.collect(model.aligned, dim=1).numpy(force=True)


class _Baseline(Linear):
    """Ridge CCA with no more care than the contest of curves gives it."""

    def is_rough(self, model: Predictor) -> bool:
        return True


def _linear_correlations(candidates: Candidates, count: int) -> np.ndarray:
    """(count,) those of ridge CCA on the same folds; NaN for directions that it lacks."""
    found, (train, _) = np.full(count, np.nan), candidates.folds[0]
    if train.row_values <= _WIDEST_BASELINE:
        with suppress(InputError):
            models = [Linear().features(train, 1)] * len(candidates.folds)
            held = hold_out(_Baseline(), models, candidates.folds, count).held
            found[: held.components.shape[2]] = run_tests(held).correlations
    return found


def _members(
    learner: Learner, model: Predictor, rows: Rows, candidates: Candidates, n_passed: int
) -> np.ndarray:
    """(views, K) which views share each component. If some belong to only a few views, the model
    is turned so that they stand apart, and ``shared`` then draws on those views alone."""
    count, held = model.n_components, candidates.held
    members = np.tile(np.arange(count) < n_passed, (len(model.shapes), 1))
    if len(members) == 2 or not n_passed:
        return members
    if (found := find_members(held, candidates.probes, count))[:, :n_passed].all():
        return members
    heads, strengths = learner.heads(model, model.features, rows, count)
    if strengths.shape[1] < count:
        return members
    model.set_heads(heads)
    match = best_match(
        consensus(_components(model, candidates.probe), strengths.numpy(force=True)),
        consensus(candidates.probes[0], held.strengths[0])[:, :count],
    )
    members &= found[:, match]
    sample, held_out = (
        rows.few(),
        torch.tensor(model.record.held_out) if model.record.held_out else None,
    )
    model.calibrate(
        sample.collect(model.aligned, dim=1), sample, held_out, members=torch.as_tensor(members)
    )
    return members


def assess(
    learner: Learner,
    model: Predictor,
    rows: Rows,
    candidates: Candidates,
    count: int,
    is_straight: bool,
    is_tested: bool,
) -> Assessment:
    """The figures for the final ``model`` of ``rows``, which has ``count`` components.

    Args:
        is_straight: Whether the candidates are their own linear baseline.
        is_tested: Whether the model's features are themselves the ones that were tested.
    """
    assert rows.design is not None
    held, tests = candidates.held, run_tests(candidates.held)
    n = min(count + 1, candidates.count)
    members = _members(
        learner, model, rows, candidates, int(np.sum(tests.p_values[:count] < LEVEL))
    )
    marks, stability, matched = [], None, None
    if count:
        sample = rows.at(np.sort(rows.few().index))
        components = _components(model, sample)
        found = zip(mark_components(components), mark_origins(components, sample), strict=True)
        marks = ["; ".join(filter(None, [first, *others])) for first, others in found]
        final = _components(model, candidates.probe)
        # A fit to fewer rows may rank one of the final components lower.
        matched = as_final(held, candidates.probes, final, candidates.count)
        if not is_tested:
            refit = as_final(held, candidates.probes, final, count)
            tested = np.hstack([_components(model, test) for _, test in candidates.folds])
            pair = np.stack([consensus(refit), consensus(tested)])
            stability = np.array([test.correlations[0] for test in held.each(pair)])
    if n > count:
        near_miss = f"misses the {FURTHER_LEVEL:.0%} level that a further component must reach"
        marks.append(near_miss if tests.p_values[count] < LEVEL else "")
    evidence = Evidence(
        **{name: values[:n] for name, values in vars(tests).items()},
        linear=tests.correlations[:n] if is_straight else _linear_correlations(candidates, n),
        marks=marks,
        scheme=rows.design.describe(rows.count, held.sizes),
        serial=held.serial,
        n_held_out=sum(held.sizes),
        stability=stability,
    )
    return Assessment(evidence, candidates, members[:, :count], matched)
