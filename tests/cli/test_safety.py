"""Commands on one view, and what they do when they must stop."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose

from nmca_lightning import SharedComponents, read_views
from nmca_lightning._predictor.predictor import Predictor
from nmca_lightning.models import NMCA

PREDICT = "predict --ckpt_path fit.ckpt --data FileViews"


@pytest.fixture
def fit():
    rng = np.random.default_rng(0)
    source, ids = rng.normal(size=(60, 1)), pd.Index([f"s{n}" for n in range(60)], name="id")
    for name in "ab":
        pd.DataFrame(source + rng.normal(size=(60, 4)), ids).add_prefix(name).to_csv(f"{name}.csv")
    pd.Series(np.arange(60) % 2, ids, name="kind").to_csv("kinds.csv")
    fit = SharedComponents(1, "cca", assess=False).fit(read_views(["a.csv", "b.csv"]))
    fit.save("fit.ckpt")
    return fit


@pytest.mark.parametrize("corner", [None, "gene", ""])
def test_one_file_with_ids_is_enough_for_a_prediction(fit, nmca, corner, told):
    table = pd.read_csv("b.csv", index_col=0)[::-2]
    (table if corner is None else table.T.rename_axis(corner)).to_csv("new.csv")
    assert not read_views("new.csv", min_views=0).data.caveats
    nmca(f"{PREDICT} --data.paths new.csv --out out.csv")
    found = pd.read_csv("out.csv", index_col=0)
    assert [*found.index] == [*table.index]
    assert_allclose(found[["shared_1"]], fit.shared([None, table.to_numpy()]), atol=1e-5)


@pytest.mark.parametrize(
    "line",
    [
        f"{PREDICT} --data.paths [a.csv,b.csv] --out a.csv",
        f"{PREDICT} --data.paths [a.csv:a0..a3,b.csv] --out here/a.csv",
        f"{PREDICT} --data.paths [a.csv,b.csv] --data.labels kinds.csv:kind --out kinds.csv",
        f"{PREDICT} --data.paths [components.csv,b.csv] --trainer.logger false",
        "predict --config run.yaml --out b.csv",
        "analyze components.csv b.csv --model cca --out .",
        "analyze a.csv b.csv --covariates components.csv:a0 --model cca --out here",
    ],
)
def test_no_command_writes_over_its_input(fit, nmca, line):
    Path("here").symlink_to(".")
    Path("components.csv").write_bytes(Path("a.csv").read_bytes())
    data = "{class_path: FileViews, init_args: {paths: [a.csv, b.csv]}}"
    Path("run.yaml").write_text(f"ckpt_path: fit.ckpt\ndata: {data}")
    before = {path: path.read_bytes() for path in Path().glob("*.*")}
    with pytest.raises(SystemExit, match=r"Cannot write .*: it is the input"):
        nmca(f"{line} --overwrite")
    assert {path: path.read_bytes() for path in Path().glob("*.*")} == before


def test_earlier_results_are_still_replaced(fit, nmca):
    nmca(f"{PREDICT} --data.paths [a.csv,b.csv] --out kinds.csv --overwrite")
    assert "shared_1" in pd.read_csv("kinds.csv")


def interrupt(*_):
    raise KeyboardInterrupt


def exhaust(*_):
    torch.empty(2**60, dtype=torch.uint8)


def exhaust_gpu(*_):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 GiB. GPU 0 has")


TRAIN = "fit --model NMCA --data FileViews --data.paths [a.csv,b.csv] --trainer.logger false"


@pytest.mark.parametrize("line", [TRAIN, "analyze a.csv b.csv --model nmca --out out"])
def test_ctrl_c_in_training_is_acknowledged(fit, nmca, line, monkeypatch, capsys):
    monkeypatch.setattr(NMCA, "training_step", interrupt)
    # Lightning would ignore Ctrl-C in this process from then on.
    monkeypatch.setattr("signal.signal", lambda *_: None)
    with pytest.raises(SystemExit, match="130"):
        nmca(line)
    assert capsys.readouterr().err.endswith("nmca: stopped\n")


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        (exhaust, f"Ran out of memory, asking for {2**60} bytes. Use fewer"),
        (exhaust_gpu, "Ran out of GPU memory, asking for 20.00 GiB.*batch_size"),
        (lambda *_: np.empty(2**60, np.uint8), "Ran out of memory, asking for 1.00 EiB"),
    ],
)
def test_running_out_of_memory_is_explained(fit, nmca, failure, message, monkeypatch):
    monkeypatch.setattr(Predictor, "aligned", failure)
    with pytest.raises(SystemExit, match=f"^nmca: {message}"):
        nmca(f"{PREDICT} --data.paths a.csv --out out.csv")
    with pytest.raises(MemoryError, match=message):
        fit.shared(read_views(["a.csv", "b.csv"]))
