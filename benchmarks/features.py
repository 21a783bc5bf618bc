"""The command ``speed features``: every feature through every interface."""

import gc
import logging
import multiprocessing
import os
import time
from contextlib import chdir, redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import h5py
import numpy as np
import torch
from torch import nn

from benchmarks.common import dist, isolated, mean_correlation, peak_mebibytes, scratch
from benchmarks.jobs import EXTRAS, JOBS, MODELS, STEPS, TRAINED, Case, K

# Of these further rows, half choose a race's steps and half give the figures.
FRESH = 2000
# Rows, each view's width, and the sensors' noise.
INPUTS = {
    "200-rows": (200, [6, 6], 0.02),
    "1k": (1000, [8, 8], 0.02),
    "10k": (10_000, [8, 8], 0.02),
    "30k": (30_000, [8, 8], 0.02),
    "100k": (100_000, [8, 8], 0.02),
    "1m": (1_000_000, [8, 8], 0.02),
    "10m": (10_000_000, [8, 8], 0.02),
    "1m-exact": (1_000_000, [8, 8], 0),
    "300+300": (3000, [300, 300], 0.02),
    "20000-wide": (200, [20_000, 50], 0.02),
    "3-wide": (700, [600] * 3, 0.02),
    "8-views": (2000, [6] * 8, 0.02),
    "meg-eeg": (27_692, [130, 151], 0.02),
    "meg-eeg-exact": (27_692, [130, 151], 0),
    "meg-eeg-long": (276_920, [130, 151], 0.02),
}
# What a job would otherwise import while it is timed.
IMPORTS = [
    "benchmarks.features",
    "nmca_lightning.cli.trainer",
    "nmca_lightning.cli.analyze",
    "torch.utils.tensorboard",
    "matplotlib.pyplot",
    "matplotlib.backends.backend_agg",
    "pyarrow.pandas_compat",
]
# Correlations this close count as equal.
TIE = 0.002
CURVES = [np.tanh, np.arcsinh, lambda x: np.logaddexp(0, x), lambda x: x + x**3 / 10]


def simulate(path, n_rows, widths, noise, seed):
    """Writes the views in blocks, and returns fresh rows of them with their sources."""
    rng = np.random.default_rng(seed)
    mixings = [rng.normal(size=(min(width, 30), width)) / min(width, 30) ** 0.5 for width in widths]

    def draw(count):
        sources, views = rng.laplace(0, 0.7, (count, K)), []
        for mixing in mixings:
            mixed = np.c_[sources, rng.normal(size=(count, len(mixing) - K))] @ mixing
            for first, curve in enumerate(CURVES):
                mixed[:, first :: len(CURVES)] = curve(mixed[:, first :: len(CURVES)])
            views.append(mixed + noise * rng.normal(size=mixed.shape))
        return views, sources

    with h5py.File(path, "w") as file:
        stored = [file.create_dataset(f"view{i}", (n_rows, w), "f8") for i, w in enumerate(widths)]
        for start in range(0, n_rows, 100_000):
            for dataset, view in zip(stored, draw(min(100_000, n_rows - start))[0], strict=True):
                dataset[start : start + len(view)] = view
    return draw(FRESH)


@dataclass
class Result:
    seconds: float
    mebibytes: int
    correlation: float = np.nan
    distance: float = np.nan
    validation: float = np.nan

    def __str__(self):
        quality = f"correlation {self.correlation:.3f}, dist {self.distance:.2f}"
        shown = "" if np.isnan(self.correlation) else quality
        return f"{self.seconds:7.2f} s {self.mebibytes:6} MiB  {shown:29}"


