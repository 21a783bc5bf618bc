"""What the order of the rows shows: nothing, runs with offsets of their own, or time."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.fft import irfft, next_fast_len, rfft
from scipy.ndimage import gaussian_filter1d
from scipy.stats import chi2, rankdata
from sklearn.tree import DecisionTreeRegressor

from nmca_lightning._data.rows import Rows
from nmca_lightning._data.splits import codes, means_by

# With this many, groups are the independent units, whatever goes on within them.
MANY_GROUPS = 20
_MAX_ROWS, _MAX_VALUES, _MAX_CHANNELS, _MAX_SIGNALS = 4000, 8_000_000, 128, 16
# The ends of runs are looked for among all rows, if there are no more than this.
_MAX_ROWS_IN_RUNS = 200_000
_FALSE_ALARMS, _LONGEST_LAG, _FEWEST_ROWS = 1e-3, 32, 10
# An autocorrelation this high in both views widens the null by only 2%.
_SLIGHT = 0.15
_DRIFT_WIDTHS, _CLEARLY = (2, 4, 8, 16, 32, 64), 1.002
_RUN_COUNTS = (2, 3, 4, 6, 8, 10, 13, 16, 20, 26, 32, 48, 64)
Explain = Callable[[Rows], np.ndarray]


@dataclass(frozen=True)
class Order:
    """What the order of the rows shows.

    Attributes:
        serial: Neighbouring rows depend on each other, as they do in time.
        runs: (rows,) codes of the stretches that differ only in their means, if there are such.
    """

    serial: bool = False
    runs: np.ndarray | None = None


def autocorrelations(signals: np.ndarray) -> np.ndarray:
    """(lags, ...) from lag 0, for centred (rows, ...) signals."""
    size = next_fast_len(2 * len(signals), real=True)
    sums = irfft(np.abs(rfft(signals, size, axis=0)) ** 2, size, axis=0)[: len(signals)]
    return sums / np.maximum(sums[0], 1e-300)


def rank_signals(rows: Rows, most: int = _MAX_SIGNALS) -> list[np.ndarray]:
    """Each view's (rows, signals) leading principal components of ranks, at unit variance."""
    found = []
    for index in range(len(rows.data.views)):
        step = -(-np.prod(rows.data.views[index].shape[1:]) // _MAX_CHANNELS)
        values = rows.collect(lambda views: views[index].flatten(1)[:, ::step]).numpy()  # noqa: B023
        ranks = rankdata(
            values, axis=0, nan_policy="omit" if np.isnan(values).any() else "propagate"
        )
        ranks = np.nan_to_num(ranks / (np.isfinite(ranks).sum(axis=0) + 1) - 0.5)
        axes, sizes, _ = np.linalg.svd(ranks, full_matrices=False)
        found.append(axes[:, sizes > 1e-6][:, :most] * np.sqrt(rows.count))
    return found


def _autocorrelated(signals: np.ndarray) -> np.ndarray:
    """Those signals that Ljung-Box tests, over few lags or many, find to be autocorrelated."""
    n_rows, n_signals = signals.shape
    lags = np.arange(1, max(2, min(_LONGEST_LAG, n_rows // 8) + 1))[:, None]
    terms = autocorrelations(signals)[1 : len(lags) + 1] ** 2 / (n_rows - lags)
    sums = n_rows * (n_rows + 2) * terms.cumsum(axis=0)
    each = chi2.sf(sums, lags).min(axis=0)
    # Weak autocorrelation in every signal shows only when they are taken together.
    together = chi2.sf(sums.sum(axis=1), lags[:, 0] * n_signals).min()
    found = together < _FALSE_ALARMS or (each * n_signals < _FALSE_ALARMS).any()
    return signals[:, found & (each < 0.05)]


def _runs(signals: np.ndarray, count: int) -> np.ndarray:
    """(rows,) codes of the ``count`` runs of rows whose means fit best."""
    places = np.arange(len(signals))[:, None]
    tree = DecisionTreeRegressor(max_leaf_nodes=count, min_samples_leaf=3, random_state=0)
    return codes(tree.fit(places, signals).apply(places))


def _is_white_within(signals: np.ndarray, runs: np.ndarray) -> bool:
    """Whether hardly any autocorrelation is left once each run's mean is taken out."""
    left = autocorrelations(signals - means_by(signals, runs))[1:3]
    # That alone gives neighbours a correlation of -1 / the run's length.
    left[0] += np.mean((runs[1:] == runs[:-1]) / (np.bincount(runs)[runs[1:]] - 1).clip(1))
    return np.square(left).mean(axis=1).max() < _SLIGHT**2 + 2 / len(runs)


def _count_runs(signals: np.ndarray) -> int:
    """How many runs explain the autocorrelation; 0 if drift explains it as well.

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

    counts = [count for count in _RUN_COUNTS if count <= max(2, len(even) / 4)]
    steps = {count: means_by(even, _runs(even, count)) for count in counts}
    count = max(counts, key=lambda count: explained(steps[count]))
    best = max(explained(steps[count]), with_drift(steps[count]))
    are_steps = best > _CLEARLY * with_drift(0 * even)
    return count * (are_steps and _is_white_within(signals, _runs(signals, count)))


def _dependent(views: list[np.ndarray]) -> np.ndarray | None:
    """The autocorrelated signals. In one view alone they cannot make it agree with another."""
    if len(views[0]) < _FEWEST_ROWS:
        return None
    found = [_autocorrelated(view) for view in views if view.size]
    return np.hstack(found) if sum(signals.size > 0 for signals in found) > 1 else None


def _signals(rows: Rows, classes: np.ndarray | None, explain: Explain | None) -> list[np.ndarray]:
    """The rank signals, less what (all rows,) ``classes`` and covariates explain."""

    def centred(x: np.ndarray) -> np.ndarray:
        return x if classes is None else x - means_by(x, codes(classes[rows.index]))

    def residuals(x: np.ndarray) -> np.ndarray:
        x = centred(x)
        return x if inputs is None else x - inputs @ np.linalg.lstsq(inputs, x)[0]

    inputs, rng = None if explain is None else centred(explain(rows)), np.random.default_rng(0)
    found = []
    for own in map(residuals, rank_signals(rows)):
        # Neighbours in one class have negatively correlated residuals. Noise in place of what was
        # removed makes independent rows white again.
        noise = rng.normal(size=own.shape) * own.std(axis=0)
        found.append(own + (noise - residuals(noise)))
    return found


def _groups_drift(rows: Rows, groups: np.ndarray) -> bool:
    """Whether groups that follow each other are alike, as blocks of one recording are."""
    if (np.diff(groups) < 0).any():
        return False
    firsts = np.unique(groups, return_index=True)[1]
    return _dependent([means_by(x, groups)[firsts] for x in rank_signals(rows)]) is not None


def find_order(
    rows: Rows, classes: np.ndarray | None = None, explain: Explain | None = None
) -> Order:
    """Looks beyond what the rows' groups explain, or else the (all rows,) ``classes``.

    Args:
        explain: Gives the terms of rows' covariates. Those are removed by a fit, so rows that are
            sorted by site or age are not dependent on that account.
    """
    if rows.data.lags and (rows.groups is None or codes(rows.groups).max() + 1 < MANY_GROUPS):
        return Order(serial=True)
    limit = max(200, min(_MAX_ROWS, _MAX_VALUES // rows.row_values))
    samples = [rows]
    if rows.count > limit:
        # A stretch of rows shows short dependence, and rows far apart show slow drift.
        parts = rows.index[rows.count // 3 :][:limit], rows.index[:: -(-rows.count // limit)]
        samples = [Rows(rows.data, index) for index in parts]
    if rows.data.groups is not None:
        for sample in samples:
            groups = codes(rows.data.groups[sample.index])
            if _groups_drift(sample, groups):
                return Order(serial=True)
        is_few = len(np.unique(codes(rows.data.groups[rows.index]))) < MANY_GROUPS
        within = (_dependent(_signals(sample, rows.data.groups, explain)) for sample in samples)
        return Order(serial=is_few and any(signals is not None for signals in within))
    count = 0
    for sample in samples:
        if (signals := _dependent(_signals(sample, classes, explain))) is not None:
            count = _count_runs(signals)
            if not count or rows.count > _MAX_ROWS_IN_RUNS:
                return Order(serial=True)
    return Order(runs=_runs(np.hstack(_signals(rows, classes, explain)), count) if count else None)
