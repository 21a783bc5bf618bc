"""How the package speaks to the user."""

import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from nmca_lightning.errors import DataWarning


def notify(message: str) -> None:
    warnings.warn(message, DataWarning, stacklevel=2)


@contextmanager
def noting() -> Iterator[list[str]]:
    """Print each ``DataWarning`` once, as a plain line, and keep it in the list that is given."""
    notes: list[str] = []
    show_other = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *place: Any) -> None:
        if not issubclass(category, DataWarning):
            show_other(message, category, *place)
        elif str(message) not in notes:
            notes.append(str(message))
            print(message, file=sys.stderr)

    with warnings.catch_warnings(action="always", category=DataWarning):
        warnings.showwarning = show  # type: ignore[assignment]
        yield notes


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
