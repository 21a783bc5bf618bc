"""Checkpoints of format version 1 stay usable. The files in format_1 must never be rewritten."""

from pathlib import Path

import numpy as np
import pytest
import torch
from lightning import Trainer

from nmca_lightning import load
from nmca_lightning.datamodules import ArrayViews

FOLDER = Path(__file__).parents[1] / "format_1"
ANSWERS = dict(np.load(FOLDER / "answers.npz"))
VIEWS = [ANSWERS["first"], ANSWERS["second"]]
TRAINED = ["nmca", "dcca", "dccae", "dgcca"]


@pytest.mark.parametrize("name", [*TRAINED, "spline", "cca", "kcca", "pca"])
def test_a_stored_model_predicts_as_it_did(name):
    with torch.no_grad():
        found = load(FOLDER / f"{name}.ckpt").predict_views([view[:10] for view in VIEWS])
    np.testing.assert_allclose(found, ANSWERS[name], atol=1e-4)


@pytest.mark.parametrize("name", TRAINED)
def test_a_stored_run_resumes(name):
    path = FOLDER / f"{name}.ckpt"
    trainer = Trainer(accelerator="cpu", max_steps=22, logger=False, enable_checkpointing=False)
    trainer.fit(load(path), ArrayViews(VIEWS, batch_size=32), ckpt_path=path)
    assert {int(state["step"]) for state in trainer.optimizers[0].state.values()} == {22}
