"""Held-out correlation of the default model beside ridge CCA's, on real data.

Usage: python benchmarks/real.py DATA_FOLDER [--splits 5]
"""

import argparse
from pathlib import Path

import numpy as np

from nmca_lightning import SharedComponents, read_views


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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("--splits", type=int, default=5)
    args = parser.parse_args()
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
