"""Time ``read_views`` against the bare library call that gives the same two arrays.

    python benchmarks/reading.py [--megabytes 500] [--formats csv npy]
    python benchmarks/reading.py --stream-gigabytes 4
    python benchmarks/reading.py --scaling read xlsx join write fetch report

The second fits and predicts from an HDF5 pair of that size, and reports the peak memory. The
third times each reader, each writer, random rows of a stream and the report as rows grow.
"""

import argparse
import resource
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise, product
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import scipy.io

import nmca_lightning
from nmca_lightning import read_views
from nmca_lightning.outputs import TableWriter

WIDTH = 100
ROWS = (10_000, 100_000, 1_000_000)
Cases = Iterator[tuple[str, Callable[[], object]]]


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


def best_times(calls: list[Callable[[], object]], seconds: float = 2) -> np.ndarray:
    """The calls take turns, at least three times each, so that all meet the same load."""
    rounds, deadline = [], time.perf_counter() + seconds
    while len(rounds) < 3 or time.perf_counter() < deadline:
        rounds.append([])
        for call in calls:
            start = time.perf_counter()
            call()
            rounds[-1].append(time.perf_counter() - start)
    return np.min(rounds, axis=0)


def compare(folder: Path, kind: str, megabytes: float) -> None:
    """A file of that size and a partner of two channels: by default, and with no streaming."""
    write, bare = FORMATS[kind]
    n_rows = max(1, round(megabytes * 1e3 / 8 / WIDTH)) * 1000
    paths = [folder / f"{name}.{kind}" for name in "ab"]
    for path, width in zip(paths, (WIDTH, 2), strict=True):
        write(path, np.random.default_rng(0).normal(size=(n_rows, width)))
    default = partial(read_views, paths)
    whole = partial(default, stream_above_mb=np.inf)
    library, *ours = best_times([lambda: [bare(path) for path in paths], default, whole])
    ratios = " | ".join(f"{seconds / library:.2f}" for seconds in ours)
    size = paths[0].stat().st_size / 1e6
    print(f"| {kind} | {size:.1f} | {library * 1e3:.2f} | {ratios} |", flush=True)
    for path in paths:
        path.unlink()


def write_pair(path: Path, gigabytes: float) -> None:
    """Two distorted views of two shared sources, in float32."""
    rng, block = np.random.default_rng(0), 50_000
    n_rows = max(1, round(gigabytes * 1e9 / (2 * 4 * WIDTH * block))) * block
    with h5py.File(path, "w") as file:
        views = [file.create_dataset(name, (n_rows, WIDTH), np.float32) for name in "ab"]
        mixings = rng.normal(size=(2, 2, WIDTH))
        for start in range(0, n_rows, block):
            sources = rng.normal(size=(block, 2))
            for view, mixing in zip(views, mixings, strict=True):
                noise = rng.standard_normal((block, WIDTH), np.float32)
                view[start : start + block] = np.tanh((sources @ mixing + noise) / 2)


def fit_and_predict(folder: Path, gigabytes: float, model: str) -> None:
    write_pair(folder / "pair.h5", gigabytes)
    start = time.perf_counter()
    views = read_views(folder / "pair.h5")
    fit = nmca_lightning.SharedComponents(n_components=2, model=model, random_state=0).fit(views)
    with TableWriter(folder / "shared.h5", len(views.data)) as writer:
        writer.write(views.data.row_ids, {"shared": fit.shared(views)})
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20  # Linux counts in KiB.
    seconds = time.perf_counter() - start
    print(f"{len(views.data)} rows in {seconds:.0f} s; peak memory {peak:.2f} GiB")
    print("Held-out correlations:", fit.correlations_)


def row_ids(kind: str, n_rows: int) -> np.ndarray:
    numbers = np.random.default_rng(0).permutation(n_rows) * 7
    return numbers if kind == "numeric" else np.char.add("S", numbers.astype(str)).astype(object)


def readers(folder: Path, n_rows: int, kinds: list[str]) -> Cases:
    """Two files of eight channels, and the bare library call for each."""
    rng = np.random.default_rng(0)
    for kind in kinds:
        write, bare = FORMATS[kind]
        paths = [folder / f"{name}.{kind}" for name in "ab"]
        for path in paths:
            write(path, rng.normal(size=(n_rows, 8)))
        yield kind, partial(read_views, paths)
        if kind != "xlsx":
            yield f"{kind}, library alone", lambda bare=bare, paths=paths: [*map(bare, paths)]


def joins(folder: Path, n_rows: int) -> Cases:
    """Two tables of eight channels, whose ids come in different orders."""
    rng = np.random.default_rng(0)
    for kind, ids in product(("csv", "parquet"), ("numeric", "text")):
        paths = [folder / f"{name}.{kind}" for name in "ab"]
        for path in paths:
            table = frame(rng.normal(size=(n_rows, 8)).round(4))
            table.insert(0, "id", rng.permutation(row_ids(ids, n_rows)))
            getattr(table, f"to_{kind}")(path, index=False)
        yield f"{kind}, shuffled {ids} ids", partial(read_views, paths)


