"""NMCA's defaults beside cca-zoo's models, on the dense sets of a folder of MATLAB files.

Each of the peer's models takes its setting from the validation rows' correlation. The figures are
the test rows' spectral-clustering accuracy, averaged over views, and their correlation.

Usage: python benchmarks/clustering.py DATA_FOLDER [--splits 3] [--sets MSRC]
"""

import argparse
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from cca_zoo.gam import GAMCCA
from cca_zoo.linear import MCCA
from cca_zoo.nonparametric import KCCA
from deep import correlation
from sklearn.preprocessing import StandardScaler

from nmca_lightning import read_views
from nmca_lightning.datamodules import ArrayViews
from nmca_lightning.metrics import ClusteringAccuracy
from nmca_lightning.models import NMCA
from nmca_lightning.training.trainers import fit_quietly

# Each file's labels. The peer takes no missing views, so only whole rows are used.
SETS = {"MSRC": "Y", "Handwritten_fea": "Y", "NGs_Per0.5": "truelabel/1"}
# The peer's kernel and spline problems grow with the cube of these.
MOST_KERNEL_ROWS, MOST_SPLINE_CHANNELS = 4000, 700


def peer_models(k, widths, n_rows):
    models = {"MCCA": [MCCA(k, shrinkage=s) for s in (0.01, 0.1, 0.5, 0.9, 0.99)]}
    if n_rows * len(widths) <= MOST_KERNEL_ROWS:
        gamma = [0.5 / width for width in widths]
        models["KCCA"] = [
            KCCA(k, kernel="rbf", gamma=gamma, shrinkage=s) for s in (1e-3, 0.01, 0.1)
        ]
    if sum(widths) <= MOST_SPLINE_CHANNELS:
        models["GAMCCA"] = [GAMCCA(k, k=5, sp=penalty) for penalty in (0.01, 1.0, 100.0)]
    return models


def trial(views, labels, seed):
    """Yields each model's name, test components and seconds, with the test labels."""
    data = ArrayViews(views, labels, val_fraction=0.2, test_fraction=0.2, seed=seed)
    k, batches = min(10, *data.view_shapes), [data.rows(p).take() for p in ("train", "val", "test")]
    torch.manual_seed(seed)
    start, model = time.process_time(), NMCA(data.view_shapes, k)
    fit_quietly(model, data)
    with torch.no_grad():
        yield "NMCA", model(batches[2].views), time.process_time() - start, batches[2].labels
    scalers = [StandardScaler().fit(view) for view in batches[0].views]
    train, val, test = (
        [scaler.transform(view) for scaler, view in zip(scalers, batch.views, strict=True)]
        for batch in batches
    )
    for name, candidates in peer_models(k, data.view_shapes, len(train[0])).items():
        start = time.process_time()
        best = max(candidates, key=lambda model: correlation(model.fit(train).transform(val)))
        yield name, best.transform(test), time.process_time() - start, batches[2].labels


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("--splits", type=int, default=3)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    args = parser.parse_args()
    for name in args.sets:
        path = args.root / "multiview_mat" / f"{name}.mat"
        data = read_views(path, labels=f"{path}:{SETS[name]}").data
        whole = ~np.isnan(np.hstack(data.views)).any(axis=1)
        results = defaultdict(list)
        for seed in range(args.splits):
            views = [view[whole] for view in data.views]
            for model, components, seconds, labels in trial(views, data.labels[whole], seed):
                scores = [ClusteringAccuracy()(torch.as_tensor(z), labels) for z in components]
                results[model].append([100 * np.mean(scores), correlation(components), seconds])
        for model, rows in results.items():
            line = "accuracy {:5.1f}, correlation {:.3f}, {:5.1f} CPU s"
            print(f"{name:17}{model:8}{line.format(*np.mean(rows, axis=0))}", flush=True)
