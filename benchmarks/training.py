"""Trained models beside their peers, on several processes, and after being killed."""

import multiprocessing
import os
import random
import subprocess
import sys
import time
from collections import defaultdict
from itertools import product
from pathlib import Path

import numpy as np
import torch
from lightning import Callback
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.common import heading, mean_correlation, row, scratch, timed
from benchmarks.losses import losses, write_mnist
from benchmarks.peers import DeepPeer, StepClock, peer_grids
from benchmarks.search import search
from nmca_lightning import models, read_views
from nmca_lightning.cli.main import main as command_line
from nmca_lightning.datamodules import ArrayViews, Digits, NoisyMNIST, Synthetic
from nmca_lightning.metrics import ClusteringAccuracy
from nmca_lightning.training import quiet_lightning
from nmca_lightning.training.trainers import fit_quietly, make_trainer

K = 10
# The MATLAB files to cluster, each with its variable of labels.
LABELS = {"MSRC": "Y", "Handwritten_fea": "Y", "NGs_Per0.5": "truelabel/1"}
KILLED_DATA = "--data Synthetic --data.n_samples 300 --data.noise 0.05 --data.batch_size 64"
KILLED_MODELS = [
    "--model NMCA --model.random_start true --model.procrustes_every 30 --trainer.max_steps 650",
    "--model NMCA --model.hidden [16] --model.dropout 0.1 --patience 2",
    "--model DCCAE --model.hidden [16] --model.dropout 0.1 --trainer.max_steps 450",
    "--model NMCA --model.encoder channelwise --trainer.max_epochs 3 "
    "--trainer.accumulate_grad_batches 3",
]


def part(data, name):
    """The views' "train", "val" or "test" rows."""
    return [view[getattr(data.split, name)] for view in data.data.views]


def trained(name, data, options=None, **trainer):
    """A function from views to the trained model's components, and the seconds of its fit."""
    model = getattr(models, name.upper())(
        data.view_shapes, **{"n_components": K, **(options or {})}
    )
    seconds = timed(fit_quietly, model, data, **trainer)[1]

    @torch.no_grad()
    def transform(views):
        return [own.numpy() for own in model([torch.as_tensor(view) for view in views])]

    return transform, seconds


def race(name, seed, steps):
    """One split's row of the table of ``deep``."""

    def ours(data, **trainer):
        clock = StepClock()
        transform, seconds = trained(
            name, data, {"hidden": [256] * 3}, callbacks=[clock], **trainer
        )
        return mean_correlation(transform(part(data, "test"))), seconds, clock.milliseconds

    torch.manual_seed(seed)
    data, clock = Digits(["fou", "kar"], seed=seed), StepClock()
    peer, seconds = timed(
        DeepPeer(name, K, [256] * 3, 1000, steps).fit, part(data, "train"), [clock]
    )
    target = mean_correlation(peer.transform(part(data, "test")))
    attempts = (ours(data, max_steps=count) for count in (10, 20, 40, 80, 160, 320))
    passed = next((attempt[1] for attempt in attempts if attempt[0] >= target), np.inf)
    final = ours(data)[:2]
    step = ours(Digits(["fou", "kar"], seed=seed, batch_size=1000), max_steps=50)[2]
    return target, seconds, passed, seconds / passed, *final, clock.milliseconds, step


def deep(splits: int = 3, steps: int = 100, names: tuple[str, ...] = ("DCCA", "DCCAE", "DGCCA")):
    """Deep CCA beside cca-zoo's, on fou + kar. The peer takes ``steps`` of 1,000 rows."""
    # The first fit also pays for imports.
    trained("DCCA", Digits(["fou", "kar"]), max_steps=3)
    ours = "We pass that in, s", "As fast", "We stop at", "Seconds"
    heading("Model", "cca-zoo ends at", "Seconds", *ours, "Its step, ms", "Ours")
    for name in names:
        row(name, *np.mean([race(name, seed, steps) for seed in range(splits)], axis=0))


def contestants(data):
    """Each model's name, test components and seconds. Peers are tuned on validation rows."""
    torch.manual_seed(data.seed)
    k = min(K, *data.view_shapes)
    transform, seconds = trained("NMCA", data, {"n_components": k})
    yield "NMCA", transform(part(data, "test")), seconds
    scalers = [StandardScaler().fit(view) for view in part(data, "train")]
    train, val, test = (
        [scaler.transform(view) for scaler, view in zip(scalers, part(data, name), strict=True)]
        for name in ("train", "val", "test")
    )
    for name, grid in peer_grids(k, data.view_shapes, len(train[0])).items():
        best, seconds = timed(
            max, grid, key=lambda m: mean_correlation(m.fit(train).transform(val))
        )
        yield name, best.transform(test), seconds


