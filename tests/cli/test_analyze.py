import json
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from nmca_lightning import SharedComponents, load, read_views
from nmca_lightning.report import FILES


@pytest.fixture
def source():
    """Writes a.csv and b.csv, which share one source; b is shuffled, and lacks 20 rows."""
    rng, ids = np.random.default_rng(0), pd.Index([f"s{n}" for n in range(600)], name="id")
    truth = rng.normal(size=(600, 1))
    a, b = (truth + 0.2 * rng.normal(size=(600, 4)) for _ in range(2))
    pd.DataFrame(np.exp(a / 2), ids, [*"pqrs"]).to_csv("a.csv")
    pd.DataFrame(b, ids, [*"wxyz"])[20:].sample(frac=1, random_state=0).to_csv("b.csv")
    return pd.Series(truth[:, 0], ids)


def summary(folder="out"):
    return json.loads(Path(folder, "summary.json").read_text())


def test_from_files_to_results_that_predict_repeats(nmca, source):
    assert "Found 1 component that a and b share" in nmca("analyze a.csv b.csv --out out")
    assert {path.name for path in Path("out").iterdir()} == set(FILES)
    found = summary()
    assert (found["n_rows"], found["n_paired_rows"], found["n_components"]) == (600, 580, 1)
    # Each view averages four copies, whose noise has variance 0.04.
    assert found["correlations"] == pytest.approx([1 / 1.01], abs=0.005)
    assert found["p_values"][0] < 0.01
    assert any("lacks 20 of 600 ids" in note for note in found["notes"])
    table = pd.read_csv("out/components.csv", index_col="id")
    assert list(table) == ["shared_1"]
    assert table["shared_1"].corr(source) > 0.99
    assert table["shared_1"].corr(source[:20]) > 0.98
    nmca(
        "predict --ckpt_path out/model.ckpt --data FileViews --data.paths [a.csv,b.csv] --out p.csv"
    )
    again = pd.read_csv("p.csv", index_col="id")
    np.testing.assert_allclose(again["shared_1"], table["shared_1"], atol=1e-5)


def test_a_bar_in_the_ids_of_labels_is_no_separator():
    ids = pd.Index([f"gi|s{n}" for n in range(20)], name="id")
    for name, values in zip("ab", np.random.default_rng(0).normal(size=(2, 20, 2)), strict=True):
        pd.DataFrame(values, ids, ["x", "y"]).to_csv(f"{name}.csv")
    pd.DataFrame({"diet": ["fish", "sun"] * 10}, ids)[::-1].to_csv("diet.csv")
    assert list(read_views(["a.csv", "b.csv"], labels="diet.csv").data.labels[:2]) == [
        "fish",
        "sun",
    ]


def test_unrelated_files_give_nothing(nmca):
    views = np.random.default_rng(0).normal(size=(2, 300, 4))
    np.savez("both.npz", a=views[0], b=views[1])
    assert "Found nothing" in nmca("analyze both.npz --out out")
    assert (summary()["n_components"], summary()["correlations"]) == (0, [])
    assert pd.read_csv("out/components.csv").shape == (300, 1)


def test_options_reach_the_data_the_model_and_isa(nmca):
    data = "--data Synthetic --data.n_held_out 0 --data.distortion none"
    nmca(f"analyze {data} --model cca --n_components 2 --n_subspaces 2 --out out")
    model = load("out/model.ckpt")
    assert (type(model).__name__, model.record.groups) == ("CCA", [[0], [1]])
    assert (summary()["n_rows"], summary()["isa"]["groups"]) == (1000, [[0], [1]])


def test_data_may_be_a_class_in_the_working_folder(nmca):
    Path("own_data.py").write_text(
        "from nmca_lightning.datamodules import Synthetic\nclass Own(Synthetic): ..."
    )
    nmca("analyze --data own_data.Own --data.n_held_out 0 --model cca --n_components 1 --out out")
    assert summary()["n_rows"] == 1000


