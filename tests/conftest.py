import io
import os
import shlex
import sys
import warnings
from pathlib import Path
from threading import Event

import pytest
import torch
from hypothesis import settings

from nmca_lightning import progress
from nmca_lightning.cli.main import main
from nmca_lightning.errors import DataWarning

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def scratch_folder_and_seed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def no_progress(monkeypatch):
    """What a test prints must not depend on how busy the machine is."""
    monkeypatch.setattr(progress, "_DELAY", 3600)


class Told:
    def __init__(self, caught):
        self.caught, self.clear = caught, caught.clear

    @property
    def text(self):
        return "\n".join(str(w.message) for w in self.caught if w.category is DataWarning)


@pytest.fixture
def told():
    """The warnings about the data, so far in this test."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield Told(caught)


@pytest.fixture(scope="session")
def real_data():
    """The folder of real files that cannot be redistributed."""
    folder = os.environ.get("NMCA_TEST_DATA")
    if not folder:
        pytest.skip("NMCA_TEST_DATA does not name the folder of real data")
    return Path(folder)


@pytest.fixture
def nmca(monkeypatch, capsys):
    """Runs a command line in this process, and returns what it printed."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    # Lightning stores its seed in these; setting them has them restored afterwards.
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        monkeypatch.setenv(name, "0")

    def run(line):
        monkeypatch.setattr(sys, "argv", ["nmca", *shlex.split(line)])
        main()
        return capsys.readouterr().out

    return run


class Screen(io.StringIO):
    """Takes the place of stderr, and lets a test wait for what is shown."""

    def __init__(self, terminal):
        super().__init__()
        self.isatty, self.wanted, self.seen = lambda: terminal, "", Event()

    def write(self, text):
        count = super().write(text)
        if self.wanted and self.wanted in text:
            self.seen.set()
        return count

    def wait_for(self, text):
        self.wanted = text
        assert self.seen.wait(60), self.getvalue()


@pytest.fixture
def screen(monkeypatch):
    def replace_stderr(terminal=False):
        for name in ("_DELAY", "_TERMINAL_PERIOD", "_LOG_PERIOD"):
            monkeypatch.setattr(progress, name, 0.01)
        monkeypatch.setattr(sys, "stderr", Screen(terminal))
        return sys.stderr

    return replace_stderr
