"""What every run logs: its scores on held-out rows, and the settings that it really used."""

from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from torchmetrics import MeanMetric

from nmca_lightning.metrics import (
    ClusteringAccuracy,
    ComponentCorrelation,
    CrossViewRecall,
    LinearProbe,
    SubspaceDistance,
)


class Scores(Callback):
    """Logs the correlations, the recall and the loss; dist where the truth is known; and with
    labels a linear probe and, in a test, each view's clustering accuracy.

    Every process scores whole batches, so each row counts once and nothing is left to reduce.
    """

    def __init__(self) -> None:
        self._metrics: dict[tuple[str, int], Any] = {}

    def on_validation_batch_end(
        self, trainer: Trainer, model: Any, outputs: Any, _: Any, __: int, dataloader_idx: int = 0
    ) -> None:
        if not isinstance(outputs, dict) or "views" not in outputs:
            return  # The model has a step of its own.

        def update(name: str, kind: type, *values: Any) -> None:
            if (name, dataloader_idx) not in self._metrics:
                self._metrics[name, dataloader_idx] = kind(sync_on_compute=False)
            self._metrics[name, dataloader_idx].update(*values)

        def whole(share: torch.Tensor) -> torch.Tensor:
            return model.processes.gather_rows(share).cpu()

        batch, views = outputs["batch"], whole(torch.stack(outputs["views"], dim=1)).unbind(1)
        update("correlation", ComponentCorrelation, list(views))
        update("recall", CrossViewRecall, list(views))
        if "loss" in outputs:
            update("loss", MeanMetric, whole(outputs["loss"].reshape(1)).mean(), len(views[0]))
        if "shared" in outputs:
            update("dist", SubspaceDistance, whole(outputs["shared"]), whole(batch.sources))
        labels = batch.labels
        if labels is not None and labels.ndim == 1 and not labels.is_floating_point():
            update("probe", LinearProbe, list(views), labels := whole(labels))
            for name, view in (
                zip(model.record.names, views, strict=True) if trainer.testing else ()
            ):
                update(f"clustering_{name}", ClusteringAccuracy, view, labels)

    def on_validation_epoch_start(self, trainer: Trainer, model: Any) -> None:
        self._metrics = {}

    def on_validation_epoch_end(self, trainer: Trainer, model: Any) -> None:
        part = "test" if trainer.testing else "val"
        are_several = any(index for _, index in self._metrics)
        for (name, index), metric in self._metrics.items():
            tag = f"{part}/{name}" + f"/loader_{index}" * are_several
            values = metric.compute()
            model.log(tag, values.mean(), prog_bar=name in ("correlation", "dist"))
            if name == "correlation":
                model.log_dict({f"{tag}_{k}": value for k, value in enumerate(values.view(-1), 1)})

    on_test_epoch_start: Any = on_validation_epoch_start
    on_test_batch_end: Any = on_validation_batch_end
    on_test_epoch_end: Any = on_validation_epoch_end


class Settings(Callback):
    """Sends the values really used to every logger, and so to ``hparams.yaml``. TensorBoard's
    HParams gets them at the end, with the score of the model that the fit leaves."""

    def _log(self, trainer: Trainer, model: Any, scores: dict[str, float]) -> None:
        for logger in trainer.loggers:
            if isinstance(logger, TensorBoardLogger):
                logger.log_hyperparams(model.settings(), scores, trainer.global_step)
            elif not scores:
                logger.log_hyperparams(model.settings())

    def on_fit_start(self, trainer: Trainer, model: Any) -> None:
        self._log(trainer, model, {})

    def on_fit_end(self, trainer: Trainer, model: Any) -> None:
        if model.record.in_sample:
            self._log(trainer, model, {"score": model.record.score})
