"""Between LightningModules and their checkpoints."""

from inspect import signature
from typing import Any

import lightning
import torch
from lightning.pytorch.plugins import TorchCheckpointIO

from nmca_lightning._predictor.record import RECORD, Record
from nmca_lightning._storage.files import KEY, header, read_checkpoint, write_checkpoint
from nmca_lightning._storage.upgrade import upgrade
from nmca_lightning.encoders.registry import named_encoder
from nmca_lightning.errors import InputError


def add_header(checkpoint: dict[str, Any], model: Any) -> None:
    # Lightning's loaders would import and call any class named there.
    checkpoint.pop("hyper_parameters", None)
    checkpoint |= header(type(model).__name__, model.arguments())


def record_for(model: Any, checkpoint: dict[str, Any]) -> Record:
    """The record in a checkpoint, which must be of this model's class."""
    # A CheckpointIO of the user's own does not read through ``read_checkpoint``.
    upgrade(checkpoint)
    if (name := checkpoint[KEY]["model"]) != type(model).__name__:
        raise InputError(f"The checkpoint holds a {name}, not a {type(model).__name__}")
    return Record.from_tensor(checkpoint["state_dict"][RECORD])


def _with_encoders(saved: dict[str, Any]) -> dict[str, Any]:
    """The saved arguments, with each encoder's description turned into that encoder."""
    if own := [spec["class"] for spec in saved["encoder"] if spec["name"] is None]:
        raise InputError(
            f"This model has an encoder of your own ({own[0]}), and a checkpoint never chooses "
            "what code runs. Pass it again: load(path, encoder=...), or on the command line "
            "--config with the fit's config.yaml, or both --model and --model.encoder"
        )
    encoders = [named_encoder(spec["name"], spec["options"]) for spec in saved["encoder"]]
    for encoder, spec in zip(encoders, saved["encoder"], strict=True):
        # Such an option could have a backbone fetch its weights, say.
        if extra := set(spec["options"]) - set(getattr(encoder, "options", {})):
            raise InputError(f"A checkpoint cannot set {min(extra)!r} of {spec['name']}")
    return {**saved, "encoder": encoders}


def _arguments(kind: type, saved: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    parameters = signature(kind).parameters
    if not any(own.kind is own.VAR_KEYWORD for own in parameters.values()):
        # The rest are what the class itself passes to its base.
        saved = {name: value for name, value in saved.items() if name in parameters}
    arguments = {**(_with_encoders(saved) if "encoder" in saved.keys() - given else saved), **given}
    encoders = arguments.get("encoder", "auto")
    if not any(
        isinstance(own, str) for own in (encoders if isinstance(encoders, list) else [encoders])
    ):
        # These only set encoders that are given by name.
        return {k: v for k, v in arguments.items() if k in given or k not in ("hidden", "dropout")}
    return arguments


def rebuild(kind: Any, checkpoint: dict[str, Any], given: dict[str, Any]) -> Any:
    """The model in a vetted checkpoint, in eval mode; ``given`` arguments replace saved ones."""
    saved, weights = checkpoint[KEY]["arguments"], checkpoint["state_dict"]
    try:
        # Making the layers draws random numbers, which loading should not.
        with torch.random.fork_rng(devices=[]):
            model = kind(**_arguments(kind, saved, given))
        model.hparams.update(
            {k: saved[k] for k in saved.keys() & {"hidden", "dropout"} - set(given)}
        )
        model.on_load_checkpoint(checkpoint)
        if any(weights.get(name, p).dtype == torch.float64 for name, p in model.named_parameters()):
            model.double()
        model.load_state_dict(weights)
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"The checkpoint does not fit {kind.__name__}: {cause}") from error
    return model.eval()


class VettedCheckpointIO(TorchCheckpointIO):
    """Sends Lightning's own loading through ``read_checkpoint``, and saves whole or not at all."""

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        return read_checkpoint(path)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        if "://" in str(path):
            return super().save_checkpoint(checkpoint, path, storage_options)
        write_checkpoint(checkpoint, path)


def vet_loading(trainer: lightning.Trainer) -> None:
    """Lightning has no hook before it unpickles ``ckpt_path``, so its reader is replaced."""
    if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
        trainer.strategy.checkpoint_io = VettedCheckpointIO()
