"""The command ``speed targets``: wall time as users meet it, each figure from fresh processes."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.common import heading, row, scratch
from benchmarks.sizes import K, sensors, sizes
from nmca_lightning.datamodules import Digits, Synthetic

# It uses only names that every release has.
_FIT = """
import sys, time, numpy as np
from nmca_lightning import SharedComponents
views = list(np.load(sys.argv[1]).values())
start = time.perf_counter()
fit = SharedComponents("auto", sys.argv[2], progress=False).fit(views)
middle = time.perf_counter()
fit.shared(views)
print(middle - start, 1e6 * (time.perf_counter() - middle) / len(views[0]))
"""
_LIBRARIES = "import torch, pandas, scipy.stats, sklearn.linear_model"


def _inputs(seed: int) -> dict[str, list[np.ndarray]]:
    rng = np.random.default_rng(seed)

    def distorted(n_rows: int, widths: list[int], rank: int) -> list[np.ndarray]:
        sources = rng.normal(size=(n_rows, K))
        return [sensors(rng, sources, width, rank, 0.1) for width in widths]

    return {
        "The paper's recipe": Synthetic(n_held_out=0, seed=seed).data.views,
        "The digits": Digits(["fou", "kar"]).data.views,
        "Joint": Synthetic(10_000, 2, 2, 8, noise=0.02, n_held_out=0, seed=seed).data.views,
        "27,692 rows": distorted(27_692, [130, 151], 30),
        "Kernel": distorted(1200, [64] * 3, 20),
        "1,333 channels": distorted(3000, [666, 667], 200),
        "666 channels": distorted(3000, [333, 333], 200),
        "667 channels": distorted(3000, [333, 334], 200),
    }


def _start(arguments: list, folder: Path, **environment: str) -> subprocess.Popen:
    command = [sys.executable, "-W", "ignore", *map(str, arguments)]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    return subprocess.Popen(command, cwd=folder, env=os.environ | environment, **output)


def _seconds(arguments: list, folder: Path) -> float:
    start = time.perf_counter()
    assert _start(arguments, folder).wait() == 0
    return time.perf_counter() - start


def targets(beside: Path | None = None, large: bool = True, seed: int = 1000):
    """Threads left alone against one thread, two fits at once, and small jobs.

    Args:
        beside: A checkout of another version, to be timed in the same run.
        large: Also run ``sizes``.
    """
    here = Path(__file__).parents[1]
    folders = [here, *[beside] * bool(beside)]
    with scratch() as scratch_folder:
        paths = {name: scratch_folder / f"{n}.npz" for n, name in enumerate(_inputs(seed))}
        for name, views in _inputs(seed).items():
            np.savez(paths[name], *views)

        def fit(name: str, folder: Path = here, copies: int = 1, **environment: str) -> np.ndarray:
            arguments = ["-c", _FIT, paths[name], "kcca" if name == "Kernel" else "spline"]
            runs = [_start(arguments, folder, **environment) for _ in range(copies)]
            return np.max([[*map(float, run.communicate()[0].split())] for run in runs], axis=0)

        heading("Input", "One thread, s", "Threads left alone", "Two fits at once")
        for name in ("The paper's recipe", "The digits", "Joint", "27,692 rows"):
            alone = fit(name, OMP_NUM_THREADS="1")[0]
            row(name, alone, fit(name)[0] / alone, fit(name, copies=2)[0] / alone)
        heading("Job", "Here", "Beside it")
        joint = [fit("Joint", folder) for folder in folders]
        row("Joint sensor model, s", *(seconds for seconds, _ in joint))
        row("Its shared, µs a row", *(each for _, each in joint))
        row("kcca, s", *(fit("Kernel", folder)[0] for folder in folders))
        for name in ("666 channels", "667 channels", "1,333 channels"):
            row(f"{name}, s", fit(name)[0])
        libraries = min(_seconds(["-c", _LIBRARIES], here) for _ in range(2))
        code = ["-c", "from nmca_lightning import SharedComponents"]
        row("Import, in its libraries' time", *(_seconds(code, f) / libraries for f in folders))
        analyze = ["-m", "nmca_lightning", "analyze", "--data", "Digits", "--overwrite", "--out"]
        row("analyze, s", *(_seconds([*analyze, scratch_folder / "out"], f) for f in folders))
    if large:
        sizes(("meg-eeg", "meg-eeg-full", "wide", "30-views", "30-views-full"), seed=seed)
