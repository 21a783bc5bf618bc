"""The jobs that features.py times. Each prepares, and returns the work to time or None."""

import pickle
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import h5py
from lightning import Trainer

from benchmarks.peers import peer_for
from nmca_lightning import SharedComponents, load, models, read_views
from nmca_lightning.cli.main import main as command_line
from nmca_lightning.datamodules import FileViews

K, STEPS = 2, 300
TRAINED = ("nmca", "dcca", "dccae", "dgcca")
MODELS = {"spline": models.SplineNMCA} | {
    name: getattr(models, name.upper()) for name in (*TRAINED, "cca", "kcca", "pca")
}


@dataclass(frozen=True)
class Case:
    """A file of views, and the model to fit to it."""

    path: Path
    name: str
    n_rows: int
    widths: list[int]
    steps: int = STEPS

    @property
    def trained(self):
        return self.name in TRAINED

    @property
    def split(self):
        """The estimator's own."""
        return {"val_fraction": 0.15 * self.trained, "test_fraction": 0}

    @property
    def checkpoint(self):
        return self.path.with_name(f"{self.name}.ckpt")

    @property
    def peer_file(self):
        return self.path.with_name(f"{self.name}.pickle")

    def arrays(self):
        with h5py.File(self.path) as file:
            return [view[:] for view in file.values()]

    def keep(self, job, fitted):
        """The model that a job returned or wrote. Later jobs predict with the first ones."""
        if job == "fit:cca-zoo":
            self.peer_file.write_bytes(pickle.dumps(fitted))
        if job == "fit:estimator":
            fitted.save(self.checkpoint)
        return fitted or load(min(Path().rglob("*.ckpt")))

    def estimate(self, views, n_components=K, trainer=None, **options):
        trainer = (trainer or {"max_steps": self.steps}) if self.trained else None
        options = {"assess": False, "predictor": False, **options}
        return SharedComponents(n_components, self.name, 0, trainer_options=trainer, **options).fit(
            views
        )

    def loaded(self):
        fit = SharedComponents(K, self.name)
        fit.model_, fit.n_components_ = load(self.checkpoint), K
        return fit


def nmca(*words):
    sys.argv = ["nmca", *map(str, words)]
    return command_line


def fit_estimator(case, **options):
    return lambda: case.estimate(read_views(case.path), **options).model_


def fit_trainer(case):
    """With Lightning's defaults, so with TensorBoard's pictures and checkpoints, as in the CLI."""

    def work():
        data = FileViews(case.path, **case.split)
        model = MODELS[case.name](data.view_shapes, K)
        Trainer(max_steps=STEPS, accelerator="cpu").fit(model, data)
        return model.eval()

    return work


def fit_cli(case):
    model = ["--model", case.name, "--model.n_components", K, "--trainer.max_steps", STEPS]
    split = [f"--data.{name}={share}" for name, share in case.split.items()]
    return nmca("fit", *model, *cli_data(case), *split)


def cli_data(case):
    return ["--data", "FileViews", "--data.paths", case.path, "--trainer.accelerator", "cpu"]


def fit_peer(case):
    peer = peer_for(case.name, K, case.n_rows, case.widths, case.steps)
    return peer and partial(peer.fit, case.arrays())


def transform(case, ours):
    if not (case.peer_file.exists() and case.checkpoint.exists()):
        return None
    fit = case.loaded() if ours else pickle.loads(case.peer_file.read_bytes())
    return partial(fit.transform, case.arrays())


def predict_trainer(case):
    return lambda: Trainer(accelerator="cpu").predict(load(case.checkpoint), FileViews(case.path))


def one_pass(case):
    """A fixed number of steps would hide how training's cost grows with the rows."""
    if case.trained and 10_000 <= case.n_rows <= 1e6 and sum(case.widths) < 100:
        return fit_estimator(case, trainer={"max_epochs": 1})
    return None


def predict_view(case):
    fit = case.estimate(read_views(case.path), predictor=True)
    return lambda: fit.predict_view(read_views(case.path), 1)


def analyze(case):
    steps = [f"--trainer_options={{max_steps: {STEPS}}}"] * case.trained
    return nmca("analyze", case.path, "--model", case.name, "--out", "results", *steps)


EXTRAS = {
    "defaults": partial(fit_estimator, assess=True, predictor=True),
    "auto-k": partial(fit_estimator, n_components="auto"),
    "isa": partial(fit_estimator, isa=True),
    "predict-view": predict_view,
    "analyze": analyze,
}
# Those that predict, transform or load need the model of fit:estimator.
JOBS = {
    "fit:estimator": fit_estimator,
    "fit:trainer": fit_trainer,
    "fit:cli": fit_cli,
    "fit:cca-zoo": fit_peer,
    "fit:arrays": lambda case: partial(case.estimate, case.arrays()),
    "one-pass": one_pass,
    "transform:cca-zoo": partial(transform, ours=False),
    "transform:arrays": partial(transform, ours=True),
    "predict:estimator": lambda case: lambda: case.loaded().shared(read_views(case.path)),
    "predict:trainer": predict_trainer,
    "predict:cli": lambda case: nmca(
        "predict", "--ckpt_path", case.checkpoint, *cli_data(case), "--out", "found.h5"
    ),
    "load+save": lambda case: lambda: load(case.checkpoint).save("copy.ckpt"),
    **EXTRAS,
}
