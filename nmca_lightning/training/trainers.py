"""Trainers for the command line and for library calls: self-stopping and free of stray notices."""

from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping

from nmca_lightning.callbacks.status import status_line
from nmca_lightning.datamodules.base import MultiviewDataModule
from nmca_lightning.models.base import MultiviewModel
from nmca_lightning.progress import Progress
from nmca_lightning.training.quiet import quiet_lightning

PATIENCE = 8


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


def fit_quietly(model: MultiviewModel, data: MultiviewDataModule, **options: Any) -> None:
    """Fit on one device, leaving no files. ``options`` are the Trainer's."""
    if model.is_solved:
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
