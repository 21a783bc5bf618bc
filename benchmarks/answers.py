"""What a study came for: its outcome, its missing values, and a recording without its blinks."""

import io
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.impute import KNNImputer
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import GridSearchCV, GroupKFold, StratifiedGroupKFold
from sklearn.pipeline import make_pipeline

from benchmarks.common import heading, row
from benchmarks.unseen import PAIRS, logarithms
from nmca_lightning import SharedComponents

OUTCOMES = ("liver", "cll", "breast_tcga", "kostic", "wandro")
IMPUTED = ("kang", "kostic", "poyet", "wandro", "infant_gut")


class SparsePLS(TransformerMixin, BaseEstimator):
    """Supervised components of each view's ``kept`` strongest channels, as DIABLO's are."""

    def __init__(self, split: int = 1, kept: int = 20, count: int = 3):
        self.split, self.kept, self.count = split, kept, count

    def fit(self, table, labels):
        targets, self.maps_ = pd.get_dummies(labels).to_numpy(float), []
        for view in np.hsplit(table, [self.split]):
            rest, axes, loadings = view - view.mean(axis=0), [], []
            for _ in range(self.count):
                axis = np.linalg.svd(rest.T @ targets, full_matrices=False).U[:, 0]
                limit = np.sort(np.abs(np.r_[0, axis]))[-min(self.kept, len(axis)) - 1]
                axes.append(np.sign(axis) * (np.abs(axis) - limit).clip(0))
                scores = rest @ axes[-1]
                loadings.append(rest.T @ scores / (scores @ scores))
                rest = rest - np.outer(scores, loadings[-1])
            self.maps_.append(np.transpose(axes) @ np.linalg.pinv(loadings @ np.transpose(axes)))
        return self

    def transform(self, table):
        return np.hstack(list(map(np.matmul, np.hsplit(table, [self.split]), self.maps_)))


def mofa(views):
    """mofapy2's factors of all rows, and its reconstruction of each view. NaN is missing."""
    from mofapy2.run.entry_point import entry_point

    with redirect_stdout(io.StringIO()):
        peer = entry_point()
        peer.set_data_options(scale_views=False)
        peer.set_data_matrix([[view.copy()] for view in views])
        peer.set_model_options(factors=15)
        peer.set_train_options(seed=0, quiet=True)
        peer.build()
        peer.run()
    found = peer.model.getExpectations()
    factors = found["Z"]["E"]
    return factors, [
        factors @ w["E"].T + np.nanmean(v, 0) for w, v in zip(found["W"], views, strict=True)
    ]


def _study(root, name):
    pair = PAIRS[name](root)
    views = [np.asarray(view, float) for view in pair.views]
    subjects = np.arange(len(views[0])) if pair.subjects is None else pair.subjects
    return views, pair.labels, subjects


def _fit(views, train, subjects, **given):
    groups = subjects[train] if len(set(subjects)) < len(subjects) else None
    return SharedComponents(3, assess=False, progress=False).fit(
        [view[train] for view in views], groups=groups, **given
    )


def _classify(views, labels, subjects, train, test, peers):
    shuffled = np.random.default_rng(0).permutation(labels[train])
    for outcome in (labels[train], shuffled):
        fit = _fit(views, train, subjects, outcome=outcome)
        yield fit.predict_outcome([view[test] for view in views])
    if not peers:
        return
    logs = [logarithms(view[train], view) for view in views]
    table = np.hstack(logs)
    inner = [*StratifiedGroupKFold(4).split(train, labels[train], subjects[train])]
    tuning = {"cv": inner, "scoring": "balanced_accuracy"}
    logistic = LogisticRegression(class_weight="balanced", max_iter=300)
    search = GridSearchCV(logistic, {"C": np.logspace(-3, 2, 6)}, **tuning)
    yield search.fit(table[train], labels[train]).predict(table[test])
    factors = mofa(logs)[0]
    yield search.fit(factors[train], labels[train]).predict(factors[test])
    priors = np.full(len(set(labels[train])), 1 / len(set(labels[train])))
    pls = make_pipeline(SparsePLS(logs[0].shape[1]), LinearDiscriminantAnalysis(priors=priors))
    grid = {"sparsepls__kept": [5, 20, 100], "sparsepls__count": [1, 2, 4]}
    yield GridSearchCV(pls, grid, **tuning).fit(table[train], labels[train]).predict(table[test])


def outcome(root: Path, names: tuple[str, ...] = OUTCOMES, seed: int = 100, peers: bool = True):
    """Balanced accuracy over five folds of whole subjects. mofapy2 sees the test rows' channels."""
    heading("Study", "Here", "Shuffled", "Logistic regression", "mofapy2", "Sparse PLS")
    found = []
    for name in names:
        views, labels, subjects = _study(root, name)
        known = pd.notna(labels) & (labels != "nan")
        views, labels, subjects = [view[known] for view in views], labels[known], subjects[known]
        folds = StratifiedGroupKFold(5, shuffle=True, random_state=seed)
        predicted = np.empty((5 if peers else 2, len(labels)), object)
        for train, test in folds.split(labels, labels, subjects):
            predicted[:, test] = [*_classify(views, labels, subjects, train, test, peers)]
        found.append([balanced_accuracy_score(labels, each) for each in predicted])
        row(name, *found[-1])
    row("Mean", *np.mean(found, axis=0))


