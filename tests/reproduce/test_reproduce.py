import json
import sys
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from faces_simulator import simulate_faces
from scipy.linalg import subspace_angles
from scipy.optimize import linear_sum_assignment
from sklearn.cluster import SpectralClustering
from sklearn.metrics import confusion_matrix

from nmca_lightning import SharedComponents, load
from nmca_lightning._reproduce import runner, store, trials
from nmca_lightning._reproduce.encoder import PaperNetworks
from nmca_lightning._reproduce.plan import Schedule
from nmca_lightning._reproduce.tables import TABLES
from nmca_lightning.cli.main import main
from nmca_lightning.datamodules import Digits, Synthetic
from nmca_lightning.errors import CollapseError
from nmca_lightning.models.catalog import model_class


@pytest.fixture
def nmca(monkeypatch, capsys):
    """Runs a command, and returns the cells of each row that it prints, after the seeds."""

    def run(command, *paths):
        monkeypatch.setattr(sys, "argv", ["nmca", *command.split(), *map(str, paths)])
        main()
        lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("| ")]
        rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
        return {label: cells for label, _, *cells in rows}

    return run


@pytest.fixture
def fits(monkeypatch):
    """Replaces each fit with a score that tells its seed."""
    fake = mock.Mock(side_effect=lambda trial: dict.fromkeys(["training", "fresh"], trial.seed + 1))
    monkeypatch.setattr(runner, "run_trial", fake)
    return fake


def mean(cell):
    return float(cell.split()[0])


def records():
    return [json.loads(path.read_text()) for path in Path("reproduced/trials").iterdir()]


def dist(estimate, truth):
    return np.sin(subspace_angles(estimate - estimate.mean(0), truth - truth.mean(0)).max())


def test_table_one_has_the_mean_and_deviation_of_dist(nmca):
    table = nmca("reproduce I --seeds 3 --methods cca --columns 1 2")
    expected = []
    for seed in range(3):
        data = Synthetic(seed=seed, mixing="authors").data
        shared = SharedComponents(2, "cca").fit([v[:1000] for v in data.views]).shared(data.views)
        expected.append(
            [dist(shared[r], data.sources[r]) for r in (slice(1000), slice(2000, None))]
        )
    for cell, values in zip(table["CCA"][:2], np.transpose(expected), strict=True):
        assert mean(cell) == pytest.approx(values.mean(), abs=0.0051)
        assert float(cell.split()[2]) == pytest.approx(values.std(ddof=1), rel=0.2)
    assert table["CCA"][0].endswith("[0.993]")


