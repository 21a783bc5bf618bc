"""The command ``speed sizes``: the default call on large inputs, against one randomized SVD."""

import numpy as np
from scipy import sparse
from sklearn.utils.extmath import randomized_svd

from benchmarks.common import dist, heading, isolated, peak_mebibytes, row, timed
from nmca_lightning import SharedComponents

K, FRESH = 5, 1000
# Saturating and exponential sensors.
CURVES = [np.tanh, lambda x: np.exp(0.7 * x), lambda x: 1 / (1 + np.exp(-2 * x)), np.sinh]


def mixtures(rng, sources, width, rank):
    """The (rows, rank) shared and private sources, and the matrix that mixes them."""
    latent = np.c_[sources, rng.normal(size=(len(sources), rank - K))]
    return latent, rng.normal(size=(rank, width)) / rank**0.5


def sensors(rng, sources, width, rank, noise):
    mixed = np.matmul(*mixtures(rng, sources, width, rank))
    for first, curve in enumerate(CURVES):
        mixed[:, first :: len(CURVES)] = curve(mixed[:, first :: len(CURVES)])
    return mixed + noise * mixed.std(axis=0) * rng.normal(size=mixed.shape)


def counts(rng, sources, width, rank, level):
    """Poisson counts about lognormal means. At a level of -3.5, about 7% of them are not 0."""
    latent, mixing = (own.astype("f4") for own in mixtures(rng, sources, width, rank))
    levels = rng.normal(level, 1.3, width).astype("f4")
    blocks = np.array_split(latent, -(-len(latent) // 500))
    draws = (rng.poisson(np.exp(0.7 * block @ mixing + levels)) for block in blocks)
    return sparse.vstack([sparse.csr_array(own.astype("f4")) for own in draws])


# Rows, each view's width, its sources, and the most units that the call is meant to take.
INPUTS = {
    "meg-eeg": (27_692, [130, 151], 30, 6),
    "meg-eeg-full": (27_692, [130, 151], 100, 15),
    "wide": (5000, [3000, 3000], 30, 10),
    "30-views": (4000, [20] * 30, 10, 50),
    "30-views-full": (4000, [20] * 30, 20, 100),
    "counts": (50_000, [20_000, 100], 30, 10),
}


def draw(name, noise, seed):
    """Views to fit, fresh rows of them, and those rows' sources."""
    (n_rows, widths, rank, _), rng = INPUTS[name], np.random.default_rng(seed)
    sources = rng.normal(size=(n_rows + FRESH, K))
    if name == "counts":
        genes = counts(rng, sources, widths[0], rank, -3.5)
        views = [genes, counts(rng, sources, widths[1], rank, 3).toarray()]
    else:
        views = [sensors(rng, sources, width, rank, noise) for width in widths]
    return [v[:n_rows] for v in views], [v[n_rows:] for v in views], sources[n_rows:]


def unit(views):
    """The seconds of a rank-50 SVD with 7 iterations of the views side by side."""
    joined = sparse.hstack(views, "csr") if sparse.issparse(views[0]) else np.hstack(views)
    return min(timed(randomized_svd, joined, 50, n_iter=7, random_state=0)[1] for _ in range(2))


def measure(views, fresh, sources):
    before = peak_mebibytes()
    fit, seconds = timed(SharedComponents("auto", progress=False).fit, views)
    found = dist(fit.shared(fresh)[:, :K], sources) if fit.n_components_ >= K else 1.0
    return seconds, round(peak_mebibytes() - before), fit.n_components_, found


def sizes(inputs: tuple[str, ...] = tuple(INPUTS), noise: float = 0.1, seed: int = 1000):
    """``SharedComponents("auto").fit`` of views with five shared sources.

    Args:
        noise: Of the sensors, as a share of each channel's deviation.
    """
    heading("Input", "Seconds", "Units", "Target", "Peak MiB added", "K", "dist")
    for name in inputs:
        views, *held_out = draw(name, noise, seed)
        seconds, *rest = isolated(measure, views, *held_out)
        row(name, seconds, seconds / unit(views), INPUTS[name][3], *rest)


FEATURES = {
    "auto": ({"n_components": "auto"}, None),
    "covariates": ({}, "covariates"),
    "groups": ({}, "groups"),
    "gaps": ({}, "gaps"),
    "lags": ({"lags": range(3)}, None),
    "selection": ({"n_selected": 4}, None),
    "isa": ({"isa": True}, None),
}


def _seconds(feature, n_rows, width, n_views, seed):
    (options, extra), rng = FEATURES[feature], np.random.default_rng(seed)
    sources = rng.laplace(size=(n_rows, K))
    views = [sensors(rng, sources, width, 8, 0.1) for _ in range(n_views)]
    given = {"covariates": rng.normal(size=(n_rows, 2)), "groups": rng.integers(50, size=n_rows)}
    if extra == "gaps":
        views = [np.where(rng.random(view.shape) < 0.05, np.nan, view) for view in views]
    if "lags" in options:
        options = {"lags": [options["lags"]] + [None] * (n_views - 1)}
    fit = SharedComponents(**{"n_components": K, "progress": False, **options}).fit
    return timed(fit, views, **{name: own for name, own in given.items() if name == extra})[1]


def growth(features: tuple[str, ...] = tuple(FEATURES), seed: int = 1000):
    """How much longer a fit of 2,000 rows of two 16-channel views takes with ten times as many."""
    heading("Feature", "Seconds", "Rows", "Channels", "Views")
    for name in features:
        base = min(_seconds(name, 2000, 16, 2, seed) for _ in range(2))
        larger = [(20_000, 16, 2), (2000, 160, 2), (2000, 16, 20)]
        row(name, base, *(_seconds(name, *size, seed) / base for size in larger))
