"""Simulated views with known sources, and the least error that their noise allows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.linalg import block_diag
from scipy.special import expit

from nmca_lightning.datamodules import Synthetic
from nmca_lightning.datamodules.simulation import distort

Array = np.ndarray
N_FRESH = 1000

SENSORS = [
    np.tanh,
    np.exp,
    lambda x: x**3 + 0.3 * x,
    lambda x: expit(2 * x),
    np.arcsinh,
    lambda x: np.logaddexp(0, 2 * x),
]
OTHER_CURVES = [
    np.arcsinh,
    lambda x: np.sinh(x / 3),
    lambda x: np.logaddexp(0, x) + 0.05 * x,
    lambda x: np.arctan(x) + 0.05 * x,
    lambda x: x + 0.8 * np.sin(x),
    lambda x: -np.exp(-x / 2),
    lambda x: np.where(x > 0, x, 0.3 * x),
    lambda x: np.sign(x) * np.log1p(abs(x)),
    lambda x: x / (1 + abs(x)) + 0.03 * x,
]
UNIFORM = [lambda rng, size: rng.uniform(-(3**0.5), 3**0.5, size)]
OTHER_SOURCES = [
    lambda rng, size: rng.uniform(-2, 2, size),
    lambda rng, size: rng.laplace(size=size),
    lambda rng, size: rng.exponential(size=size) - 1,
    lambda rng, size: rng.standard_t(5, size),
    lambda rng, size: rng.choice([-1, 1], size) + 0.4 * rng.standard_normal(size),
]


@dataclass(frozen=True)
class Draw:
    """Training rows, followed by ``N_FRESH`` fresh ones.

    Attributes:
        sound: (rows,) False for those that a gross error or clipping has damaged.
        best: Gives the sources as the true model would estimate them from these views.
    """

    views: list[Array]
    sources: Array
    best: Callable[[list[Array]], Array] | None = None
    sound: Array | None = None


def posterior_mode(
    mixtures: Array,
    sources: Array,
    bend: Callable[[Array], Array],
    before: float,
    after: Array,
    views: list[Array],
) -> Array:
    """The sources at the posterior mode under the true curves, mixing and noise deviations, with a
    normal prior. Gauss-Newton begins at the truth."""
    centre, values = mixtures.mean(axis=0), np.hstack(views)
    left, sizes, right = np.linalg.svd((mixtures - centre) / len(values) ** 0.5, False)
    kept = sizes > 1e-9 * sizes[0]
    factors, mixing = left[:, kept] * len(values) ** 0.5, (sizes[:, None] * right)[kept]
    to_sources = np.linalg.lstsq(factors, sources)[0]
    for _ in range(12):
        x = centre + factors @ mixing
        slopes = (bend(x + 1e-4) - bend(x - 1e-4)) / 2e-4
        gains = ~np.isnan(values) * slopes / (after**2 + (before * slopes) ** 2 + 1e-10)
        curvature = (mixing * (gains * slopes)[:, None]) @ mixing.T + np.eye(len(mixing))
        pull = (gains * np.nan_to_num(values - bend(x))) @ mixing.T - factors
        factors = factors + 0.7 * np.linalg.solve(curvature, pull[..., None])[..., 0]
    return factors @ to_sources


def _bend(curves: Sequence[Callable[[Array], Array]], mixtures: Array) -> Array:
    return np.column_stack([curve(x) for curve, x in zip(curves, mixtures.T, strict=True)])


def _observe(
    mixtures: list[Array],
    sources: Array,
    bend: Callable[[Array], Array],
    noises: tuple[float, float],
    rng: np.random.Generator,
) -> Draw:
    joined, (before, after) = np.hstack(mixtures), noises
    values = bend(joined + before * rng.standard_normal(joined.shape))
    deviations = after * values.std(axis=0)
    values += deviations * rng.standard_normal(values.shape)
    views = np.split(values, np.cumsum([own.shape[1] for own in mixtures])[:-1], axis=1)
    return Draw(views, sources, partial(posterior_mode, joined, sources, bend, before, deviations))


def paper(seed: int, noise: float = 0, private_gain: float = 1, **options: object) -> Draw:
    """Section V-B, with the arguments of ``Synthetic``."""
    data = Synthetic(seed=seed, n_held_out=N_FRESH // 2, **options)
    sources, widths = data.data.sources, data.widths
    mixtures = data.mixtures
    if private_gain != 1:
        # The same seed with the sources silenced gives the private part alone.
        silent = Synthetic(seed=seed, n_held_out=N_FRESH // 2, scir_db=-np.inf, **options)
        silent.load()
        parts = zip(mixtures, silent.mixtures, strict=True)
        mixtures = [x + (private_gain - 1) * private for x, private in parts]
    rng = np.random.default_rng([seed, 1])

    def bend(joined: Array) -> Array:
        parts = np.split(joined, np.cumsum(widths)[:-1], axis=1)
        return np.hstack(distort(parts, data.distortion, data.alpha, 0, np.random.default_rng(0)))

    return _observe(mixtures, sources, bend, (0, noise), rng)


def mixed(
    seed: int,
    n_rows: int,
    widths: Sequence[int],
    n_private: int | None = None,
    noises: tuple[float, float] = (0, 0),
    n_components: int = 3,
    curves: Sequence[Callable[[Array], Array]] = SENSORS,
    laws: Sequence[Callable[..., Array]] = UNIFORM,
) -> Draw:
    """Each channel is a random mixture of deviation 1.2, through one of ``curves``.

    Args:
        n_private: Private sources in a view; by default as many as its channels leave room for.
        noises: The deviations before and after the curve, as shares of the channel's.
        laws: Each source follows one of these.
    """
    rng = np.random.default_rng(seed)
    counts = [n_private or width - n_components for width in widths]
    chosen = rng.integers(len(laws), size=n_components + sum(counts))
    latent = np.column_stack([laws[index](rng, n_rows + N_FRESH) for index in chosen])
    private = [1.84 * rng.standard_normal(shape) for shape in zip(counts, widths, strict=True)]
    joined = latent @ np.r_[rng.standard_normal((n_components, sum(widths))), block_diag(*private)]
    mixtures = np.split(1.2 * joined / joined.std(axis=0), np.cumsum(widths)[:-1], axis=1)
    bend = partial(_bend, [curves[index] for index in rng.integers(len(curves), size=sum(widths))])
    return _observe(mixtures, latent[:, :n_components], bend, (1.2 * noises[0], noises[1]), rng)


def with_gaps(draw: Draw, share: float, rng: np.random.Generator) -> Draw:
    views = [np.where(rng.random(view.shape) < share, np.nan, view) for view in draw.views]
    return replace(draw, views=views)


def with_outliers(draw: Draw, rng: np.random.Generator) -> Draw:
    sound = np.ones(len(draw.sources), bool)
    for row in rng.choice(len(sound) - N_FRESH, 10, replace=False):
        view = draw.views[rng.integers(len(draw.views))]
        channel = view[:, rng.integers(view.shape[1])]
        channel[row] += rng.choice([-1, 1]) * rng.uniform(5, 30) * channel.std()
        sound[row] = False
    return replace(draw, sound=sound)


def with_a_clipped_channel(draw: Draw, rng: np.random.Generator) -> Draw:
    sound = np.ones(len(draw.sources), bool)
    for view in draw.views:
        channel = view[:, rng.integers(view.shape[1])]
        low, high = np.quantile(channel, [0.025, 0.975])
        sound &= (channel >= low) & (channel <= high)
        channel[:] = channel.clip(low, high)
    return replace(draw, sound=sound)


def all_clipped(draw: Draw, rng: np.random.Generator) -> Draw:
    views = [view.clip(*np.quantile(view, [0.1, 0.9], axis=0)) for view in draw.views]
    return Draw(views, draw.sources)


def with_a_rounded_channel(draw: Draw, rng: np.random.Generator) -> Draw:
    channel = draw.views[1][:, rng.integers(draw.views[1].shape[1])]
    step = np.ptp(channel) / 255
    channel[:] = np.round(channel / step) * step
    return draw


def with_idle_channels(draw: Draw, rng: np.random.Generator) -> Draw:
    first, *others = draw.views
    idle = np.c_[np.full(len(first), 3.0), first[:, rng.integers(first.shape[1])]]
    return Draw([np.c_[first, idle], *others], draw.sources)


def as_counts(draw: Draw, rng: np.random.Generator) -> Draw:
    return Draw([rng.poisson(view).astype(float) for view in draw.views], draw.sources)


def _then(make: Callable[[int], Draw], change: Callable[..., Draw], *options: float) -> Callable:
    return lambda seed: change(make(seed), *options, np.random.default_rng([seed, 2]))


def _array(n_rows: int, widths: Sequence[int], *noises: float, **options: object) -> Callable:
    return partial(mixed, n_rows=n_rows, widths=widths, n_private=8, noises=noises, **options)


_OTHERS = {"curves": OTHER_CURVES, "laws": OTHER_SOURCES}
FEW_SENSORS = partial(mixed, n_rows=1000, widths=(7, 9), curves=OTHER_CURVES)

EXACT = {
    "paper": paper,
    "private_x10": partial(paper, private_gain=10**0.5),
    "n500": partial(paper, n_samples=500),
    "n10000": partial(paper, n_samples=10_000),
    "minus20db": partial(paper, scir_db=-20),
    "cubic": partial(paper, distortion="cubic", sources="gaussian", n_components=3),
    "other_curves": partial(mixed, n_rows=1000, widths=(4, 6, 9), n_components=2, **_OTHERS),
    "wide": partial(paper, n_samples=5000, n_channels=[130, 151]),
    "outliers": _then(paper, with_outliers),
    "clipped": _then(paper, with_a_clipped_channel),
    "rounded": _then(paper, with_a_rounded_channel),
    "idle_channels": _then(paper, with_idle_channels),
}
NOISY = {
    "paper_noise1": partial(paper, noise=0.01),
    "paper_noise5": partial(paper, noise=0.05),
    "array30": _array(2000, (30, 30), 0.1, 0.02),
    "array30_quiet": _array(2000, (30, 30), 0.01, 0.01),
    "array100": _array(1000, (100, 100), 0.1, 0.02),
    "array300": _array(300, (300, 300), 0.1, 0.02),
    "array30_gaps": _then(_array(2000, (30, 30), 0.03, 0.01), with_gaps, 0.2),
    "three_arrays": _array(1000, (30, 45, 60), 0.1, 0.02),
    "other_arrays": _array(1000, (40, 60), 0.05, 0.02, **_OTHERS),
    "clipped_arrays": _then(_array(2000, (30, 30), 0.03, 0.01), all_clipped),
    "counts": _then(_array(1000, (200, 200), 0, 0, curves=[np.exp]), as_counts),
}
