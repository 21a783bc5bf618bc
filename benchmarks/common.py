"""Measures that are written here, so that the package is not its own judge."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.linalg import subspace_angles


def dist(estimate: np.ndarray, truth: np.ndarray) -> float:
    """The sine of the largest angle between the spans of two (rows, K) arrays."""
    return np.sin(subspace_angles(estimate - estimate.mean(0), truth - truth.mean(0)).max())


def timed(function: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[Any, float]:
    """The function's result, and the CPU seconds that it took."""
    start = time.process_time()
    return function(*arguments, **options), time.process_time() - start
