"""The only place that reads a checkpoint. It yields tensors and plain values, never code."""

import io
import json
import pickle
import zipfile
from inspect import signature
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.plugins import TorchCheckpointIO

from nmca_lightning._predictor.record import Record
from nmca_lightning.encoders.registry import named_encoder
from nmca_lightning.errors import InputError
from nmca_lightning.outputs.atomic import atomic_write

FORMAT_VERSION = 2
KEY = "nmca"
# The entry of a state_dict that holds the ``Record``.
RECORD = "predictor._extra_state"


def plain(value: Any) -> Any:
    """``value`` as JSON's types, which are safe to load; NumPy numbers and paths are not."""
    return json.loads(
        json.dumps(value, default=lambda v: v.tolist() if hasattr(v, "tolist") else str(v))
    )


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    """A checkpoint of this package, on the CPU."""
    try:
        with zipfile.ZipFile(path) as archive:
            # torch does not check the sums, and would load flipped bits as weights.
            if damaged := archive.testzip():
                raise zipfile.BadZipFile(f"{damaged} fails its checksum")
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise InputError(f"Cannot read the checkpoint {path}: {error.strerror}") from error
    except pickle.UnpicklingError as error:
        raise InputError(
            f"Refused {path}: it holds Python objects besides tensors and plain values, and "
            "loading them could run code"
        ) from error
    except Exception as error:
        raise InputError(f"{path} is damaged, or is not a checkpoint: {error}") from error
    header = checkpoint.get(KEY) if isinstance(checkpoint, dict) else None
    if not isinstance(header, dict) or not {"format", "model", "arguments"} <= set(header):
        raise InputError(f"{path} is not a checkpoint of nmca-lightning")
    if "hyper_parameters" in checkpoint:
        raise InputError(
            f"Refused {path}: it has hyper_parameters, which this package never writes and which "
            "can name code for Lightning to run"
        )
    if header["format"] not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{path} has format version {header['format']!r}, but this release reads up to "
            f"{FORMAT_VERSION}. Upgrade nmca-lightning"
        )
    try:
        upgrade(checkpoint)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{path} is damaged: {error!r}") from error
    return checkpoint


def upgrade(checkpoint: dict[str, Any]) -> None:
    """Bring a checkpoint of format 1 to the present one, in place."""
    header = checkpoint[KEY]
    if header["format"] != 1:
        return
    encoders = header["arguments"].get("encoder", [{"name": None}])
    record = Record(**header.pop("record"), fitted=True, encoder=encoders[0]["name"] or "mlp")
    record.in_sample = record.held_out
    renamed = {"fronts": "preparation", "towers": "networks", "kernels": "networks"}
    renamed |= {name: name for name in ("heads", "fusion", "unmixing")}

    def moved(state: dict[str, Any]) -> dict[str, Any]:
        parts = ((key, *key.partition(".")[::2]) for key in state)
        return {
            f"predictor.{renamed[first]}.{rest}" if first in renamed else key: state[key]
            for key, first, rest in parts
        } | {RECORD: record.to_tensor()}

    header["format"], checkpoint["state_dict"] = 2, moved(checkpoint["state_dict"])
    if training := header.get("training"):
        names = ("score", "residual_limit", "step", "last_step", "last_score")
        training["best"] = dict(zip(names, training["best"] + training.pop("judged"), strict=True))
        training |= {"weights": moved(training["weights"]), "optimizer": ["AdamW"]}
        for key in [key for key, state in checkpoint["callbacks"].items() if "updated_at" in state]:
            state = checkpoint["callbacks"].pop(key)
            table = {"step": state["updated_at"], "values": state["target"], "rows": None}
            training["target"] = {**table, "schedule": None}


def add_header(checkpoint: dict[str, Any], model: Any) -> None:
    # Lightning's loaders would import and call any class named there.
    checkpoint.pop("hyper_parameters", None)
    name, arguments = type(model).__name__, model.arguments()
    checkpoint[KEY] = {"format": FORMAT_VERSION, "model": name, "arguments": arguments}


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


def save(model: Any, path: str | Path, **extras: Any) -> None:
    checkpoint = {
        **extras,
        "state_dict": model.state_dict(),
        "pytorch-lightning_version": lightning.__version__,
    }
    add_header(checkpoint, model)
    write_checkpoint(checkpoint, path)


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


def write_checkpoint(checkpoint: dict[str, Any], path: str | Path) -> None:
    # torch reports a full disk in riddles, so Python does the writing.
    buffer, path = io.BytesIO(), Path(path)
    torch.save(checkpoint, buffer)
    with atomic_write(path.parent, [path.name], overwrite=True) as draft:
        (draft / path.name).write_bytes(buffer.getbuffer())
