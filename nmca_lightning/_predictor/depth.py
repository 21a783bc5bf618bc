"""Depth of sequencing: rows of counts are scaled to one total before any curve reads them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nmca_lightning._data.rows import Rows, as_tensor
from nmca_lightning._data.streams import Stream
from nmca_lightning._predictor.record import Record
from nmca_lightning.errors import InputError


def size_factors(view: Tensor, means: Sequence[float]) -> Tensor:
    """(rows, 1) each row's total, over the mean total of the channels that it has."""
    view = view.double()
    expected = (~view.isnan() * view.new_tensor(means)).sum(dim=1, keepdim=True)
    return (view.nansum(dim=1, keepdim=True) / expected).clamp_min(1e-3)


def describe_depths(rows: Rows) -> list[dict[str, Any] | None]:
    """``Record.depths``. A view whose totals are all alike has nothing to remove."""
    found: list[dict[str, Any] | None] = [None] * len(rows.data.depth)
    for index in (index for index, wanted in enumerate(rows.data.depth) if wanted):
        view, name = rows.sample(2000).take().views[index].double(), rows.data.names[index]
        if view.ndim != 2 or (view < 0).any():
            raise InputError(f"depth needs a table of counts, which {name} is not")
        means = view.nanmean(dim=0).nan_to_num().tolist()
        logs = size_factors(view, means).log()
        if (known := logs[~logs.isnan()]).std() > 1e-3:
            knots = known.quantile(torch.linspace(0, 1, 4, dtype=known.dtype)).unique()
            found[index] = {"knots": knots.tolist(), "levels": [], "means": means}
    return found


def at_one_depth(record: Record, index: int, view: Any) -> Any:
    """View ``index``, scaled if the model removes its depth."""
    depth = record.depths[index] if record.depths and view is not None else None
    return view if depth is None else view / size_factors(view, depth["means"])


class _Scaled(Stream):
    def __init__(self, record: Record, index: int, source: Any) -> None:
        self.record, self.index, self.source = record, index, source
        self.shape, self.dtype = source.shape, np.dtype(float)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return at_one_depth(self.record, self.index, as_tensor(self.source[rows])).numpy()


def rows_at_one_depth(record: Record, rows: Rows) -> Rows:
    """The rows that a preparation is fitted to."""
    if not any(record.depths):
        return rows
    views = [_Scaled(record, index, view) for index, view in enumerate(rows.data.views)]
    return Rows(replace(rows.data, views=views), rows.index)
