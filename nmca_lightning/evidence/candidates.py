"""Components that were fitted without the rows that will test them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from nmca_lightning._data.rows import Rows
from nmca_lightning._data.splits import means_by
from nmca_lightning._predictor.heads import with_new_heads
from nmca_lightning._predictor.predictor import Predictor
from nmca_lightning.errors import CollapseError
from nmca_lightning.evidence.plan import MANY_ROWS, Plan
from nmca_lightning.evidence.significance import Tests, either_way, run_tests
from nmca_lightning.models import CCA, MultiviewModel, SplineNMCA


def has_cca_heads(kind: type[MultiviewModel]) -> bool:
    """Whether a model with one more component would take it from the same features."""
    return issubclass(kind, CCA | SplineNMCA)


def straight_lines(rows: Rows) -> CCA:
    """Ridge CCA with all but its heads, which ``Candidates.of`` fits."""
    model = CCA(rows.data.shapes, 1)
    model.prepare(rows)
    return model


@torch.no_grad()
def components_of(predictor: Predictor, rows: Rows) -> np.ndarray:
    """(views, rows, n) before any unmixing, NaN where a row lacks a view."""
    return rows.collect(predictor.aligned, dim=1).numpy()


def consensus(components: np.ndarray, strengths: np.ndarray | None = None) -> np.ndarray:
    """(rows, n) the centred mean of (views, rows, n) components over the views that a row has."""
    weights = np.isfinite(components) * (1.0 if strengths is None else strengths[:, None] ** 2)
    mean = np.nansum(components * weights, axis=0) / weights.sum(axis=0).clip(1e-300)
    return mean - mean.mean(axis=0)


def fit_candidates(
    model: MultiviewModel, rows: Rows, total: int | None
) -> tuple[Predictor, np.ndarray]:
    """``with_new_heads`` for ``total`` components, or for as many as the rows have room for."""
    if total is not None:
        total = max(1, min(total, (rows.count - 2) // 2, sorted(model.widths)[-2]))
    while True:
        try:
            found = with_new_heads(model.predictor, rows, total, getattr(model, "ridges", None))
            return found[0], found[1].numpy()
        except CollapseError:
            if total is None or total == 1:
                raise
            total = total - 1 if total < 12 else total * 3 // 4


@dataclass(frozen=True)
class Candidates:
    """Each fold's stand-in for the final model, and what it makes of its held-out rows.

    Attributes:
        held: (views, held-out rows, n), signed alike in all folds.
        strengths: (folds, views, n) how strongly each view takes part in each component.
        run_means: Like ``held``, the mean of each row's run under the fit that it tests.
    """

    plan: Plan
    predictors: list[Predictor]
    held: np.ndarray
    strengths: np.ndarray
    run_means: np.ndarray | None

    @classmethod
    def of(cls, models: Sequence[MultiviewModel], plan: Plan, total: int | None) -> "Candidates":
        """From a model for each fold: its own components, or ``total`` from its features."""
        fits = [
            fit_candidates(m, train, total)
            for m, (train, _) in zip(models, plan.folds, strict=True)
        ]
        predictors = [predictor for predictor, _ in fits]
        count, sample = min(own.n_components for own in predictors), plan.folds[0][0].sample(300)
        first, *others = (consensus(components_of(own, sample))[:, :count] for own in predictors)
        held, means = [], []
        for own, other, (train, rows) in zip(predictors, (first, *others), plan.folds, strict=True):
            signs = np.where((first * other).sum(axis=0) < 0, -1, 1)
            held.append(components_of(own, rows)[..., :count] * signs)
            if plan.runs is not None:
                rest = train.sample(MANY_ROWS)
                every = np.hstack(
                    [held[-1], components_of(own, rest)[..., :count] * signs]
                ).swapaxes(0, 1)
                runs = plan.runs[np.r_[rows.index, rest.index]]
                means.append(means_by(every, runs, np.isfinite(every))[: rows.count].swapaxes(0, 1))
        strengths = np.stack([own[:, :count] for _, own in fits])
        return cls(
            plan, predictors, np.hstack(held), strengths, np.hstack(means) if means else None
        )

    def tests(self) -> Tests:
        pooled = run_tests(self.held, self.plan, self.strengths)
        if self.run_means is None:
            return pooled
        return either_way(pooled, run_tests(self.held - self.run_means, self.plan, self.strengths))