def clustering(root: Path, splits: int = 3, sets: tuple[str, ...] = tuple(LABELS)):
    """Test rows' clustering accuracy, for NMCA and cca-zoo, on the files in root/multiview_mat."""
    heading("Data", "Model", "Accuracy", "Correlation", "Seconds")
    for name in sets:
        path = root / "multiview_mat" / f"{name}.mat"
        found, results = read_views(path, labels=f"{path}:{LABELS[name]}").data, defaultdict(list)
        # The peer takes no missing views.
        whole = ~np.isnan(np.hstack(found.views)).any(axis=1)
        for seed in range(splits):
            views = [view[whole] for view in found.views]
            data = ArrayViews(views, val_fraction=0.2, test_fraction=0.2, seed=seed)
            labels = torch.as_tensor(found.labels[whole][data.split.test].astype(int))
            for model, components, seconds in contestants(data):
                scores = [ClusteringAccuracy()(torch.as_tensor(z), labels) for z in components]
                results[model].append(
                    [100 * np.mean(scores), mean_correlation(components), seconds]
                )
        for model, rows in results.items():
            row(name, model, *np.mean(rows, axis=0))


def accuracies(name, data, trainer):
    """Per cent of test rows that a linear classifier gets right from each view, and seconds."""
    torch.manual_seed(data.seed)
    transform, seconds = trained(name, data, **trainer)
    train, test, labels = data.split.train, data.split.test, data.data.labels
    classifier = LogisticRegression(max_iter=1000)
    scores = [
        100 * classifier.fit(own[train], labels[train]).score(own[test], labels[test])
        for own in transform(data.data.views)
    ]
    return *scores, seconds


def mnist(
    source: Path,
    seeds: int = 3,
    steps: int | None = None,
    names: tuple[str, ...] = ("CCA", "DCCA", "DCCAE", "NMCA"),
):
    """How well a linear classifier reads the digit from each model's components of NoisyMNIST.

    Args:
        source: torchvision's folder for MNIST, or a CSV with 784 pixels and then the label.
        steps: By default each model stops by itself.
    """
    with scratch() as folder:
        if source.is_file():
            write_mnist(np.loadtxt(source, np.uint8, delimiter=","), folder)
        draws = [NoisyMNIST(folder if source.is_file() else source, seed=n) for n in range(seeds)]
        heading("Model", "Rotated view", "Noisy view", "Seconds a fit")
        for name in names:
            trainer = {"max_steps": steps} if steps else {}
            *views, seconds = np.array([accuracies(name, data, trainer) for data in draws]).T
            row(
                name,
                *(f"{v.mean():.1f} ± {v.std(ddof=seeds > 1):.1f}" for v in views),
                seconds.mean(),
            )


class FitClock(Callback):
    """Prints the seconds from the first step to the end of the fit, and the number of weights."""

    def on_train_start(self, *_):
        self.began = time.perf_counter()

    def on_fit_end(self, trainer, model):
        trainer.print(time.perf_counter() - self.began, sum(p.numel() for p in model.parameters()))


def processes(steps: int = 20, rows: int = 40_000, batch: int = 8192, only: int | None = None):
    """Two processes beside one, for NMCA with 3 × 1024 MLPs. U is solved after the last step."""
    if only:
        data = Synthetic(rows, K, n_channels=128, batch_size=batch)
        options = {"encoder": "mlp", "hidden": [1024] * 3, "random_start": True}
        options["procrustes_every"] = steps
        trained("NMCA", data, options, devices=only, max_steps=steps, callbacks=[FitClock()])
        return
    # DDP starts the whole command again, so each count gets a run of its own.
    runs = (
        subprocess.check_output([sys.executable, *sys.orig_argv[1:], f"--only={count}"])
        for count in (1, 2)
    )
    (one, weights), (two, _) = (map(float, output.split()) for output in runs)
    print(f"one process {one:.1f} s, two {two:.1f} s: {one / two:.2f}x")
    print(f"summed across processes: {4 * weights:,.0f} bytes a step, {8 * rows * K:,} for each U")


def silent_fit(arguments):
    sys.argv = ["nmca", "fit", *arguments]
    sys.stdout = sys.stderr = Path(os.devnull).open("w")  # noqa: SIM115
    command_line()


def last_checkpoint(folder):
    return max(folder.glob("lightning_logs/*/checkpoints/last.ckpt"), default=None)


