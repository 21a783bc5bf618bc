"""Time ``read_views`` against the bare library call that gives the same two arrays.

    python benchmarks/reading.py [--megabytes 500] [--formats csv npy]
    python benchmarks/reading.py --stream-gigabytes 4

The second fits and predicts from an HDF5 pair of that size, and reports the peak memory.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import scipy.io

from nmca_lightning import read_views

WIDTH = 100


def frame(values: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame(values).add_prefix("ch")


def write_csv(path: Path, values: np.ndarray) -> None:
    """Repeats one block, as formatting numbers takes far longer than reading them."""
    header, body = frame(values[:1000]).to_csv(index=False, float_format="%.4f").split("\n", 1)
    path.write_text(f"{header}\n{body * (len(values) // 1000)}")


def write_hdf5(path: Path, values: np.ndarray) -> None:
    with h5py.File(path, "w") as file:
        file["x"] = values


def read_hdf5(path: Path) -> np.ndarray:
    with h5py.File(path) as file:
        return file["x"][()]


FORMATS: dict[str, tuple[Callable, Callable]] = {
    "csv": (write_csv, lambda path: pd.read_csv(path).to_numpy()),
    "parquet": (
        lambda path, values: frame(values).to_parquet(path, use_dictionary=False),
        lambda path: pd.read_parquet(path).to_numpy(),
    ),
    "npy": (np.save, np.load),
    "npz": (np.savez, lambda path: np.load(path)["arr_0"]),
    "h5": (write_hdf5, read_hdf5),
    "mat": (
        lambda path, values: scipy.io.savemat(path, {"x": values}),
        lambda path: scipy.io.loadmat(path)["x"],
    ),
    "xlsx": (
        lambda path, values: frame(values).to_excel(path, index=False),
        lambda path: pd.read_excel(path).to_numpy(),
    ),
}


def best_times(calls: list[Callable[[], object]]) -> np.ndarray:
    """The calls take turns, at least three times each, so that all meet the same load."""
    rounds, deadline = [], time.perf_counter() + 2
    while len(rounds) < 3 or time.perf_counter() < deadline:
        rounds.append([])
        for call in calls:
            start = time.perf_counter()
            call()
            rounds[-1].append(time.perf_counter() - start)
    return np.min(rounds, axis=0)


def compare(folder: Path, kind: str, megabytes: float) -> None:
    """A file of that size and a partner of two channels, both read whole."""
    write, bare = FORMATS[kind]
    n_rows = max(1, round(megabytes * 1e3 / 8 / WIDTH)) * 1000
    paths = [folder / f"{name}.{kind}" for name in "ab"]
    for path, width in zip(paths, (WIDTH, 2), strict=True):
        write(path, np.random.default_rng(0).normal(size=(n_rows, width)))
    ours = partial(read_views, paths, stream_above_mb=np.inf)
    library, product = best_times([lambda: [bare(path) for path in paths], ours])
    size = paths[0].stat().st_size / 1e6
    times = f"{library * 1e3:.2f} | {product * 1e3:.2f}"
    print(f"| {kind} | {size:.1f} | {times} | {product / library:.2f} |", flush=True)
    for path in paths:
        path.unlink()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, nargs="+", default=[1.6, 500])
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        print("| Format | MB | Library, ms | read_views, ms | Ratio |\n|---|---|---|---|---|")
        for megabytes in options.megabytes:
            for kind in options.formats:
                if kind != "xlsx" or megabytes < 10:
                    compare(Path(folder), kind, megabytes)


if __name__ == "__main__":
    main()
