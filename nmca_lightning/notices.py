"""How the package speaks to the user."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

notify = logging.getLogger("nmca_lightning").warning


def shortened(text: str, limit: int) -> str:
    """Cut in the middle, as long names often differ only at their ends."""
    tail = limit // 3
    return text if len(text) <= limit else f"{text[: limit - tail - 1]}…{text[-tail:]}"


def percentage(share: float | None) -> str:
    if share is None or np.isnan(share):
        return "not measured"
    return f"{share:.1%}" if share < 0.0995 else f"{share:.0%}"


def some(values: Sequence[Any] | np.ndarray, limit: int = 5) -> str:
    """The first few values, quoted and cut short enough for a one-line message."""
    shown = ", ".join(repr(shortened(str(value), 40)) for value in values[:limit])
    return shown if len(values) <= limit else f"{shown} and {len(values) - limit} more"
