"""Which channels carry each component."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch

from nmca_lightning._data.rows import Rows, in_float64
from nmca_lightning._data.viewset import component_names
from nmca_lightning._numerics.columns import column_correlations
from nmca_lightning._numerics.linalg import leading_axes
from nmca_lightning._predictor.predictor import Predictor


def flat_arrays(views: Sequence[Any]) -> list[Any]:
    return [None if v is None else torch.as_tensor(v).cpu().flatten(1).numpy() for v in views]


def principal_axes(values: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """``leading_axes`` of an array."""
    squares, axes = leading_axes(torch.from_numpy(np.ascontiguousarray(values)), count)
    return squares.numpy(), axes.numpy()


def linearized_arrays(model: Predictor, views: Sequence[Any]) -> list[Any]:
    return flat_arrays(model.linearize(views) if model.linearizes else views)


@torch.no_grad()
def loadings(model: Predictor, rows: Rows) -> list[pd.DataFrame]:
    """For each view, the (channels, K) correlations of its channels with its own components.

    Channels are linearized first, where the model can do that. The index holds their names.
    """
    views = in_float64(rows.quick().take().views)
    components = flat_arrays(model(views))
    found = map(column_correlations, linearized_arrays(model, views), components)
    return [
        pd.DataFrame(own, names, component_names(own.shape[1]))
        for own, names in zip(found, rows.data.columns, strict=True)
    ]
