"""Every loss on three tasks, with built-in encoders and with a user's own."""

from itertools import product
from pathlib import Path

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans
from sklearn.linear_model import LogisticRegression
from sklearn.metrics.cluster import contingency_matrix
from torch import nn

from benchmarks.common import heading, mean_correlation, row, scratch, timed
from nmca_lightning.datamodules import ArrayViews, Digits, NoisyMNIST
from nmca_lightning.models.catalog import MODELS
from nmca_lightning.training.trainers import fit_quietly

K = 10
LOSSES = ("nmca", "dcca", "dcca-ey", "infonce", "vicreg")


def write_mnist(table: np.ndarray, root: Path) -> None:
    """Lay out (images, 785) pixels and labels as MNIST's files; every fifth is a test image."""
    folder = root / "MNIST" / "raw"
    folder.mkdir(parents=True)
    is_test = np.arange(len(table)) % 5 == 4
    for part, rows in (("train", table[~is_test]), ("t10k", table[is_test])):
        arrays = {"images-idx3": rows[:, :-1].reshape(-1, 28, 28), "labels-idx1": rows[:, -1]}
        for name, array in arrays.items():
            header = np.array([0x800 + array.ndim, *array.shape], ">i4").tobytes()
            (folder / f"{part}-{name}-ubyte").write_bytes(header + array.astype("u1").tobytes())


def task(name: str, source: Path, seed: int):
    if name == "descriptors":
        return Digits(seed=seed)
    table = np.loadtxt(source, np.uint8, delimiter=",")
    if name == "halves":
        images = table[:, :-1].reshape(-1, 1, 28, 28).astype("f4") / 255
        halves = np.split(images, 2, axis=3)
        return ArrayViews(halves, table[:, -1], val_fraction=0.14, test_fraction=0.2, seed=seed)
    with scratch() as folder:
        write_mnist(table, folder)
        (data := NoisyMNIST(folder, seed=seed)).data  # noqa: B018
    return data


def plain(shape):
    """A small CNN, or two ReLU layers for a table."""
    if isinstance(shape, int):
        return nn.Sequential(nn.Linear(shape, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU())
    layers = [nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    layers += [nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(32 * 7 * (shape[2] // 4), 128), nn.ReLU())


def normed(shape):
    """Dense layers with batch norm and dropout."""
    layers = [nn.Flatten(), nn.Linear(np.prod(shape), 384), nn.BatchNorm1d(384), nn.SiLU()]
    layers += [nn.Dropout(0.1), nn.Linear(384, 192), nn.BatchNorm1d(192), nn.SiLU()]
    return nn.Sequential(*layers)


ENCODERS = {"built-in": None, "plain": plain, "normed": normed}


def scores(found: list[np.ndarray], data) -> list[float]:
    """On test rows: the correlation, and per cent for k-means, a probe and recall at 10."""
    train, test, labels = data.split.train, data.split.test, data.data.labels
    clustered, probed = [], []
    for view in found:
        clusters = KMeans(10, n_init=10, random_state=0).fit_predict(view[test])
        table = contingency_matrix(labels[test], clusters)
        clustered.append(table[linear_sum_assignment(table, maximize=True)].sum() / len(test))
        classifier = LogisticRegression(max_iter=1000).fit(view[train], labels[train])
        probed.append(classifier.score(view[test], labels[test]))
    distances = cdist(found[0][test], found[1][test])
    recall = (distances < distances.diagonal()[:, None]).sum(axis=1) < 10
    correlation = mean_correlation([view[test] for view in found])
    return [correlation, *(100 * np.mean(each) for each in (clustered, probed, recall))]


def trial(data, loss: str, encoder: str, trainer: dict, **options) -> list[float]:
    """The ``scores`` of one fit, its seconds, and the step of its best state."""
    torch.manual_seed(data.seed)
    if make := ENCODERS[encoder]:
        options["encoder"] = [make(shape) for shape in data.view_shapes]
    model = MODELS[loss](data.view_shapes, K, **options)
    seconds = timed(fit_quietly, model, data, enable_progress_bar=False, **trainer)[1]
    with torch.no_grad():
        found = [view.numpy() for view in model([*map(torch.as_tensor, data.data.views)])]
    return [*scores(found, data), seconds, model.best.step]


def losses(
    source: Path,
    tasks: tuple[str, ...] = ("noisy", "halves", "descriptors"),
    encoders: tuple[str, ...] = tuple(ENCODERS),
    names: tuple[str, ...] = LOSSES,
    seeds: tuple[int, ...] = (100, 101, 102),
    seconds: int = 60,
    accelerator: str = "cpu",
):
    """Each loss under its defaults, until it stops by itself or has trained for ``seconds``.

    Args:
        source: A CSV of MNIST's images, with 784 pixels and then the label.
    """
    trainer = {"accelerator": accelerator, "max_time": {"seconds": seconds}}
    heading(
        "Task", "Encoders", "Loss", "Correlation", "k-means", "Probe", "Recall", "Seconds", "Step"
    )
    for name in tasks:
        draws = [task(name, source, seed) for seed in seeds]
        for encoder, loss in product(encoders, names):
            found = [trial(data, loss, encoder, trainer) for data in draws]
            row(name, encoder, loss, *np.mean(found, axis=0))
