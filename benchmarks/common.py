"""What the topics share. Measures are written here, so that the package is not its own judge."""

import gc
import resource
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from itertools import combinations
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from timeit import timeit
from typing import Any

import numpy as np
from scipy.linalg import subspace_angles
from scipy.stats import zscore


def dist(estimate: np.ndarray, truth: np.ndarray) -> float:
    """The sine of the largest angle between the spans of two (rows, K) arrays."""
    return np.sin(subspace_angles(estimate - estimate.mean(0), truth - truth.mean(0)).max())


def timed(function: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[Any, float]:
    """The function's result, and the wall seconds that it took."""
    start = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - start


def best_times(calls: Sequence[Callable[[], Any]], seconds: float) -> np.ndarray:
    """Each call's least time. They take at least three turns, so all meet the same load."""
    rounds, deadline = [], time.perf_counter() + seconds
    while len(rounds) < 3 or time.perf_counter() < deadline:
        rounds.append([timeit(call, gc.enable, time.perf_counter, 1) for call in calls])
    return np.min(rounds, axis=0)


def mean_correlation(components: Sequence[Any]) -> float:
    """The correlation of the views' (rows, K) components, averaged over components and pairs."""
    pairs = combinations(map(np.asarray, components), 2)
    return float(np.mean([zscore(one) * zscore(other) for one, other in pairs]))


def peak_mebibytes() -> float:
    """The most memory that this process has held. Linux counts it in KiB."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def isolated(function: Callable[..., Any], *arguments: Any) -> Any:
    """The function's result from a process of its own, so that peak memory is its own too."""
    with ProcessPoolExecutor(1, get_context("forkserver")) as pool:
        return pool.submit(function, *arguments).result()


@contextmanager
def scratch() -> Iterator[Path]:
    with TemporaryDirectory() as folder:
        yield Path(folder)


def row(*cells: Any) -> None:
    """Print a row of a Markdown table."""
    print("|", " | ".join(f"{c:,.4g}" if isinstance(c, float) else str(c) for c in cells), "|")


def heading(*titles: Any) -> None:
    row(*titles)
    print("|---" * len(titles) + "|")
