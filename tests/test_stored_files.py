"""What released versions stored stays usable. The files in format_N must never be rewritten."""

from pathlib import Path

import numpy as np
import pytest
import torch
from lightning import Trainer
from stored_answers import answers

from nmca_lightning import SharedComponents, load
from nmca_lightning.datamodules import ArrayViews

FIRST, SECOND = (Path(__file__).parent / f"format_{n}" for n in (1, 2))
ANSWERS = {folder: dict(np.load(folder / "answers.npz")) for folder in (FIRST, SECOND)}
RUNS = [FIRST / f"{name}.ckpt" for name in ("nmca", "dcca", "dccae", "dgcca")]
RUNS += [SECOND / f"run_{name}.ckpt" for name in ("nmca", "dcca")]
SOLVED = [FIRST / f"{name}.ckpt" for name in ("spline", "cca", "kcca", "pca")]
ESTIMATORS = sorted({key.split("/")[0] for key in ANSWERS[SECOND] if "/" in key})


def views_of(path):
    return [ANSWERS[path.parent][name] for name in ("first", "second")]


def under(prefix):
    return {k.removeprefix(prefix): v for k, v in ANSWERS[SECOND].items() if k.startswith(prefix)}


@pytest.mark.parametrize("path", RUNS + SOLVED, ids=lambda path: path.stem)
def test_a_stored_model_predicts_as_it_did(path):
    with torch.no_grad():
        found = load(path).predict_views([view[:10] for view in views_of(path)])
    np.testing.assert_allclose(found, ANSWERS[path.parent][path.stem], atol=1e-4)


@pytest.mark.parametrize("path", RUNS, ids=lambda path: path.stem)
def test_a_stored_run_resumes(path):
    trainer = Trainer(accelerator="cpu", max_steps=22, logger=False, enable_checkpointing=False)
    trainer.fit(load(path), ArrayViews(views_of(path), batch_size=32), ckpt_path=path)
    assert {int(state["step"]) for state in trainer.optimizers[0].state.values()} == {22}


@pytest.mark.parametrize("name", ESTIMATORS)
def test_a_stored_estimator_gives_its_old_answers_and_saves_again(name):
    given, expected = under(f"{name}/"), under(f"{name}/answer/")
    views = [*under(f"{name}/view").values()]
    SharedComponents.load(SECOND / f"{name}.ckpt").save("again.ckpt")
    for path in (SECOND / f"{name}.ckpt", "again.ckpt"):
        fit = SharedComponents.load(path)
        found = answers(fit, views, given.get("covariates"), given.get("groups"))
        assert found.keys() == expected.keys()
        for key, values in expected.items():
            np.testing.assert_allclose(found[key], values, 1e-5, 1e-5, err_msg=key)
