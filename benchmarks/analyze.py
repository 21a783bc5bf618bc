"""The time of `nmca analyze`, start-up included, and the prediction of air quality.

Usage: python benchmarks/analyze.py time | air DATA_FOLDER
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from real import air_quality
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score

from nmca_lightning import SharedComponents
from nmca_lightning.data.rows import Rows
from nmca_lightning.datamodules import Synthetic
from nmca_lightning.prediction import ViewPredictor
from nmca_lightning.views import pair_views


def time_command(title, arguments, out):
    command = [sys.executable, "-m", "nmca_lightning", "analyze", *arguments, "--out", out]
    start, used = time.perf_counter(), sum(os.times()[2:4])
    subprocess.run(command, check=True, capture_output=True)
    wall, cpu = time.perf_counter() - start, sum(os.times()[2:4]) - used
    count = json.loads((out / "summary.json").read_text())["n_components"]
    print(f"{title:32}K = {count:<3}{wall:6.1f} s wall {cpu:6.1f} s CPU", flush=True)


def timings(_):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        paths = [folder / "a.csv", folder / "b.csv"]
        data = Synthetic(2000, 3, n_channels=10, noise=0.01, sources="gaussian", n_held_out=0).data
        for path, view in zip(paths, data.views, strict=True):
            np.savetxt(path, view, delimiter=",")
        time_command("2,000 rows, 10 + 10 channels", paths, folder / "simulated")
        time_command("digits", ["--data", "Digits"], folder / "digits")


def air(args):
    sensors, gases = air_quality(args.root)
    cut = int(0.7 * len(gases))
    train = [sensors[:cut], gases[:cut]]

    def show(title, predicted):
        scores = r2_score(gases[cut:], predicted, multioutput="raw_values")
        print(f"{title:34}" + "".join(f"{score:7.3f}" for score in scores), flush=True)

    print(f"{f'R² on the last {len(gases) - cut} hours':34}     CO    NOx    NO2")
    show("least squares", LinearRegression().fit(*train).predict(sensors[cut:]))
    rows = Rows(pair_views(train), np.arange(cut))
    for asked in ("auto", 1, 2, 3):
        fit = SharedComponents(asked, assess=False).fit(train)
        title, later = f"n_components {asked} (K = {fit.n_components_})", [sensors[cut:], None]
        show(title, fit.predict_view(later, 1))
        show("  all rows alike", ViewPredictor(fit.model_, rows, forget=False).predict(later, 1))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parts = parser.add_subparsers(required=True)
    parts.add_parser("time").set_defaults(run=timings)
    part = parts.add_parser("air")
    part.add_argument("root", type=Path)
    part.set_defaults(run=air)
    args = parser.parse_args()
    args.run(args)
