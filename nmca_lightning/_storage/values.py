"""Nested arrays, tables and plain values, in the few types that ``torch.load`` reads safely."""

import json
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import torch

from nmca_lightning._notices import notify

Builders = dict[str, Callable[[list[Any]], Any]]
BUILDERS: Builders = {
    "tensor": lambda contents: contents[0].numpy(),
    "frame": lambda contents: pd.DataFrame(*contents),
    "objects": lambda contents: np.array(contents, dtype=object),
    "slice": lambda contents: slice(*contents),
    **{"dict": dict, "list": list, "tuple": tuple},
}


def plain(value: Any) -> Any:
    """``value`` as JSON's types, which are safe to load; NumPy numbers and paths are not."""
    return json.loads(
        json.dumps(value, default=lambda v: v.tolist() if hasattr(v, "tolist") else str(v))
    )


def encode(value: Any) -> Any:
    """Anything but a number, text or None becomes a pair: its kind, and a list of its contents."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, bool | int | float | str | None):
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return "tensor", [torch.tensor(value.copy())]
    contents: Any
    if isinstance(value, pd.DataFrame):
        kind, contents = "frame", [value.to_numpy(), value.index, value.columns]
    elif isinstance(value, np.ndarray):
        kind, contents = "objects", value
    elif isinstance(value, slice):
        kind, contents = "slice", [value.start, value.stop, value.step]
    elif isinstance(value, dict):
        kind, contents = "dict", value.items()
    elif isinstance(value, list | tuple | range | pd.Index | pd.Series):
        kind, contents = "tuple" if isinstance(value, tuple) else "list", value
    else:
        notify(
            f"The {type(value).__name__} among the settings is not saved; pass it again to refit"
        )
        return repr(value)
    return kind, [*map(encode, contents)]


def decode(stored: Any, builders: Builders = BUILDERS) -> Any:
    if not isinstance(stored, tuple):
        return stored
    return builders[stored[0]]([decode(part, builders) for part in stored[1]])
