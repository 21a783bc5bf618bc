"""What a fit says about its views and channels, beside planted truth and other packages."""

import io
import warnings
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.linalg import orthogonal_procrustes, solve_triangular
from scipy.optimize import linear_sum_assignment
from scipy.stats import zscore

from benchmarks.common import heading, row, timed
from benchmarks.simulated import SENSORS
from nmca_lightning import SharedComponents, read_views


def distorted(view):
    return np.column_stack([SENSORS[j % len(SENSORS)](x) for j, x in enumerate(view.T)])


def mixings(rng, widths, noises, strengths):
    """Each view's (channels, factors) map from the shared sources, one private source for each
    view, and its noise. Its channels have unit variance."""
    count, maps = len(strengths), []
    for index, (width, noise) in enumerate(zip(widths, noises, strict=True)):
        own = np.zeros((width, count + len(widths) + sum(widths)))
        own[:, :count] = rng.normal(size=(width, count)) * strengths
        own[:, count + index] = 0.8 * rng.normal(size=width)
        first = count + len(widths) + sum(widths[:index])
        own[:, first : first + width] = noise * np.eye(width)
        maps.append(own / np.linalg.norm(own, axis=1, keepdims=True))
    return maps


def variance(seeds: int = 10, first_seed: int = 200):
    """Errors of variance explained, by view and component, and of each view's private share."""
    heading("Rows", "Channels", "Noise", "Curves", "Mean error", "Largest", "Largest, private")
    for n_rows, widths, noises, bent in [
        (1000, (20, 20), (1, 1), False),
        (1000, (20, 20), (1, 1), True),
        (1000, (100, 10), (1, 1.5), False),
        (1000, (30, 20, 10), (1, 1, 1), False),
        (300, (300, 100), (2, 2), False),
    ]:
        errors, private = [], []
        for seed in range(first_seed, first_seed + seeds):
            rng = np.random.default_rng(seed)
            maps = mixings(rng, widths, noises, [1, 0.6])
            factors = zscore(rng.normal(size=(n_rows, maps[0].shape[1])))
            views = [factors @ own.T for own in maps]
            views = [*map(distorted, views)] if bent else views
            fit = SharedComponents(2, predictor=False).fit(views)
            # Sources are found only up to a rotation.
            turn = orthogonal_procrustes(factors[:, :2], fit.shared(views))[0]
            truth = [np.square(own[:, :2] @ turn).mean(axis=0) for own in maps]
            errors.append(np.abs(fit.variance_explained_.to_numpy() - truth))
            truth = [np.square(own[:, 2 + v]).mean() for v, own in enumerate(maps)]
            private.append(np.abs(fit.variance_split_["private"] - truth))
        kind = "distorted" if bent else "straight"
        row(n_rows, widths, noises, kind, np.mean(errors), np.max(errors), np.max(private))


def mofa(root: Path, n_factors: int = 10):
    """Each of mofapy2's factors on root/breast_tcga, beside the component most like it."""
    from mofapy2.run.entry_point import entry_point

    names = ["mrna", "mirna", "protein"]
    views = read_views([root / "breast_tcga" / f"train_{name}.csv" for name in names])
    with redirect_stdout(io.StringIO()):
        peer = entry_point()
        peer.set_data_options()
        peer.set_data_matrix([[zscore(np.asarray(view))] for view in views])
        peer.set_model_options(factors=n_factors)
        peer.set_train_options(seed=0)
        peer.build()
        peer.run()
    theirs, factors = peer.model.calculate_variance_explained()[0], peer.model.nodes["Z"]
    fit = SharedComponents("auto").fit(views)
    scores = np.hstack([fit.shared(views), *(private := fit.private(views))])
    titles = [*fit.variance_explained_]
    titles += [f"private to {n}" for n, own in zip(names, private, strict=True) for _ in own.T]
    likeness = np.abs(zscore(factors.getExpectation()).T @ zscore(scores)) / len(scores)
    heading("MOFA's factor", f"Its share of {', '.join(names)}", "Most like", "r", "Our shares")
    for k in np.argsort(-theirs.sum(axis=0)):
        title = titles[likeness[k].argmax()]
        ours = fit.variance_explained_.get(title, pd.Series())
        shares = [", ".join(f"{share:.2f}" for share in own) for own in (theirs[:, k], ours)]
        row(k + 1, shares[0], title, round(likeness[k].max(), 2), shares[1])


def _sparse_peers():
    from cca_zoo import sparse as zoo
    from cca_zoo.model_selection import GridSearchCV

    def search(kind, name, values):
        return GridSearchCV(kind(random_state=0), {name: values}, cv=5)

    spans = [2, 4, 8, 16, 32]
    return {
        "PMDCCA": search(zoo.PMDCCA, "l1_bound", [0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.5]),
        "SpanCCA": search(zoo.SpanCCA, "span", spans),
        "SpanCCA by view": GridSearchCV(
            zoo.SpanCCA(random_state=0), dict.fromkeys(["span__0", "span__1"], spans), cv=5
        ),
        "ParkhomenkoCCA": search(zoo.ParkhomenkoCCA, "alpha", [0.1, 0.3, 1, 2, 3, 4]),
        "IPLSCCA": search(zoo.IPLSCCA, "alpha", [0.03, 0.1, 0.2, 0.3]),
        "ElasticNetCCA": search(zoo.ElasticNetCCA, "alpha", [0.03, 0.1, 0.3, 1]),
        "SAR": zoo.SAR(),
    }


