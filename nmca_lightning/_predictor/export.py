"""A fitted model as an ONNX graph that takes any number of rows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn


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


def _asinh(values: Tensor) -> Tensor:
    return values.sign() * (values.abs() + (values * values + 1).sqrt()).log()


# ONNX lacks these, or has them only in single precision.
_DECOMPOSITIONS = {
    torch.ops.aten.searchsorted.Tensor: _searchsorted,
    torch.ops.aten.linalg_inv_ex.default: _inverse,
    torch.ops.aten.asinh.default: _asinh,
}


def to_onnx(model: nn.Module, path: Any, views: Sequence[Any], **options: Any) -> Any:
    """Export ``model(views)``, with an input and an output for each view.

    Args:
        views: Two rows or more of each view, in the precision that the graph is to take.
        options: Those of ``torch.onnx.export``.
    """
    sample = [torch.as_tensor(view) for view in views]
    rows = ([{0: torch.export.Dim("rows")}] * len(sample),)
    with torch.no_grad():
        program = torch.export.export(model, (sample,), dynamic_shapes=rows)
    program = program.run_decompositions(_DECOMPOSITIONS)
    names = {"input_names": [f"view{index}" for index in range(len(sample))], "verbose": False}
    return torch.onnx.export(program, (sample,), path, **{**names, **options, "dynamo": True})
