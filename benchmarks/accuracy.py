"""The default model's dist on simulated views, through the estimator.

Usage: python benchmarks/accuracy.py [--seeds 30] [--first-seed 6000] [CASE ...]
"""

import argparse
import time

import numpy as np
from scipy.linalg import subspace_angles
from sklearn.preprocessing import SplineTransformer

from nmca_lightning import SharedComponents
from nmca_lightning.datamodules import Synthetic

CURVES = [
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
PRIVATE = [
    lambda rng, size: rng.uniform(-2, 2, size),
    lambda rng, size: rng.laplace(size=size),
    lambda rng, size: rng.exponential(size=size) - 1,
    lambda rng, size: rng.standard_t(5, size),
    lambda rng, size: rng.choice([-1, 1], size) + 0.4 * rng.standard_normal(size),
]


def dist(estimate, truth):
    return np.sin(subspace_angles(estimate - estimate.mean(0), truth - truth.mean(0)).max())


def paper(seed, **options):
    """Views, sources and how many of their rows train; 1,000 fresh rows follow."""
    data = Synthetic(seed=seed, n_held_out=500, **options)
    return data.data.views, data.data.sources, data.n_samples


def invented(seed):
    rng, views = np.random.default_rng(seed), []
    sources = rng.uniform(-1.2, 1.2, (2000, 2)) if seed % 2 else rng.laplace(0, 0.5, (2000, 2))
    for width in (4, 6, 9):
        private = PRIVATE[rng.integers(len(PRIVATE))](rng, (2000, width - 2))
        mixed = np.c_[sources, private] @ rng.standard_normal((width, width))
        views.append(np.column_stack([CURVES[rng.integers(len(CURVES))](x) for x in mixed.T]))
    return views, sources, 1000


def outliers(views, rng):
    rows = rng.choice(1000, 10, replace=False)
    for row in rows:
        view, channel = views[rng.integers(2)], rng.integers(5)
        view[row, channel] += rng.choice([-1, 1]) * rng.uniform(5, 30) * view[:, channel].std()
    return rows


def clipped(views, rng):
    damaged = np.zeros(len(views[0]), bool)
    for view in views:
        channel = view[:, rng.integers(5)]
        low, high = np.quantile(channel, [0.025, 0.975])
        damaged |= (channel < low) | (channel > high)
        channel[:] = channel.clip(low, high)
    return damaged


def quantised(views, rng):
    channel = views[1][:, rng.integers(5)]
    step = np.ptp(channel) / 255
    channel[:] = np.round(channel / step) * step
    return []


def repeated(views, rng):
    views[0] = np.c_[views[0], np.full(len(views[0]), 3.0), views[0][:, rng.integers(5)]]
    return []


CASES = {
    "paper": {},
    "n500": {"n_samples": 500},
    "n10000": {"n_samples": 10_000},
    "-20dB": {"scir_db": -20},
    "cubic": {"distortion": "cubic", "sources": "gaussian", "n_components": 3},
    "invented": {"make": invented},
    "noise0.1%": {"n_samples": 5000, "noise": 0.001},
    "noise1%": {"n_samples": 5000, "noise": 0.01},
    "noise5%": {"n_samples": 5000, "noise": 0.05},
    "outliers": {"damage": outliers},
    "clipped": {"damage": clipped},
    "quantised": {"damage": quantised},
    "repeated": {"damage": repeated},
    "surplus": {"surplus": 1},
    "wide": {"n_samples": 5000, "n_channels": [130, 151]},
}


def additive_fit(views, sources):
    """Least squares from cubic splines of every channel to the true sources."""
    design = SplineTransformer(n_knots=25, knots="quantile").fit_transform(np.hstack(views))
    return design @ np.linalg.lstsq(design, sources, rcond=1e-9)[0]


def trial(seed, make=paper, damage=None, surplus=0, **options):
    views, sources, n_train = make(seed, **options)
    views, sound = list(views), np.ones(len(sources), bool)
    if damage:
        sound[damage(views, np.random.default_rng(seed))] = False
    train, k = np.arange(len(sources)) < n_train, sources.shape[1]
    start = time.process_time()
    # The extra fits behind p-values leave the model as it is.
    fit = SharedComponents(k + surplus, assess=False).fit([view[train] for view in views])
    result = {"cpu seconds": time.process_time() - start}
    found = fit.shared(views)[:, :k]
    for name, rows in {"training": train & sound, "fresh": ~train & sound}.items():
        result[name] = dist(found[rows], sources[rows])
    if options.get("noise"):
        result["given the truth"] = dist(
            additive_fit([v[train] for v in views], sources[train]), sources[train]
        )
    return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)}".replace("%", "%%"))
    parser.add_argument("--seeds", type=int, default=30)
    parser.add_argument("--first-seed", type=int, default=6000)
    parser.add_argument("--each", action="store_true", help="print every seed's result")
    args = parser.parse_args()
    print("median / mean / 90th percentile / worst")
    for case in args.cases or CASES:
        results = []
        for seed in range(args.first_seed, args.first_seed + args.seeds):
            results.append(trial(seed, **CASES[case]))
            if args.each:
                print(seed, results[-1], flush=True)
        for key in results[0]:
            x = np.array([result[key] for result in results])
            figures = " / ".join(
                f"{v:.2g}" for v in (np.median(x), x.mean(), np.quantile(x, 0.9), x.max())
            )
            over = "" if "seconds" in key else f", {np.sum(x > 0.035)} over 0.035"
            print(f"{case:10} {key:16} {figures}{over}", flush=True)
