"""DCCA and DCCAE beside cca-zoo's, on fou + kar with 3 × 256 networks and K = 10.

Usage: python benchmarks/deep.py [--splits 3] [--epochs 100]
"""

import argparse
import time
import warnings
from itertools import pairwise

import numpy as np
import torch
from cca_zoo import deep as peer
from cca_zoo.linear import CCA
from lightning import Callback, Trainer
from torch import nn
from torch.utils.data import DataLoader

from nmca_lightning import models
from nmca_lightning.datamodules import Digits
from nmca_lightning.linalg import component_correlations
from nmca_lightning.training import fit_quietly, quiet_lightning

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


def network(n_in, n_out):
    sizes = [n_in, 256, 256, 256]
    hidden = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Linear(256, n_out))


def correlation(components):
    return float(component_correlations(torch.as_tensor(np.stack(components))).mean())


def run_peer(name, data, epochs):
    """Its seconds, its test correlation after the CCA that it leaves to the user, and its step."""
    train, test = (data.rows(part).take().views for part in ("train", "test"))
    train, test = (
        [(view - own.mean(0)) / own.std(0) for view, own in zip(part, train, strict=True)]
        for part in (train, test)
    )
    start, clock = time.perf_counter(), StepClock()
    parts = [[network(width, K) for width in data.view_shapes]]
    if name == "DCCAE":
        parts.append([network(K, width) for width in data.view_shapes])
    model = getattr(peer, name)(K, *parts, learning_rate=1e-3)
    rows = peer.MultiviewDataset([view.numpy() for view in train])
    loader = DataLoader(rows, batch_size=1000, shuffle=True, drop_last=True)
    off = ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"]
    with quiet_lightning(), warnings.catch_warnings(action="ignore"):
        trainer = Trainer(
            accelerator="cpu", max_epochs=epochs, callbacks=[clock], **dict.fromkeys(off, False)
        )
        trainer.fit(model, loader)
    with torch.no_grad():
        fitting, scored = ([z.double().numpy() for z in model(part)] for part in (train, test))
    align = CCA(K).fit(fitting)
    return time.perf_counter() - start, correlation(align.transform(scored)), clock.milliseconds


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
    for name in ("DCCA", "DCCAE"):
        results = [compare(name, seed, args.epochs) for seed in range(args.splits)]
        print(f"{name:6}", layout.format(*np.mean(results, axis=0)), flush=True)
