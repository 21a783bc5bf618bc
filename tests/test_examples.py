"""The scripts in examples/ run, and find what their views share."""

import shutil
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch
import yaml

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize("name", ["images", "trials", "tokens"])
def test_a_loader_of_ones_own(name, monkeypatch):
    # A loader's workers import the example by its name.
    monkeypatch.syspath_prepend(EXAMPLES / "loaders")
    assert import_module(name).main() > 0.85


def test_a_contrastive_loss_trains_from_yaml_with_its_scheduler(nmca):
    shutil.copytree(EXAMPLES / "contrastive", ".", dirs_exist_ok=True)
    printed = nmca("fit --config contrastive.yaml --trainer.max_steps 100")
    sys.modules.pop("contrastive")
    assert float(printed.split(":")[1].split()[0]) > 0.85
    run = Path("lightning_logs/version_0")
    saved = torch.load(run / "checkpoints/last.ckpt")
    # Half way down the cosine.
    assert saved["optimizer_states"][0]["param_groups"][0]["lr"] == pytest.approx(0.0015)
    assert saved["nmca"]["training"]["weights"]["log_temperature"] != torch.tensor(0.2).log()
    used = yaml.safe_load((run / "hparams.yaml").read_text())
    assert (used["optimizer"], used["learning_rate"]) == ("Adam, CosineAnnealingLR", 0.003)
