"""Which views share each component."""

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment

from nmca_lightning._data.rows import Rows
from nmca_lightning._numerics.columns import column_correlations
from nmca_lightning._predictor.predictor import CALIBRATION_ROWS, Predictor
from nmca_lightning.evidence.candidates import (
    Candidates,
    components_of,
    consensus,
    fit_candidates,
    has_cca_heads,
)
from nmca_lightning.evidence.result import FURTHER_LEVEL
from nmca_lightning.evidence.significance import run_tests
from nmca_lightning.models import MultiviewModel
from nmca_lightning.solvers.linear import Directions, tuning_rows


def _p_values(final: Predictor, strengths: np.ndarray, candidates: Candidates) -> np.ndarray:
    """(views, K) for each view against the others, on each fold's match of each final component."""
    plan, count, pairs = candidates.plan, final.n_components, []
    for own, weights, (train, held) in zip(
        candidates.predictors, candidates.strengths, plan.folds, strict=True
    ):
        sample, n = train.sample(CALIBRATION_ROWS), weights.shape[1]
        likeness = column_correlations(
            consensus(components_of(final, sample), strengths),
            consensus(components_of(own, sample)[..., :n], weights),
        )
        match = linear_sum_assignment(np.abs(likeness), maximize=True)[1]
        values, weights = components_of(own, held)[..., match], weights[:, match]
        others = [
            consensus(np.delete(values, v, 0), np.delete(weights, v, 0)) for v in range(len(values))
        ]
        pairs.append(np.stack([values, others]))
    both = np.concatenate(pairs, axis=2)
    return np.array(
        [
            [run_tests(both[:, v, :, k, None], plan).p_values[0] for k in range(count)]
            for v in range(both.shape[1])
        ]
    )


@torch.no_grad()
def find_members(
    model: MultiviewModel, rows: Rows, candidates: Candidates, n_passed: int
) -> np.ndarray:
    """(views, K) True where a view shares a component. Only the first ``n_passed`` are shared.

    If some belong to only a few views, the model is rotated so that they stand apart, and
    ``shared`` then draws on those views alone.
    """
    predictor, count = model.predictor, model.n_components
    members = np.tile(np.arange(count) < n_passed, (len(predictor.shapes), 1))
    if len(members) == 2 or not n_passed:
        return members
    rotated, strengths = fit_candidates(model, rows, count if has_cca_heads(type(model)) else None)
    if rotated.n_components < count:
        return members
    found = _p_values(rotated, strengths, candidates) < FURTHER_LEVEL
    if found[:, :n_passed].all():
        return members
    # A component that has passed belongs at least to the two views in which it is strongest.
    np.put_along_axis(found, np.argsort(strengths, axis=0)[-2:], True, axis=0)
    found &= members
    predictor.set_heads(
        Directions(*([head[name] for head in rotated.heads] for name in ("weights", "offsets")))
    )
    sample = tuning_rows(rows)
    held_out = torch.tensor(model.record.held_out) if model.record.held_out else None
    predictor.calibrate(
        sample.collect(predictor.aligned, dim=1), sample, held_out, members=torch.from_numpy(found)
    )
    return found
