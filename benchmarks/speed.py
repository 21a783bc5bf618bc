"""Steps, fits and whole commands, each beside a plain baseline in the same run."""

import json
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from cca_zoo.gam import GAMCCA

from benchmarks.baselines import PEERS
from benchmarks.baselines import ours as bare
from benchmarks.common import (
    dist,
    heading,
    isolated,
    mean_correlation,
    peak_mebibytes,
    row,
    scratch,
    timed,
)
from benchmarks.features import features
from benchmarks.peers import DeepPeer, GroupedConvolutions, RowsAsLength, StepClock
from benchmarks.sizes import growth, sizes
from benchmarks.tables import STUDIES
from benchmarks.targets import targets
from nmca_lightning import SharedComponents
from nmca_lightning.datamodules import Synthetic
from nmca_lightning.models import DCCA, NMCA
from nmca_lightning.training.trainers import fit_quietly

# Channels a view, K, the batch, and the MLPs' hidden layers.
GPU_SIZES = {"small": (64, 10, 128, [256] * 3), "large": (128, 10, 8192, [1024] * 3)}


class TimedNMCA(NMCA):
    def on_train_start(self):
        super().on_train_start()
        self.began = time.perf_counter()

    def on_train_epoch_end(self):
        # The baselines' few steps reach no update of U and no epoch's end; ours pay for both.
        if self.global_step >= 100:
            super().on_train_epoch_end()
        self.seconds = time.perf_counter() - self.began


def step_cost(options, count, channels):
    """Seconds a step through the Trainer, and the MiB by which training raises peak memory."""
    data, before = Synthetic(n_channels=channels, n_held_out=100), peak_mebibytes()
    model = TimedNMCA(data.view_shapes, 2, **options)
    fit_quietly(model, data, max_steps=count, enable_progress_bar=False)
    return model.seconds / count, peak_mebibytes() - before


def steps(channels: int = 5, seeds: int = 10):
    """NMCA's step beside convolutions and, at five channels, whole fits on ``seeds`` data sets."""
    few, many = (40, 1000) if channels <= 16 else (5, 200)
    runs = {
        "Grouped convolutions": ({"encoder": GroupedConvolutions()}, few),
        "The batch as one long sample": ({"encoder": RowsAsLength()}, few),
        "Fast path, random start": ({"encoder": "channelwise", "random_start": True}, many),
        **({"Fast path, spline start": ({}, many)} if channels <= 16 else {}),
    }
    heading("Networks", "ms a step", "As fast", "MiB")
    baseline = None
    for name, run in runs.items():
        seconds, memory = isolated(step_cost, *run, channels)
        baseline = baseline or seconds
        row(name, 1000 * seconds, baseline / seconds, memory)
    if channels != 5:
        return
    fits = {
        "Default": lambda views: SharedComponents(2).fit(views).shared(views),
        "Without p-values and predictor": lambda views: (
            SharedComponents(2, assess=False, predictor=False).fit(views).shared(views)
        ),
        "GAMCCA": lambda views: np.mean(GAMCCA(n_components=2).fit(views).transform(views), axis=0),
    }
    sets = [Synthetic(n_held_out=0, seed=1000 + seed).data for seed in range(seeds)]
    heading("Fit", "Seconds", "dist", "As fast as 10,000 convolution steps")
    for name, fit in fits.items():
        found, seconds = zip(*(timed(fit, data.views) for data in sets), strict=True)
        distance = np.mean([dist(own, data.sources) for own, data in zip(found, sets, strict=True)])
        row(name, np.mean(seconds), distance, 10_000 * baseline / np.mean(seconds))


