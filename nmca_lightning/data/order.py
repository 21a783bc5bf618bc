"""Whether rows are ordered in time, as opposed to shuffled or merely sorted by class."""

import numpy as np
from scipy.fft import irfft, next_fast_len, rfft
from scipy.ndimage import gaussian_filter1d
from scipy.stats import chi2, rankdata
from sklearn.tree import DecisionTreeRegressor

from nmca_lightning.data.rows import Rows
from nmca_lightning.data.splits import codes, means_by

_MAX_ROWS, _MAX_VALUES, _MAX_CHANNELS, _MAX_SIGNALS = 4000, 8_000_000, 128, 16
_FALSE_ALARMS, _LONGEST_LAG, _FEWEST_ROWS = 1e-3, 32, 10
# An autocorrelation this high in both views widens the null by only 2%.
_SLIGHT = 0.15
_DRIFT_WIDTHS, _CLEARLY = (2, 4, 8, 16, 32, 64), 1.002
_CLASS_COUNTS = (2, 3, 4, 6, 8, 10, 13, 16, 20, 26, 32, 48, 64)


def autocorrelations(signals: np.ndarray) -> np.ndarray:
    """(lags, ...) from lag 0, for centred (rows, ...) signals."""
    size = next_fast_len(2 * len(signals), real=True)
    sums = irfft(np.abs(rfft(signals, size, axis=0)) ** 2, size, axis=0)[: len(signals)]
    return sums / np.maximum(sums[0], 1e-300)


def _signals(view: np.ndarray) -> np.ndarray:
    """(rows, signals) the leading principal components of a view's ranks, at unit variance."""
    view = view.reshape(len(view), -1)
    ranks = rankdata(view[:, :: -(-view.shape[1] // _MAX_CHANNELS)], axis=0, nan_policy="omit")
    known = np.maximum(np.isfinite(ranks).sum(axis=0), 1)
    axes, sizes, _ = np.linalg.svd(np.nan_to_num(ranks / (known + 1) - 0.5), full_matrices=False)
    return axes[:, sizes > 1e-6][:, :_MAX_SIGNALS] * np.sqrt(len(view))


def _with_memory(signals: np.ndarray) -> np.ndarray:
    """Those signals that Ljung-Box tests, over few lags or many, find to be autocorrelated."""
    n_rows, n_signals = signals.shape
    lags = np.arange(1, max(2, min(_LONGEST_LAG, n_rows // 8) + 1))[:, None]
    terms = autocorrelations(signals)[1 : len(lags) + 1] ** 2 / (n_rows - lags)
    sums = n_rows * (n_rows + 2) * terms.cumsum(axis=0)
    each = chi2.sf(sums, lags).min(axis=0)
    # Weak memory in every signal shows only when they are taken together.
    together = chi2.sf(sums.sum(axis=1), lags[:, 0] * n_signals).min()
    found = together < _FALSE_ALARMS or (each * n_signals < _FALSE_ALARMS).any()
    return signals[:, found & (each < 0.05)]


def _levels(signals: np.ndarray, count: int) -> np.ndarray:
    """(rows,) codes of the ``count`` runs of rows whose means fit best."""
    places = np.arange(len(signals))[:, None]
    tree = DecisionTreeRegressor(max_leaf_nodes=count, min_samples_leaf=3, random_state=0)
    return codes(tree.fit(places, signals).apply(places))


def _is_forgetful(signals: np.ndarray, runs: np.ndarray) -> bool:
    """Whether hardly any memory is left once each run's mean is taken out."""
    left = autocorrelations(signals - means_by(signals, runs))[1:3]
    # That alone gives neighbours a correlation of -1 / the run's length.
    left[0] += np.mean((runs[1:] == runs[:-1]) / (np.bincount(runs)[runs[1:]] - 1).clip(1))
    return np.square(left).mean(axis=1).max() < _SLIGHT**2 + 2 / len(runs)


def _moves_in_steps(signals: np.ndarray) -> bool:
    """Whether the memory is that of classes: a few levels, and little within them.

    Steps can trace any drift, so they must also help a moving average to predict the odd rows
    from the even ones.
    """
    even, odd = signals[:-1:2], signals[1::2]

    def explained(guess: np.ndarray) -> float:
        between = (guess + np.vstack([guess[1:], guess[-1:]])) / 2
        fits = (between * odd).sum(axis=0).clip(0) ** 2 / (between**2).sum(axis=0).clip(1e-12)
        return float(fits.sum())

    def with_drift(levels: np.ndarray) -> float:
        drifts = (gaussian_filter1d(even - levels, width, axis=0) for width in _DRIFT_WIDTHS)
        return max(explained(levels + drift) for drift in drifts)

    counts = [count for count in _CLASS_COUNTS if count <= max(2, len(even) / 4)]
    steps = {count: means_by(even, _levels(even, count)) for count in counts}
    count = max(counts, key=lambda count: explained(steps[count]))
    best = max(explained(steps[count]), with_drift(steps[count]))
    return best > _CLEARLY * with_drift(0 * even) and _is_forgetful(
        signals, _levels(signals, count)
    )


def _drifts(views: list[np.ndarray], groups: np.ndarray | None = None) -> bool:
    views = [_with_memory(_signals(view)) for view in views]
    # Memory in one view alone cannot make it agree with another.
    if sum(signals.size > 0 for signals in views) < 2:
        return False
    if groups is not None and _is_forgetful(np.hstack(views), groups):
        firsts = np.unique(groups, return_index=True)[1]
        means = [means_by(signals, groups)[firsts] for signals in views if signals.size]
        return len(firsts) >= _FEWEST_ROWS and _drifts(means)
    return not _moves_in_steps(np.hstack(views))


def _is_serial(rows: Rows) -> bool:
    groups = None if rows.data.groups is None else codes(rows.data.groups[rows.index])
    return _drifts([view.double().numpy() for view in rows.take().views], groups)


def looks_serial(rows: Rows) -> bool:
    """Whether neighbouring rows resemble each other in two views or more, as they do in time."""
    limit = max(200, min(_MAX_ROWS, _MAX_VALUES // rows.row_values))
    if rows.count <= limit:
        return _is_serial(rows)
    # A run of rows shows short memory, and rows far apart show slow drift.
    run, spread = rows.index[rows.count // 3 :][:limit], rows.index[:: -(-rows.count // limit)]
    return any(_is_serial(Rows(rows.data, index)) for index in (run, spread))
