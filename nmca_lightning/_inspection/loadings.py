"""Which channels carry each component."""

from collections.abc import Sequence
from typing import Any

import pandas as pd
import torch

from nmca_lightning._data.rows import Rows, in_float64
from nmca_lightning._data.viewset import component_names
from nmca_lightning._numerics.columns import column_correlations
from nmca_lightning._predictor.predictor import Predictor

_MAX_ROWS, _MIN_ROWS = 10_000, 500


def bounded(rows: Rows, n_values: int = 2**21) -> Rows:
    """As many of ``rows`` as are cheap to hold at once."""
    return rows.sample(min(_MAX_ROWS, max(_MIN_ROWS, n_values // rows.row_values)))


def flat_arrays(views: Sequence[Any]) -> list[Any]:
    return [None if v is None else torch.as_tensor(v).cpu().flatten(1).numpy() for v in views]


def linearized_arrays(model: Predictor, views: Sequence[Any]) -> list[Any]:
    return flat_arrays(model.linearize(views) if model.linearizes else views)


@torch.no_grad()
def loadings(model: Predictor, rows: Rows) -> list[pd.DataFrame]:
    """For each view, the (channels, K) correlations of its channels with its own components.

    Channels are linearized first, where the model can do that. The index holds their names.
    """
    views = in_float64(bounded(rows).take().views)
    components = flat_arrays(model(views))
    found = map(column_correlations, linearized_arrays(model, views), components)
    return [
        pd.DataFrame(own, names, component_names(own.shape[1]))
        for own, names in zip(found, rows.data.columns, strict=True)
    ]