def test_the_papers_row_is_what_its_config_trains(nmca):
    nmca("reproduce 1 --quick --methods paper --columns 2")
    config = files("nmca_lightning") / "configs" / "paper.yaml"
    nmca("fit --config", config, "--trainer.max_steps", 100)
    model = load("lightning_logs/version_0/checkpoints/last.ckpt")
    batch = Synthetic(mixing="authors").rows("test").take()
    with torch.no_grad():
        expected = dist(model.shared(batch.views).numpy(), batch.sources.numpy())
    assert records()[0]["result"]["fresh"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.filterwarnings("ignore:Graph is not fully connected")
def test_digits_are_clustered_on_their_test_rows(nmca):
    table = nmca("reproduce 7 --seeds 1 --methods raw --columns 8")
    data = Digits()
    view, labels = data.data.views[1][data.split.test], data.data.labels[data.split.test]
    found = SpectralClustering(10, affinity="nearest_neighbors", random_state=0).fit_predict(view)
    counts = confusion_matrix(labels, found)
    expected = counts[linear_sum_assignment(-counts)].sum() / 4
    assert mean(table["Raw channels"][7]) == pytest.approx(expected, abs=0.06)


def test_faces_split_by_trial_unless_the_papers_leak_is_asked_for(nmca, tmp_path):
    for effect in (0, 1):
        simulate_faces(tmp_path / str(effect), effect=effect, n_trials=40)

    def error(method, options):
        table = nmca(f"reproduce VI --seeds 2 --columns 4 --methods {method} {options}")
        return mean(list(table.values())[-1][3])

    assert error("cca", "--data 1") < 30
    assert error("raw", "--data 0") > 35
    assert error("raw", "--data 0 --split_by sample") < 20
    # The same folder with other recordings in it.
    (tmp_path / "1").rename(tmp_path / "old")
    (tmp_path / "0").rename(tmp_path / "1")
    assert error("cca", "--data 1") > 35


def test_figure_five_shows_a_cubic_and_then_a_line(nmca):
    nmca("reproduce fig5 --seeds 1 --methods spline --columns 5")
    clean, measured, linearized = np.array(records()[0]["result"]["curves"])
    np.testing.assert_allclose(measured, clean**3 + clean, rtol=1e-5)
    assert abs(np.corrcoef(clean, linearized)[0, 1]) > 0.9999
    assert Path("reproduced/figure5.png").read_bytes().startswith(b"\x89PNG")


def test_the_theorem_holds_for_a_class_that_it_covers(nmca):
    table = nmca("reproduce isa --quick --columns 4")
    assert mean(table["ISA (default)"][3]) < mean(table["Theorem's two steps"][3]) < 0.05
    assert table["Right groups, nothing given"][3] == "1 of 1"


@pytest.mark.parametrize("name", [name for name in TABLES if name != "isa"])
def test_every_cell_has_arguments_that_its_model_takes(name):
    plan = Schedule(TABLES[name], 1, 1)
    for trial in [t for row in plan.rows for cell in plan.cells(row) for t in cell if t.model]:
        own = {"encoder": PaperNetworks()} if trial.options.get("encoder") == "paper" else {}
        model_class(trial.model)([5, 5], **trial.options | own)


def test_the_papers_decoder_reads_f_and_the_validation_rows_choose_k():
    trial = Schedule(TABLES["7"], 1, 1, steps=1).cells("paper")[0][0]
    trial, data = replace(trial, search={"n_components": [1, 20, 2]}), Digits(["fou", "kar"])
    decoder = trials.fit_trial(trial, data).towers[0].decoder
    assert [tuple(p.shape) for p in decoder.parameters()][::2] == [(256, 256), (76, 256)]
    parts = []

    def score(model, data, part):
        parts.append(part)
        return {"fou": -abs(model.n_components - 15)}

    with mock.patch.object(trials, "score_digits", score):
        assert trials.run_trial(trial)["n_components"] == 20
    assert parts == ["val"] * 3


def test_pca_keeps_nine_tenths_of_the_energy():
    data = Digits(["fou", "kar"])
    views = data.rows("train").take().views
    for view, kept in zip(views, trials._channels(data, True, 0.9)(views), strict=True):
        energies = np.linalg.eigvalsh(np.corrcoef(view.T))[::-1].cumsum()
        assert kept.shape[1] == 1 + np.sum(energies < 0.9 * energies[-1])


def test_an_interrupted_run_goes_on_and_tables_share_cells(nmca, fits):
    score = fits.side_effect
    fits.side_effect = [{"training": 1, "fresh": 1}, KeyboardInterrupt]
    with pytest.raises(SystemExit, match="130"):
        nmca("reproduce 1 --seeds 3 --methods cca --columns 1 2")
    assert nmca("reproduce 1 --finished")["CCA"][1] == "1.00"
    fits.reset_mock()
    fits.side_effect = score
    assert nmca("reproduce 1 --seeds 3 --methods cca --columns 1 2")["CCA"][1] == "2.00 ± 1.00"
    assert [call.args[0].seed for call in fits.call_args_list] == [1, 2]
    fits.reset_mock()
    row = nmca("reproduce 3 --seeds 1 --methods cca")["CCA"]
    assert [call.args[0].data["scir_db"] for call in fits.call_args_list] == [-20]
    assert nmca("reproduce 3 --finished")["CCA"] == ["2.00 ± 1.00 [0.993]", "1.00 (n = 1) [0.998]"]
    assert row == ["1.00 [0.993]", "1.00 [0.998]"]


def test_other_settings_other_code_and_damaged_files_are_not_finished_cells(nmca, fits):
    def count(options):
        fits.reset_mock()
        nmca(f"reproduce 1 --seeds 1 --methods paper --columns 1 {options}")
        return fits.call_count

    assert [count(o) for o in ("--quick", "--steps 7", "", "--quick", "")] == [1, 1, 1, 0, 0]
    assert sorted(r["trial"]["trainer"]["max_steps"] for r in records()) == [7, 100, 10_000]
    with mock.patch.object(store, "code_digest", return_value="edited"):
        assert count("") == 1
    for path in Path("reproduced/trials").iterdir():
        path.write_bytes(path.read_bytes()[:-5])
    assert count("") == 1


def test_an_interrupted_write_leaves_no_file(nmca, fits):
    def half_written(path, text):
        path.write_bytes(text[:20].encode())
        raise KeyboardInterrupt

    with mock.patch.object(Path, "write_text", half_written), pytest.raises(SystemExit):
        nmca("reproduce 1")
    assert not list(Path().iterdir())


def test_a_collapse_is_counted_and_does_not_end_the_table(nmca):
    with mock.patch.object(trials, "fit_quietly", side_effect=CollapseError("flat")):
        assert nmca("reproduce 1 --seeds 2 --methods nmca")["NMCA (default)"][1] == "(2 collapsed)"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("1 --methods ica", "no method 'ica'; it has paper, spline"),
        ("1 --seeds 0", "at least 1"),
        ("3 --columns 3", "1 to 2"),
        ("7 --split_by sample", "Table VI"),
        ("6 --data nowhere", r"fil\.ion\.ucl\.ac\.uk"),
        ("1 --out taken", "Cannot write in taken"),
    ],
)
def test_a_bad_option_is_one_line(nmca, options, message):
    Path("taken").touch()
    with pytest.raises(SystemExit, match=f"^nmca: .*{message}.*$"):
        nmca(f"reproduce {options}")


def test_the_authors_matrices_are_the_same_for_every_seed():
    draws = np.random.RandomState(7)
    first, second = draws.randn(5, 5), draws.randn(5, 5)
    for seed in (0, 1):
        data = Synthetic(seed=seed, mixing="authors")
        sources, mixtures = data.data.sources, data.mixtures
        latent = np.linalg.solve(first, (mixtures[0] / [1, 2, 1, 2, 1]).T)
        assert pytest.approx(sources) == latent[:2].T
        assert pytest.approx(sources) == np.linalg.solve(second, mixtures[1].T)[:2].T