def sparse(
    seeds: int = 10,
    first_seed: int = 200,
    noise: float = 1.0,
    bent: bool = True,
    peers: tuple[str, ...] = ("PMDCCA", "SpanCCA", "SpanCCA by view", "ParkhomenkoCCA"),
):
    """Which of 8 + 4 active channels among 1,500 + 400 are selected from 120 rows."""
    fits = {
        name: SharedComponents(
            1, n_selected="auto", assess=name == "auto", predictor=name == "auto"
        )
        for name in ("auto", "auto, assess=False, predictor=False")
    }
    fits |= {name: fit for name, fit in _sparse_peers().items() if name in peers}
    found = {name: [] for name in fits}
    active = np.r_[np.arange(1500) < 8, np.arange(400) < 4]
    for seed in range(first_seed, first_seed + seeds):
        rng = np.random.default_rng(seed)
        signal = rng.normal(size=(120, 1)) * active * rng.choice([-1, 1], 1900)
        values = zscore(signal + noise * rng.normal(size=signal.shape))
        views = np.hsplit(zscore(distorted(values)) if bent else values, [1500])
        for name, fit in fits.items():
            with warnings.catch_warnings(action="ignore"):
                seconds = timed(fit.fit, views)[1]
            kept = np.vstack(getattr(fit, "best_estimator_", fit).weights_)[:, 0] != 0
            hits = np.sum(kept & active)
            found[name].append([hits, kept.sum(), 2 * hits / (kept.sum() + 12), seconds])
    heading("Method", "Fewest active", "Most kept", "Mean F1", "seconds")
    for name, results in found.items():
        hits, kept, scores, seconds = np.transpose(results)
        row(name, hits.min(), kept.max(), scores.mean(), np.median(seconds))


def _true_loadings(maps):
    """Each view's (channels, 2) correlations with its canonical variates, in the population."""
    roots = [np.linalg.cholesky(own @ own.T) for own in maps]
    first, second = (
        solve_triangular(r, own, lower=True) for r, own in zip(roots, maps, strict=True)
    )
    left, _, right = np.linalg.svd(first @ second.T)
    return np.vstack([roots[0] @ left[:, :2], roots[1] @ right.T[:, :2]])


def coverage(seeds: int = 20, first_seed: int = 200):
    """How many of the true loadings of two components the 95% intervals cover."""
    heading("Rows", "Channels", "Rows a group", "Curves", "Covered", "Median width")
    for n_rows, widths, size, bent in [
        (300, (10, 8), 1, False),
        (300, (10, 8), 1, True),
        (400, (10, 8), 8, False),
        (120, (200, 50), 1, False),
    ]:
        covered, reach = [], []
        for seed in range(first_seed, first_seed + seeds):
            rng = np.random.default_rng(seed)
            maps, groups = mixings(rng, widths, (1.5, 1.5), [1.2, 0.6]), np.arange(n_rows) // size
            own, common = rng.normal(size=(2, n_rows, maps[0].shape[1]))
            views = [(0.6 * own + 0.8 * common[groups]) @ m.T for m in maps]
            views, groups = (
                [*map(distorted, views)] if bent else views,
                groups if size > 1 else None,
            )
            fit = SharedComponents(2, predictor=False).fit(views, groups=groups)
            table, truth = fit.intervals(views, groups), _true_loadings(maps)
            found, low, high = (
                table[f"loading{end}"].to_numpy().reshape(-1, 2) for end in ("", "_low", "_high")
            )
            truth = truth[:, linear_sum_assignment(np.abs(found.T @ truth), maximize=True)[1]]
            truth *= np.sign((truth * found).sum(axis=0))
            covered.append((low <= truth) & (truth <= high))
            reach.append(high - low)
        kind = "distorted" if bent else "straight"
        row(n_rows, widths, size, kind, np.mean(covered), np.median(reach))


def checks(model: str = "spline"):
    """scikit-learn's estimator checks, with a table's even and odd columns as the views."""
    from sklearn.utils.estimator_checks import check_estimator

    fit = SharedComponents(1, model, columns=[slice(0, None, 2), slice(1, None, 2)])
    results = pd.DataFrame(check_estimator(fit, on_fail=None, on_skip=None))
    print(results["status"].value_counts().to_string())
    for _, result in results[results["status"] != "passed"].iterrows():
        row(
            result["check_name"], result["status"], " ".join(str(result["exception"]).split())[:300]
        )


COMMANDS = [variance, mofa, sparse, coverage, checks]
