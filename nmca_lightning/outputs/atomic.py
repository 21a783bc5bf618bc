"""Atomic writes: files appear whole or not at all, and replace nothing unasked."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from nmca_lightning.errors import InputError


@contextmanager
def _scratch(folder: Path) -> Iterator[Path]:
    """A new folder on ``folder``'s file system, as only a rename within one is atomic."""
    try:
        nearest = next(place for place in (folder, *folder.parents) if place.exists())
        with tempfile.TemporaryDirectory(prefix=".nmca-", dir=nearest) as private:
            # The temporary folder itself would keep its owner-only permissions.
            (scratch := Path(private) / "draft").mkdir()
            yield scratch
    except OSError as error:
        raise InputError(f"Cannot write in {folder}: {error.strerror or error}") from error


def check_free(folder: Path, names: Sequence[str], overwrite: bool) -> None:
    """Refuse, before any work is spent, files that could not or may not be written."""
    with _scratch(folder):
        for path in (folder / name for name in names):
            if path.is_dir():
                raise InputError(f"Cannot write {path}: it is a folder")
            if (path.exists() or path.is_symlink()) and not overwrite:
                raise InputError(f"{path} exists; choose another name, or ask to overwrite it")


@contextmanager
def atomic_write(folder: Path, names: Sequence[str], overwrite: bool) -> Iterator[Path]:
    """Gives a place to write the files ``names``. They reach ``folder`` once all are whole."""
    with _scratch(folder) as scratch:
        yield scratch
        check_free(folder, names, overwrite)
        if folder.exists():
            for name in names:
                (scratch / name).replace(folder / name)
        else:
            folder.parent.mkdir(parents=True, exist_ok=True)
            scratch.rename(folder)
