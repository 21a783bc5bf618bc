"""Which channels carry each component."""

from collections.abc import Sequence
from typing import Any

import pandas as pd
import torch

from nmca_lightning.data.rows import Rows, in_float64
from nmca_lightning.data.viewset import component_names
from nmca_lightning.networks.predictor import Predictor
from nmca_lightning.numerics.columns import column_correlations

_MAX_ROWS, _MIN_ROWS, _MAX_VALUES = 10_000, 500, 2**21


def bounded(rows: Rows) -> Rows:
    """As many of ``rows`` as are cheap to hold at once."""
    return rows.sample(min(_MAX_ROWS, max(_MIN_ROWS, _MAX_VALUES // rows.row_values)))


def flat_arrays(views: Sequence[Any]) -> list[Any]:
    return [None if v is None else torch.as_tensor(v).cpu().flatten(1).numpy() for v in views]


def linearized_arrays(model: Predictor, views: Sequence[Any]) -> list[Any]:
    return flat_arrays(model.linearize(views) if model.linearizes else views)


@torch.no_grad()
def loadings(model: Predictor, rows: Rows) -> list[pd.DataFrame]:
    """For each view, the (channels, K) correlations of its channels with the shared components.

    Channels are linearized first, where the model can do that. The index holds their names.
    """
    views = in_float64(bounded(rows).take().views)
    shared = model.shared(views).cpu().numpy()
    columns = component_names(shared.shape[1])
    return [
        pd.DataFrame(column_correlations(view, shared), names, columns)
        for view, names in zip(linearized_arrays(model, views), rows.data.channels, strict=True)
    ]
