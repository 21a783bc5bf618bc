"""One network for all of a view's channels: the paper's Remark 4."""

import math
from collections.abc import Sequence

from torch import Tensor, nn

from nmca_lightning.encoders.base import Encoder, Shape, dense_layers
from nmca_lightning.errors import InputError


class MLP(Encoder):
    """Fully connected GELU layers. The features are the last hidden layer.

    Args:
        hidden: Units in each layer.
        dropout: Share of each layer's units dropped in a training step.
    """

    def __init__(self, hidden: Sequence[int] = (256, 256, 256), dropout: float = 0.0) -> None:
        super().__init__()
        if not hidden or min(hidden) < 1:
            raise InputError(f"hidden must list one or more positive widths, not {list(hidden)}")
        self.options = {"hidden": list(hidden), "dropout": dropout}

    def build(self, shape: Shape) -> None:
        self.n_inputs = math.prod(shape)
        sizes = [self.n_inputs, *self.options["hidden"]]
        self.layers = nn.Sequential(*dense_layers(sizes, self.options["dropout"]))

    def forward(self, view: Tensor) -> Tensor:
        return self.layers(view.flatten(1))
