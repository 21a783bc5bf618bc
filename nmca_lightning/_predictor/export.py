"""A fitted model as an ONNX graph that takes any number of rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nmca_lightning._data.rows import Views
from nmca_lightning._predictor.predictor import Predictor
from nmca_lightning._predictor.windows import is_series
from nmca_lightning.views.frames import Names, as_frame


def _searchsorted(knots: Tensor, values: Tensor, right: bool = False, **_: Any) -> Tensor:
    passed = values[..., None] >= knots[:, None] if right else values[..., None] > knots[:, None]
    return passed.long().sum(dim=-1)


def _inverse(matrices: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
    """Gauss-Jordan elimination. Positive definite matrices need no pivoting."""
    identity = torch.eye(matrices.shape[-1], dtype=matrices.dtype)
    for index, unit in enumerate(identity):
        column, pivot = matrices[..., index, None], matrices[..., index, None, index, None]
        row = torch.where(unit > 0, 1.0, matrices[..., index, None, :]) / pivot
        matrices = torch.where(unit[:, None] > 0, row, matrices * (1 - unit) - column * row)
    return matrices, torch.zeros(matrices.shape[:-2], dtype=torch.int32)


# ONNX lacks these.
_DECOMPOSITIONS = {
    torch.ops.aten.searchsorted.Tensor: _searchsorted,
    torch.ops.aten.linalg_inv_ex.default: _inverse,
}


def _windows(series: Tensor, lags: Sequence[int]) -> Tensor:
    """``Windows`` of one stretch of time, in operations that a graph can hold."""
    wanted = torch.arange(series.shape[0])[:, None] - torch.tensor(lags)
    places = wanted.clamp(0, series.shape[0] - 1)
    is_absent = series.isnan().all(dim=1)
    gaps = is_absent.long().cumsum(dim=0)
    is_within = (places == wanted) & (gaps[places] == gaps[:, None]) & ~is_absent[:, None]
    return series[places].where(is_within[..., None], torch.nan).mT


class _Graph(nn.Module):
    """A predictor whose inputs are all tensors: the views, and then any covariates' codes."""

    def __init__(self, predictor: Predictor) -> None:
        super().__init__()
        self.predictor = predictor

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        record = self.predictor.record
        # ONNX has most operations only for floating point.
        views = Views(x if x.is_floating_point() else x.double() for x in inputs)
        if record.covariates:
            # The last code is the group's, which is left to be guessed.
            views.context = nn.functional.pad(views.pop(), (0, 1), value=torch.nan)
        for index, lags in enumerate(record.lags):
            if lags and is_series(views[index], lags):
                views[index] = _windows(views[index], lags)
        return self.predictor(views)


def _sample(view: Any, channels: Names) -> Tensor:
    """Two rows of the view's shape and type. Export would take a single row for a fixed size."""
    if (frame := as_frame(view)) is not None:
        view = frame.rename(columns=str).filter(channels) if channels else frame
    if not isinstance(view, Tensor):
        view = view.tocsr()[:1].toarray() if hasattr(view, "tocsr") else np.asarray(view)[:1]
        view = torch.tensor(view.astype(float) if view.dtype == object else view)
    return view[[0, 0]]


def to_onnx(model: Predictor, path: Any, views: Sequence[Any], **options: Any) -> Any:
    """Export ``model(views)``, with an input and an output for each view, and one more input for
    the codes of any covariates.

    Args:
        views: Rows of each view, of the type that the graph is to take.
        options: Those of ``torch.onnx.export``.
    """
    sample = [_sample(view, own) for view, own in zip(views, model.record.channels, strict=True)]
    inputs = [f"view{index}" for index in range(len(sample))]
    if count := len(model.record.covariates):
        sample.append(torch.zeros(2, count, dtype=torch.float64))
        inputs.append("covariates")
    rows = ([{0: torch.export.Dim("rows")}] * len(sample),)
    with torch.no_grad():
        program = torch.export.export(_Graph(model), (sample,), dynamic_shapes=rows)
    program = program.run_decompositions(_DECOMPOSITIONS)
    names = {"input_names": inputs, "verbose": False}
    return torch.onnx.export(program, (sample,), path, **{**names, **options, "dynamo": True})
