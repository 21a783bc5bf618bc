"""Views with a known answer: the model of section V-B of Lyu and Fu (2020)."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

import numpy as np
from scipy.special import expit

from nmca_lightning.errors import InputError
from nmca_lightning.isa.sources import SOURCE_SETS, SourceSet, draw_source_set

Curve = Callable[[np.ndarray], np.ndarray]
Distortion = Literal["paper", "cubic", "none"]
Mixing = Literal["random", "authors"]
Sources = Literal["parabola", "gaussian", SourceSet]

_PAPER_CURVES: list[list[Curve]] = [
    [
        lambda x: 3 * expit(x) + 0.1 * x,
        lambda x: 5 * expit(x) + 0.2 * x,
        lambda x: 0.2 * np.exp(x),
        lambda x: -4 * expit(x) - 0.3 * x,
        lambda x: -3 * expit(x) - 0.2 * x,
    ],
    [
        lambda x: 5 * np.tanh(x) + 0.2 * x,
        lambda x: 2 * np.tanh(x) + 0.1 * x,
        lambda x: 0.1 * x**3 + x,
        lambda x: -5 * np.tanh(x) - 0.4 * x,
        lambda x: -6 * np.tanh(x) - 0.3 * x,
    ],
]
# Mean and deviation of the interference in each of the paper's two views.
_PAPER_INTERFERENCE = [(-0.5, 1.0), (0.8, 1.5)]
_PAPER_WIDTH = 5


def _cubic(alpha: float, x: np.ndarray) -> np.ndarray:
    return alpha * x**3 + x


def draw_sources(
    kind: Sources, n_rows: int, n_components: int, rng: np.random.Generator
) -> np.ndarray:
    """(rows, K) centred shared components.

    The paper's parabola is a uniform component and its square; more components add more such pairs.
    """
    if kind in SOURCE_SETS:
        # At the variance of the parabola's uniform component, so the curves see the paper's range.
        sources = draw_source_set(kind, n_rows, rng, n_components)[0] / np.sqrt(3)
    elif kind == "gaussian":
        sources = rng.standard_normal((n_rows, n_components))
    else:
        sources = rng.uniform(-1, 1, (n_rows, n_components))
        sources[:, 1::2] = sources[:, : n_components - 1 : 2] ** 2
    return sources - sources.mean(axis=0)


def _authors_matrices() -> list[np.ndarray]:
    """The (latent, channels) matrices of Lyu and Fu's public demo, which doubles two channels."""
    first, second = np.random.RandomState(7).randn(2, _PAPER_WIDTH, _PAPER_WIDTH)
    return [first.T * [1, 2, 1, 2, 1], second.T]


def mix_views(
    sources: np.ndarray,
    widths: Sequence[int],
    rng: np.random.Generator,
    scir_db: float | None = None,
    standard_interference: bool = False,
    mixing: Mixing = "random",
) -> list[np.ndarray]:
    """Each view before its distortion: a square Gaussian mixture of sources and interference."""
    n_rows, n_components = sources.shape
    if min(widths) <= n_components:
        raise InputError(
            f"Each view needs more channels than the {n_components} shared components, "
            f"to have room for interference; got {list(widths)}"
        )
    if mixing == "authors" and list(widths) != [_PAPER_WIDTH] * 2:
        raise InputError(f"The authors' matrices mix two views of 5 channels, not {list(widths)}")
    laws = [(0.0, 1.0)] if standard_interference else _PAPER_INTERFERENCE
    private = [
        rng.normal(*laws[index % len(laws)], (n_rows, width - n_components))
        for index, width in enumerate(widths)
    ]
    if scir_db is not None:
        ratio = np.mean(sources**2) / np.mean([np.mean(part**2) for part in private])
        # The sources shrink and the interference stays, so the curves see the paper's range.
        sources = sources * np.sqrt(10 ** (scir_db / 10) / ratio)
    matrices = [rng.standard_normal((width, width)) for width in widths]
    matrices = _authors_matrices() if mixing == "authors" else matrices
    return [
        # For the same reason, wide mixtures are scaled to the power of the paper's five channels.
        np.hstack([sources, part]) @ matrix * np.sqrt(_PAPER_WIDTH / len(matrix))
        for part, matrix in zip(private, matrices, strict=True)
    ]


def distort(
    mixtures: Sequence[np.ndarray],
    distortion: Distortion,
    alpha: float,
    noise: float,
    rng: np.random.Generator,
) -> list[np.ndarray]:
    """Distort each channel, then add Gaussian noise of ``noise`` times its deviation."""
    families: dict[str, list[list[Curve]]] = {
        "paper": _PAPER_CURVES,
        "cubic": [[partial(_cubic, alpha)]],
        "none": [[partial(_cubic, 0.0)]],
    }
    curves = families[distortion]
    views = []
    for index, mixture in enumerate(mixtures):
        own = curves[index % len(curves)]
        view = np.column_stack([own[m % len(own)](x) for m, x in enumerate(mixture.T)])
        views.append(view + noise * view.std(axis=0) * rng.standard_normal(view.shape))
    return views
