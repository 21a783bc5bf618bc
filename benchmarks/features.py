"""Every feature through every interface: seconds, peak memory, and quality on fresh rows.

Usage: python benchmarks/features.py [--inputs NAME ...] [--models NAME ...] [--jobs NAME ...]

Each job runs in a process of its own that has already imported the package, and reads the same
HDF5 file. Trained models take 300 steps. The whole matrix takes hours.
"""

import argparse
import multiprocessing
import os
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir, redirect_stderr, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import h5py
import numpy as np
import reading
import torch
from accuracy import dist
from lightning import Trainer

from nmca_lightning import SharedComponents, load, read_views
from nmca_lightning.cli.main import main as command_line
from nmca_lightning.datamodules import FileViews
from nmca_lightning.linalg import component_correlations
from nmca_lightning.models import GradientModel
from nmca_lightning.models.catalog import MODELS
from nmca_lightning.training import quiet_lightning

K, STEPS, FRESH = 2, 300, 1000
# Rows, each view's width, and the sensors' noise.
INPUTS = {
    "200": (200, [6, 6], 0.02),
    "10k": (10_000, [8, 8], 0.02),
    "100k": (100_000, [8, 8], 0.02),
    "1m": (1_000_000, [8, 8], 0.02),
    "1m-exact": (1_000_000, [8, 8], 0),
    "10m": (10_000_000, [8, 8], 0.02),
    "300+300": (3000, [300, 300], 0.02),
    "20000-wide": (200, [20_000, 50], 0.02),
    "8-views": (2000, [6] * 8, 0.02),
    "meg-eeg": (27_692, [130, 151], 0.02),
}
CURVES = [np.tanh, np.arcsinh, lambda x: np.logaddexp(0, x), lambda x: x + x**3 / 10]


def simulate(path, n_rows, widths, noise):
    """Writes the views in blocks, and returns fresh rows of them with their sources."""
    rng = np.random.default_rng(77)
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


def held_out(name):
    """The share of validation rows that the estimator takes."""
    return 0.15 if issubclass(MODELS[name], GradientModel) else 0


def nmca(line):
    sys.argv = ["nmca", *line.split()]
    command_line()


def estimator(path, name, n_components=K, assess=False, predictor=False, **options):
    steps = {"max_steps": STEPS} if held_out(name) else None
    fit = SharedComponents(
        n_components, name, 0, None, steps, assess=assess, predictor=predictor, **options
    )
    return fit.fit(read_views(path))


def trainer(path, name):
    """With Lightning's defaults, so with TensorBoard's pictures and checkpoints, as in the CLI."""
    data = FileViews(str(path), val_fraction=held_out(name), test_fraction=0)
    model = MODELS[name](data.view_shapes, K)
    with quiet_lightning():
        Trainer(max_steps=STEPS, accelerator="cpu").fit(model, data)
    model.save(path.with_name(f"{name}.ckpt"))
    return model.eval()


def cli(path, name):
    nmca(
        f"fit --model {MODELS[name].__name__} --model.n_components {K} --trainer.max_steps {STEPS} "
        f"--data FileViews --data.paths {path} --data.val_fraction {held_out(name)} "
        "--data.test_fraction 0"
    )
    return load(next(Path().rglob("best.ckpt")))


def analyze(path, name):
    steps = [f"--trainer_options={{max_steps: {STEPS}}}"] if held_out(name) else []
    sys.argv = ["nmca", "analyze", str(path), "--model", name, "--out", "results", *steps]
    command_line()
    return load("results/model.ckpt")


def peer(path, name):
    from cca_zoo import gam, linear, nonparametric

    views = [np.asarray(view) for view in read_views(path)]
    n_rows, n_channels = len(views[0]), sum(view.shape[1] for view in views)
    # Past these sizes the peer needs more than 10 GiB or many minutes.
    if name == "cca" and n_rows <= 1e6:
        return linear.MCCA(K, shrinkage=0.01).fit(views)
    if name == "kcca" and n_rows * len(views) <= 6000:
        return nonparametric.KCCA(K, kernel="rbf", shrinkage=0.01).fit(views)
    if name == "spline" and n_rows * n_channels <= 2e7 and n_channels <= 1000:
        return gam.GAMCCA(K).fit(views)
    raise NotImplementedError


def fitted(path, name):
    """The model that the Trainer job left, as an estimator."""
    fit = SharedComponents(K, name)
    fit.model_, fit.n_components_ = load(path.with_name(f"{name}.ckpt")), K
    return fit


JOBS = {
    "fit:estimator": lambda path, name: estimator(path, name).model_,
    "fit:trainer": trainer,
    "fit:cli": cli,
    "fit:cca-zoo": peer,
    "predict:estimator": lambda path, name: len(fitted(path, name).shared(read_views(path))),
    "predict:cli": lambda path, name: nmca(
        f"predict --ckpt_path {path.with_name(name)}.ckpt --data FileViews --data.paths {path} "
        "--out found.h5"
    ),
    "load+save": lambda path, name: fitted(path, name).model_.save("copy.ckpt"),
    "defaults": lambda path, name: estimator(path, name, assess=True, predictor=True).model_,
    "auto-k": lambda path, name: estimator(path, name, "auto").model_,
    "isa": lambda path, name: estimator(path, name, isa=True).model_,
    "analyze": analyze,
}


@torch.no_grad()
def run(job, path, name, fresh):
    views, sources = fresh
    with TemporaryDirectory() as folder, chdir(folder), Path(os.devnull).open("w") as sink:
        start = time.perf_counter()
        with redirect_stdout(sink), redirect_stderr(sink), torch.enable_grad():
            model = JOBS[job](path, name)
        seconds = time.perf_counter() - start
    figures = f"{seconds:7.2f} s {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10:6} MiB"
    if model is None or isinstance(model, int):
        return figures
    components = np.stack(model.transform(views) if hasattr(model, "transform") else model(views))
    correlation = component_correlations(torch.from_numpy(components))[:K].mean()
    distance = dist(components.mean(axis=0)[:, :K], sources)
    return f"{figures}  K {components.shape[2]}, correlation {correlation:.3f}, dist {distance:.2g}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    jobs = [*JOBS, "readers"]
    for flag, choices in {"--inputs": INPUTS, "--models": MODELS, "--jobs": jobs}.items():
        parser.add_argument(flag, nargs="+", choices=choices, default=list(choices))
    args = parser.parse_args()
    context = multiprocessing.get_context("forkserver")
    ours = [f"nmca_lightning.cli.{name}" for name in ("trainer", "analyze")]
    context.set_forkserver_preload([*ours, "cca_zoo.gam", "cca_zoo.nonparametric"])
    for size in args.inputs:
        with TemporaryDirectory() as folder:
            path = Path(folder, "views.h5")
            fresh = simulate(path, *INPUTS[size])
            for name, job in ((n, j) for n in args.models for j in JOBS if j in args.jobs):
                with ProcessPoolExecutor(1, context) as pool:
                    done = pool.submit(run, job, path, name, fresh)
                if not isinstance(done.exception(), NotImplementedError):
                    line = f"FAILED: {done.exception()!r}" if done.exception() else done.result()
                    print(f"{size:11}{name:7}{job:18}{line}", flush=True)
            if "readers" in args.jobs:
                for kind in reading.FORMATS:
                    megabytes = path.stat().st_size / 1e6
                    if megabytes < (10 if kind == "xlsx" else 600):
                        reading.compare(Path(folder), kind, megabytes)