def analyze(rows: int = 2000, digits: bool = True):
    """The whole of ``nmca analyze``, start-up included, on simulated files and on the digits."""
    data = Synthetic(rows, 3, n_channels=10, noise=0.01, sources="gaussian", n_held_out=0).data
    heading("Data", "K found", "Seconds", "CPU s")
    with scratch() as folder:
        paths = [folder / "a.csv", folder / "b.csv"]
        for path, view in zip(paths, data.views, strict=True):
            np.savetxt(path, view, delimiter=",")
        for name, given in [("Simulated", paths), *[("Digits", ["--data", "Digits"])] * digits]:
            command = [sys.executable, "-m", "nmca_lightning", "analyze", "--out", folder / name]
            before = os.times()
            subprocess.run([*command, *given], check=True, capture_output=True)
            _, _, user, system, wall = np.subtract(os.times(), before)
            count = json.loads((folder / name / "summary.json").read_text())["n_components"]
            row(name, count, wall, user + system)


def mofa(root: Path, splits: int = 3, first_seed: int = 7000):
    """Seconds and test correlation on TEA-seq's 2,000 most variable genes and 46 proteins."""
    study = STUDIES["teaseq2000"](root)
    n_rows, count = len(study.views[0]), study.n_components

    def ours(train, test, n_components):
        return None, SharedComponents(n_components, progress=False).fit(train).transform(test)

    methods = {
        f"mofapy2, {count} factors": partial(PEERS["mofapy2"], k=count),
        "mofapy2, its default 10": partial(PEERS["mofapy2"], k=10),
        f"K = {count}, no evidence or predictor": partial(bare, k=count, assess=False),
        f"K = {count}": partial(ours, n_components=count),
        "auto": partial(ours, n_components="auto"),
    }
    heading("Method", "Seconds", "As fast", f"Test correlation of {count} components")
    baseline = None
    for name, method in methods.items():
        results = []
        for seed in range(first_seed, first_seed + splits):
            train = np.random.default_rng(seed).permutation(n_rows) < 0.75 * n_rows
            parts = [[view[rows] for view in study.views] for rows in (train, ~train)]
            (_, found), seconds = timed(method, *parts)
            results.append([seconds, mean_correlation([own[:, :count] for own in found])])
        seconds, correlation = np.mean(results, axis=0)
        baseline = baseline or seconds
        row(name, seconds, baseline / seconds, correlation)


def gpu(accelerator: str = "cuda", count: int = 90, sizes: tuple[str, ...] = tuple(GPU_SIZES)):
    """Median milliseconds of ``count`` steps on a GPU, beside the CPU, cca-zoo and convolutions."""
    settings = [("cpu", "32-true"), (accelerator, "32-true"), (accelerator, "bf16-mixed")]

    def step(kind, data, k, setting, **options):
        clock, (device, precision) = StepClock(), setting
        model = kind(data.view_shapes, k, random_start=True, **options)
        trainer = {"accelerator": device, "precision": precision, "enable_progress_bar": False}
        trainer["max_steps"] = min(count, 12) if device == "cpu" else count
        fit_quietly(model, data, callbacks=[clock], **trainer)
        return clock.milliseconds

    name = torch.cuda.get_device_name() if accelerator == "cuda" else accelerator
    heading("Networks", "CPU", name, "bf16-mixed")
    for channels in (5, 256):
        data = Synthetic(n_channels=channels, n_held_out=100)
        times = [step(NMCA, data, 2, setting, encoder="channelwise") for setting in settings]
        row(f"NMCA, fast path, {channels} channels", *times)
        row("Convolutions", "", step(NMCA, data, 2, settings[1], encoder=GroupedConvolutions()), "")
    for size in sizes:
        channels, k, batch, hidden = GPU_SIZES[size]
        data = Synthetic(40_000, k, n_channels=channels, batch_size=batch)
        for kind in (NMCA, DCCA):
            times = [step(kind, data, k, s, encoder="mlp", hidden=hidden) for s in settings]
            row(f"{kind.__name__}, {size} MLPs", *times)
        views, clock = [view[data.split.train] for view in data.data.views], StepClock()
        DeepPeer("DCCA", k, hidden, batch, count).fit(views, [clock], accelerator)
        row("cca-zoo", "", clock.milliseconds, "")


COMMANDS = [targets, sizes, growth, mofa, steps, analyze, gpu, features]
