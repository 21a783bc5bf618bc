"""From a trial's fits to the figures that the user sees."""

import numpy as np

from nmca_lightning.data.rows import Rows
from nmca_lightning.errors import InputError
from nmca_lightning.evidence.candidates import Candidates, consensus, pool
from nmca_lightning.evidence.diagnostics import mark_components
from nmca_lightning.evidence.fitter import Fitter
from nmca_lightning.evidence.plan import MANY_ROWS
from nmca_lightning.evidence.result import FURTHER_LEVEL, LEVEL, Evidence
from nmca_lightning.evidence.significance import correlations, run_tests
from nmca_lightning.evidence.trial import Trial
from nmca_lightning.models.base import MultiviewModel
from nmca_lightning.models.classical import CCA
from nmca_lightning.models.spline_nmca import SplineNMCA
from nmca_lightning.networks.predictor import CALIBRATION_ROWS

# Values in a row beyond which the linear baseline would need gigabytes, as for large images.
_WIDEST_BASELINE = 100_000


def _is_ridge_cca(model: MultiviewModel) -> bool:
    if isinstance(model, SplineNMCA):
        return all(own["kind"] == "linear" for own in model.record.curves)
    return type(model) is CCA and model.ridges is None


def _linear_correlations(trial: Trial) -> np.ndarray:
    """(n,) those of ridge CCA under the same plan; NaN for directions that it lacks."""
    fits, found = [], np.full(trial.n_reported, np.nan)
    for fit, (train, _) in zip(trial.fits, trial.plan.folds, strict=True):
        if _is_ridge_cca(fit.model):
            fits.append(fit)
            continue
        if train.row_values > _WIDEST_BASELINE:
            return found
        rows = train.sample(MANY_ROWS)
        try:
            model = Fitter(CCA)(rows, fit.model.n_components)
        except InputError:
            return found
        fits.append(Candidates.extending(model, rows, trial.n_reported))
    linear = correlations(pool(fits, trial.plan.folds)[..., : len(found)], trial.plan)
    found[: len(linear)] = linear
    return found


def _as_final(trial: Trial) -> np.ndarray:
    """(views, held-out rows, K) each fold's components, mixed to match the final model's.

    The mixture is fitted to the fold's training rows.
    """
    final, parts, count = Candidates(trial.model), [], trial.n_components
    for fit, (train, held) in zip(trial.fits, trial.plan.folds, strict=True):
        sample = train.sample(CALIBRATION_ROWS)
        own = fit(sample)[..., :count]
        mixture = np.linalg.lstsq(consensus(own), consensus(final(sample)))[0]
        parts.append((fit(held)[..., :count] - np.nanmean(own, axis=(0, 1))) @ mixture)
    return np.hstack(parts)


def _marks(trial: Trial, rows: Rows, held: np.ndarray, p_values: np.ndarray) -> list[str]:
    """Of the final model's components, which may be another mixture than the tested ones."""
    count = trial.n_components
    marks = mark_components(Candidates(trial.model)(rows.sample(CALIBRATION_ROWS)))[:count]
    if trial.n_reported > count:
        near_miss = f"misses the {FURTHER_LEVEL:.0%} level that a further component must reach"
        marks += [near_miss] if p_values[-1] < LEVEL else mark_components(held, count)
    return marks


def _unmeasured(trial: Trial) -> Evidence:
    count, scheme = trial.n_components, "No rows could be held out."
    blank, linear, p_values, null = np.full((4, count), np.nan)
    intervals = np.full((count, 2), np.nan)
    return Evidence(
        blank, intervals, linear, p_values, null, [""] * count, scheme, trial.plan.serial
    )


def gather_evidence(trial: Trial, rows: Rows) -> Evidence:
    """The figures for a trial on ``rows``. Call it after any unmixing of the final model."""
    if not trial.fits:
        return _unmeasured(trial)
    plan, model = trial.plan, trial.model
    held = pool(trial.fits, plan.folds)[..., : trial.n_reported]
    tests = run_tests(held, plan)
    stability = unmixed = None
    if trial.n_components:
        matched = _as_final(trial)
        if trial.fits[0].model is not model:
            final = np.hstack([Candidates(model)(own) for _, own in plan.folds])
            stability = correlations(np.stack([consensus(matched), consensus(final)]), plan)
        if model.record.groups is not None:
            unmixed = correlations(matched @ model.predictor.unmixing["weights"].numpy(), plan)
    return Evidence(
        correlations=tests.correlations,
        intervals=tests.intervals,
        linear=_linear_correlations(trial),
        p_values=tests.p_values,
        null=tests.null,
        marks=_marks(trial, rows, held, tests.p_values),
        scheme=plan.scheme,
        serial=plan.serial,
        n_held_out=held.shape[1],
        stability=stability,
        unmixed=unmixed,
    )