def writers(folder: Path, n_rows: int) -> Cases:
    """Two components, shared and from each of two views."""

    def write(path: Path, ids: np.ndarray) -> None:
        with TableWriter(path, n_rows, overwrite=True) as writer:
            writer.write(ids, blocks)

    values = np.random.default_rng(0).normal(size=(3, n_rows, 2))
    blocks = dict(zip(("shared", "a", "b"), values, strict=True))
    for kind, ids in product(("csv", "npz", "h5"), ("numeric", "text")):
        yield f"{kind}, {ids} ids", partial(write, folder / f"out.{kind}", row_ids(ids, n_rows))


def fetches(folder: Path, n_rows: int) -> Cases:
    """Random rows of eight float32 channels on disk."""

    def write_chunked(path: Path, values: np.ndarray) -> None:
        with h5py.File(path, "w") as file:
            file.create_dataset("x", data=values, chunks=True)

    rng = np.random.default_rng(0)
    values = rng.standard_normal((n_rows, 8), np.float32)
    for name, write, stored in (
        ("rows.npy", np.save, values),
        ("columns.npy", np.save, np.asfortranarray(values)),
        ("rows.h5", write_hdf5, values),
        ("columns.h5", write_hdf5, values.T),
        ("chunked.h5", write_chunked, values),
    ):
        write(folder / name, stored)
        axis = "rows" if len(stored) == n_rows else "columns"
        stream = read_views([folder / name] * 2, samples_in=axis, stream_above_mb=0)[0].values
        for count in (128, 20_000):
            rows = np.sort(rng.choice(n_rows, count, replace=False))
            yield f"{name}, {count} rows", partial(stream.__getitem__, rows)
        (folder / name).unlink()


def reports(folder: Path, n_rows: int, widths: tuple[int, ...] = (8, 8)) -> Cases:
    """What ``nmca analyze`` does after the fit."""
    from nmca_lightning.report import Analysis, write_results

    rng = np.random.default_rng(0)
    sources = rng.normal(size=(n_rows, 2))
    views = [sources @ rng.normal(size=(2, w)) + rng.normal(size=(n_rows, w)) for w in widths]
    views = [np.tanh(view / 2) for view in views]
    fit = nmca_lightning.SharedComponents(2, predictor=False, random_state=0).fit(views)
    title = " + ".join(map(str, widths))
    yield f"{title} channels", lambda: write_results(Analysis(fit, views), folder, overwrite=True)


SCALING: dict[str, list[tuple[Callable[[Path, int], Cases], tuple[int, ...]]]] = {
    "read": [(partial(readers, kinds=[kind for kind in FORMATS if kind != "xlsx"]), ROWS)],
    "xlsx": [(partial(readers, kinds=["xlsx"]), (1000, 10_000, 100_000))],
    "join": [(joins, ROWS)],
    "write": [(writers, ROWS)],
    "fetch": [(fetches, (100_000, 1_000_000, 10_000_000))],
    "report": [
        (reports, ROWS),
        (partial(reports, widths=(20_000, 50)), (200,)),
        (partial(reports, widths=(8,) * 8), (10_000,)),
    ],
}


def scaling(folder: Path, task: str) -> None:
    """Each case's best milliseconds at each size, and their worst growth from one to the next."""
    for cases, sizes in SCALING[task]:
        times = defaultdict(list)
        for n_rows in sizes:
            for name, call in cases(folder, n_rows):
                times[name].append(best_times([call], seconds=0.2)[0] * 1e3)
        print(f"\n| {task}, ms | {' | '.join(f'{n:,}' for n in sizes)} | Growth |")
        print("|---" * (len(sizes) + 2) + "|")
        for name, values in times.items():
            steps = [after / before for before, after in pairwise(values)]
            growth = f"{max(steps):.1f}" if steps else ""
            cells = " | ".join(f"{value:,.1f}" for value in values)
            print(f"| {name} | {cells} | {growth} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, nargs="+", default=[1.6, 500])
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--stream-gigabytes", type=float)
    parser.add_argument("--scaling", nargs="+", choices=SCALING)
    parser.add_argument("--model", default="spline")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.scaling:
            for task in options.scaling:
                scaling(Path(folder), task)
            return
        if options.stream_gigabytes:
            fit_and_predict(Path(folder), options.stream_gigabytes, options.model)
            return
        print(
            "| Format | MB | Library, ms | Ratio | Ratio, never streamed |\n|---|---|---|---|---|"
        )
        for megabytes in options.megabytes:
            for kind in options.formats:
                if kind != "xlsx" or megabytes < 10:
                    compare(Path(folder), kind, megabytes)


if __name__ == "__main__":
    main()
