"""A model's pictures, and the callback that sends them to TensorBoard."""

import time
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger

from nmca_lightning._inspection.figures import model_figures
from nmca_lightning.plots.layout import quiet_fonts

_MOST_VALUES = 2**19


class Figures(Callback):
    """Draws the curves, loadings and components of held-out rows, at times and at the end.

    Args:
        every_n_seconds: Least time between pictures; each round costs about half a second.
        n_components: How many to draw, the most correlated first.
    """

    def __init__(self, every_n_seconds: float = 30.0, n_components: int = 4) -> None:
        self.every_n_seconds, self.n_components = every_n_seconds, n_components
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
        train, val = model.feed.collected("train"), model.feed.collected("val")
        rows = val if val is not None and val.count >= 100 else train
        sample = rows.sample(min(1000, max(100, _MOST_VALUES // rows.row_values)))
        figures = model_figures(model.predictor, sample, most=self.n_components)
        for board in boards:
            for name, figure in figures.items():
                with quiet_fonts():
                    board.experiment.add_figure(name, figure, trainer.global_step, close=False)
        self._drawn_at = time.monotonic()
