"""``nmca fit | validate | test | predict``."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from inspect import signature
from io import StringIO
from itertools import pairwise
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from nmca_lightning.callbacks import ComponentWriter, StatusLine
from nmca_lightning.callbacks.status import status_line
from nmca_lightning.datamodules import MultiviewDataModule
from nmca_lightning.errors import InputError
from nmca_lightning.models import MultiviewModel
from nmca_lightning.models.catalog import MODELS, saved_class
from nmca_lightning.models.checkpoints import KEY, read_checkpoint
from nmca_lightning.models.trainer_checks import check_trainer
from nmca_lightning.notices import notify
from nmca_lightning.outputs import TableWriter
from nmca_lightning.progress import Progress
from nmca_lightning.training.quiet import quiet_lightning
from nmca_lightning.training.trainers import PATIENCE, SelfStopping


def _defaults(kind: type) -> dict[str, Any]:
    """A model's default arguments, with those that it passes on to its bases."""
    bases = [base for base in reversed(kind.__mro__) if issubclass(base, MultiviewModel)]
    return {name: p.default for base in bases for name, p in signature(base).parameters.items()}


@contextmanager
def _without_torch_modules() -> Iterator[None]:
    """The help on ``encoder`` would list every torch module there is, over hundreds of lines."""
    printed = StringIO()
    try:
        with redirect_stdout(printed):
            yield
    finally:
        listing = r",\s+known\s+subclasses:\s+torch\.nn\.Module,[^)]*"
        print(re.sub(listing, "", printed.getvalue()), end="")


def _would_replace_config(logger: Any, root: str | None) -> bool:
    """Without a folder of its own, a run saves its settings among the user's files."""
    first = logger[0] if isinstance(logger, list) and logger else logger
    if first is True or isinstance(first, TensorBoardLogger | CSVLogger):
        return False
    path = Path(getattr(first, "save_dir", None) or root or ".", "config.yaml")
    if path.exists():
        notify(f"{path} exists, so this run's settings are not saved")
    return path.exists()


