"""Fits through a plain DataLoader under one strategy, then works alone in the same script.

Usage: python fit_routes.py STRATEGY DEVICES
"""

import sys

import numpy as np
import torch
from lightning import Trainer
from torch.utils.data import DataLoader, TensorDataset

from nmca_lightning import SharedComponents
from nmca_lightning.datamodules import ArrayViews, Synthetic
from nmca_lightning.models import CCA, DCCA, NMCA
from nmca_lightning.training import quiet_lightning

QUIET = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)


def main(strategy, devices):
    views = Synthetic(120, n_held_out=0, noise=0.05, distortion="none").data.views
    tensors, results = [torch.from_numpy(view) for view in views], {}
    trained = {"hidden": [4], "keep_best": False, "input_noise": 0}
    for kind, options in ((CCA, {}), (NMCA, {**trained, "procrustes_every": 3}), (DCCA, trained)):
        torch.manual_seed(0)
        model = kind([5, 5], 2, **options)
        # The solved model's rows do not divide evenly, so Lightning pads them.
        rows = TensorDataset(*(view[kind is CCA :] for view in tensors))
        trainer = Trainer(
            accelerator="cpu",
            strategy=strategy,
            devices=devices,
            precision="64-true",
            max_steps=8,
            **QUIET,
        )
        trainer.fit(model, DataLoader(rows, 120 // devices))
        results[kind.__name__] = model.shared(views).detach()
    if trainer.global_rank == 0:
        # Only this process goes on, so any exchange with the other would hang or fail.
        other = list(np.random.default_rng(0).normal(size=(50, 1)) + [v[:50] for v in views])
        results["estimator"] = torch.from_numpy(SharedComponents(1, "cca").fit(other).shared(other))
        (scores,) = Trainer(accelerator="cpu", devices=1, **QUIET).test(
            model, ArrayViews(views), verbose=False
        )
        results["test"] = torch.tensor(scores["test/correlation"])
        torch.save(results, f"{strategy}.pt")


if __name__ == "__main__":
    with quiet_lightning():
        main(sys.argv[1], int(sys.argv[2]))
