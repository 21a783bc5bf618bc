"""Find what several views of the same thing share."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Resolved on first use, so that importing the package does not wait for torch.
_HOMES: dict[str, str] = {
    "ISA": "isa.estimator",
    "SharedComponents": "_estimator",
    "load": "models.catalog",
    "read_views": "_readers",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
