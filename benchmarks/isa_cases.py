"""Inputs for ISA with a known answer, from shapes that the package does not ship."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from scipy.signal import lfilter


def _blurred(rng: Generator, deviation: float, *columns: np.ndarray) -> np.ndarray:
    points = np.column_stack(columns)
    return points + rng.normal(0, deviation, points.shape)


def _plane(rng: Generator, deviation: float, points: np.ndarray) -> np.ndarray:
    return _blurred(rng, deviation, points.real, points.imag)


def _turns(n: int, rng: Generator) -> np.ndarray:
    return np.exp(2j * np.pi * rng.random(n))


def _spiral(n: int, rng: Generator) -> np.ndarray:
    angle = rng.uniform(1, 4 * np.pi, n)
    return _plane(rng, 0.3, angle * np.exp(1j * angle))


def _moons(n: int, rng: Generator) -> np.ndarray:
    arc = np.exp(1j * np.pi * rng.random(n)) - (0.5 + 0.25j)
    return _plane(rng, 0.08, arc * rng.choice([-1, 1], n))


def _checkerboard(n: int, rng: Generator) -> np.ndarray:
    across = rng.integers(4, size=n)
    up = 2 * rng.integers(2, size=n) + across % 2
    return np.column_stack([across, up]) + rng.random((n, 2))


def _sphere(n: int, rng: Generator) -> np.ndarray:
    points = rng.standard_normal((3, n))
    return _blurred(rng, 0.05, *points / np.linalg.norm(points, axis=0))


def _torus(n: int, rng: Generator) -> np.ndarray:
    tube = _turns(n, rng)
    around = (2 + 0.7 * tube.real) * _turns(n, rng)
    return _blurred(rng, 0.05, around.real, around.imag, 0.7 * tube.imag)


def _knot(n: int, rng: Generator) -> np.ndarray:
    turn = _turns(n, rng)
    flat = turn + 2 / turn**2
    return _blurred(rng, 0.1, flat.real, flat.imag, (turn**3).imag)


def _student(size: int, n: int, rng: Generator) -> np.ndarray:
    return rng.standard_normal((n, size)) / np.sqrt(rng.chisquare(5, (n, 1)))


SHAPES: dict[str, Callable[[int, Generator], np.ndarray]] = {
    "laplace": lambda n, rng: rng.laplace(size=(n, 1)),
    "exponential": lambda n, rng: rng.exponential(size=(n, 1)),
    "ring": lambda n, rng: _plane(rng, 0.1, _turns(n, rng)),
    "spiral": _spiral,
    "moons": _moons,
    "checkerboard": _checkerboard,
    "triangle": lambda n, rng: rng.dirichlet([1, 1, 1], n)[:, :2],
    "clusters": lambda n, rng: _plane(rng, 0.15, np.exp(0.4j * np.pi * rng.integers(5, size=n))),
    "sphere": _sphere,
    "torus": _torus,
    "knot": _knot,
    "student": lambda n, rng: _student(3, n, rng),
}


class Case(NamedTuple):
    """(rows, channels) data, its (channels, D) mixing, and the sizes of the true groups."""

    data: np.ndarray
    mixing: np.ndarray
    sizes: list[int]


def draw_shapes(n_rows: int, size: int, rng: Generator) -> tuple[np.ndarray, list[int]]:
    """(rows, size) standardised sources of randomly chosen shapes, and their sizes."""
    parts, left = [], size
    while left:
        part = SHAPES[rng.choice(list(SHAPES))](n_rows, rng)
        if part.shape[1] <= left:
            parts.append(part)
            left -= part.shape[1]
    sources = np.hstack(parts)
    return (sources - sources.mean(0)) / sources.std(0), [part.shape[1] for part in parts]


def draw_case(name: str, seed: int, n_rows: int = 5000, size: int = 11) -> Case:
    """One of ``CASES``. Those that are built from shapes share them with "clean" at each seed."""
    rng = np.random.default_rng(seed)
    if name == "poisson":
        sources, sizes = rng.poisson(1, (n_rows, 8)), [1] * 8
    elif name == "sparse":
        sources, sizes = rng.normal(size=(n_rows, 8)) * (rng.random((n_rows, 8)) < 0.05), [1] * 8
    elif name == "gaussian-ar0.99":
        sources, sizes = rng.normal(size=(n_rows, 6)), [6]
    else:
        sources, sizes = draw_shapes(n_rows, size, rng)
    if "ar0." in name:
        sources = lfilter([1], [1, -float(name.rpartition("ar")[2])], sources, axis=0)
    mixing = rng.standard_normal((30 if name == "30-channels" else sum(sizes), sum(sizes)))
    data = sources @ mixing.T
    if name == "outlier":
        data[rng.integers(n_rows)] += 10 * data.std(0) * rng.choice([-1, 1], size)
    if name in ("noise", "30-channels"):
        data += 0.1 * data.std(0) * rng.standard_normal(data.shape)
    return Case(data, mixing, sizes)


CASES = (
    "clean",
    "poisson",
    "sparse",
    "outlier",
    "ar0.9",
    "ar0.5",
    "gaussian-ar0.99",
    "noise",
    "30-channels",
)
