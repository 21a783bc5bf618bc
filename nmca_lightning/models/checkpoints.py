"""The only place that reads a checkpoint. It yields tensors and plain values, never code."""

import json
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins import TorchCheckpointIO

from nmca_lightning.errors import InputError

FORMAT_VERSION = 1
KEY = "nmca"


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
    if not isinstance(header, dict) or not {"format", "model", "arguments", "record"} <= set(
        header
    ):
        raise InputError(f"{path} is not a checkpoint of nmca-lightning")
    if "hyper_parameters" in checkpoint:
        raise InputError(
            f"Refused {path}: it has hyper_parameters, which this package never writes and which "
            "can name code for Lightning to run"
        )
    if header["format"] != FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {header['format']!r}, but this release reads version "
            f"{FORMAT_VERSION}. Upgrade nmca-lightning"
        )
    return checkpoint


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


def write_checkpoint(checkpoint: dict[str, Any], path: str | Path) -> None:
    # Beside the target, as only a rename within one file system is atomic. Unlike with
    # atomic_write, a killed run leaves no stub that ends in .ckpt, and the next save reuses it.
    draft = Path(path).with_name(f".{Path(path).name}.part")
    draft.parent.mkdir(parents=True, exist_ok=True)
    try:
        torch.save(checkpoint, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
