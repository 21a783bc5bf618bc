"""The parts of a predictor that serve views whose rows are windows of time."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nmca_lightning._data.rows import Views, as_tensor
from nmca_lightning._data.windows import Windows

_BLOCK_ROWS = 1024


def is_series(view: Any, lags: list[int] | None) -> bool:
    """Whether a view that has lags is given as (rows, channels), and not yet as its windows."""
    return bool(lags) and getattr(view, "ndim", 0) == 2


def over_windows(
    function: Callable[[Any], Tensor], views: Views, lags: Sequence[list[int] | None]
) -> Tensor:
    """What ``function`` makes of each block of one unbroken stretch of rows, joined along the
    second axis. Views that have lags reach it as windows."""
    if not any(map(is_series, views, lags)):
        return function(views)
    n_rows = next(len(view) for view in views if view is not None)
    series = {
        index: Windows(view.double().numpy(force=True), own, np.zeros(n_rows))
        for index, (view, own) in enumerate(zip(views, lags, strict=True))
        if own and is_series(view, own)
    }
    found = []
    for rows in np.array_split(np.arange(n_rows), -(-n_rows // _BLOCK_ROWS)):
        span = slice(rows[0], rows[-1] + 1)
        block = [None if view is None else view[span] for view in views]
        for index, own in series.items():
            block[index] = as_tensor(own[rows]).to(views[index].device)
        found.append(function(Views(block, None if views.context is None else views.context[span])))
    return torch.cat(found, dim=1)
