"""Trainers for the command line and for library calls: self-stopping and free of stray notices."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.utilities import rank_zero_only

from nmca_lightning.callbacks.status import status_line
from nmca_lightning.datamodules.base import MultiviewDataModule
from nmca_lightning.models.base import MultiviewModel
from nmca_lightning.models.closed_form import ClosedFormModel
from nmca_lightning.progress import Progress

PATIENCE = 8
_STRAY_WARNINGS = (
    "GPU available but not used",
    ".*It is recommended to use `self.log.*sync_dist=True",
    "You're resuming from a checkpoint that ended before the epoch ended",
    "Checkpoint directory .* exists and is not empty",
    "Be aware that when using `ckpt_path`",
    "The dirpath has changed from",
    "Using `DistributedSampler` with the dataloaders",
    "The `srun` command is available",
    "Starting from v1.9.0, `tensorboardX`",
)


class SelfStopping(EarlyStopping):
    """Stops once ``patience`` epochs in a row have not raised the held-out correlation."""

    def __init__(self, patience: int = PATIENCE) -> None:
        super().__init__(
            "score", min_delta=3e-4, patience=patience, mode="max", check_on_train_epoch_end=True
        )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A run that was killed after its last epoch must not gain another when it resumes.
        if 0 < self.wait_count >= self.patience:
            trainer.should_stop = True


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Drop Lightning's tips, its warnings about things that this package handles, and the notices
    that further processes would repeat."""
    least = {"lightning.pytorch": logging.WARNING, "lightning.fabric": logging.WARNING}
    if getattr(rank_zero_only, "rank", 0):
        least["nmca_lightning"] = logging.ERROR
    levels = {name: logging.getLogger(name).level for name in least}
    with warnings.catch_warnings():
        for message in _STRAY_WARNINGS:
            warnings.filterwarnings("ignore", message)
        try:
            for name, level in least.items():
                logging.getLogger(name).setLevel(level)
            yield
        finally:
            for name, level in levels.items():
                logging.getLogger(name).setLevel(level)


def fit_quietly(model: MultiviewModel, data: MultiviewDataModule, **options: Any) -> None:
    """Fit on one device, leaving no files. ``options`` are the Trainer's."""
    if isinstance(model, ClosedFormModel):
        with Progress(f"Solving {type(model).__name__}") as bar:
            model.begin(data.rows("train"), data.rows("all"), bar)
        model.eval()
        return
    callbacks = list(options.pop("callbacks", []))
    if not {"max_steps", "max_epochs"} & set(options):
        options["max_epochs"] = -1
        callbacks.insert(0, SelfStopping())
    callbacks += status_line(callbacks, options.get("enable_progress_bar"))
    defaults: dict[str, Any] = {
        "accelerator": "cpu",
        "devices": 1,
        "logger": False,
        "enable_checkpointing": False,
        "enable_model_summary": False,
        # The model judges itself on the validation rows; the loop would only log.
        "limit_val_batches": 0,
    }
    with quiet_lightning():
        trainer = Trainer(callbacks=callbacks, **{**defaults, **options})
        try:
            trainer.fit(model, datamodule=data)
        except SystemExit:
            # Lightning turns Ctrl-C into an exit, which would end a notebook's kernel.
            if trainer.interrupted:
                raise KeyboardInterrupt from None
            raise
    model.eval().trainer = None
