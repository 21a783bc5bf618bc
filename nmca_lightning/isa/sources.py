"""Sets of independent sources whose grouping is known."""

from collections.abc import Callable
from functools import partial
from itertools import cycle
from typing import Literal

import numpy as np
from numpy.random import Generator

from nmca_lightning.errors import InputError

Source = Callable[[int, Generator], np.ndarray]
SourceSet = Literal[
    "spherical",
    "elliptical",
    "lp-spherical",
    "rotation-90",
    "takano",
    "letters",
    "wires",
    "unequal",
    "all-3-independent",
]

_RADII: dict[str, Source] = {
    "uniform": lambda n, rng: rng.uniform(0, 1, (n, 1)),
    "exponential": lambda n, rng: rng.exponential(1, (n, 1)),
    "lognormal": lambda n, rng: rng.lognormal(0, 0.8, (n, 1)),
    "shell": lambda n, rng: rng.uniform(0.6, 1, (n, 1)),
}
# Paths through a grid: a word is a corner, and a letter in it is one coordinate.
_LETTERS = {
    "A": "00 12 36 52 60 52 12",
    "E": "46 06 03 33 03 00 40",
    "K": "06 00 03 46 03 40",
    "S": "56 16 05 04 13 43 52 51 40 00",
    "N": "00 06 50 56",
    "P": "00 06 46 55 54 43 03",
}
_WIRES = {
    "cube": "000 400 440 040 000 004 404 400 404 444 440 444 044 040 044 004",
    "tetrahedron": "000 440 404 000 044 440 044 404",
    "cross": "022 422 222 202 242 222 220 224",
}
_PINWHEELS = ["00 30 33", "00 41", "30 03 13"]


def _lp_spherical(size: int, power: float, radius: str, n: int, rng: Generator) -> np.ndarray:
    """A density that depends only on the Lᵖ norm (61). It is spherical (35) for p = 2."""
    magnitudes = rng.dirichlet([1 / power] * size, n) ** (1 / power)
    return magnitudes * rng.choice([-1, 1], (n, size)) * _RADII[radius](n, rng)


def _elliptical(size: int, radius: str, n: int, rng: Generator) -> np.ndarray:
    """A sheared spherical source (39)."""
    return _lp_spherical(size, 2, radius, n, rng) @ (np.eye(size) + np.tri(size, k=-1) / 2)


def _strokes(path: str, width: float, n: int, rng: Generator) -> np.ndarray:
    """Points spread evenly along a path, drawn with a square pen."""
    corners = np.array([[int(digit) for digit in corner] for corner in path.split()])
    segments = {tuple(sorted(map(tuple, corners[i : i + 2]))) for i in range(len(corners) - 1)}
    starts, ends = np.array(sorted(segments)).swapaxes(0, 1)
    lengths = np.linalg.norm(ends - starts, axis=1)
    which = rng.choice(len(lengths), n, p=lengths / lengths.sum())
    points = starts[which] + rng.random((n, 1)) * (ends - starts)[which]
    return points + width * rng.uniform(-0.5, 0.5, points.shape)


def _helix(n: int, rng: Generator) -> np.ndarray:
    angle = rng.uniform(0, 4 * np.pi, n)
    points = np.column_stack([np.cos(angle), np.sin(angle), angle / 5])
    return points + rng.uniform(-0.1, 0.1, points.shape)


def _pinwheel(arm: str, n: int, rng: Generator) -> np.ndarray:
    """An arm and its three quarter turns (55)."""
    points = (_strokes(arm, 1.0, n, rng) @ [1, 1j]) * 1j ** rng.integers(4, size=n)
    return np.column_stack([points.real, points.imag])


def _weakly_dependent(frequency: int, n: int, rng: Generator) -> np.ndarray:
    """The density 1 + 0.8 cos(2πu) cos(fπv) on the unit square.

    The paper cites Takano's criterion without stating it. This source meets w-EPI (15), which is
    what the theorem takes from the criterion.
    """
    u, v, chance = rng.random((3, n))
    kept = 2 * chance < 1 + 0.8 * np.cos(2 * np.pi * u) * np.cos(frequency * np.pi * v)
    # Half a period along u turns the ripple over, so no draw is wasted.
    return np.column_stack([np.where(kept, u, (u + 0.5) % 1), v])


def all_k_independent(k: int, n: int, rng: Generator) -> np.ndarray:
    """(n, k + 1) uniform components that add up to a whole number. Any k are independent."""
    free = rng.random((n, k))
    return np.column_stack([free, -free.sum(axis=1) % 1])


SOURCE_SETS: dict[str, list[Source]] = {
    "spherical": [partial(_lp_spherical, 3, 2, r) for r in ("uniform", "exponential", "lognormal")],
    "elliptical": [
        partial(_elliptical, *shape) for shape in [(2, "shell"), (2, "exponential"), (3, "shell")]
    ],
    "lp-spherical": [
        partial(_lp_spherical, 2, *shape)
        for shape in [(0.5, "shell"), (1, "shell"), (1.5, "lognormal"), (4, "exponential")]
    ],
    "rotation-90": [partial(_pinwheel, arm) for arm in _PINWHEELS],
    "takano": [partial(_weakly_dependent, frequency) for frequency in (1, 2, 3)],
    "letters": [partial(_strokes, path, 0.8) for path in _LETTERS.values()],
    "wires": [*(partial(_strokes, path, 0.4) for path in _WIRES.values()), _helix],
    "unequal": [
        _RADII["uniform"],
        partial(_strokes, _LETTERS["A"], 0.8),
        _helix,
        partial(_lp_spherical, 4, 2, "exponential"),
    ],
    "all-3-independent": [partial(all_k_independent, 3)] * 3,
}


def draw_source_set(
    name: str, n_rows: int, rng: Generator, n_components: int | None = None
) -> tuple[np.ndarray, list[int]]:
    """(rows, D) centred, unit-variance components, and the sizes of their consecutive groups.

    With ``n_components``, the set's sources are taken in turn until they fill that many.
    """
    if name not in SOURCE_SETS:
        raise InputError(f"{name!r} is not one of {', '.join(SOURCE_SETS)}")
    parts, sizes = [], []
    for source in SOURCE_SETS[name] if n_components is None else cycle(SOURCE_SETS[name]):
        parts.append(source(n_rows, rng))
        sizes.append(parts[-1].shape[1])
        if n_components is not None and sum(sizes) >= n_components:
            break
    if n_components not in (None, sum(sizes)):
        raise InputError(
            f"{n_components} components would cut a {name!r} source in two; "
            f"{sum(sizes)} would hold groups of {sizes}"
        )
    sources = np.hstack(parts)
    return (sources - sources.mean(axis=0)) / sources.std(axis=0), sizes
