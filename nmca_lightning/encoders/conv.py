"""Encoders of images."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import update_bn

from nmca_lightning.encoders.base import Encoder, Shape, dense_layers
from nmca_lightning.errors import InputError


def _colours(shape: Shape) -> int:
    if len(shape) not in (2, 3):
        raise InputError(f"An image is (height, width) or (colours, height, width), not {shape}")
    return shape[0] if len(shape) == 3 else 1


def _with_colours(view: Tensor) -> Tensor:
    return view if view.ndim == 4 else view[:, None]


class Conv(Encoder):
    """Strided convolutions, pooled to a fixed grid, and one dense layer.

    Args:
        hidden: Filters in each convolution, which halves the height and width.
        dropout: Share of the dense layer's units dropped in a training step.
    """

    def __init__(self, hidden: Sequence[int] = (16, 32), dropout: float = 0.0) -> None:
        super().__init__()
        self.options = {"hidden": list(hidden), "dropout": dropout}

    def build(self, shape: Shape) -> None:
        filters, grid = [_colours(shape), *self.options["hidden"]], list(shape[-2:])
        layers: list[nn.Module] = []
        for n_in, n_out in pairwise(filters):
            layers += [nn.Conv2d(n_in, n_out, 5, stride=2, padding=2), nn.GELU()]
            grid = [(side + 1) // 2 for side in grid]
        if max(grid) > 8:
            grid = [min(side, 8) for side in grid]
            layers.append(nn.AdaptiveAvgPool2d((grid[0], grid[1])))
        dense = dense_layers([filters[-1] * grid[0] * grid[1], 256], self.options["dropout"])
        self.layers = nn.Sequential(*layers, nn.Flatten(), *dense)

    def forward(self, view: Tensor) -> Tensor:
        return self.layers(_with_colours(view))


class Backbone(Encoder):
    """A torchvision classification model, whose outputs are the features.

    Args:
        architecture: A name from ``torchvision.models.list_models``, such as ``"resnet18"``.
        weights: Pretrained weights for torchvision to fetch, such as ``"DEFAULT"``.
    """

    def __init__(self, architecture: str = "resnet18", weights: str | None = None) -> None:
        super().__init__()
        # A checkpoint holds the trained weights, so loading one must fetch nothing.
        self.options = {"architecture": architecture}
        self.weights = weights

    def build(self, shape: Shape) -> None:
        from torchvision import models

        name = self.options["architecture"]
        if _colours(shape) not in (1, 3):
            raise InputError(f"{name} takes images of one or three colours, not {shape[0]}")
        if name not in models.list_models(models):
            raise InputError(f"torchvision has no classification model named {name!r}")
        self.network = models.get_model(name, weights=self.weights)
        if self.weights is None:
            # With blank batch-norm statistics, a MobileNet's signal dies out in eval mode.
            # Images that the network refuses are reported by whoever first calls it.
            with suppress(RuntimeError, ValueError, AssertionError):
                update_bn([torch.randn(16, *shape)], self)

    def forward(self, view: Tensor) -> Tensor:
        output = self.network(_with_colours(view).expand(-1, 3, -1, -1))
        # Inception and GoogLeNet add auxiliary outputs while training.
        return output[0] if isinstance(output, tuple) else output
