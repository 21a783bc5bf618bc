"""One fit of one method to one draw of the data, and its scores."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from statistics import fmean
from typing import Any

import numpy as np
import torch
from sklearn.base import clone
from sklearn.decomposition import PCA
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor

from nmca_lightning._reproduce.encoder import PaperNetworks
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
Embed = Callable[[list[Tensor]], list[Tensor]]
_SEARCH_STEPS = 400


@dataclass(frozen=True)
class Trial:
    """All that decides a result, in plain values.

    Attributes:
        task: "synthetic", "digits", "faces" or "isa".
        data: Arguments of the task's DataModule, or of ``theorem_trial``.
        seed: Draws the data or its split, the weights and the batches.
        model: A name from the catalogue; None scores the channels themselves.
        options: Arguments of the model's class, or of ``_channels``.
        trainer: Arguments of its Trainer.
        search: Values to try for some options, of which the validation rows choose one each.
    """

    task: str
    data: dict[str, Any]
    seed: int
    model: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    trainer: dict[str, Any] = field(default_factory=dict)
    search: dict[str, list[Any]] = field(default_factory=dict)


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


def _channels(data: MultiviewDataModule, standardise: bool = False, energy: float = 1.0) -> Embed:
    """Each view's channels, or the principal components that hold this share of their variance."""
    steps = [StandardScaler(with_std=standardise), PCA(energy) if energy < 1 else "passthrough"]
    fitted = [clone(make_pipeline(*steps)).fit(view) for view in data.rows("train").take().views]
    return lambda views: [
        torch.as_tensor(own.transform(view)) for own, view in zip(fitted, views, strict=True)
    ]


@torch.no_grad()
def score_digits(embed: Embed, data: MultiviewDataModule, part: str = "test") -> Result:
    """Each view's clustering accuracy, in per cent."""
    batch = data.rows(part).take()
    views = zip(data.data.names, embed(batch.views), strict=True)
    return {name: 100 * float(ClusteringAccuracy()(own, batch.labels)) for name, own in views}


def _score_faces(embed: Embed, data: Faces) -> Result:
    """Each classifier's error on the test rows, in per cent: by view, and their mean."""
    result: Result = {}
    for kind, errors in classification_errors(embed(data.rows("all").take().views), data).items():
        result |= {f"{kind} {view}": 100 * error for view, error in errors.items()}
        result[kind] = 100 * float(np.mean(list(errors.values())))
    return result


_TASKS: dict[str, tuple[type[MultiviewDataModule], Callable[[Any, Any], Result]]] = {
    "synthetic": (Synthetic, _score_synthetic),
    "digits": (Digits, score_digits),
    "faces": (Faces, _score_faces),
}


def fit_trial(trial: Trial, data: MultiviewDataModule) -> MultiviewModel:
    """The trial's model, fitted to ``data``."""
    assert trial.model is not None
    options = dict(trial.options)
    if options.get("encoder") == "paper":
        options["encoder"] = PaperNetworks()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(trial.seed)
        model = model_class(trial.model)(data.view_shapes, **options)
        fit_quietly(model, data, **trial.trainer)
    return model


def _choose(trial: Trial, data: MultiviewDataModule) -> dict[str, Any]:
    """For one option after another, the value whose short fit clusters the validation rows best."""
    chosen = {name: trial.options[name] for name in trial.search}

    @cache
    def accuracy(**options: Any) -> float:
        trainer = {"max_steps": min(_SEARCH_STEPS, trial.trainer["max_steps"])}
        model = fit_trial(replace(trial, options=trial.options | options, trainer=trainer), data)
        return fmean(score_digits(model, data, "val").values())

    for name, values in trial.search.items():
        chosen[name] = values[np.argmax([accuracy(**chosen | {name: own}) for own in values])]
    return chosen


def run_trial(trial: Trial) -> Result:
    """The trial's scores by name; only ``collapsed`` if training ended in a collapse."""
    if trial.task == "isa":
        return dict(theorem_trial(**trial.data, seed=trial.seed))
    source, score = _TASKS[trial.task]
    data = source(**trial.data, seed=trial.seed)
    if trial.model is None:
        return score(_channels(data, **trial.options), data)
    try:
        chosen = _choose(trial, data)
        model = fit_trial(replace(trial, options=trial.options | chosen), data)
    except CollapseError as error:
        return {"collapsed": str(error)}
    with torch.no_grad():
        return score(model, data) | chosen
