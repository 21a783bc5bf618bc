"""Several processes give the answer that one gives."""

import socket
import subprocess
import sys
from functools import cache
from itertools import product
from pathlib import Path

import pandas as pd
import pytest
import torch
from fit_all import CASES, ON_NODES, uneven_data
from lightning import Trainer

from nmca_lightning.errors import InputError
from nmca_lightning.models import CCA, DCCA, NMCA

SCRIPT = str(Path(__file__).parents[1] / "fit_all.py")
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]


def run_together(folder, *commands):
    processes = [subprocess.Popen(command, cwd=folder) for command in commands]
    try:
        assert [process.wait(400) for process in processes] == [0] * len(commands)
    finally:
        for process in processes:
            process.terminate()


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    """Of one process, of two that Lightning starts, and of two torchrun nodes."""
    folder = tmp_path_factory.mktemp("answers")
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        nodes = [
            [*TORCHRUN, *meeting, "--nnodes=2", f"--node-rank={node}", SCRIPT, "nodes", "1", "2"]
            for node in range(2)
        ]
        run_together(folder, *nodes)
        run_together(folder, [sys.executable, SCRIPT, "one"], [sys.executable, SCRIPT, "two", "2"])
    return {path.stem: torch.load(path) for path in folder.glob("*.pt")}


def test_the_rows_do_not_divide_evenly():
    data = uneven_data()
    assert [data.rows(part).count % 2 for part in ("train", "val", "test", "all")] == [1] * 4
    assert data.batch_size % 2


@pytest.mark.parametrize(
    ("name", "process"),
    [*product(CASES, ["two-0", "two-1"]), *product(ON_NODES, ["nodes-0", "nodes-1"])],
)
def test_two_processes_match_one(answers, name, process):
    for key, expected in answers["one-0"][name].items():
        scale = float(expected.nan_to_num().abs().max())
        found = answers[process][name][key]
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-6 * scale, equal_nan=True)


def test_the_command_line_trains_and_predicts_with_two_processes(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    nmca = [sys.executable, "-m", "nmca_lightning"]
    common = "--data Synthetic --data.n_samples 101 --data.n_held_out 25 --trainer.accelerator cpu"
    two = f"{common} --trainer.devices 2 --trainer.strategy ddp"
    predict = "predict --ckpt_path lightning_logs/version_0/checkpoints/best.ckpt"
    run_together(".", [*nmca, *f"fit --model DCCA --model.hidden [8] --patience 1 {two}".split()])
    assert [path.name for path in Path("lightning_logs").iterdir()] == ["version_0"]
    run_together(
        ".",
        [*nmca, *f"{predict} {two} --out two.csv --trainer.logger false".split()],
        [*nmca, *f"{predict} {common} --out one.csv --trainer.logger false".split()],
    )
    assert len(pd.read_csv("two.csv")) == 151
    pd.testing.assert_frame_equal(pd.read_csv("two.csv"), pd.read_csv("one.csv"), atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "options", "reason"),
    [
        (NMCA, {"precision": "bf16-true"}, "rounds the data"),
        (CCA, {"precision": "16-true"}, "rounds the data"),
        (DCCA, {"accumulate_grad_batches": 2}, "not a sum over rows"),
    ],
)
def test_a_setting_that_cannot_be_right_is_refused(kind, options, reason):
    data = uneven_data()
    with pytest.raises(InputError, match=reason):
        Trainer(accelerator="cpu", logger=False, **options).fit(kind(data.view_shapes), data)


@pytest.fixture(scope="module")
def by_strategy(tmp_path_factory):
    folder, script = tmp_path_factory.mktemp("routes"), str(Path(SCRIPT).with_name("fit_routes.py"))

    @cache
    def run(strategy):
        run_together(folder, [sys.executable, script, strategy, "1" if strategy == "auto" else "2"])
        return torch.load(folder / f"{strategy}.pt")

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        yield run


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn", "ddp_notebook"])
def test_a_dataloader_and_the_work_that_follows_match_one_process(by_strategy, strategy):
    torch.testing.assert_close(by_strategy(strategy), by_strategy("auto"), atol=1e-4, rtol=0)