def test_existing_files_are_refused_before_the_fit(nmca, source, monkeypatch):
    Path("out").mkdir()
    for name in ("loadings.csv", "notes.txt"):
        Path("out", name).write_text("mine")
    with monkeypatch.context() as patch:
        patch.delattr(SharedComponents, "fit")
        with pytest.raises(SystemExit, match=r"loadings\.csv exists"):
            nmca("analyze a.csv b.csv --out out")
        with pytest.raises(SystemExit, match="Cannot write in a"):
            nmca("analyze a.csv b.csv --out a.csv --overwrite")
    nmca("analyze a.csv b.csv --out out --overwrite --model cca")
    assert list(pd.read_csv("out/loadings.csv")["channel"]) == [*"pqrswxyz"]
    assert Path("out/notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "Give the files"),
        ("a.csv", "a.csv is one view"),
        ("a.csv absent.csv", "Cannot find absent.csv"),
        ("a.csv b.csv:v", "b.csv"),
        ("a.csv junk.npy", "Cannot read junk.npy"),
        ("junk.fif", "Cannot read junk.fif"),
        ("a.csv b.csv --ch_types eeg", "--ch_types does not apply"),
        ("junk.fif --missing -200", "--missing does not apply"),
        ("a.csv b.csv --n_components many", "n_components"),
        ("a.csv b.csv --n_components 5", "only 4 channels"),
        ("a.csv b.csv --model tree", "model must be one of"),
        ("a.csv b.csv --model_options '{depth: 3}'", "depth"),
        ("a.csv b.csv --model nmca --trainer_options '{steps: 3}'", "steps"),
        ("a.csv b.csv --random_state x", "random_state"),
    ],
)
def test_a_mistake_is_one_line_and_leaves_nothing(nmca, source, arguments, message):
    for name in ("junk.npy", "junk.fif"):
        Path(name).write_text("junk")
    with pytest.raises(SystemExit, match=message) as stop:
        nmca(f"analyze {arguments} --out deep/out")
    assert "\n" not in str(stop.value)
    assert len(list(Path().iterdir())) == 4


def test_one_real_meg_and_eeg_file(nmca, real_data):
    path = real_data / "meg_eeg_sample/sample_audvis_trunc_raw_sss.fif"
    nmca(f"analyze {shlex.quote(str(path))} --n_components 2 --model cca --out out")
    assert summary()["views"] == {"meg": 306, "eeg": 60}
    assert list(summary()["eog_ecg"]) == ["EOG 061"]
    assert 'id="topomaps"' in Path("out/report.html").read_text("utf-8")


PREDICT = "predict --ckpt_path out/model.ckpt --data FileViews --out p.csv --data.paths"


@pytest.mark.parametrize("swapped", ["right.csv,left.csv", "new_Right.csv,new_left.csv"])
def test_files_of_equal_headers_cannot_be_swapped(nmca, swapped):
    rng = np.random.default_rng(0)
    source = rng.normal(size=(80, 1))
    for names in (["left", "new_left"], ["right", "new_Right"]):
        table = pd.DataFrame(
            source * rng.normal(size=3) + rng.normal(0, 0.1, (80, 3)), columns=[*"xyz"]
        )
        for name in names:
            table.to_csv(f"{name}.csv", index=False)
    nmca("analyze left.csv right.csv --model cca --out out")
    with pytest.raises(SystemExit, match="fitted to left, right, in that order"):
        nmca(f"{PREDICT} [{swapped}]")
    with pytest.raises(ValueError, match="in that order"):
        SharedComponents(1, "cca").fit(read_views(["left.csv", "right.csv"])).shared(
            read_views(swapped.split(","))
        )
    nmca(f"{PREDICT} [new_left.csv,new_Right.csv]")


def test_a_fit_that_found_nothing_predicts_no_component(nmca):
    np.savez("both.npz", *np.random.default_rng(0).normal(size=(2, 300, 4)))
    nmca("analyze both.npz --model cca --out out")
    assert "no component" in nmca(f"{PREDICT} both.npz")
    assert list(pd.read_csv("p.csv")) == ["id"]
    assert load("out/model.ckpt").shared([np.ones((2, 4)), None]).shape == (2, 0)
