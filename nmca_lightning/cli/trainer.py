"""``nmca fit | validate | test | predict``."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from functools import partial
from inspect import signature
from io import StringIO
from itertools import pairwise
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch
from lightning import LightningDataModule, Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI, instantiate_class
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from nmca_lightning._notices import notify, noting
from nmca_lightning._storage.files import KEY, read_checkpoint
from nmca_lightning.callbacks import ComponentWriter, StatusLine
from nmca_lightning.cli.inputs import check_not_inputs
from nmca_lightning.datamodules.feed import as_batch
from nmca_lightning.encoders.registry import plugins
from nmca_lightning.errors import InputError
from nmca_lightning.models import GradientModel, MultiviewModel
from nmca_lightning.models.catalog import MODELS, model_class, saved_class
from nmca_lightning.models.checkpoints import rebuild
from nmca_lightning.models.checks import check_trainer
from nmca_lightning.outputs import TableWriter
from nmca_lightning.progress import Progress
from nmca_lightning.training import quiet_lightning
from nmca_lightning.training.trainers import PATIENCE, make_trainer

# What a resumed run may change.
_ADJUSTABLE = ("learning_rate", "encoder_learning_rate", "weight_decay")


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
    if first is None or first is True or isinstance(first, TensorBoardLogger | CSVLogger):
        return False
    path = Path(getattr(first, "save_dir", None) or root or ".", "config.yaml")
    if path.exists():
        notify(f"{path} exists, so this run's settings are not saved")
    return path.exists()


def _class_path(word: str) -> str:
    """``--model`` also takes the names that ``analyze`` and the estimator use."""
    if word not in [*MODELS, *(point.name for point in plugins("models"))]:
        return word
    kind = model_class(word)
    return f"{kind.__module__}.{kind.__qualname__}"


def _view_shapes(data: Any) -> Any:
    """Those that the DataModule states, or else those of its first batch."""
    if hasattr(type(data), "view_shapes") or hasattr(data, "view_shapes"):
        return data.view_shapes
    data.prepare_data()
    data.setup("fit")
    return [view.shape[1:] for view in as_batch(next(iter(data.train_dataloader()))).views]


class MultiviewCLI(LightningCLI):
    """Builds the model, data and Trainer of one command.

    Widths come from the data, and given a checkpoint, the model and its settings come from there.
    Lightning's subcommands are not used, as they would import any class that a checkpoint names.
    """

    def __init__(self, command: str) -> None:
        self.command, self.resumed_at = command, None
        super().__init__(
            run=False,
            seed_everything_default=0,
            load_from_checkpoint_support=False,
            save_config_kwargs={"overwrite": True},
            parser_kwargs={"prog": f"nmca {command}", "description": None},
        )

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_lightning_class_args(Trainer, "trainer")
        accelerator = "cuda" if torch.cuda.is_available() else "cpu"
        parser.set_defaults({"trainer.accelerator": accelerator, "trainer.devices": 1})
        skipped = {"view_shapes", "optimizer", "lr_scheduler"}
        parser.add_subclass_arguments(MultiviewModel, "model", skip=skipped, instantiate=False)
        parser.add_subclass_arguments(LightningDataModule, "data", required=True)

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        # Every command takes a fit's options, so that it takes the config.yaml that a fit saves.
        add = parser.add_argument
        add("--ckpt_path", type=str | None, help="The checkpoint to load, or to resume from.")
        add("--patience", type=int, default=PATIENCE, help="Epochs without gain that end a fit.")
        add("--weights_only", type=bool | None, help="Checkpoints are always read so.")
        if self.command in ("validate", "test"):
            add("--verbose", type=bool, default=True, help="Print the scores.")
        if self.command == "predict":
            summary = "A .csv, .npz or .h5 file; by default components.csv in the run's folder."
            add("--out", type=str | None, help=summary)
            add("--overwrite", action="store_true", help="Replace that file.")
            add("--return_predictions", type=bool | None, help="They always go to the file.")

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        words = []
        for word in sys.argv[2:]:
            words += word.split("=", 1) if word.startswith("--model=") else [word]
        words = [
            _class_path(w) if before == "--model" else w for before, w in pairwise(["", *words])
        ]
        with _without_torch_modules() if "--model.help" in words else nullcontext():
            self.config = parser.parse_args(words)

    def instantiate_classes(self) -> None:
        config = self.config
        if config.get("out"):
            check_not_inputs([Path(config.out)], config)
            TableWriter(config.out, 0, config.overwrite)
        self.config_init = self.parser.instantiate_classes(config)
        self.datamodule, options = self.config_init.data, dict(vars(self.config_init.trainer))
        is_first = not getattr(rank_zero_only, "rank", 0)
        with Progress("Reading", is_first and options["enable_progress_bar"] is not False):
            self.model = self.make_model(self.config_init.get("model"), config.ckpt_path)
        self.set_optimizer()
        if config.get("out") and options["logger"] is None:
            options["logger"] = False
        if config.get("out") or _would_replace_config(
            options["logger"], options["default_root_dir"]
        ):
            self.save_config_callback = None
        self.trainer = make_trainer(options, True, config.patience, self.instantiate_trainer)
        check_trainer(self.trainer)
        line = self.trainer.progress_bar_callback
        if (
            self.trainer.world_size > 1
            and options["strategy"] in ("auto", "ddp")
            and isinstance(line, StatusLine)
        ):
            line.announce("Starting the other processes")

    def make_model(self, spec: Any, path: str | None) -> MultiviewModel:
        kind = None if spec is None else resolve_name(spec.class_path)
        given = dict(vars(spec.init_args)) if kind and "init_args" in spec else {}
        if path is None:
            if self.command != "fit":
                raise InputError(f"{self.command} needs --ckpt_path")
            if kind is None:
                raise InputError("fit needs --model")
            return kind(_view_shapes(self.datamodule), **given)
        checkpoint = read_checkpoint(path)
        self.resumed_at, saved = checkpoint.get("global_step"), checkpoint[KEY]["arguments"]
        defaults = _defaults(kind) if kind else {}
        changed = {k: v for k, v in given.items() if v not in (defaults.get(k), saved.get(k))}
        # Modules are not saved; named encoders are, with their options.
        if all(encoder["name"] for encoder in saved.get("encoder", [])):
            changed.pop("encoder", None)
        for name in changed.keys() - {"encoder", *_ADJUSTABLE}:
            raise InputError(
                f"--model.{name} is {changed[name]}, but {path} was made with {saved.get(name)}"
            )
        return rebuild(kind or saved_class(checkpoint), checkpoint, changed)

    def set_optimizer(self) -> None:
        """Hand ``--optimizer`` and ``--lr_scheduler`` to the model, which groups its parameters."""
        for name in ("optimizer", "lr_scheduler"):
            if spec := self.config_init.get(name):
                if type(self.model).configure_optimizers is not GradientModel.configure_optimizers:
                    raise InputError(f"{type(self.model).__name__} does not take --{name}")
                setattr(self.model, name, partial(instantiate_class, init=spec.as_dict()))


def _fit(cli: MultiviewCLI) -> None:
    trainer, model = cli.trainer, cli.model
    trainer.fit(model, datamodule=cli.datamodule, ckpt_path=cli.config.ckpt_path, weights_only=True)
    record = model.record
    correlations = " ".join(f"{value:.3f}" for value in record.held_out or record.in_sample)
    title = "Held-out" if record.held_out else "No rows were held out. Training"
    trainer.print(f"{title} correlation of each component: {correlations}")
    if trainer.global_step == cli.resumed_at:
        trainer.print(f"The run had ended at step {trainer.global_step}, so nothing was trained")
        return
    for keeper in trainer.checkpoint_callbacks:
        if path := getattr(keeper, "best_model_path", ""):
            trainer.print(f"Saved {path}")


def _predict(cli: MultiviewCLI) -> None:
    trainer: Any = cli.trainer
    out = Path(cli.config.out or Path(trainer.log_dir or ".") / "components.csv")
    check_not_inputs([out], cli.config)
    trainer.callbacks.append(ComponentWriter(out, cli.config.overwrite))
    trainer.predict(cli.model, datamodule=cli.datamodule, return_predictions=False)
    found = ", which has ids alone: the fit found no component" * (cli.model.record.n_found == 0)
    trainer.print(f"Wrote {out}{found}")


def run() -> None:
    # A class_path may name a module in the user's folder, as it can under `python -m`.
    sys.path.append(str(Path.cwd()))
    try:
        with noting(), quiet_lightning():
            cli = MultiviewCLI(sys.argv[1])
            if cli.command in ("validate", "test"):
                score = getattr(cli.trainer, cli.command)
                score(cli.model, datamodule=cli.datamodule, verbose=cli.config.verbose)
            else:
                (_fit if cli.command == "fit" else _predict)(cli)
    except MisconfigurationException as error:
        raise InputError(" ".join(str(error).split())) from error
