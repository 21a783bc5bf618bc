"""Reading and writing files, beside the bare library calls and as rows grow."""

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
from benchmarks.common import best_times, heading, peak_mebibytes, row, scratch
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


def write_hdf5(path: Path, values: np.ndarray, chunks: bool | None = None) -> None:
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=values, chunks=chunks)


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


def written(
    folder: Path, kind: str, n_rows: int, widths: tuple[int, int]
) -> tuple[list[Path], Callable]:
    """Two files of noise, and the bare library call that reads both."""
    (write, bare), rng = FORMATS[kind], np.random.default_rng(0)
    paths = [folder / f"{name}.{kind}" for name in "ab"]
    for path, width in zip(paths, widths, strict=True):
        write(path, rng.normal(size=(n_rows, width)))
    return paths, lambda: [*map(bare, paths)]


def formats(megabytes: tuple[float, ...] = (1.6, 500), kinds: tuple[str, ...] = tuple(FORMATS)):
    """``read_views`` of a file and a partner of two channels, as a multiple of the library call."""
    heading("Format", "MB", "Library, ms", "Ratio", "Ratio, never streamed")
    for size, kind in product(megabytes, kinds):
        if kind != "xlsx" or size < 10:
            with scratch() as folder:
                paths, bare = written(folder, kind, max(1, round(size / 0.8)) * 1000, (WIDTH, 2))
                default = partial(read_views, paths)
                library, *ours = best_times(
                    [bare, default, partial(default, stream_above_mb=np.inf)], 2
                )
                row(kind, paths[0].stat().st_size / 1e6, library * 1e3, *np.divide(ours, library))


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


def stream(gigabytes: float = 4, model: str = "spline"):
    """Fit and predict an HDF5 pair of this size, and give the peak memory."""
    with scratch() as folder:
        write_pair(folder / "pair.h5", gigabytes)
        start, views = time.perf_counter(), read_views(folder / "pair.h5")
        fit = nmca_lightning.SharedComponents(2, model, random_state=0).fit(views)
        with TableWriter(folder / "shared.h5", len(views.data)) as writer:
            writer.write(views.data.row_ids, {"shared": fit.shared(views)})
        heading("Rows", "Seconds", "Peak GiB", "Held-out correlations")
        row(
            len(views.data), time.perf_counter() - start, peak_mebibytes() / 1024, fit.correlations_
        )


def row_ids(kind: str, n_rows: int) -> np.ndarray:
    numbers = np.random.default_rng(0).permutation(n_rows) * 7
    return numbers if kind == "numeric" else np.char.add("S", numbers.astype(str)).astype(object)


def readers(folder: Path, n_rows: int, kinds: list[str]) -> Cases:
    """Two files of eight channels, and the bare library call for each."""
    for kind in kinds:
        paths, bare = written(folder, kind, n_rows, (8, 8))
        yield kind, partial(read_views, paths)
        if kind != "xlsx":
            yield f"{kind}, library alone", bare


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
    rng = np.random.default_rng(0)
    values = rng.standard_normal((n_rows, 8), np.float32)
    for name, write, stored in (
        ("rows.npy", np.save, values),
        ("columns.npy", np.save, np.asfortranarray(values)),
        ("rows.h5", write_hdf5, values),
        ("columns.h5", write_hdf5, values.T),
        ("chunked.h5", partial(write_hdf5, chunks=True), values),
    ):
        write(folder / name, stored)
        axis = "rows" if len(stored) == n_rows else "columns"
        stream = read_views([folder / name] * 2, samples_in=axis, stream_above_mb=0)[0].values
        for count in (128, 20_000):
            rows = np.sort(rng.choice(n_rows, min(count, n_rows), replace=False))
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


def scaling(tasks: tuple[str, ...] = tuple(SCALING), share: float = 1):
    """Best milliseconds as rows grow, and the worst growth. ``share`` scales the rows."""
    for cases, sizes in (entry for task in tasks for entry in SCALING[task]):
        times, counts = defaultdict(list), [max(min(n, 1000), round(n * share)) for n in sizes]
        for n_rows in counts:
            with scratch() as folder:
                for name, call in cases(folder, n_rows):
                    times[name].append(best_times([call], 0.2)[0] * 1e3)
        print()
        heading("ms", *(f"{count:,} rows" for count in counts), "Growth")
        for name, values in times.items():
            row(name, *values, max((b / a for a, b in pairwise(values)), default=""))


COMMANDS = [formats, scaling, stream]
