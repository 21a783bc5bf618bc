"""What the order of the rows shows: nothing, steps or a trend, or time."""

import numpy as np
from scipy.fft import dct, irfft, next_fast_len, rfft
from scipy.stats import chi2, norm
from sklearn.tree import DecisionTreeRegressor

from nmca_lightning._numerics.budgets import FEW_ROWS
from nmca_lightning._numerics.groups import within_groups

# How often independent rows may be taken for ordered ones, in one view.
_FALSE_ALARMS = 1e-3
_LONGEST_LAG, _MOST_STEPS = 32, 100
# An autocorrelation this high in both views widens the null by only 2%.
_SLIGHT = 0.15
# Taking sorted rows for time can hide a finding, so drift must have this much more log likelihood.
_CLEARLY = 5


def autocorrelations(signals: np.ndarray) -> np.ndarray:
    """(lags, ...) from lag 0, for centred (rows, ...) signals."""
    size = next_fast_len(2 * len(signals), real=True)
    sums = irfft(np.abs(rfft(signals, size, axis=0)) ** 2, size, axis=0)[: len(signals)]
    return sums / np.maximum(sums[0], 1e-300)


def _autocorrelated(signals: np.ndarray) -> np.ndarray:
    """Those signals that Ljung-Box tests, over few lags or many, find to be autocorrelated."""
    n_rows, n_signals = signals.shape
    lags = np.arange(1, min(_LONGEST_LAG, n_rows // 8) + 1)[:, None]
    if not lags.size or not n_signals:
        return signals[:, :0]
    signals = signals - signals.mean(axis=0)
    terms = autocorrelations(signals)[1 : len(lags) + 1] ** 2 / (n_rows - lags)
    sums = n_rows * (n_rows + 2) * terms.cumsum(axis=0)
    each = chi2.sf(sums, lags).min(axis=0)
    # Weak autocorrelation in every signal shows only when they are taken together.
    together = chi2.sf(sums.sum(axis=1), lags[:, 0] * n_signals).min()
    found = min(together, each.min() * n_signals) < _FALSE_ALARMS
    return signals[:, found & (each < 0.05)]


# The three accounts of centred (rows, signals) each have a cost: minus its log likelihood.
def _cost(signals: np.ndarray, explained: np.ndarray, n_terms: int) -> float:
    """Of white noise about random effects, which explain these (signals,) sums of squares."""
    totals, n_rest = np.square(signals).sum(axis=0), len(signals) - n_terms
    noise = np.maximum(totals - explained, 1e-12 * totals) / n_rest
    return (
        float((n_rest * np.log(noise) + n_terms * np.log(noise.clip(explained / n_terms))).sum())
        / 2
    )


def _steps(signals: np.ndarray) -> tuple[float, np.ndarray]:
    """The cost of the best steps that all signals take together, and the rows where they do."""
    n_rows = len(signals)
    grower = DecisionTreeRegressor(max_leaf_nodes=min(_MOST_STEPS, n_rows // 3), min_samples_leaf=2)
    tree = grower.fit(np.arange(n_rows)[:, None], signals).tree_
    # The tree grows best first, so its splits in the order of their children are nested fits.
    nodes = np.argsort(tree.children_left)[tree.n_leaves :]
    left, right, sizes = tree.children_left[nodes], tree.children_right[nodes], tree.n_node_samples
    jumps = np.square(tree.value[left] - tree.value[right])[..., 0]
    explained = (jumps * (sizes[left] * sizes[right] / sizes[nodes])[:, None]).cumsum(axis=0)
    # Each step also pays for the choice of its row.
    costs = [
        _cost(signals, e, n) + n * np.log(np.e * n_rows / n) for n, e in enumerate(explained, 1)
    ]
    return min(costs), np.sort(np.ceil(tree.threshold[nodes[: np.argmin(costs) + 1]])).astype(int)


def _trend(signals: np.ndarray) -> tuple[float, np.ndarray]:
    """The cost of one smooth trend, such as sorting leaves, and the residuals about it."""
    places = (np.arange(len(signals)) + 0.5) / len(signals)
    shapes = np.c_[np.vander(places, 4)[:, :-1], norm.ppf(places)]
    basis = np.linalg.qr(shapes - shapes.mean(axis=0)).Q
    sizes = basis.T @ signals
    return _cost(signals, np.square(sizes).sum(axis=0), basis.shape[1]), signals - basis @ sizes


def _drift(signals: np.ndarray) -> float:
    """The cost of an autoregression in white noise for each signal, by Whittle's likelihood."""
    power, n_rows = np.square(dct(signals, axis=0, norm="ortho"))[1:], len(signals)
    memory = 1 - np.geomspace(1 / n_rows, 1, 12)[:, None, None]
    cosines = np.cos(np.pi * np.arange(1, n_rows) / n_rows)
    slow = (1 - memory**2) / (1 + memory**2 - 2 * memory * cosines)
    spectra = (slow + np.geomspace(1e-3, 100, 12)[:, None]).reshape(-1, n_rows - 1)
    costs = n_rows * np.log(1 / spectra @ power / n_rows) + np.log(spectra).sum(axis=1)[:, None]
    # Each signal pays for the choice of its spectrum.
    return float((costs.min(axis=0) / 2 + np.log(len(spectra)) / 2).sum())


def _order_of(views: list[np.ndarray]) -> str:
    found = [_autocorrelated(view) for view in views]
    # Autocorrelation in one view alone cannot make it agree with another.
    if sum(signals.size > 0 for signals in found) < 2:
        return "independent"
    signals = np.hstack(found)
    (cost, rest), (step_cost, starts) = _trend(signals), _steps(signals)
    if step_cost < cost:
        cost, rest = step_cost, within_groups(signals, np.digitize(range(len(signals)), starts))
    is_white = autocorrelations(rest)[1].mean() < _SLIGHT
    return "sorted" if is_white and cost < _drift(signals) + _CLEARLY else "time"


def find_order(views: list[np.ndarray]) -> str:
    """``Design.order``, from each view's (rows, signals)."""
    n_rows, size = len(views[0]), 2 * FEW_ROWS
    # Of many rows, one stretch shows short dependence, and rows far apart show slow drift.
    parts = [slice(None, None, -(-n_rows // size))]
    parts += [slice(start := (n_rows - size) // 2, start + size)] * (n_rows > size)
    found = [_order_of([view[part] for view in views]) for part in parts]
    return max(found, key=["independent", "sorted", "time"].index)


def course_of(signal: np.ndarray) -> np.ndarray | None:
    """The positions at which a (rows,) signal steps: none if it follows a smooth trend, and None
    if it does not follow the order of its rows."""
    if not (signals := _autocorrelated(signal[:, None])).size:
        return None
    cost, starts = _steps(signals)
    return starts if cost < _trend(signals)[0] else starts[:0]
