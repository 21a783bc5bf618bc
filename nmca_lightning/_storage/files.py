"""The only place that reads a checkpoint. It yields tensors and plain values, never code."""

import io
import pickle
import zipfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from nmca_lightning._storage.upgrade import upgrade
from nmca_lightning.errors import InputError
from nmca_lightning.outputs.atomic import atomic_write

FORMAT_VERSION = 3
KEY = "nmca"


def header(model: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """What every checkpoint holds besides its ``state_dict``."""
    entry = {"format": FORMAT_VERSION, "model": model, "arguments": arguments}
    return {KEY: entry, "pytorch-lightning_version": version("lightning")}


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
    entry = checkpoint.get(KEY) if isinstance(checkpoint, dict) else None
    if not isinstance(entry, dict) or not {"format", "model", "arguments"} <= set(entry):
        raise InputError(f"{path} is not a checkpoint of nmca-lightning")
    if "hyper_parameters" in checkpoint:
        raise InputError(
            f"Refused {path}: it has hyper_parameters, which this package never writes and which "
            "can name code for Lightning to run"
        )
    if entry["format"] not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{path} has format version {entry['format']!r}, but this release reads up to "
            f"{FORMAT_VERSION}. Upgrade nmca-lightning"
        )
    try:
        upgrade(checkpoint)
    except (KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise InputError(f"{path} is damaged: {error!r}") from error
    return checkpoint


def write_checkpoint(checkpoint: dict[str, Any], path: str | Path) -> None:
    # torch reports a full disk in riddles, so Python does the writing.
    buffer, path = io.BytesIO(), Path(path)
    torch.save(checkpoint, buffer)
    with atomic_write(path.parent, [path.name], overwrite=True) as draft:
        (draft / path.name).write_bytes(buffer.getvalue())
