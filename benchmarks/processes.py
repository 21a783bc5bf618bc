"""Two one-thread processes beside one, on a large MLP job through the Trainer.

Usage: python benchmarks/processes.py [--steps 40]
"""

import argparse
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from lightning import Callback

from nmca_lightning.datamodules import Synthetic
from nmca_lightning.models import NMCA
from nmca_lightning.training import fit_quietly

ROWS, BATCH, WIDTH, K = 40_000, 8192, 128, 10


class Clock(Callback):
    """Writes the seconds from the first step to the end of the fit."""

    def __init__(self, path):
        self.path = path

    def setup(self, *_, **__):
        torch.set_num_threads(1)

    def on_train_start(self, *_):
        self.began = time.perf_counter()

    def on_fit_end(self, trainer, _):
        if trainer.is_global_zero:
            self.path.write_text(str(time.perf_counter() - self.began))


def seconds(processes, steps):
    data = Synthetic(ROWS, K, n_channels=WIDTH, batch_size=BATCH)
    model = NMCA(
        data.view_shapes,
        K,
        procrustes_every=steps,
        encoder="mlp",
        hidden=[1024] * 3,
        random_start=True,
    )
    with TemporaryDirectory() as scratch:
        clock = Clock(Path(scratch, "seconds"))
        strategy = "ddp_spawn" if processes > 1 else "auto"
        fit_quietly(
            model, data, devices=processes, strategy=strategy, max_steps=steps, callbacks=[clock]
        )
        return float(clock.path.read_text()), sum(p.numel() for p in model.parameters())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40, help="U is solved after the last")
    args = parser.parse_args()
    (one, weights), (two, _) = (seconds(processes, args.steps) for processes in (1, 2))
    print(f"one process {one:.1f} s, two {two:.1f} s: {one / two:.2f}x")
    print(f"summed across processes: {4 * weights:,} bytes a step, {8 * ROWS * K:,} for each U")
