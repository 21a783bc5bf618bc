"""Fits every model in float64 and saves what each one answers. Started by torchrun or alone.

Usage: python fit_all.py OUT [PROCESSES_A_NODE [NODES]]
"""

import sys

import numpy as np
import torch
from lightning import Trainer

from nmca_lightning.datamodules import ArrayViews, Synthetic
from nmca_lightning.models import NMCA, GradientModel
from nmca_lightning.models.catalog import MODELS
from nmca_lightning.solvers.linear import RidgeChoice
from nmca_lightning.training import quiet_lightning

CASES = {
    **{
        name: (kind, {"hidden": [8], "keep_best": False} if issubclass(kind, GradientModel) else {})
        for name, kind in MODELS.items()
    },
    "kcca": (MODELS["kcca"], {"n_landmarks": 40}),
    "nmca mlp": (NMCA, {"encoder": "mlp", "hidden": [8], "keep_best": False}),
    "nmca random": (NMCA, {"random_start": True, "hidden": [8]}),
}
# Nodes differ from local processes only in how they meet.
ON_NODES = ["spline", "nmca mlp"]


def uneven_data():
    """301 training rows in batches of 33; some rows lack one of three views."""
    views = list(Synthetic(375, n_views=3, noise=0.05, n_held_out=0).data.views)
    views[1][::17] = np.nan
    return ArrayViews(
        views, np.arange(375) % 3, batch_size=33, val_fraction=0.099, test_fraction=0.099
    )


def forbid_solving():
    """On another processor, rounding could lead a solver to other choices."""

    def refuse(*_, **__):
        raise AssertionError("Only the first process may choose knots and ridges")

    RidgeChoice.__init__ = refuse


def main(out, devices=1, nodes=1):
    results = {}
    for name in CASES if int(nodes) == 1 else ON_NODES:
        kind, options = CASES[name]
        torch.manual_seed(0)
        data = uneven_data()
        model = kind(data.view_shapes, 2, **options)
        trainer = Trainer(
            accelerator="cpu",
            devices=int(devices),
            num_nodes=int(nodes),
            strategy="auto" if int(devices) * int(nodes) == 1 else "ddp",
            precision="64-true",
            # Only NMCA has something new to do at step 100.
            max_steps=120 if kind is NMCA else 15,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        if trainer.global_rank:
            forbid_solving()
        trainer.fit(model, data)
        [predicted] = trainer.predict(model, data)
        results[name] = {
            "weights": torch.cat([p.detach().flatten() for p in model.parameters()]),
            "rows": predicted["rows"],
            "components": torch.stack([predicted["shared"], *predicted["views"]]),
            "scores": torch.tensor([*trainer.test(model, data, verbose=False)[0].values()]),
            **({"U": model.target.values} if kind is NMCA else {}),
        }
    torch.save(results, f"{out}-{trainer.global_rank}.pt")


if __name__ == "__main__":
    with quiet_lightning():
        main(*sys.argv[1:])
