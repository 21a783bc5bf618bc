"""The weights of views that have lags, or trials as rows, by channel and time."""

from collections.abc import Sequence

import pandas as pd

from nmca_lightning._predictor.predictor import Predictor


def response_functions(
    model: Predictor, weights: Sequence[pd.DataFrame]
) -> list[pd.DataFrame | None]:
    """Each view's (cells, K) ``weights`` indexed by channel and lag; None for a plain table.

    A lag is in seconds if the data had a sampling rate, and otherwise in rows. For trials as rows
    the second level is the ``time`` within the trial.
    """
    record = model.record
    found: list[pd.DataFrame | None] = []
    for index, (table, shape) in enumerate(zip(weights, model.shapes, strict=True)):
        if len(shape) != 2:
            found.append(None)
            continue
        lags = record.lags[index] if record.lags else None
        times = pd.Index(lags, name="lag") if lags else pd.RangeIndex(shape[1], name="time")
        channels = pd.Index(record.channels[index] or range(shape[0] or 0), name="channel")
        times = times / record.rate if lags and record.rate else times
        found.append(table.set_axis(pd.MultiIndex.from_product([channels, times])))
    return found
