"""NMCA's step and the spline fit, each beside a plain baseline in the same run.

Usage: python benchmarks/speed.py [--threads 1] [--channels 5]
"""

import argparse
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import torch
from accuracy import dist
from lightning import Trainer
from torch import nn

from nmca_lightning import SharedComponents
from nmca_lightning.datamodules import Synthetic
from nmca_lightning.encoders import Encoder
from nmca_lightning.models import NMCA
from nmca_lightning.training import quiet_lightning


class GroupedConvolutions(Encoder):
    """The same networks, with each row as one sample of length 1."""

    def build(self, shape):
        width, units = shape[0], 256 * shape[0]
        self.layers = nn.Sequential(
            nn.Conv1d(width, units, 1, groups=width),
            nn.ReLU(),
            nn.Conv1d(units, width, 1, groups=width),
        )

    def forward(self, view):
        return self.layers(view[..., None])[..., 0]

    def make_decoder(self, n_features, shape):
        decoder = type(self)()
        decoder.build(shape)
        return decoder


class RowsAsLength(GroupedConvolutions):
    """The quickest layout for those convolutions: the batch as one long sample."""

    def forward(self, view):
        return self.layers(view.T[None])[0].T


class TimedNMCA(NMCA):
    def on_train_start(self):
        super().on_train_start()
        self.began = time.perf_counter()

    def on_train_epoch_end(self):
        # The baselines' few steps reach no update of U and no epoch's end; ours pay for both.
        if self.global_step >= 100:
            super().on_train_epoch_end()
        self.seconds = time.perf_counter() - self.began


def step(options, steps, channels, threads):
    """Seconds a step through the Trainer, and the MiB by which training raises peak memory."""
    torch.set_num_threads(threads)
    data = Synthetic(n_channels=channels, n_held_out=100)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    model = TimedNMCA(data.view_shapes, 2, **options)
    with quiet_lightning():
        Trainer(
            max_steps=steps,
            accelerator="cpu",
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            limit_val_batches=0,
        ).fit(model, data)
    return model.seconds / steps, (
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    ) / 1024


def compare_fits(baseline_step):
    from cca_zoo.gam import GAMCCA

    fits = {
        "SplineNMCA": lambda views: SharedComponents(2).fit(views).shared(views),
        "without extras": lambda views: (
            SharedComponents(2, assess=False, predictor=False).fit(views).shared(views)
        ),
        "GAMCCA": lambda views: np.mean(GAMCCA(n_components=2).fit(views).transform(views), axis=0),
    }
    for name, fit in fits.items():
        results = []
        for seed in range(1000, 1010):
            data = Synthetic(n_held_out=0, seed=seed).data
            start = time.perf_counter()
            found = fit(data.views)
            results.append((time.perf_counter() - start, dist(found, data.sources)))
        seconds, distance = np.mean(results, axis=0)
        print(
            f"{name:16}{seconds:6.2f} s, dist {distance:.2g}, "
            f"{10_000 * baseline_step / seconds:.0f}x as fast as 10,000 convolution steps"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--channels", type=int, default=5)
    args = parser.parse_args()
    few, many = (40, 1000) if args.channels <= 16 else (5, 200)
    runs = {
        "convolutions": ({"encoder": GroupedConvolutions()}, few),
        "rows as length": ({"encoder": RowsAsLength()}, few),
        "fast path": ({"encoder": "channelwise", "random_start": True}, many),
    }
    if args.channels <= 16:
        runs["spline start"] = ({}, many)
    baseline = None
    for name, run in runs.items():
        # A process each, so that peak memory is its own.
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            seconds, memory = pool.submit(step, *run, args.channels, args.threads).result()
        baseline = baseline or seconds
        print(
            f"{name:16}{1000 * seconds:8.2f} ms {baseline / seconds:6.1f}x {memory:6.0f} MiB",
            flush=True,
        )
    if args.channels == 5:
        torch.set_num_threads(args.threads)
        compare_fits(baseline)
