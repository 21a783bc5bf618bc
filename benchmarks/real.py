"""Held-out correlation of the default model beside ridge CCA's, on real data.

Usage: python benchmarks/real.py DATA_FOLDER [--splits 5] [--every-set]
"""

import argparse
import time
from pathlib import Path

import numpy as np

from nmca_lightning import SharedComponents, read_views
from nmca_lightning.datamodules import MNEViews


def data_sets(root):
    """Each set's paths and K."""
    digits = [root / "mfeat" / f"mfeat-{name}" for name in ("fou", "kar", "zer")]
    return {
        "fou + kar": (digits[:2], 5),
        "fou + kar + zer": (digits, 5),
        "MSRC": ([root / "multiview_mat" / "MSRC.mat"], 5),
        "nutrimouse": ([root / "nutrimouse" / f"{name}.csv" for name in ("gene", "lipid")], 2),
        "CITE-seq": ([root / "citeseq" / f"{name}.csv" for name in ("rna", "adt")], 3),
    }


def air_quality(root):
    """The five sensors and three gases, in the hours that have them all."""
    import pandas as pd

    table = pd.read_csv(root / "air_quality" / "AirQualityUCI.csv", sep=";", decimal=",")
    sensors, gases = [c for c in table if c.startswith("PT08")], ["CO(GT)", "NOx(GT)", "NO2(GT)"]
    table = table[sensors + gases].replace(-200, np.nan).dropna()
    return [table[sensors].to_numpy(), table[gases].to_numpy()]


def scores(views, k, train):
    fits = [
        SharedComponents(k, name, assess=False).fit([v[train] for v in views])
        for name in ("spline", "cca")
    ]
    return [fit.score([view[~train] for view in views]) for fit in fits]


def fit_every_set(root):
    """The estimator with every default, on the multiview files as they come."""
    sets = {path.name: read_views(path) for path in sorted((root / "multiview_mat").glob("*.mat"))}
    sets["nutrimouse"] = read_views(data_sets(root)["nutrimouse"][0])
    sets["CITE-seq"] = read_views(data_sets(root)["CITE-seq"][0])
    sets |= {path.name: MNEViews(path).data for path in (root / "meg_eeg_sample").glob("*.fif*")}
    for name, views in sets.items():
        start = time.process_time()
        fit = SharedComponents().fit(views)
        print(
            f"{name:36}{sum(fit.n_features_in_):6} channels, K = {fit.n_components_:2}, first "
            f"correlation {fit.correlations_[0]:.2f}, {time.process_time() - start:5.1f} CPU s",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("--splits", type=int, default=5)
    parser.add_argument("--every-set", action="store_true", help=fit_every_set.__doc__)
    args = parser.parse_args()
    if args.every_set:
        parser.exit(fit_every_set(args.root))
    print(f"{'':20}spline    CCA  worst difference")
    views = air_quality(args.root)
    for share in (0.8, 0.7, 0.6, 0.5, 0.3):
        ours, linear = scores(views, 2, np.arange(len(views[0])) < int(share * len(views[0])))
        print(f"air, first {share:<9.0%}{ours:6.3f} {linear:6.3f}", flush=True)
    for name, (paths, k) in data_sets(args.root).items():
        views = [np.asarray(view) for view in read_views(paths)]
        n_rows = len(views[0])
        orders = [np.random.default_rng(1000 + s).permutation(n_rows) for s in range(args.splits)]
        ours, linear = np.transpose([scores(views, k, order < 0.75 * n_rows) for order in orders])
        print(
            f"{name:20}{ours.mean():6.3f} {linear.mean():6.3f} {min(ours - linear):+7.3f}",
            flush=True,
        )