def run_fit(model, folder, kill_after=None):
    """Start or resume the run in ``folder``; return the seconds that its checkpoints span."""
    resume = [f"--ckpt_path={path}"] if (path := last_checkpoint(folder)) else []
    arguments = [
        *model.split(),
        *KILLED_DATA.split(),
        f"--trainer.default_root_dir={folder}",
        *resume,
    ]
    process = multiprocessing.get_context("forkserver").Process(
        target=silent_fit, args=(arguments,)
    )
    process.start()
    while process.is_alive() and not last_checkpoint(folder):
        time.sleep(0.01)
    start = time.time()
    process.join(kill_after)
    if process.is_alive():
        process.kill()
        process.join()
    elif process.exitcode:
        sys.exit(f"nmca fit {' '.join(arguments)} failed")
    return last_checkpoint(folder).stat().st_mtime - start


def outcome(folder):
    """The last checkpoint's step and tensors: weights, optimiser moments and U."""

    def tensors(item, place):
        if isinstance(item, torch.Tensor):
            yield place, item
        elif isinstance(item, dict | list | tuple):
            for key, child in item.items() if isinstance(item, dict) else enumerate(item):
                yield from tensors(child, f"{place}/{key}")

    checkpoint = torch.load(last_checkpoint(folder), weights_only=True)
    # These callbacks' states name the run's folder, or hold scores that only choose its files.
    states = checkpoint["callbacks"].items()
    checkpoint["callbacks"] = {key: state for key, state in states if "Checkpoint" not in key}
    return {"step": checkpoint["global_step"], **dict(tensors(checkpoint, ""))}


def kills(count: int = 20, seed: int = 0):
    """Kill ``nmca fit`` at random moments, resume it, and compare it with an unbroken run."""
    # Forking spares each run the imports, so that kills fall in the work.
    multiprocessing.set_forkserver_preload(["benchmarks.training", "nmca_lightning.cli.trainer"])
    rng = random.Random(seed)
    with scratch() as root:
        seconds = [run_fit(m, root / f"whole{n}") for n, m in enumerate(KILLED_MODELS[:count])]
        for kill in range(count):
            index, folder = kill % len(KILLED_MODELS), root / f"killed{kill}"
            run_fit(KILLED_MODELS[index], folder, rng.random() * seconds[index])
            saved = outcome(folder)["step"]
            run_fit(KILLED_MODELS[index], folder)
            expected = outcome(root / f"whole{index}")
            torch.testing.assert_close(outcome(folder), expected, rtol=0, atol=0, equal_nan=True)
            print(f"run {index}: resumed from step {saved} of {expected['step']}, identical")


def updates(rows: int = 1_000_000, steps: int = 1000):
    """The steps on which U is solved, and its share of the training time."""

    class Timed(models.NMCA):
        def on_train_start(self):
            super().on_train_start()
            self.solves, self.began = {}, time.process_time()

        def update_target(self, *arguments):
            self.solves[self.global_step] = timed(super().update_target, *arguments)[1]

    heading("Batch", "Steps between updates", "Share of the time")
    for batch in (128, 1000):
        data = Synthetic(rows, n_held_out=500, batch_size=batch)
        model = Timed(data.view_shapes, 2, random_start=True)
        fit_quietly(model, data, max_steps=steps, enable_progress_bar=False)
        share = sum(model.solves.values()) / (time.process_time() - model.began)
        row(batch, set(np.diff([*model.solves]).tolist()), share)


def loaders(seeds: int = 3, steps: int = 400):
    """NMCA's test correlation on the digits, through our DataModule and through DataLoaders."""
    found = defaultdict(list)
    for seed, route in product(range(seeds), ("Digits", "DataLoader")):
        torch.manual_seed(seed)
        data = Digits(["fou", "kar"], seed=seed)
        train, val, test = (data.rows(name).take().views for name in ("train", "val", "test"))
        own = [
            DataLoader(TensorDataset(*views), 128, shuffle=views is train) for views in (train, val)
        ]
        model = models.NMCA(data.view_shapes, 5, hidden=[128])
        with quiet_lightning():
            trainer = make_trainer({"max_steps": steps, "enable_progress_bar": False})
            trainer.fit(model, *([data] if route == "Digits" else own))
        found[route].append(mean_correlation([view.detach() for view in model(test)]))
    heading("Route", "Mean", "Deviation")
    for route, scores in found.items():
        row(route, np.mean(scores), np.std(scores, ddof=1))


COMMANDS = [losses, search, updates, loaders, deep, clustering, mnist, processes, kills]
