"""Eighteen real pairs of tables, unfiltered, beside preprocessing by hand.

Six were drawn by lot before the default was designed. No setting was chosen on them.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.io import loadmat
from scipy.sparse import issparse
from scipy.stats import rankdata
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold
from sklearn.preprocessing import StandardScaler

from benchmarks.common import heading, mean_correlation, row
from nmca_lightning import SharedComponents

Views = list[np.ndarray]
K, MOST_ROWS = 3, 450
SET_ASIDE = ["kang", "infant_gut", "liver", "citeseq", "breast_tcga", "Movies"]


class Pair(NamedTuple):
    views: list
    labels: np.ndarray | None = None
    subjects: np.ndarray | None = None


def _gut(folder: Path) -> Pair:
    genera, metabolites, about = (
        pd.read_csv(folder / f"{name}.tsv", sep="\t", index_col="Sample")
        for name in ("genera.counts", "mtb", "metadata")
    )
    about = about.loc[genera.index].map(str)
    views = [genera, metabolites.loc[genera.index]]
    labels = about["Study.Group"].to_numpy() if "Study.Group" in about else None
    return Pair(views, labels, about["Subject"].to_numpy())


def _tables(folder: Path, *names: str, label: int = 0, index_col: int | None = 0) -> Pair:
    *views, labels = (pd.read_csv(folder / f"{name}.csv", index_col=index_col) for name in names)
    return Pair(views, labels.reindex(views[0].index).iloc[:, label].map(str).to_numpy())


def _matlab(name: str, pair: list[int], root: Path) -> Pair:
    file = loadmat(root / "multiview_mat" / f"{name}.mat")
    return Pair(list(file["X"].ravel()[pair]), file["y" if "y" in file else "Y"].ravel())


PAIRS: dict[str, Callable[[Path], Pair]] = {
    **{
        name: lambda root, name=name: _gut(root / "gut" / name)
        for name in ("kang", "kostic", "poyet", "wandro")
    },
    "infant_gut": lambda root: _gut(root / "infant_gut"),
    "liver": lambda root: _tables(root / "liver", "gene", "clinic", "treatment", label=2),
    "cll": lambda root: _tables(root / "cll", "drugs", "mut", "ighv"),
    "citeseq": lambda root: Pair(
        [pd.read_csv(root / "citeseq" / f"{name}.csv", index_col=0).T for name in ("rna", "adt")]
    ),
    "breast_tcga": lambda root: _tables(
        root / "breast_tcga", "train_mrna", "train_mirna", "train_subtype"
    ),
    "nutrimouse": lambda root: _tables(
        root / "nutrimouse", "gene", "lipid", "diet", index_col=None
    ),
    "digits": lambda root: Pair(
        [np.loadtxt(root / "mfeat" / f"mfeat-{name}") for name in ("fou", "kar")],
        np.arange(2000) // 200,
    ),
    **{
        name: partial(_matlab, name, [0, 1])
        for name in ("Movies", "WebKB", "CiteSeer", "Cora", "3-sources")
    },
    "ProteinFold": partial(_matlab, "ProteinFold", [0, 5]),
    "MSRC": partial(_matlab, "MSRC", [2, 4]),
}


def logarithms(train: np.ndarray, every: np.ndarray) -> np.ndarray:
    """Median filling, no channel that is 0 in nine rows of ten, log1p, and unit variance."""
    medians = np.nan_to_num(pd.DataFrame(train).median().to_numpy())
    train, every = (np.where(np.isnan(x), medians, x) for x in (train, every))
    if (common := np.mean(train != 0, axis=0) >= 0.1).sum() >= 10:
        train, every = train[:, common], every[:, common]
    if every.min() >= 0:
        train, every = np.log1p(train), np.log1p(every)
    return StandardScaler().fit(train).transform(every)


def _ridge_cca(views: Views, train: np.ndarray, shares: list[float]) -> list[Views]:
    """All rows' components for each ridge, a share of the ten largest variances' mean."""
    scores, squares = [], []
    for view in views:
        centred = view - view[train].mean(axis=0)
        values, vectors = np.linalg.eigh(centred[train] @ centred[train].T)
        kept = np.argsort(-values)[: min(150, np.sum(values > 1e-9 * values.max()))]
        scores.append(centred @ centred[train].T @ vectors[:, kept] / values[kept] ** 0.5)
        squares.append(values[kept])
    found = []
    for share in shares:
        a, b = (
            z / np.sqrt(s + share * s[:10].mean()) for z, s in zip(scores, squares, strict=True)
        )
        left, _, right = np.linalg.svd(a[train].T @ b[train], full_matrices=False)
        found.append([a @ left[:, :K], b @ right[:K].T])
    return found


def by_hand(views: Views, train: np.ndarray, subjects: np.ndarray) -> Views:
    views = [logarithms(view[train], view) for view in views]
    shares = [0.003, 0.03, 0.1, 0.3, 1, 3, 30]
    totals = np.zeros(len(shares))
    folds = GroupKFold(4, shuffle=True, random_state=1).split(train, groups=subjects[train])
    for fitted, held in folds:
        for place, found in enumerate(_ridge_cca(views, train[fitted], shares)):
            found = np.array(found)[:, train[held]]
            totals[place] += mean_correlation(found) + mean_correlation(rankdata(found, axis=1))
    return _ridge_cca(views, train, [shares[totals.argmax()]])[0]


def ours(model: str, views: Views, train: np.ndarray, subjects: np.ndarray) -> Views:
    groups = subjects[train] if len(set(subjects)) < len(subjects) else None
    fit = SharedComponents(K, model, assess=False, predictor=False, progress=False)
    return fit.fit([view[train] for view in views], groups=groups).transform(views)


def scores(method: Callable[..., Views], pair: Pair, seed: int = 0) -> np.ndarray:
    """Spearman's correlation and the labels' accuracy on test rows, over twice three folds."""
    rows = np.random.default_rng(seed).permutation(pair.views[0].shape[0])[:MOST_ROWS]
    views = [np.asarray(v.toarray() if issparse(v) else v, float)[rows] for v in pair.views]
    subjects, results = rows if pair.subjects is None else pair.subjects[rows], []
    for turn in (seed, seed + 1):
        for train, test in GroupKFold(3, shuffle=True, random_state=turn).split(
            rows, None, subjects
        ):
            found, accuracy = np.array(method(views, train, subjects)), np.nan
            if pair.labels is not None and len(set(labels := pair.labels[rows])) > 1:
                inputs = np.mean(found / found[:, train].std(axis=1, keepdims=True), axis=0)
                classifier = LogisticRegression(max_iter=1000).fit(inputs[train], labels[train])
                accuracy = classifier.score(inputs[test], labels[test])
            results.append([mean_correlation(rankdata(found[:, test], axis=1)), accuracy])
    return np.mean(results, axis=0)


def unseen(
    data: Path,
    names: list[str] | None = None,
    methods: tuple[str, ...] = ("spline", "auto", "hand"),
    seed: int = 0,
) -> None:
    """Spearman's correlation of three components / the labels' accuracy, on test rows. A star marks
    the tables that were set aside. ``methods`` are models, or "hand"."""
    heading("Tables", *methods)
    found = {}
    for name in names or PAIRS:
        pair = PAIRS[name](data)
        found[name] = [
            scores(by_hand if m == "hand" else partial(ours, m), pair, seed) for m in methods
        ]
        row(name + " *" * (name in SET_ASIDE), *("{:.3f} / {:.2f}".format(*s) for s in found[name]))
    for title, kept in (("Mean", found), ("Mean of those set aside", SET_ASIDE)):
        if own := [found[name] for name in kept if name in found]:
            row(title, *("{:.3f} / {:.3f}".format(*s) for s in np.nanmean(own, axis=0)))
