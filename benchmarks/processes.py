"""Two one-thread processes beside one, on a large MLP job through the Trainer.

Usage: python benchmarks/processes.py [--steps 20]
"""

import argparse
import subprocess
import sys
import time

import torch
from lightning import Callback

from nmca_lightning.datamodules import Synthetic
from nmca_lightning.models import NMCA
from nmca_lightning.training.trainers import fit_quietly

ROWS, BATCH, WIDTH, K = 40_000, 8192, 128, 10


class Clock(Callback):
    def on_train_start(self, *_):
        self.began = time.perf_counter()

    def on_fit_end(self, trainer, model):
        trainer.print(time.perf_counter() - self.began, sum(p.numel() for p in model.parameters()))


def fit(processes, steps):
    """Prints the seconds from the first step to the end of the fit, and the number of weights."""
    torch.set_num_threads(1)
    data = Synthetic(ROWS, K, n_channels=WIDTH, batch_size=BATCH)
    options = {"encoder": "mlp", "hidden": [1024] * 3, "random_start": True}
    model = NMCA(data.view_shapes, K, procrustes_every=steps, **options)
    fit_quietly(model, data, devices=processes, max_steps=steps, callbacks=[Clock()])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20, help="U is solved after the last")
    parser.add_argument("--processes", type=int, help="run only this many")
    args = parser.parse_args()
    if args.processes:
        parser.exit(fit(args.processes, args.steps))
    # DDP starts the whole script again, so each count gets a run of its own.
    (one, weights), (two, _) = (
        map(float, subprocess.check_output([sys.executable, *sys.argv, f"--processes={n}"]).split())
        for n in (1, 2)
    )
    print(f"one process {one:.1f} s, two {two:.1f} s: {one / two:.2f}x")
    print(f"summed across processes: {4 * weights:,.0f} bytes a step, {8 * ROWS * K:,} for each U")
