"""One small network for each channel: the paper's model of the distortion."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from nmca_lightning.encoders.base import Encoder, Shape, table_width
from nmca_lightning.encoders.piecewise import piecewise_linear
from nmca_lightning.errors import InputError


def _uniform(fan_in: int, *shape: int) -> Tensor:
    """As ``nn.Linear`` starts its weights and biases."""
    return torch.empty(shape).uniform_(-(fan_in**-0.5), fan_in**-0.5)


class Channelwise(Encoder):
    """Maps (rows, channels) to (rows, channels), each channel through its own ReLU network.

    Args:
        hidden: Units in each hidden layer. With one layer, the network is evaluated as a
            piecewise line, which gives the same values and gradients far faster.
    """

    def __init__(self, hidden: Sequence[int] = (256,)) -> None:
        super().__init__()
        if not hidden or min(hidden) < 1:
            raise InputError(f"hidden must list one or more positive widths, not {list(hidden)}")
        self.options = {"hidden": list(hidden)}
        self.hidden = list(hidden)
        self.residual = False

    def build(self, shape: Shape) -> None:
        channels, sizes = table_width(shape, "channelwise"), [1, *self.hidden]
        self.offset = nn.Parameter(_uniform(sizes[-1], channels))
        if len(self.hidden) == 1:
            fan_ins = (1, 1, sizes[-1])
            self.units = nn.Parameter(
                torch.stack([_uniform(n, channels, sizes[-1]) for n in fan_ins])
            )
            return
        self.weights = nn.ParameterList(
            _uniform(m, channels, m, n) for m, n in pairwise([*sizes, 1])
        )
        self.biases = nn.ParameterList(_uniform(m, channels, 1, n) for m, n in pairwise(sizes))

    def as_residual(self) -> "Channelwise":
        """Add the input to the output, and start as the identity."""
        self.residual = True
        with torch.no_grad():
            self.offset.zero_()
            (self.units[2] if len(self.hidden) == 1 else self.weights[-1]).zero_()
        return self

    def forward(self, view: Tensor) -> Tensor:
        if len(self.hidden) == 1:
            return _fast_path([self], [view])[0]
        state = view.T[..., None]
        for weight, bias in zip(self.weights, self.biases, strict=False):
            state = torch.baddbmm(bias, state, weight).relu_()
        mapped = (state @ self.weights[-1])[..., 0].T + self.offset
        return mapped + view if self.residual else mapped

    def make_decoder(self, n_features: int, shape: Shape) -> nn.Module:
        if n_features != shape[0]:
            return super().make_decoder(n_features, shape)
        decoder = Channelwise(self.hidden)
        decoder.build(shape)
        return decoder.as_residual() if self.residual else decoder


def apply_each(modules: Sequence[Any], views: Sequence[Tensor]) -> Sequence[Tensor]:
    """Each module on its view. Like one-layer channel-wise networks share one call, since a
    step of narrow views is mostly the fixed cost of its operations."""
    first = modules[0]
    if all(
        type(m) is Channelwise and (m.hidden, m.residual) == (first.hidden[:1], first.residual)
        for m in modules
    ):
        return _fast_path(modules, views)
    return [module(view) for module, view in zip(modules, views, strict=True)]


def _fast_path(modules: Sequence[Channelwise], views: Sequence[Tensor]) -> list[Tensor]:
    values = torch.cat([view.T for view in views])
    mapped = piecewise_linear(values, torch.cat([module.units for module in modules], dim=1))
    mapped = mapped + torch.cat([module.offset for module in modules])[:, None]
    mapped = mapped + values if modules[0].residual else mapped
    return [part.T for part in mapped.split([view.shape[1] for view in views])]
