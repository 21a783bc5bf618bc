"""The one factory of Trainers, for the command line and for library calls."""

from collections.abc import Callable
from inspect import signature
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping, ModelCheckpoint, ProgressBar
from lightning.pytorch.loggers import TensorBoardLogger

from nmca_lightning._notices import some
from nmca_lightning.callbacks import StatusLine
from nmca_lightning.datamodules.base import MultiviewDataModule
from nmca_lightning.errors import InputError
from nmca_lightning.models.base import MultiviewModel
from nmca_lightning.progress import Progress
from nmca_lightning.training.quiet import quiet_lightning

PATIENCE = 8


class SelfStopping(EarlyStopping):
    """Stops once ``patience`` epochs in a row have not raised the score."""

    def __init__(self, patience: int = PATIENCE) -> None:
        super().__init__(
            "score", min_delta=3e-4, patience=patience, mode="max", check_on_train_epoch_end=True
        )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A run that was killed after its last epoch must not gain another when it resumes.
        if 0 < self.wait_count >= self.patience:
            trainer.should_stop = True


def callbacks_in(options: dict[str, Any]) -> list[Any]:
    given = options.get("callbacks") or []
    return list(given) if isinstance(given, list | tuple) else [given]


def make_trainer(
    options: dict[str, Any],
    writes: bool = False,
    patience: int = PATIENCE,
    build: Callable[..., Trainer] = Trainer,
) -> Trainer:
    """A Trainer on one device that stops by itself, unless ``options`` say otherwise.

    Args:
        options: The Trainer's arguments; None leaves one to this function.
        writes: Log to TensorBoard, and keep the best and the last checkpoint.
        patience: Epochs without gain that end a fit which has no other end, or any fit if this
            is not the default.
    """
    if unknown := sorted(set(options) - set(signature(Trainer).parameters)):
        raise InputError(f"A Trainer has no option {some(unknown)}")
    callbacks = callbacks_in(options)
    given = {name: value for name, value in options.items() if value is not None}

    def has(kind: type) -> bool:
        return any(isinstance(callback, kind) for callback in callbacks)

    defaults: dict[str, Any] = {
        "accelerator": "cpu",
        "devices": 1,
        "enable_model_summary": False,
        "enable_checkpointing": writes or has(Checkpoint),
        "logger": writes
        and TensorBoardLogger(given.get("default_root_dir", "."), default_hp_metric=False),
    }
    is_endless = "max_epochs" not in given and given.get("max_steps", -1) == -1
    if is_endless:
        defaults["max_epochs"] = -1
    if (is_endless and not has(EarlyStopping)) or patience != PATIENCE:
        callbacks.insert(0, SelfStopping(patience))
    if given.get("enable_progress_bar", True) and not has(ProgressBar):
        callbacks.append(StatusLine())
    if writes and given.get("enable_checkpointing", True) and not has(ModelCheckpoint):
        keeping: dict[str, Any] = {"save_on_train_epoch_end": True, "enable_version_counter": False}
        callbacks.append(ModelCheckpoint(filename="best", monitor="score", mode="max", **keeping))
        callbacks.append(ModelCheckpoint(filename="last", **keeping))
    return build(**{**defaults, **given, "callbacks": callbacks})


def fit_quietly(model: MultiviewModel, data: MultiviewDataModule, **options: Any) -> None:
    """Fit in this process, leaving no files. ``options`` are the Trainer's."""
    if model.is_solved and not options:
        # A Trainer would add half a second, and do nothing.
        with Progress(f"Solving {type(model).__name__}") as bar:
            model.begin(data.rows("train"), bar)
        data.describe(model.record)
        model.eval()
        return
    if not (
        options.get("callbacks") or options.get("logger") or getattr(model, "lr_scheduler", None)
    ):
        # The model scores itself on the validation rows, and nothing would read the loop's logs.
        options.setdefault("limit_val_batches", 0)
    with quiet_lightning():
        trainer = make_trainer(options)
        try:
            trainer.fit(model, datamodule=data)
        except SystemExit:
            # Lightning turns Ctrl-C into an exit, which would end a notebook's kernel.
            if trainer.interrupted:
                raise KeyboardInterrupt from None
            raise
    model.eval().trainer = None
