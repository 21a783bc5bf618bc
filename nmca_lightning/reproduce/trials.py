"""One fit of one method to one draw of the data, and its scores."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nmca_lightning.datamodules import Digits, Faces, MultiviewDataModule, Synthetic
from nmca_lightning.datamodules.faces import classification_errors
from nmca_lightning.errors import CollapseError
from nmca_lightning.isa.trial import theorem_trial
from nmca_lightning.metrics import ClusteringAccuracy, SubspaceDistance
from nmca_lightning.models import NMCA, MultiviewModel
from nmca_lightning.models.catalog import model_class
from nmca_lightning.solvers.procrustes import solve_procrustes
from nmca_lightning.training.trainers import fit_quietly

Result = dict[str, Any]


@dataclass(frozen=True)
class Trial:
    """All that decides a result, in plain values.

    Attributes:
        task: "synthetic", "digits", "faces" or "isa".
        data: Arguments of the task's DataModule, or of ``theorem_trial``.
        seed: Draws the data or its split, the weights and the batches.
        model: A name from the catalogue; None scores the channels as they are.
        options: Arguments of the model's class.
        trainer: Arguments of its Trainer.
    """

    task: str
    data: dict[str, Any]
    seed: int
    model: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    trainer: dict[str, Any] = field(default_factory=dict)


def _dist(estimate: Tensor, sources: Tensor) -> float:
    # The estimate keeps its mean, which is the fault that the zero-mean ablation shows.
    metric = SubspaceDistance(center=False)
    return float(metric(estimate, sources - sources.mean(dim=0)))


def _score_synthetic(model: MultiviewModel, data: Synthetic) -> Result:
    """dist on the training rows, as in the paper, and on fresh ones; and one channel's curve."""
    result: Result = {}
    for name, part in (("training", "train"), ("fresh", "test")):
        batch = data.rows(part).take()
        assert batch.sources is not None
        estimate = model.shared(batch.views)
        estimate = estimate - estimate.mean(dim=0)
        if part == "train" and isinstance(model, NMCA) and model.hparams["keep_best"] is False:
            # The paper scores U, which belongs to the last weights.
            summed = torch.stack(model.predictor.features(batch.views)).sum(dim=0)
            estimate = solve_procrustes(summed, model.hparams["zero_mean"])
        result[name] = _dist(estimate, batch.sources)
    if model.predictor.linearizes:
        train, clean = data.split.train, data.mixtures[0][:, 0]
        rows = train[np.argsort(clean[train])][np.linspace(0, len(train) - 1, 101).astype(int)]
        views = [torch.as_tensor(view[rows]) for view in data.data.views]
        curves = clean[rows], views[0][:, 0], model.linearize(views)[0][:, 0]
        result["curves"] = [curve.tolist() for curve in curves]
    return result


def _components(model: MultiviewModel | None, data: MultiviewDataModule, part: str) -> list[Tensor]:
    views = data.rows(part).take().views
    return views if model is None else model(views)


def _score_digits(model: MultiviewModel | None, data: Digits) -> Result:
    """Each view's clustering accuracy on the test rows, in per cent."""
    labels = data.rows("test").take().labels
    views = zip(data.data.names, _components(model, data, "test"), strict=True)
    return {name: 100 * float(ClusteringAccuracy()(own, labels)) for name, own in views}


def _score_faces(model: MultiviewModel | None, data: Faces) -> Result:
    """Each classifier's error on the test rows, in per cent: by view, and their mean."""
    result: Result = {}
    for kind, errors in classification_errors(_components(model, data, "all"), data).items():
        result |= {f"{kind} {view}": 100 * error for view, error in errors.items()}
        result[kind] = 100 * float(np.mean(list(errors.values())))
    return result


_TASKS: dict[str, tuple[type[MultiviewDataModule], Callable[[Any, Any], Result]]] = {
    "synthetic": (Synthetic, _score_synthetic),
    "digits": (Digits, _score_digits),
    "faces": (Faces, _score_faces),
}


def run_trial(trial: Trial) -> Result:
    """The trial's scores by name; only ``collapsed`` if training ended in a collapse."""
    if trial.task == "isa":
        return dict(theorem_trial(**trial.data, seed=trial.seed))
    source, score = _TASKS[trial.task]
    data, model = source(**trial.data, seed=trial.seed), None
    if trial.model is not None:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(trial.seed)
            model = model_class(trial.model)(data.view_shapes, **trial.options)
            try:
                fit_quietly(model, data, **trial.trainer)
            except CollapseError as error:
                return {"collapsed": str(error)}
    with torch.no_grad():
        return score(model, data)
