"""What the user asked to read: a path, a part of it, and how."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from nmca_lightning.errors import DataWarning, InputError

COMPRESSIONS = (".gz", ".bz2", ".xz", ".zip")


@dataclass(frozen=True)
class Options:
    """The settings of ``read_views`` that reach the readers, and the id columns they found."""

    id_columns: tuple[str, ...] = ()
    missing_text: tuple[str, ...] = ()
    header: bool | None = None
    decimal: str | None = None
    encoding: str = "utf-8-sig"
    stream_above_mb: float = 256
    named_sheets: tuple[str, ...] = ()
    ids_found: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class Source:
    """``path`` or ``path:part``, where the part names columns, variables or channels."""

    path: Path
    part: str
    stem: str
    suffix: str

    @classmethod
    def parse(cls, given: str | Path) -> "Source":
        text = os.path.expanduser(given)  # noqa: PTH111
        # A colon can also belong to the path, so the longest path that exists wins.
        for end in [len(text), *(n for n in reversed(range(len(text))) if text[n] == ":")]:
            try:
                status = os.stat(text[:end])  # noqa: PTH116
            except (OSError, ValueError):
                continue
            path = Path(text[:end])
            # The folder that Cell Ranger writes stands for its matrix.
            if stat.S_ISDIR(status.st_mode) and (matrices := sorted(path.glob("matrix.mtx*"))):
                return cls(matrices[0], text[end + 1 :].strip(), path.resolve().name, ".mtx")
            stem, suffix = os.path.splitext(path.name)  # noqa: PTH122
            if suffix.lower() in COMPRESSIONS:
                stem, suffix = os.path.splitext(stem)  # noqa: PTH122
            if not stat.S_ISREG(status.st_mode) and suffix.lower() not in (".ds", ".mff", ".zarr"):
                raise InputError(f"{path} is not a file; name the files to read")
            if stat.S_ISREG(status.st_mode) and not status.st_size:
                raise InputError(f"{path} is empty")
            return cls(path, text[end + 1 :].strip(), stem, suffix.lower())
        raise InputError(f"Cannot find {given}")

    def __str__(self) -> str:
        return f"{self.path}:{self.part}" if self.part else str(self.path)


@contextmanager
def reading(path: str | Path, kind: str) -> Iterator[None]:
    """Turn a library's failure into one line. Damaged files raise errors of every class."""
    try:
        yield
    except (InputError, DataWarning):
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:200] or type(error).__name__
        raise InputError(f"Cannot read {path} as {kind}: {cause}") from error