def _r2(predicted, truth, means):
    """Over all hidden cells, each channel in units of its deviation."""
    return 1 - np.nanmean(np.square(predicted - truth)) / np.nanmean(np.square(truth - means))


def imputation(root: Path, names: tuple[str, ...] = IMPUTED, seed: int = 100, peers: bool = True):
    """R² of log metabolites in a fifth of the subjects, who lack that view or 30% of its cells."""
    heading("Study", "Hidden", "Here", "Ridge", "Neighbours", "mofapy2")
    found = {1: [], 0.3: []}
    for name in names:
        (genera, amounts), _, subjects = _study(root, name)
        folds = GroupKFold(5, shuffle=True, random_state=seed)
        train, test = next(folds.split(genera, None, subjects))
        logs = np.log1p(amounts.clip(0))
        means, scales = np.nanmean(logs[train], axis=0), np.nanstd(logs[train], axis=0)
        scales = np.where(scales > 0, scales, np.nan)
        x, y = logarithms(genera[train], genera), (logs - means) / scales
        fit = _fit([genera, amounts], train, subjects)
        for share, results in found.items():
            hidden = np.zeros(y.shape, bool)
            hidden[test] = np.random.default_rng(seed).random(y[test].shape) < share
            filled = fit.impute([genera, np.where(hidden, np.nan, amounts)])[1]
            guesses, seen = (
                [(np.log1p(filled.clip(0)) - means) / scales],
                np.where(hidden, np.nan, y),
            )
            if peers:
                ridge = RidgeCV(np.logspace(0, 5, 11)).fit(x[train], np.nan_to_num(y[train]))
                near = KNNImputer(n_neighbors=10, keep_empty_features=True)
                guesses += [ridge.predict(x), near.fit_transform(np.c_[x, seen])[:, x.shape[1] :]]
                guesses.append(mofa([x, np.where(np.isnan(scales), 0, seen)])[1][1])
            results.append([_r2(guess[hidden], y[hidden], 0) for guess in guesses])
            row(name, f"{share:.0%}", *results[-1])
    for share, results in found.items():
        row("Mean", f"{share:.0%}", *np.mean(results, axis=0))


def blinks(root: Path, above: tuple[float, ...] = (3,)):
    """Each half of the recording is cleaned by a fit to the other half. All figures are in µV."""
    import mne
    from scipy.signal import find_peaks

    from nmca_lightning.datamodules import MNEViews

    mne.set_log_level("error")
    raw = mne.io.read_raw(next((root / "eeg_blinks").glob("*.set")), preload=True)
    raw.set_channel_types({"EOG1": "eog", "EOG2": "eog"}).filter(1, 40, picks="all")
    halves = [raw.copy().crop(0, 119), raw.copy().crop(119)]
    heading("Half", "Method", "Left of a blink", "Change between blinks", "Evoked at Fz")
    for number, (test, train) in enumerate([halves, halves[::-1]], 1):
        front = test.get_data("FPz")[0] * 1e6
        peaks = find_peaks(front, height=100, distance=64)[0]
        peaks = peaks[(peaks > 64) & (peaks < len(front) - 64)]
        is_calm = np.abs(np.arange(len(front))[:, None] - peaks).min(axis=1) > 64
        events, codes = mne.events_from_annotations(test)
        ica = mne.preprocessing.ICA(random_state=0).fit(train, picks="all")
        blink = int(np.abs(ica.score_sources(train, "FPz", l_freq=1, h_freq=10)).argmax())
        cleaned = {"Untouched": test, "MNE's ICA": ica.apply(test.copy(), exclude=[blink])}
        known, new = (MNEViews(half, ["eeg", "eog"]) for half in (train, test))
        for model in ("cca", "spline"):
            fit = SharedComponents(2, model, 0, isa=True, assess=False, progress=False).fit(known)
            shared = fit.shared(known)
            blink = int(np.power(shared / shared.std(axis=0), 4).mean(axis=0).argmax())
            for limit in (0, *above):
                views = fit.remove(new, [blink], above=limit)
                cleaned[f"{model}, above={limit}"] = new.with_views(views)
        for method, result in cleaned.items():
            around = result.get_data("FPz")[0][peaks[:, None] + np.arange(-32, 32)]
            change = (result.get_data("eeg") - test.get_data("eeg"))[:, is_calm]
            evoked = mne.Epochs(result, events, codes["square"], -0.2, 0.6).average("Fz").data
            sizes = np.abs(around.mean(axis=0)).max(), change.std(), np.ptp(evoked)
            row(number, method, *(1e6 * size for size in sizes))


COMMANDS = [outcome, imputation, blinks]
