"""A Trainer's progress, on the line that the rest of the package uses."""

from contextlib import ExitStack
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar

from nmca_lightning.progress import Progress

_TITLES = {"fit": "Training", "validate": "Validating", "test": "Testing", "predict": "Predicting"}


def _out_of(count: int, most: int | None) -> str:
    return f"{count} of {most}" if most and most > 0 else str(count)


class StatusLine(ProgressBar):
    """Stands in for Lightning's bars, which nest and redraw at every step even in a log file."""

    def __init__(self) -> None:
        super().__init__()
        self._shown, self._score = True, ""
        self._line, self._open = Progress(), ExitStack()

    def disable(self) -> None:
        self._shown = False

    def enable(self) -> None:
        self._shown = True

    def announce(self, title: str) -> None:
        """Name the work in hand, which may come before the Trainer's first hook."""
        self._open.close()
        self._line = self._open.enter_context(Progress(title, self._shown))

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self.announce(_TITLES[stage])

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        score = trainer.callback_metrics.get("score")
        self._score = "" if score is None else f", score {score:.4f}"

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        epoch = _out_of(trainer.current_epoch + 1, trainer.max_epochs)
        step = _out_of(trainer.global_step, trainer.max_steps)
        self._line.detail = f"epoch {epoch}, step {step}{self._score}"

    def _count_batch(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if trainer.state.fn != "fit":
            self._line.update()

    def _end_scoring(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Lightning prints the scores before it tears down.
        if trainer.state.fn != "fit":
            self._open.close()

    def _close(self, *_: Any, **__: Any) -> None:
        self._open.close()

    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _count_batch
    on_validation_end = on_test_end = _end_scoring
    teardown = on_exception = _close
