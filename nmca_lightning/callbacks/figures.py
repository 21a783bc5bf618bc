"""Pictures for TensorBoard."""

import time
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger

from nmca_lightning import plots
from nmca_lightning.encoders.registry import evaluating
from nmca_lightning.rows import rows_of


class Figures(Callback):
    """Draws the channels' curves and the components of held-out rows, at times and at the end.

    Args:
        every_n_seconds: Least time between pictures; each costs about a second.
    """

    def __init__(self, every_n_seconds: float = 30.0) -> None:
        self.every_n_seconds = every_n_seconds
        self._drawn_at = 0.0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._drawn_at = time.monotonic()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if time.monotonic() - self._drawn_at >= self.every_n_seconds:
            self._draw(trainer, pl_module)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._draw(trainer, pl_module)

    def _draw(self, trainer: Trainer, model: Any) -> None:
        boards = [logger for logger in trainer.loggers if isinstance(logger, TensorBoardLogger)]
        if not boards or not trainer.is_global_zero:
            return
        source = getattr(trainer, "datamodule", None)
        rows = rows_of(source, "val" if rows_of(source, "val").count >= 100 else "train").sample(
            1000
        )
        views, data = rows.take().views, rows.data
        with torch.no_grad(), evaluating(model):
            labels = None if data.labels is None else data.labels[rows.index]
            figures = {
                "components": plots.plot_components(model.shared(views).cpu().numpy(), labels)
            }
            if model.linearizes and all(view.ndim == 2 for view in views):
                linearized = [view.cpu().numpy() for view in model.linearize(views)]
                raw = [view.double().numpy() for view in views]
                figures["curves"] = plots.plot_curves(raw, linearized, data.names, data.channels)
        for board in boards:
            for name, figure in figures.items():
                board.experiment.add_figure(name, figure, trainer.global_step, close=False)
        self._drawn_at = time.monotonic()
