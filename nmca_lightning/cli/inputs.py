"""No command writes over a file that it reads."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

from jsonargparse import Namespace

from nmca_lightning._readers.source import Source
from nmca_lightning.errors import InputError


def _files(setting: Any) -> Iterator[Path]:
    """Every file that a setting names, so that a user's own DataModule is covered too."""
    if isinstance(setting, Namespace | dict | list | tuple):
        for own in setting if isinstance(setting, list | tuple) else setting.values():
            yield from _files(own)
    elif isinstance(setting, str | PathLike):
        with suppress(InputError):
            yield Source.parse(Path(setting)).path


def check_not_inputs(outputs: Sequence[Path], config: Namespace) -> None:
    for read in _files([value for key, value in config.items() if key != "out"]):
        for path in outputs:
            if path.exists() and path.samefile(read):
                raise InputError(f"Cannot write {path}: it is the input {read}; change --out")
