"""The package and the example plugin, built, installed and run away from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from nmca_lightning import __version__

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder that has both installed from their wheels."""
    folder = tmp_path_factory.mktemp("install")
    for name in ("nmca_lightning", "examples"):
        shutil.copytree(ROOT / name, folder / name)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--target", folder / "site"]
    sources = [folder, folder / "examples" / "gated_encoder", folder / "examples" / "contrastive"]
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", *options, *sources], check=True)
    return folder / "site"


def python(site, *arguments):
    environment = {**os.environ, "PYTHONPATH": str(site)}
    done = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done


def test_the_wheel_holds_every_file_of_the_package(site):
    def names(root):
        files = (root / "nmca_lightning").rglob("*.*")
        return {path.relative_to(root) for path in files if "__pycache__" not in path.parts}

    assert names(site) == names(ROOT)
    assert Path("nmca_lightning/py.typed") in names(site)


@pytest.mark.parametrize(("flag", "shown"), [("--version", __version__), ("--help", "analyze")])
def test_the_first_answers_do_not_wait_for_torch(site, flag, shown):
    done = python(site, "-X", "importtime", site / "bin" / "nmca", flag)
    assert shown in done.stdout
    assert "nmca_lightning" in done.stderr
    assert "torch" not in done.stderr


def test_an_installed_plugin_is_listed_trained_by_name_and_loaded_again(site):
    fit = "fit --model NMCA --data Digits --model.encoder gated --trainer.max_steps 5"
    python(site, site / "bin" / "nmca", *fit.split())
    script = (
        "import nmca_lightning as nmca; from nmca_lightning.cli import encoders; encoders.run(); "
        "model = nmca.load('lightning_logs/version_0/checkpoints/last.ckpt'); "
        "print(type(model.towers[0].encoder), nmca.__file__)"
    )
    printed = python(site, "-c", script).stdout
    assert "gated_encoder:Gated" in printed
    assert "<class 'gated_encoder.Gated'>" in printed
    assert str(site) in printed


def test_an_installed_model_is_fitted_by_name_and_loaded_again(site):
    script = """
import numpy as np, nmca_lightning as nmca
fit = nmca.SharedComponents(2, "contrastive", 0, {"hidden": [4]}, {"max_steps": 2}, assess=False)
fit.fit(list(np.random.default_rng(0).normal(size=(2, 50, 4)))).model_.save("own.ckpt")
print(type(nmca.load("own.ckpt")))
"""
    assert "contrastive.Contrastive" in python(site, "-c", script).stdout
