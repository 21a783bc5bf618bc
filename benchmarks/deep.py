"""The deep-CCA models beside cca-zoo's, on fou + kar with 3 × 256 networks and K = 10.

Usage: python benchmarks/deep.py [--splits 3] [--epochs 100]
"""

import argparse
import time

import numpy as np
import torch
from lightning import Callback
from peers import DeepPeer

from nmca_lightning import models
from nmca_lightning.datamodules import Digits
from nmca_lightning.numerics.linalg import component_correlations
from nmca_lightning.training.trainers import fit_quietly

K, VIEWS = 10, ["fou", "kar"]


class StepClock(Callback):
    """Times steps from one's end to the next one's, so that fetching the batch counts."""

    def __init__(self):
        self.ends = []

    def on_train_batch_end(self, *_):
        self.ends.append(time.perf_counter())

    @property
    def milliseconds(self):
        return 1000 * np.median(np.diff(self.ends))


def correlation(components):
    return float(component_correlations(torch.as_tensor(np.stack(components))).mean())


def run_peer(name, data, epochs):
    """Its seconds, its test correlation, and its step."""
    train, test = ([v.numpy() for v in data.rows(part).take().views] for part in ("train", "test"))
    start, clock = time.perf_counter(), StepClock()
    peer = DeepPeer(name, K, [256] * 3, 1000, epochs).fit(train, [clock])
    return time.perf_counter() - start, correlation(peer.transform(test)), clock.milliseconds


def run_ours(name, data, **options):
    start, clock = time.perf_counter(), StepClock()
    model = getattr(models, name)(data.view_shapes, K, hidden=[256] * 3)
    fit_quietly(model, data, callbacks=[clock], **options)
    seconds = time.perf_counter() - start
    with torch.no_grad():
        return seconds, correlation(model(data.rows("test").take().views)), clock.milliseconds


def compare(name, seed, epochs):
    torch.manual_seed(seed)
    data = Digits(VIEWS, seed=seed)
    seconds, target, step = run_peer(name, data, epochs)
    attempts = (run_ours(name, data, max_steps=steps) for steps in (10, 20, 40, 80, 160, 320))
    ours = next((attempt[0] for attempt in attempts if attempt[1] >= target), np.inf)
    final_seconds, final, _ = run_ours(name, data)
    our_step = run_ours(name, Digits(VIEWS, seed=seed, batch_size=1000), max_steps=50)[2]
    return target, seconds, ours, seconds / ours, step, our_step, final, final_seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--splits", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=100, help="of the peer, one batch each")
    args = parser.parse_args()
    torch.set_num_threads(1)
    layout = (
        "cca-zoo ends at {:.3f} in {:.2f} s; we pass that in {:.2f} s, {:.1f}x as fast. "
        "A step of 1,000 rows: {:.1f} ms and ours {:.1f} ms. We stop at {:.3f} in {:.1f} s"
    )
    run_ours("DCCA", Digits(VIEWS), max_steps=3)
    for name in ("DCCA", "DCCAE", "DGCCA"):
        results = [compare(name, seed, args.epochs) for seed in range(args.splits)]
        print(f"{name:6}", layout.format(*np.mean(results, axis=0)), flush=True)
