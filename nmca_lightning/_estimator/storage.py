"""An estimator's attributes as tensors and plain values, which load without running code."""

from typing import Any

import numpy as np
import pandas as pd
import torch

from nmca_lightning._inspection import prediction, removal
from nmca_lightning._inspection.variance import Parts
from nmca_lightning._notices import notify
from nmca_lightning._numerics.columns import Scale
from nmca_lightning._predictor.predictor import Predictor
from nmca_lightning.evidence.result import Evidence
from nmca_lightning.isa.estimator import ISA

# The only classes that a file can name. Each is rebuilt from its attributes alone.
_CLASSES: dict[str, Any] = {
    kind.__name__: kind
    for kind in (Evidence, ISA, Parts, Scale, *prediction.CLASSES, *removal.CLASSES)
}


def encode(value: Any) -> Any:
    """Anything but a number, text or None becomes a pair: its kind, and a list of its contents."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, bool | int | float | str | None):
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return "tensor", [torch.tensor(value.copy())]
    kind: str
    contents: Any
    if isinstance(value, Predictor):
        kind, contents = "predictor", []
    elif isinstance(value, pd.DataFrame):
        kind, contents = "frame", [value.to_numpy(), value.index, value.columns]
    elif isinstance(value, np.ndarray):
        kind, contents = "objects", value
    elif isinstance(value, slice):
        kind, contents = "slice", [value.start, value.stop, value.step]
    elif isinstance(value, dict):
        kind, contents = "dict", value.items()
    elif isinstance(value, list | tuple | range | pd.Index | pd.Series):
        kind, contents = "tuple" if isinstance(value, tuple) else "list", value
    elif type(value) in _CLASSES.values():
        kind, contents = type(value).__name__, vars(value).items()
    else:
        notify(
            f"The {type(value).__name__} among the settings is not saved; pass it again to refit"
        )
        return repr(value)
    return kind, [*map(encode, contents)]


def decode(stored: Any, predictor: Predictor) -> Any:
    if not isinstance(stored, tuple):
        return stored
    kind, contents = stored[0], [decode(own, predictor) for own in stored[1]]
    if kind in _CLASSES:
        found = object.__new__(_CLASSES[kind])
        vars(found).update(contents)
        return found
    builders: dict[str, Any] = {
        "tensor": lambda own: own[0].numpy(),
        "predictor": lambda _: predictor,
        "frame": lambda own: pd.DataFrame(*own),
        "objects": lambda own: np.array(own, dtype=object),
        "slice": lambda own: slice(*own),
    }
    return (builders | {"dict": dict, "list": list, "tuple": tuple})[kind](contents)
