"""What a view undergoes before any curve reads it: its gross errors count as missing, and its
counts are scaled to one depth of sequencing."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nmca_lightning._data.rows import Rows, as_tensor
from nmca_lightning._data.streams import Stream
from nmca_lightning._notices import notify, some
from nmca_lightning._numerics.budgets import FEW_ROWS
from nmca_lightning._predictor.record import Record
from nmca_lightning.errors import InputError

# A gross error lies this many times as far from its channel's median as the third furthest cell.
_GROSS = 5
# A row is thinned if its log depth lies this far beyond that of every training row.
_DEEPER = 0.25


def _reaches(view: Tensor) -> tuple[Tensor, Tensor]:
    """(channels,) medians, and (2, channels) how far ordinary cells lie below and above them."""
    middle = view[:: -(-len(view) // FEW_ROWS)].nanmedian(dim=0).values
    offsets = (view - middle).nan_to_num()
    reaches = torch.stack([(side * offsets).topk(3, dim=0).values[-1] for side in (-1, 1)])
    # A normal channel reaches about four median deviations, either way. A longer tail has far
    # cells of its own, and a mostly tied channel has no scale.
    tails = (reaches / reaches.flip(0).minimum(4 * offsets.abs().median(dim=0).values)).clamp_min(1)
    return middle, (reaches * tails**2).where((reaches > 0).all(dim=0), torch.inf)


def find_limits(rows: Rows) -> list[dict[str, list[float]]]:
    """``Record.limits``. A far cell is no error if another cell of its row stands out too."""
    data, sample = rows.data, rows.quick()
    found: list[dict[str, list[float]]] = [{} for _ in data.views]
    if data.lags or any(len(view.shape) != 2 for view in data.views) or rows.count < 20:
        return found
    views = [view.double() for view in sample.take().views]
    scales = [*map(_reaches, views)]
    sizes = [
        ((m - v) / r[0]).maximum((v - m) / r[1]) for v, (m, r) in zip(views, scales, strict=True)
    ]
    is_alone = sum((size > _GROSS / 2).sum(dim=1, keepdim=True) for size in sizes) == 1
    for index, (size, (middle, reaches)) in enumerate(zip(sizes, scales, strict=True)):
        cells = []
        for row, column in ((size > _GROSS) & is_alone).nonzero().tolist():
            limits = middle[column] + _GROSS * reaches[:, column] * middle.new_tensor([-1, 1])
            found[index][str(column)] = limits.tolist()
            channel = (data.channels[index] or range(size.shape[1]))[column]
            cells.append(f"row {data.row_ids[sample.index[row]]}, column {channel}")
        if cells:
            notify(
                f"{data.names[index]}: the model takes {some(cells)} for missing, as far beyond "
                "all other values of the column, in an ordinary row. Check for a slip"
            )
    return found


def size_factors(view: Tensor, means: Sequence[float]) -> Tensor:
    """(rows, 1) each row's total, over the mean total of the channels that it has."""
    view = view.double()
    expected = (~view.isnan() * view.new_tensor(means)).sum(dim=1, keepdim=True)
    return (view.nansum(dim=1, keepdim=True) / expected).clamp_min(1e-3)


def seen_sizes(sizes: Tensor, depth: dict[str, Any]) -> Tensor:
    """The size factors, with the middle one of the training rows for a row that is far deeper."""
    knots = depth["knots"]
    return sizes.masked_fill(sizes.log() > knots[-1] + _DEEPER, math.exp(knots[len(knots) // 2]))


def _thinned(counts: Tensor, share: Tensor) -> Tensor:
    """As if each row had only its (rows, 1) ``share`` of the reads. Scaling alone would leave it
    fewer zeros than the curves have ever seen.

    Each count is a binomial quantile, by Cornish and Fisher's expansion. The row's own counts seed
    the levels, so a row always gets the same result.
    """
    rates = torch.arange(2, counts.shape[1] + 2, device=counts.device).double().sqrt()
    levels = (rates * (1 + (counts.nan_to_num(0) * rates).sum(dim=1, keepdim=True))).remainder(1)
    # Tukey's approximation of the normal quantile, which ONNX lacks.
    z, mean = 4.91 * (levels**0.14 - (1 - levels) ** 0.14), counts * share
    drawn = mean + (mean * (1 - share)).sqrt() * z + (1 - 2 * share) * (z * z - 1) / 6
    return counts.where(share == 1, drawn.round().clamp_min(0).minimum(counts))


def describe_depths(rows: Rows) -> list[dict[str, Any] | None]:
    """``Record.depths``. A view whose totals are all alike has nothing to remove."""
    found: list[dict[str, Any] | None] = [None] * len(rows.data.depth)
    for index in (index for index, wanted in enumerate(rows.data.depth) if wanted):
        view, name = rows.sample(FEW_ROWS).take().views[index].double(), rows.data.names[index]
        if view.ndim != 2 or (view < 0).any():
            raise InputError(f"depth needs a table of counts without lags, which {name} is not")
        means = view.nanmean(dim=0).nan_to_num().tolist()
        logs = size_factors(view, means).log()
        if (known := logs[~logs.isnan()]).std() > 1e-3:
            knots = known.quantile(torch.linspace(0, 1, 4, dtype=known.dtype)).unique()
            found[index] = {"knots": knots.tolist(), "levels": [], "means": means}
    return found


def readings(record: Record, index: int, view: Any) -> Any:
    """View ``index`` as its preparation reads it; None for None."""
    if view is not None and record.limits and (limits := record.limits[index]):
        every = [limits.get(str(c), [-torch.inf, torch.inf]) for c in range(view.shape[1])]
        low, high = torch.tensor(every, dtype=torch.float64, device=view.device).T
        view = torch.where((view < low) | (view > high), torch.nan, view)
    depth = record.depths[index] if record.depths and view is not None else None
    if depth is None:
        return view
    sizes = size_factors(view, depth["means"])
    return _thinned(view, (kept := seen_sizes(sizes, depth)) / sizes) / kept


class _Readings(Stream):
    def __init__(self, record: Record, index: int, source: Any) -> None:
        self.record, self.index, self.source = record, index, source
        self.shape, self.dtype = source.shape, np.dtype(float)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return readings(self.record, self.index, as_tensor(self.source[rows])).numpy(force=True)


def as_read(record: Record, rows: Rows) -> Rows:
    """The rows that a preparation is fitted to."""
    views = [
        _Readings(record, n, view)
        if any(record.depths[n : n + 1] + record.limits[n : n + 1])
        else view
        for n, view in enumerate(rows.data.views)
    ]
    return Rows(replace(rows.data, views=views), rows.index, rows.design)