class MultiviewCLI(LightningCLI):
    """Widths come from the data. Given a checkpoint, the model and its settings come from there."""

    _resumed_at: int | None = None

    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        """Only the one asked for, as each parser takes a twentieth of a second to build."""
        return {sys.argv[1]: LightningCLI.subcommands()[sys.argv[1]]}

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_lightning_class_args(Trainer, "trainer")
        parser.set_defaults(
            {f"trainer.{key}": value for key, value in self.trainer_defaults.items()}
        )
        parser.add_subclass_arguments(
            MultiviewModel, "model", skip={"view_shapes"}, instantiate=False
        )
        parser.add_subclass_arguments(MultiviewDataModule, "data", required=True)

    def _prepare_subcommand_parser(self, klass: type, subcommand: str, **kwargs: Any) -> Any:
        parser = super()._prepare_subcommand_parser(klass, subcommand, **kwargs)
        # All take it, so that all take the config.yaml that a fit saves.
        summary = "Epochs without gain that end a fit for which no length is given."
        parser.add_argument("--patience", type=int, default=PATIENCE, help=summary)
        if subcommand == "predict":
            summary = "A .csv, .npz or .h5 file; by default components.csv in the run's folder."
            parser.add_argument("--out", type=str | None, default=None, help=summary)
            parser.add_argument("--overwrite", action="store_true", help="Replace that file.")
        return parser

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        """``--model`` also takes the names that ``analyze`` and the estimator use."""
        words = []
        for word in sys.argv[1:]:
            words += word.split("=", 1) if word.startswith("--model=") else [word]
        words = [
            MODELS[word].__name__ if before == "--model" and word in MODELS else word
            for before, word in pairwise(["", *words])
        ]
        with _without_torch_modules() if "--model.help" in words else nullcontext():
            self.config = parser.parse_args(words)

    def _parse_ckpt_path(self) -> None:
        """Lightning would take class paths from the file here; ``_model`` reads it instead."""

    def instantiate_classes(self) -> None:
        config = self.config[str(self.subcommand)]
        if config.get("out"):
            TableWriter(config.out, 0, config.overwrite)
        self.config_init = self.parser.instantiate_classes(self.config)
        self.datamodule = self._get(self.config_init, "data")
        first = not getattr(rank_zero_only, "rank", 0)
        with Progress("Reading", first and config.trainer.enable_progress_bar is not False):
            self.model = self._model(self._get(self.config_init, "model"), config.ckpt_path)
        self.trainer = self._trainer(config)
        check_trainer(self.trainer)
        if self.trainer.world_size > 1 and isinstance(
            line := self.trainer.progress_bar_callback, StatusLine
        ):
            line.announce("Starting the other processes")

    def _model(self, spec: Any, path: str | Path | None) -> MultiviewModel:
        kind = None if spec is None else resolve_name(spec.class_path)
        given = dict(vars(spec.init_args)) if kind and "init_args" in spec else {}
        if path is None:
            if self.subcommand != "fit":
                raise InputError(f"{self.subcommand} needs --ckpt_path")
            if kind is None:
                raise InputError("fit needs --model")
            return kind(self.datamodule.view_shapes, **given)
        checkpoint = read_checkpoint(path)
        self._resumed_at = checkpoint.get("global_step")
        saved, own = checkpoint[KEY]["arguments"], {}
        if (
            any(encoder["name"] is None for encoder in saved.get("encoder", []))
            and given.get("encoder", "auto") != "auto"
        ):
            own = {"encoder": given["encoder"]}
        defaults = _defaults(kind) if kind else {}
        for name, value in given.items():
            if name != "encoder" and value != defaults.get(name) and value != saved.get(name):
                raise InputError(
                    f"--model.{name} is {value}, but {path} was made with {saved.get(name)}"
                )
        return (kind or saved_class(checkpoint)).from_checkpoint(checkpoint, **own)

    def _trainer(self, config: Any) -> Trainer:
        settings = self._get(self.config_init, "trainer")
        given = settings.callbacks or []
        callbacks = list(given) if isinstance(given, list) else [given]
        callbacks += status_line(callbacks, settings.enable_progress_bar)
        options: dict[str, Any] = {}
        if settings.logger is None and config.get("out"):
            options["logger"] = False
        elif settings.logger is None:
            options["logger"] = TensorBoardLogger(
                settings.default_root_dir or ".", default_hp_metric=False
            )
        if config.get("out") or _would_replace_config(
            options.get("logger", settings.logger), settings.default_root_dir
        ):
            self.save_config_callback = None
        if self.subcommand == "fit":
            if settings.max_epochs is None and settings.max_steps == -1:
                callbacks.append(SelfStopping(config.patience))
                options["max_epochs"] = -1
            if settings.enable_checkpointing is not False and not any(
                isinstance(c, ModelCheckpoint) for c in callbacks
            ):
                for name, monitor in (("best", "score"), ("last", None)):
                    keeper = ModelCheckpoint(
                        filename=name,
                        monitor=monitor,
                        mode="max",
                        save_on_train_epoch_end=True,
                        enable_version_counter=False,
                    )
                    callbacks.append(keeper)
        return self.instantiate_trainer(callbacks=callbacks, **options)

    def _prepare_subcommand_kwargs(self, subcommand: str) -> dict[str, Any]:
        kwargs = {**super()._prepare_subcommand_kwargs(subcommand), "weights_only": True}
        if subcommand == "predict":
            kwargs["return_predictions"] = False
        # The model is loaded already; only a resumed fit needs the rest of the file.
        return kwargs if subcommand == "fit" else {**kwargs, "ckpt_path": None}

    def before_predict(self) -> None:
        config = self.config["predict"]
        self._out = Path(config.out or Path(self.trainer.log_dir or ".") / "components.csv")
        self.trainer.callbacks.append(ComponentWriter(self._out, config.overwrite))  # type: ignore[attr-defined]

    def after_predict(self) -> None:
        self.trainer.print(f"Wrote {self._out}")

    def after_fit(self) -> None:
        correlations = " ".join(f"{value:.3f}" for value in self.model.record.held_out)
        self.trainer.print(f"Held-out correlation of each component: {correlations}")
        if (step := self.trainer.global_step) == self._resumed_at:
            self.trainer.print(f"The run had ended at step {step}, so nothing was trained")
            return
        for keeper in self.trainer.checkpoint_callbacks:
            if path := getattr(keeper, "best_model_path", ""):
                self.trainer.print(f"Saved {path}")


def run() -> None:
    # A class_path may name a module in the user's folder, as it can under `python -m`.
    sys.path.append(str(Path.cwd()))
    try:
        with quiet_lightning():
            MultiviewCLI(
                seed_everything_default=0,
                auto_configure_optimizers=False,
                load_from_checkpoint_support=False,
                save_config_kwargs={"overwrite": True},
                parser_kwargs={"prog": "nmca"},
                trainer_defaults={
                    "accelerator": "cuda" if torch.cuda.is_available() else "cpu",
                    "devices": 1,
                    "enable_model_summary": False,
                },
            )
    except MisconfigurationException as error:
        raise InputError(" ".join(str(error).split())) from error
