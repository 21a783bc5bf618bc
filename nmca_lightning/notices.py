"""How the package speaks to the user."""

import logging
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

notify = logging.getLogger("nmca_lightning").warning


def drop_lightnings_noise() -> None:
    """Its advertisements, and warnings about its own code. No user can act on them, and a
    Trainer prints the first before any model could stop it."""
    speaker = logging.getLogger("lightning.pytorch.utilities.rank_zero")
    speaker.addFilter(lambda record: "Tip: For seamless" not in record.getMessage())
    warnings.filterwarnings("ignore", ".*LeafSpec.*", module=r"lightning\.")
    # Lightning sets DDP up on a side stream of the GPU.
    warnings.filterwarnings("ignore", "The AccumulateGrad node's stream does not match")


def shortened(text: str, limit: int) -> str:
    """Cut in the middle, as long names often differ only at their ends."""
    tail = limit // 3
    return text if len(text) <= limit else f"{text[: limit - tail - 1]}…{text[-tail:]}"


def some(values: Sequence[Any] | np.ndarray, limit: int = 5) -> str:
    """The first few values, quoted and cut short enough for a one-line message."""
    shown = ", ".join(repr(shortened(str(value), 40)) for value in values[:limit])
    return shown if len(values) <= limit else f"{shown} and {len(values) - limit} more"
