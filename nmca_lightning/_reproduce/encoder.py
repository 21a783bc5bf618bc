"""The networks that the paper uses on real data (section V-C)."""

import torch
from torch import Tensor, nn

from nmca_lightning.encoders.base import Encoder, Shape

_UNITS = 256


class _HalfDropout(nn.Module):
    """The paper gives no rate. This is PyTorch's default; at 0.1 the networks memorise the first U.

    Each random number decides eight units. ``nn.Dropout`` would take half of a step's time.
    """

    def forward(self, units: Tensor) -> Tensor:
        if not self.training:
            return units
        draws = units.new_empty(len(units), _UNITS // 8, dtype=torch.int64).random_(-(2**63), None)
        return units * (draws.view(torch.uint8) & 2).to(units.dtype)


class PaperNetworks(Encoder):
    """f has three hidden layers, and g has one and reads f. Each has 256 ReLU units."""

    def build(self, shape: Shape) -> None:
        self.layers = nn.Sequential(
            *(
                layer
                for n_inputs in (shape[0], _UNITS, _UNITS)
                for layer in (nn.Linear(n_inputs, _UNITS), nn.ReLU(inplace=True), _HalfDropout())
            )
        )

    def forward(self, view: Tensor) -> Tensor:
        return self.layers(view)

    def make_decoder(self, n_features: int, shape: Shape) -> nn.Module:
        return nn.Sequential(nn.Linear(n_features, _UNITS), nn.ReLU(), nn.Linear(_UNITS, shape[0]))
