"""One-hidden-layer ReLU networks of one input, evaluated as the piecewise lines that they are."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad


def _sort_rows(values: Tensor) -> tuple[Tensor, Tensor]:
    """Each row of a matrix in rising order, and where its values came from."""
    # NumPy's vectorised sort is several times as fast as torch's on a CPU.
    order = torch.from_numpy(values.numpy().argsort()) if values.is_cpu else values.argsort()
    return values.gather(1, order), order


class _PiecewiseLinear(torch.autograd.Function):
    """A rising unit is active right of its kink and a falling one left of it.

    With the kinks sorted, running sums give every piece's slope and intercept. They are taken in
    float64, since steep units cancel each other.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, units: Tensor) -> Tensor:
        wide = units.double()
        weight, bias, out = wide.unbind()
        falling = weight < 0
        # Adding 0 turns -0 into 0. A unit of zero weight is then active always, or never.
        kinks = (-bias / (weight + 0)).nan_to_num_(torch.inf, torch.inf, -torch.inf).to(x.dtype)
        # On its kink a unit is inactive, as in ReLU's own gradient.
        kinks = torch.where(falling, kinks.nextafter(kinks.new_full((), -torch.inf)), kinks)
        kinks, order = _sort_rows(kinks)
        lines = wide[:2] * out
        leftmost = (lines * falling).sum(dim=2, keepdim=True)
        changes = torch.where(falling, -lines, lines).gather(2, order.expand(2, -1, -1))
        table = torch.cat([leftmost, changes], dim=2).cumsum_(dim=2)
        # Binary search is mostly mispredicted branches unless the samples come in order.
        rising, places = _sort_rows(x.detach())
        piece = torch.empty_like(places).scatter_(1, places, torch.searchsorted(kinks, rising))
        slope, intercept = table.gather(2, piece.expand(2, -1, -1)).unbind()
        ctx.save_for_backward(x, wide, falling, order, piece, slope)
        return torch.addcmul(intercept, slope, x).to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor]:
        x, wide, falling, order, piece, slope = ctx.saved_tensors
        pulls = gradient.double()
        pulls = torch.stack([pulls * x, pulls])
        per_piece = pad(wide.new_zeros(2, *order.shape), (0, 1))
        running = per_piece.scatter_add_(2, piece.expand(2, -1, -1), pulls).cumsum_(dim=2)
        left = torch.empty_like(wide[:2]).scatter_(2, order.expand(2, -1, -1), running[..., :-1])
        active = torch.where(falling, left, running[..., -1:] - left)
        for_units = torch.cat([active * wide[2], (active * wide[:2]).sum(dim=0, keepdim=True)])
        for_x = (gradient * slope).to(x.dtype) if ctx.needs_input_grad[0] else None
        return for_x, for_units.to(x.dtype)


def piecewise_linear(x: Tensor, units: Tensor) -> Tensor:
    """``sum(out * relu(weight * x + bias))`` over units, with no rows × units tensor.

    Args:
        x: (channels, rows).
        units: (3, channels, units) the weights, biases and output weights.
    """
    if torch.compiler.is_exporting():
        weight, bias, out = units[:, :, None]
        return ((weight * x[..., None] + bias).relu() * out).sum(dim=2)
    return _PiecewiseLinear.apply(x.to(units.dtype).contiguous(), units)
