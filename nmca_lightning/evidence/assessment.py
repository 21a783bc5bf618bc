"""From the tested candidates to the figures that the user sees."""

from typing import Any

import numpy as np

from nmca_lightning._data.rows import Rows
from nmca_lightning._predictor.predictor import CALIBRATION_ROWS
from nmca_lightning.errors import InputError
from nmca_lightning.evidence.candidates import Candidates, components_of, consensus, straight_lines
from nmca_lightning.evidence.diagnostics import mark_components
from nmca_lightning.evidence.plan import Plan
from nmca_lightning.evidence.result import FURTHER_LEVEL, LEVEL, Evidence
from nmca_lightning.evidence.selection import Selection
from nmca_lightning.evidence.significance import run_tests
from nmca_lightning.models import CCA, MultiviewModel
from nmca_lightning.models.spline_nmca import SplineNMCA

# Values in a row beyond which the linear baseline would need gigabytes, as for large images.
_WIDEST_BASELINE = 100_000


def _is_ridge_cca(model: MultiviewModel) -> bool:
    kinds = {own["kind"] for own in model.record.curves}
    return (isinstance(model, SplineNMCA) and kinds == {"linear"}) or (
        type(model) is CCA and model.ridges is None and not model.record.n_selected
    )


def _linear_correlations(plan: Plan, count: int) -> np.ndarray:
    """(count,) those of ridge CCA under the same plan; NaN for directions that it lacks."""
    found, plan = np.full(count, np.nan), plan.bounded()
    if (train := plan.folds[0][0]).row_values <= _WIDEST_BASELINE:
        try:
            models = [straight_lines(train)] * len(plan.folds)
            linear = Candidates.of(models, plan, count).tests().correlations[:count]
            found[: len(linear)] = linear
        except InputError:
            pass
    return found


def _correlations(components: np.ndarray, plan: Plan) -> np.ndarray:
    """(n,) of (views, held-out rows, n) components, each on its own."""
    each = np.split(components, components.shape[2], axis=2)
    return np.concatenate([run_tests(own, plan).correlations for own in each])


def as_final(model: MultiviewModel, candidates: Candidates, count: int) -> np.ndarray:
    """(views, held-out rows, K) each fold's components, mixed to match the final model's.

    The mixture is fitted to the fold's training rows.
    """
    parts = []
    for own, (train, held) in zip(candidates.predictors, candidates.plan.folds, strict=True):
        sample = train.sample(CALIBRATION_ROWS)
        fitted = components_of(own, sample)[..., :count]
        mixture = np.linalg.lstsq(
            consensus(fitted), consensus(components_of(model.predictor, sample))
        )[0]
        parts.append(
            (components_of(own, held)[..., :count] - np.nanmean(fitted, axis=(0, 1))) @ mixture
        )
    return np.hstack(parts)


def gather_evidence(selection: Selection, rows: Rows, serial: bool, matched: Any) -> Evidence:
    """The figures for a fit to ``rows``. Call it after any unmixing of the final model.

    Args:
        matched: The result of ``as_final``, if there are candidates and components.
    """
    model, count, candidates = selection.model, selection.n_components, selection.candidates
    if candidates is None:
        blank, scheme = np.full(count, np.nan), "No rows could be held out."
        return Evidence(
            blank, np.c_[blank, blank], blank, blank, blank, [""] * count, scheme, serial
        )
    plan, tests = candidates.plan, candidates.tests()
    n = min(count + 1, len(tests.p_values))
    # The final model's components may be another mixture than the tested ones.
    marks = mark_components(components_of(model.predictor, rows.sample(CALIBRATION_ROWS)))[:count]
    if n > count:
        near_miss = f"misses the {FURTHER_LEVEL:.0%} level that a further component must reach"
        is_near = tests.p_values[count] < LEVEL
        marks += [near_miss] if is_near else mark_components(candidates.held[..., :n], count)
    stability = unmixed = None
    if count:
        if selection.is_refitted:
            final = np.hstack([components_of(model.predictor, held) for _, held in plan.folds])
            stability = _correlations(np.stack([consensus(matched), consensus(final)]), plan)
        if model.record.groups is not None:
            unmixed = _correlations(matched @ model.predictor.unmixing["weights"].numpy(), plan)
    return Evidence(
        **{name: values[:n] for name, values in vars(tests).items()},
        linear=tests.correlations[:n] if _is_ridge_cca(model) else _linear_correlations(plan, n),
        marks=marks,
        scheme=plan.scheme,
        serial=plan.serial,
        n_held_out=candidates.held.shape[1],
        stability=stability,
        unmixed=unmixed,
    )
