"""Every feature through every interface: seconds, peak memory, and quality on fresh rows.

Usage: python benchmarks/features.py [--inputs NAME ...] [--models NAME ...] [--jobs NAME ...]

Each job runs in a process of its own that has already made its imports, on the same HDF5 file.
Its memory includes those imports and whatever it prepares before the clock starts.
A line is marked SHORT where an interface adds over 20% and a second, where ten times the rows take
over twelve times as long, or where cca-zoo needs over a second and under twice our time.
"""

import argparse
import gc
import logging
import multiprocessing
import os
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir, redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import h5py
import numpy as np
import reading
import torch
from accuracy import dist
from jobs import EXTRAS, JOBS, STEPS, Case, K
from torch import nn

from nmca_lightning.models.catalog import MODELS
from nmca_lightning.numerics.linalg import component_correlations

FRESH = 1000
# Rows, each view's width, and the sensors' noise.
INPUTS = {
    "200": (200, [6, 6], 0.02),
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

    def __str__(self):
        quality = f"correlation {self.correlation:.3f}, dist {self.distance:.2f}"
        shown = "" if np.isnan(self.correlation) else quality
        return f"{self.seconds:7.2f} s {self.mebibytes:6} MiB  {shown:29}"


def run(job, case, fresh):
    """None if the job does not apply."""
    gc.freeze()
    logging.disable(logging.INFO)
    torch.manual_seed(0)
    with TemporaryDirectory() as folder, chdir(folder), Path(os.devnull).open("w") as sink:
        with redirect_stdout(sink), redirect_stderr(sink):
            if (work := JOBS[job](case)) is None:
                return None
            start = time.perf_counter()
            model = work()
        seconds = time.perf_counter() - start
        result = Result(seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10)
        if not job.startswith(("predict", "transform", "load")):
            model, (views, sources) = case.keep(job, model), fresh
            with torch.no_grad():
                found = np.stack(
                    (model if isinstance(model, nn.Module) else model.transform)(views)
                )
            result.correlation = float(component_correlations(torch.from_numpy(found))[:K].mean())
            result.distance = dist(found.mean(axis=0)[:, :K], sources)
    return result


def measure(job, case, fresh, repeats):
    """The quickest of some runs, as other work on the machine only ever adds time."""
    context, results = multiprocessing.get_context("forkserver"), []
    context.set_forkserver_preload(["features", *IMPORTS])
    while len(results) < repeats and sum(result.seconds for result in results) < 10:
        with ProcessPoolExecutor(1, context) as pool:
            results.append(pool.submit(run, job, case, fresh).result())
        if results[-1] is None:
            return None
    return min(results, key=lambda result: result.seconds)


def race(job, case, fresh, repeats, peer):
    """A trained model, theirs or ours, takes as few steps as reach the peer's final correlation."""
    for steps in (10, 40, 150, STEPS) if case.trained else (STEPS,):
        result = measure(job, replace(case, steps=steps), fresh, repeats)
        if result.correlation >= peer.correlation - TIE:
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
    is_race = interface == "cca-zoo" or (job == "fit:arrays" and not MODELS[name].is_solved)
    if not is_race and (base := results.get((tenth(size), name, job))):
        growth = own.seconds / base.seconds
        yield f"{growth:.1f}x the time of {tenth(size)}", growth > 12


def survey(size, folder, args, results):
    path, (n_rows, widths, noise) = folder / "views.h5", INPUTS[size]
    fresh = simulate(path, n_rows, widths, noise, args.seed)
    for name in args.models:
        case = Case(path, name, n_rows, widths)
        for job in (job for job in JOBS if job in args.jobs):
            if job in EXTRAS and name != "spline" and not args.every_pair:
                continue
            smaller = results.get((tenth(size), name, job))
            needs_fit = job.startswith(("predict:", "load")) and not case.checkpoint.exists()
            is_long = smaller and 10 * smaller.seconds > args.patience
            if is_long or needs_fit or results.get((tenth(size), name, job), True) is None:
                results[size, name, job] = None
                print(f"{size:14}{name:7}{job:19}not run", flush=True)
                continue
            peer = results.get((size, name, "fit:cca-zoo"))
            if result := perform(job, case, fresh, args.repeats, peer):
                results[size, name, job] = result
                notes = [
                    text + " SHORT" * short for text, short in verdicts(size, name, job, results)
                ]
                print(f"{size:14}{name:7}{job:19}{result} {'; '.join(notes)}".rstrip(), flush=True)
    megabytes = path.stat().st_size / 1e6
    for kind in reading.FORMATS if "readers" in args.jobs else ():
        if megabytes < (10 if kind == "xlsx" else 600):
            reading.compare(folder, kind, megabytes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    offered = {"--inputs": INPUTS, "--models": MODELS, "--jobs": [*JOBS, "readers"]}
    for flag, choices in offered.items():
        parser.add_argument(flag, nargs="+", choices=choices, default=list(choices))
    parser.add_argument("--repeats", type=int, default=2, help="of jobs under ten seconds")
    parser.add_argument("--seed", type=int, default=78, help="of the simulated views")
    longest = "skip a job if ten times its seconds on a tenth of the rows are more"
    parser.add_argument("--patience", type=float, default=90, help=longest)
    every = f"run {', '.join(EXTRAS)} for all the models, not only the default"
    parser.add_argument("--every-pair", action="store_true", help=every)
    args, results = parser.parse_args(), {}
    for size in args.inputs:
        with TemporaryDirectory() as folder:
            survey(size, Path(folder), args, results)
