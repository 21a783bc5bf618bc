"""A time series as a window of lagged samples for each row."""

from collections.abc import Sequence

import numpy as np

from nmca_lightning._data.streams import Stream, blocks


def _absent_rows(series: np.ndarray | Stream) -> np.ndarray:
    """(rows,) True where every channel is NaN."""
    return np.concatenate([np.isnan(block).all(axis=1) for _, block in blocks(series)])


class Windows(Stream):
    """(rows, channels, lags), whose cell [t, c, l] is ``series[t - lags[l], c]``. Only the rows
    that are asked for are ever built.

    A window is NaN beyond its row's segment, and beyond a row that lacks the view.

    Args:
        segments: (rows,) codes that change wherever the series is broken.
    """

    def __init__(
        self, series: np.ndarray | Stream, lags: Sequence[int], segments: np.ndarray
    ) -> None:
        self.series, self.lags, self.segments = series, list(lags), segments
        self.shape = (*series.shape, len(lags))
        self.dtype = np.result_type(series.dtype, np.float32)
        breaks = (np.diff(segments) != 0) | np.diff(_absent_rows(series))
        self._bounds = np.concatenate([[0], np.flatnonzero(breaks) + 1, [len(series)]])

    def _limits(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The first row of each row's unbroken stretch, and the row after its last."""
        after = np.searchsorted(self._bounds, rows, side="right")
        return self._bounds[after - 1], self._bounds[after]

    def is_whole(self, rows: np.ndarray) -> np.ndarray:
        """(rows,) True where no lag reaches past a break."""
        start, stop = self._limits(rows)
        return (rows - max(self.lags) >= start) & (rows - min(self.lags) < stop)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        start, stop = (own[:, None] for own in self._limits(rows))
        wanted = rows[:, None] - np.array(self.lags)
        places = wanted.clip(start, stop - 1)
        if isinstance(self.series, Stream):
            needed, repeat = np.unique(places, return_inverse=True)
            values = self.series[needed][repeat.reshape(places.shape)]
        else:
            values = self.series[places]
        values = values.astype(self.dtype, copy=False)
        values[places != wanted] = np.nan
        return values.transpose(0, 2, 1)