def run(job, case, fresh):
    """None if the job does not apply."""
    gc.freeze()
    logging.disable(logging.INFO)
    torch.manual_seed(0)
    with scratch() as folder, chdir(folder), Path(os.devnull).open("w") as sink:
        with redirect_stdout(sink), redirect_stderr(sink):
            if (work := JOBS[job](case)) is None:
                return None
            start = time.perf_counter()
            model = work()
        seconds = time.perf_counter() - start
        result = Result(seconds, round(peak_mebibytes()))
        if not job.startswith(("predict", "transform", "load")):
            model, (views, sources) = case.keep(job, model), fresh
            with torch.no_grad():
                found = np.stack(
                    (model if isinstance(model, nn.Module) else model.transform)(views)
                )
            halves = np.split(found[..., :K], 2, axis=1)
            result.validation, result.correlation = map(mean_correlation, halves)
            result.distance = dist(halves[1].mean(axis=0), sources[FRESH // 2 :])
    return result


def measure(job, case, fresh, repeats):
    """The quickest of some runs, as other work on the machine only ever adds time."""
    results = []
    while len(results) < repeats and sum(result.seconds for result in results) < 10:
        results.append(isolated(run, job, case, fresh))
        if results[-1] is None:
            return None
    return min(results, key=lambda result: result.seconds)


def race(job, case, fresh, repeats, peer):
    """A trained model, theirs or ours, takes as few steps as reach the peer's final correlation
    on the validation rows."""
    for steps in (10, 40, 150, STEPS) if case.trained else (STEPS,):
        result = measure(job, replace(case, steps=steps), fresh, repeats)
        if result.validation >= peer.validation - TIE:
            break
    return result


def perform(job, case, fresh, repeats, peer):
    if job == "fit:arrays":
        return peer and race(job, case, fresh, repeats, peer)
    result = measure(job, case, fresh, repeats)
    if result and job == "fit:cca-zoo" and case.trained:
        return replace(result, seconds=race(job, case, fresh, repeats, result).seconds)
    return result


def tenth(size):
    """The like input with a tenth of the rows, or None."""
    n_rows, *rest = INPUTS[size]
    return next((other for other in INPUTS if INPUTS[other] == (n_rows / 10, *rest)), None)


def verdicts(size, name, job, results):
    """Each comparison that applies to this result, and whether it falls short."""
    own, (task, _, interface) = results[size, name, job], job.partition(":")
    if interface in ("trainer", "cli") and (base := results.get((size, name, f"{task}:estimator"))):
        extra = own.seconds - base.seconds
        yield f"{extra:+.2f} s on the estimator", extra > max(1, 0.2 * base.seconds)
    if interface == "arrays" and (peer := results.get((size, name, f"{task}:cca-zoo"))):
        ratio, is_worse = peer.seconds / own.seconds, own.correlation < peer.correlation - TIE
        text = f"{ratio:.1f}x as fast as cca-zoo{', but worse' * is_worse}"
        yield text, peer.seconds > 1 and (ratio < 2 or is_worse)
    # A race may take other steps at another size.
    is_race = interface == "cca-zoo" or (job == "fit:arrays" and name in TRAINED)
    if not is_race and (base := results.get((tenth(size), name, job))):
        growth = own.seconds / base.seconds
        yield f"{growth:.1f}x the time of {tenth(size)}", growth > 12


def features(
    inputs: tuple[str, ...] = tuple(INPUTS),
    models: tuple[str, ...] = tuple(MODELS),
    jobs: tuple[str, ...] = tuple(JOBS),
    repeats: int = 2,
    patience: float = 90,
    every_pair: bool = False,
    seed: int = 78,
):
    """Every feature through every interface: seconds, peak memory, and quality on fresh rows.

    Each job runs in a process of its own that has already made its imports. A line is marked
    SHORT where an interface adds over 20% and a second, where ten times the rows take over twelve
    times as long, or where cca-zoo needs over a second and under twice our time.

    Args:
        repeats: Of jobs under ten seconds.
        patience: Skip a job if ten times its seconds on a tenth of the rows are more.
        every_pair: Run the estimator's extras for all the models, not only the default.
    """
    multiprocessing.set_forkserver_preload(IMPORTS)
    results = {}
    for size in inputs:
        with scratch() as folder:
            path, (n_rows, widths, noise) = folder / "views.h5", INPUTS[size]
            fresh = simulate(path, n_rows, widths, noise, seed)
            for name, job in product(models, filter(jobs.__contains__, JOBS)):
                if job in EXTRAS and name != "spline" and not every_pair:
                    continue
                case, title = Case(path, name, n_rows, widths), f"{size:14}{name:7}{job:19}"
                smaller = results.get((tenth(size), name, job), Result(0, 0))
                needs_fit = job.startswith(("predict:", "load")) and not case.checkpoint.exists()
                peer = results.get((size, name, "fit:cca-zoo"))
                if smaller is None or 10 * smaller.seconds > patience or needs_fit:
                    results[size, name, job] = None
                    print(f"{title}not run")
                elif result := perform(job, case, fresh, repeats, peer):
                    results[size, name, job] = result
                    notes = [
                        t + " SHORT" * short for t, short in verdicts(size, name, job, results)
                    ]
                    print(f"{title}{result} {'; '.join(notes)}".rstrip())
