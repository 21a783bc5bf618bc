"""Whether rows are ordered in time, as opposed to shuffled or merely sorted by class."""

import numpy as np
from scipy.fft import irfft, next_fast_len, rfft
from scipy.ndimage import gaussian_filter1d
from scipy.stats import chi2, rankdata
from sklearn.tree import DecisionTreeRegressor

from nmca_lightning.rows import Rows
from nmca_lightning.splits import codes

_MAX_ROWS, _MAX_VALUES, _MAX_CHANNELS, _MAX_SIGNALS = 4000, 8_000_000, 128, 16
_FALSE_ALARMS = 1e-3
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


def _remembers(signals: np.ndarray) -> bool:
    """Ljung-Box tests over few and many lags, of all signals together and of each."""
    n_rows, n_signals = signals.shape
    lags = np.arange(1, max(2, n_rows // 8))
    terms = (
        autocorrelations(signals)[lags] ** 2 * (n_rows * (n_rows + 2) / (n_rows - lags))[:, None]
    )
    sums = terms.cumsum(axis=0)
    return n_signals > 0 and any(
        min(
            chi2.sf(sums[lag - 1].sum(), lag * n_signals),
            chi2.sf(sums[lag - 1].max(), lag) * n_signals,
        )
        < _FALSE_ALARMS
        for lag in {1, min(4, lags[-1]), min(32, lags[-1])}
    )


def _moves_in_steps(signals: np.ndarray, groups: np.ndarray | None) -> bool:
    """Whether a few constant levels predict the odd rows from the even ones better than any
    moving average does. Classes and groups give such steps; time gives drift."""
    even, odd = signals[:-1:2], signals[1::2]
    places = np.arange(len(even))[:, None]
    counts = [count for count in _CLASS_COUNTS if count <= len(even) / 4]
    steps = [
        DecisionTreeRegressor(max_leaf_nodes=count, min_samples_leaf=3, random_state=0)
        .fit(places, even)
        .predict(places)
        .reshape(even.shape)
        for count in counts
    ]
    if groups is not None:
        units = codes(groups)
        sums = np.zeros((units.max() + 1, even.shape[1]))
        np.add.at(sums, units[:-1:2], even)
        sizes = np.bincount(units[:-1:2], minlength=len(sums)).clip(1)
        steps.append((sums / sizes[:, None])[units[1::2]])
    between = (even + np.vstack([even[1:], even[-1:]])) / 2
    drifts = [gaussian_filter1d(between, 2.0**power, axis=0) for power in range(-2, 7)]

    def explained(guess: np.ndarray) -> float:
        # Each signal's own slope, so that those without memory count for neither side.
        return float(((guess * odd).sum(axis=0) ** 2 / (guess**2).sum(axis=0).clip(1e-12)).sum())

    return max(map(explained, steps), default=0) > max(map(explained, drifts))


def _is_serial(rows: Rows) -> bool:
    views = [_signals(view.double().numpy()) for view in rows.take().views]
    # Memory in one view alone cannot make it agree with another.
    ordered = [signals for signals in views if _remembers(signals)]
    groups = None if rows.data.groups is None else rows.data.groups[rows.index]
    return len(ordered) > 1 and not _moves_in_steps(np.hstack(ordered), groups)


def looks_serial(rows: Rows) -> bool:
    """Whether neighbouring rows resemble each other in two views or more, as they do in time."""
    limit = max(200, min(_MAX_ROWS, _MAX_VALUES // rows.row_values))
    if rows.count <= limit:
        return _is_serial(rows)
    # A run of rows shows short memory, and rows far apart show slow drift.
    run, spread = rows.index[rows.count // 3 :][:limit], rows.index[:: -(-rows.count // limit)]
    return any(_is_serial(Rows(rows.data, index)) for index in (run, spread))
