"""Atomic writes: files appear whole or not at all, and replace nothing unasked."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from nmca_lightning.errors import InputError

_PREFIX = ".nmca-"


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Turn the system's refusal, such as a full disk, into one line."""
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write in {folder}: {error.strerror or error}") from error


def _remove_abandoned(folder: Path) -> None:
    """Remove what killed runs left. A live run holds its folder's lock before it makes 'draft'."""
    for private in folder.glob(f"{_PREFIX}*"):
        # A lock that is held raises a TimeoutError, which is an OSError.
        with suppress(OSError):
            if not private.is_symlink() and (private / "draft").is_dir():
                with FileLock(private / "lock", blocking=False):
                    shutil.rmtree(private / "draft")
                shutil.rmtree(private)


@contextmanager
def _scratch(folder: Path) -> Iterator[Path]:
    """A new folder on ``folder``'s file system, as only a rename within one is atomic."""
    with writing(folder):
        nearest = next(place for place in (folder, *folder.parents) if place.exists())
        _remove_abandoned(nearest)
        with (
            tempfile.TemporaryDirectory(prefix=_PREFIX, dir=nearest) as private,
            FileLock(Path(private) / "lock"),
        ):
            # The temporary folder itself would keep its owner-only permissions.
            (scratch := Path(private) / "draft").mkdir()
            yield scratch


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
