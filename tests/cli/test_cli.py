"""The ``nmca`` command, as a user types it."""

import io
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import pearsonr
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from nmca_lightning import load
from nmca_lightning.datamodules import Synthetic

DATA = "--data Synthetic --data.n_samples 80 --data.n_held_out 60"
RUN = Path("lightning_logs/version_0")

OWN_ENCODER = """
from torch import nn

from nmca_lightning.encoders import Encoder


class Squash(Encoder):
    def __init__(self, width: int = 4):
        super().__init__()
        self.width = width

    def build(self, shape):
        self.layer = nn.Linear(shape[0], self.width)

    def forward(self, view):
        return self.layer(view).tanh()
"""
OWN_CONFIG = """
model:
  class_path: NMCA
  init_args:
    encoder:
      class_path: own_encoders.Squash
      init_args: {width: 7}
trainer: {max_steps: 3, logger: false, accelerator: cpu}
"""


def predictions(model, part):
    with torch.no_grad():
        return model.predict_views(Synthetic(80, n_held_out=60).rows(part).take().views).numpy()


def test_fit_stops_by_itself_and_its_checkpoint_is_scored_and_applied(nmca):
    printed = nmca(f"fit --model NMCA --model.hidden [8] --patience 1 {DATA}")
    best = RUN / "checkpoints/best.ckpt"
    assert str(best) in printed
    assert {path.name for path in best.parent.iterdir()} == {"best.ckpt", "last.ckpt"}
    tags = EventAccumulator(str(RUN)).Reload().Tags()
    assert {"val/correlation", "val/dist"} <= set(tags["scalars"])
    assert "components" in tags["images"]

    for command, part in (("validate", "val"), ("test", "test")):
        printed = nmca(f"{command} --ckpt_path {best} {DATA}")
        reported = float(re.findall(rf"{part}/correlation [^\d-]*([\d.-]+)", printed)[-1])
        expected = pearsonr(*predictions(load(best), part)[1:]).statistic.mean()
        assert reported == pytest.approx(expected, abs=1e-5)

    predict = f"predict --ckpt_path {best} {DATA} --out found.csv"
    before = set(Path().rglob("*"))
    nmca(predict)
    assert set(Path().rglob("*")) - before == {Path("found.csv")}
    table = pd.read_csv("found.csv", index_col="id")
    assert list(table.index) == list(range(200))
    np.testing.assert_allclose(table, np.hstack(predictions(load(best), "all")), atol=1e-5)
    with pytest.raises(SystemExit, match=r"found\.csv"):
        nmca(predict)
    nmca(f"{predict} --overwrite")
    with pytest.raises(SystemExit, match="n_components is 3, but"):
        nmca(f"test --ckpt_path {best} {DATA} --model NMCA --model.n_components 3")


def test_an_encoder_of_ones_own_comes_from_yaml(nmca):
    Path("own_encoders.py").write_text(OWN_ENCODER)
    Path("own.yaml").write_text(OWN_CONFIG)
    nmca(f"fit --config own.yaml {DATA}")
    predict = f"predict --ckpt_path checkpoints/best.ckpt {DATA} --out found.csv"
    with pytest.raises(SystemExit, match="own_encoders:Squash"):
        nmca(predict)
    nmca("predict --config config.yaml --ckpt_path checkpoints/best.ckpt --out found.csv")
    model = load("checkpoints/best.ckpt", encoder=sys.modules.pop("own_encoders").Squash(7))
    table = pd.read_csv("found.csv", index_col="id")
    np.testing.assert_allclose(table, np.hstack(predictions(model, "all")), atol=1e-5)


def test_the_saved_config_repeats_a_run(nmca):
    nmca(f"fit --model DCCA --model.hidden [8] --trainer.max_steps 3 {DATA} --trainer.logger false")
    first = predictions(load("checkpoints/last.ckpt"), "all")
    nmca("fit --config config.yaml --trainer.default_root_dir again")
    np.testing.assert_array_equal(predictions(load("again/checkpoints/last.ckpt"), "all"), first)


def test_the_users_own_config_is_not_replaced(nmca):
    own = "# My notes\nmodel: CCA\ntrainer: {logger: false}\n"
    Path("config.yaml").write_text(own)
    nmca(f"fit --config config.yaml {DATA}")
    assert Path("config.yaml").read_text() == own


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit", "fit needs --model"),
        ("test --model CCA", "test needs --ckpt_path"),
        ("test --ckpt_path absent.ckpt", "Cannot read the checkpoint"),
        ("fit --model CCA --model.n_components 6", "only 5 channels"),
        ("fit --model spline --model.n_components 6", "only 5 channels"),
        ("fit --model=cca --model.n_components 6", "only 5 channels"),
        ("fit --model CCA --trainer.max_epochs -2", "max_epochs"),
        ("fit --model CCA --optimizer SGD", "CCA does not take --optimizer"),
        ("fit --model CCA --data.batch_size 1", "batch_size must be at least 2"),
    ],
)
def test_a_mistake_ends_with_one_line(nmca, line, message):
    command, _, options = line.partition(" ")
    with pytest.raises(SystemExit, match=f"^nmca: .*{message}.*$"):
        nmca(f"{command} {DATA} {options}")


def test_a_models_help_lists_its_arguments_and_not_all_of_torch(nmca, capsys):
    with pytest.raises(SystemExit, match="0"):
        nmca("fit --model.help NMCA")
    printed = capsys.readouterr().out
    assert "--model.random_start" in printed
    assert "torch.nn.ReLU" not in printed


def test_encoders_are_listed(nmca):
    assert {"channelwise", "mlp", "conv"} <= {
        row.split()[0] for row in nmca("encoders").splitlines()
    }


def run(line, before="", **environment):
    """The command in a process of its own."""
    script = f"{before}\nfrom nmca_lightning.cli.main import main; main()"
    command = [sys.executable, "-c", script, *line.split()]
    return subprocess.run(command, capture_output=True, env={**os.environ, **environment})


@pytest.mark.skipif(sys.platform == "win32", reason="there is no limit on a file's size")
@pytest.mark.parametrize("limit", [6000, 30_000])
def test_a_full_disk_ends_a_fit_with_one_line(limit):
    before = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}))"
    done = run(
        f"fit --model DCCA {DATA} --trainer.max_steps 2", before, PYTHONDONTWRITEBYTECODE="1"
    )
    assert done.returncode == 1
    assert re.fullmatch(
        r"nmca: .*File too large\n", re.sub(r"\[\d+:\d+\].*\n", "", done.stderr.decode())
    )
    assert not list(Path().rglob("*.ckpt"))


@pytest.mark.parametrize("command", ["fit --model CCA", "analyze --out out"])
def test_ctrl_c_ends_with_one_line(nmca, monkeypatch, capsys, command):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Synthetic, "load", interrupt)
    with pytest.raises(SystemExit, match="130"):
        nmca(f"{command} {DATA}")
    assert capsys.readouterr().err == "nmca: stopped\n"


@pytest.mark.parametrize("encoding", ["cp1252", "ascii"])
def test_a_narrow_console_loses_no_picture(nmca, monkeypatch, encoding):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding))
    nmca("reproduce figure5 --methods cca --seeds 1 --columns 1")
    assert Path("reproduced/figure5.png").exists()
