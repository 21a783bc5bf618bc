"""Training steps on a GPU, beside the same machine's CPU, cca-zoo and grouped convolutions.

Usage: python benchmarks/gpu.py [--threads 8]
"""

import argparse

import torch
from deep import StepClock
from peers import DeepPeer
from speed import GroupedConvolutions

from nmca_lightning.datamodules import Synthetic
from nmca_lightning.models import DCCA, NMCA
from nmca_lightning.training.trainers import fit_quietly

# Channels a view, K, the batch, and the MLPs' hidden layers.
SIZES = {"small": (64, 10, 128, [256] * 3), "large": (128, 10, 8192, [1024] * 3)}
SETTINGS = [("cpu", "32-true"), ("cuda", "32-true"), ("cuda", "bf16-mixed")]


class WaitingClock(StepClock):
    def on_train_batch_end(self, *_):
        torch.cuda.synchronize()
        super().on_train_batch_end()


def step(kind, data, n_components, accelerator, precision, **options):
    clock = WaitingClock()
    model = kind(data.view_shapes, n_components, random_start=True, **options)
    steps = 90 if accelerator == "cuda" else 12
    trainer = {"accelerator": accelerator, "precision": precision, "enable_progress_bar": False}
    fit_quietly(model, data, max_steps=steps, callbacks=[clock], **trainer)
    return clock.milliseconds


def show(title, kind, data, n_components, **options):
    times = [step(kind, data, n_components, *setting, **options) for setting in SETTINGS]
    print(f"{title:38}{''.join(f'{time:12.1f}' for time in times)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=8)
    torch.set_num_threads(parser.parse_args().threads)
    print(f"{torch.cuda.get_device_name()}; ms a step on {SETTINGS}")
    for channels in (5, 256):
        data = Synthetic(n_channels=channels, n_held_out=100)
        show(f"NMCA, fast path, {channels} channels", NMCA, data, 2, encoder="channelwise")
        convolutions = step(NMCA, data, 2, *SETTINGS[1], encoder=GroupedConvolutions())
        print(f"{'  grouped convolutions':50}{convolutions:12.1f}")
    for size, (channels, k, batch, hidden) in SIZES.items():
        data = Synthetic(40_000, k, n_channels=channels, batch_size=batch)
        for kind in (NMCA, DCCA):
            show(f"{kind.__name__}, {size} MLPs", kind, data, k, encoder="mlp", hidden=hidden)
        views, clock = [view.numpy() for view in data.rows("train").take().views], WaitingClock()
        DeepPeer("DCCA", k, hidden, batch, 60).fit(views, [clock], "cuda")
        print(f"{'  cca-zoo':50}{clock.milliseconds:12.1f}")
