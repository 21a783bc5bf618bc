"""What users do with real tables in place of the default model.

Each method takes the training views, the test views and K, and gives each view's components for
both parts.
"""

import contextlib
import io
from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.stats import norm
from sklearn.preprocessing import StandardScaler

from benchmarks.common import mean_correlation
from nmca_lightning import SharedComponents

Views = list[np.ndarray]
Method = Callable[[Views, Views, int], tuple[Views, Views]]


def ours(train: Views, test: Views, k: int, **options: object) -> tuple[Views, Views]:
    fit = SharedComponents(k, progress=False, predictor=False, **options).fit(train)
    return fit.transform(train), fit.transform(test)


def _log1p(train: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.where(train.min(axis=0) >= 0, np.log1p(values.clip(0)), values)


def _ranks(train: np.ndarray, values: np.ndarray) -> np.ndarray:
    pairs = zip(np.sort(train, axis=0).T, values.T, strict=True)
    ranks = [known.searchsorted(x) + known.searchsorted(x, "right") for known, x in pairs]
    return (np.column_stack(ranks) + 1) / (2 * len(train) + 2)


def _normal_scores(train: np.ndarray, values: np.ndarray) -> np.ndarray:
    return norm.ppf(_ranks(train, values))


def _after(transform: Callable, method: Method, train: Views, test: Views, k: int):
    scalers = [StandardScaler().fit(transform(view, view)) for view in train]
    train, test = (
        [s.transform(transform(v, x)) for s, v, x in zip(scalers, train, part, strict=True)]
        for part in (train, test)
    )
    return method(train, test, k)


def _zoo(train: Views, test: Views, k: int) -> tuple[Views, Views]:
    """Its MCCA, with the shrinkage that does best on a quarter of the training rows."""
    from cca_zoo.linear import MCCA

    held = np.arange(len(train[0])) % 4 == 0

    def score(shrinkage: float) -> float:
        fit = MCCA(k, shrinkage=shrinkage).fit([view[~held] for view in train])
        return mean_correlation(fit.transform([view[held] for view in train]))

    fit = MCCA(k, shrinkage=max((0.01, 0.1, 0.5, 0.9, 0.99), key=score)).fit(train)
    return fit.transform(train), fit.transform(test)


def _mofa(train: Views, test: Views, k: int) -> tuple[Views, Views]:
    """A view's components are the factors' posterior means, given that view alone."""
    from mofapy2.run.entry_point import entry_point

    with contextlib.redirect_stdout(io.StringIO()):
        mofa = entry_point()
        mofa.set_data_matrix([[view] for view in train], likelihoods=["gaussian"] * len(train))
        mofa.set_model_options(factors=k)
        mofa.set_train_options(seed=1, quiet=True)
        mofa.build()
        mofa.run()
    maps = []
    for weights, noise in zip(
        *[mofa.model.nodes[n].getExpectation() for n in ("W", "Tau")], strict=True
    ):
        weighted = weights * noise[0][:, None]
        maps.append(weighted @ np.linalg.inv(weights.T @ weighted + np.eye(k)))
    return list(map(np.matmul, train, maps)), list(map(np.matmul, test, maps))


_ridge_cca = partial(ours, model="cca", assess=False)
BY_HAND: dict[str, Method] = {
    "raw": _ridge_cca,
    "log1p": partial(_after, _log1p, _ridge_cca),
    "ranks": partial(_after, _ranks, _ridge_cca),
    "normal scores": partial(_after, _normal_scores, _ridge_cca),
}
PEERS: dict[str, Method] = {
    "cca-zoo": partial(_after, _log1p, _zoo),
    "mofapy2": partial(_after, _log1p, _mofa),
}
