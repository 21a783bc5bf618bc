"""Finished trials on disk, so that a run can stop anywhere and tables can share their cells."""

import hashlib
import json
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

from nmca_lightning._reproduce.trials import Result, Trial
from nmca_lightning.outputs.atomic import atomic_write, check_free


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]


@cache
def code_digest() -> str:
    """Changes with the package's source, which holds every default that a trial leaves unsaid."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return _digest([file.read_text(encoding="utf-8") for file in files])


def _folder_digest(root: str) -> str:
    """Changes when a recording does. Those lie in subfolders, so results may sit beside them."""
    files = sorted(p for p in Path(root).glob("[EeMm][Ee][Gg]/**/*") if p.is_file())
    return _digest([(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files])


class Store:
    """One JSON file a trial, named by a digest of its settings, its data files and the code."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        check_free(folder, [], overwrite=True)

    def path(self, trial: Trial) -> Path:
        files = _folder_digest(trial.data["root"]) if "root" in trial.data else None
        return self.folder / f"{_digest([asdict(trial), files, code_digest()])}.json"

    def get(self, trial: Trial) -> Result | None:
        """None unless the trial is finished and its file is whole."""
        try:
            return dict(json.loads(self.path(trial).read_bytes())["result"])
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def put(self, trial: Trial, result: Result) -> None:
        name = self.path(trial).name
        with atomic_write(self.folder, [name], overwrite=True) as drafts:
            (drafts / name).write_text(json.dumps({"trial": asdict(trial), "result": result}))
