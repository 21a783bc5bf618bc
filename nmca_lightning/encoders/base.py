"""The contract that an encoder meets."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from torch import nn

from nmca_lightning.errors import InputError

Shape = tuple[int, ...]


def table_width(shape: Shape, name: str) -> int:
    if len(shape) != 1:
        raise InputError(f"The {name} encoder takes rows of channels, not images of shape {shape}")
    return shape[0]


def dense_layers(sizes: Sequence[int], dropout: float = 0.0) -> list[nn.Module]:
    return [
        layer
        for n_in, n_out in pairwise(sizes)
        for layer in (
            nn.Linear(n_in, n_out),
            nn.GELU(),
            *([nn.Dropout(dropout)] if dropout else []),
        )
    ]


def dense_decoder(n_features: int, shape: Shape, hidden: Sequence[int] = (128,)) -> nn.Module:
    """Maps (rows, n_features) to ``(rows, *shape)``."""
    sizes = [n_features, *hidden]
    last = nn.Linear(sizes[-1], math.prod(shape))
    return nn.Sequential(*dense_layers(sizes), last, nn.Unflatten(1, shape))


class Encoder(nn.Module):
    """Maps one standardised view, ``(rows, *shape)``, to (rows, features).

    Make the layers in ``build`` and use them in ``forward``. The model copies the encoder for
    each view, and adds the linear map from the features to the K components.

    Attributes:
        options: The constructor's arguments, as plain values. A checkpoint stores them to make
            an encoder with a registered name again.
    """

    options: dict[str, Any]

    def __init__(self) -> None:
        super().__init__()
        self.options = {}

    def build(self, shape: Shape) -> None:
        """Make the layers for a view whose rows have this shape."""

    def make_decoder(self, n_features: int, shape: Shape) -> nn.Module:
        """The module that maps (rows, n_features) back to the view."""
        return dense_decoder(n_features, shape)
