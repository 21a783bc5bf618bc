"""How well a linear classifier reads the digit from each model's components of NoisyMNIST.

python benchmarks/mnist.py SOURCE [--seeds 3] [--steps 1000] [--models cca dcca]

SOURCE is torchvision's folder for MNIST, or a CSV of images with 784 pixels and then the label.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression

from nmca_lightning.datamodules import NoisyMNIST
from nmca_lightning.models.catalog import MODELS
from nmca_lightning.training.trainers import fit_quietly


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


def accuracies(name: str, data: NoisyMNIST, **trainer: int) -> list[float]:
    """Per cent of test rows right, from each view's own ten components."""
    torch.manual_seed(data.seed)
    model = MODELS[name](data.view_shapes, 10)
    fit_quietly(model, data, **trainer)
    train, test = data.split.train, data.split.test
    with torch.no_grad():
        components = [own.numpy() for own in model(data.data.views)]
    labels, classifier = data.data.labels, LogisticRegression(max_iter=1000)
    return [
        100 * classifier.fit(own[train], labels[train]).score(own[test], labels[test])
        for own in components
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, help="by default each model stops by itself")
    parser.add_argument("--models", nargs="+", default=["cca", "dcca", "dccae", "nmca"])
    args = parser.parse_args()
    trainer = {"max_steps": args.steps} if args.steps else {}
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch) if args.source.is_file() else args.source
        if args.source.is_file():
            write_mnist(np.loadtxt(args.source, np.uint8, delimiter=","), root)
        draws = [NoisyMNIST(root, seed=seed) for seed in range(args.seeds)]
        print("| Model | Rotated view | Noisy view | CPU seconds a fit |\n|---|---|---|---|")
        for name in args.models:
            start = time.process_time()
            scores = np.array([accuracies(name, data, **trainer) for data in draws])
            cells = [f"{view.mean():.1f} ± {view.std(ddof=len(view) > 1):.1f}" for view in scores.T]
            seconds = (time.process_time() - start) / args.seeds
            print(f"| {name.upper()} | {' | '.join(cells)} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
