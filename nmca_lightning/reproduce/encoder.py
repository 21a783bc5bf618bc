"""The networks that the paper uses on real data (section V-C)."""

from torch import Tensor, nn

from nmca_lightning.encoders.base import Encoder, Shape

_UNITS = 256
# The paper gives no rate. This is PyTorch's default; at 0.1 the networks memorise the first U.
_DROPOUT = 0.5


class PaperNetworks(Encoder):
    """f has three hidden layers, and g has one and reads f. Each has 256 ReLU units."""

    def build(self, shape: Shape) -> None:
        self.layers = nn.Sequential(
            *(
                layer
                for n_inputs in (shape[0], _UNITS, _UNITS)
                for layer in (nn.Linear(n_inputs, _UNITS), nn.ReLU(), nn.Dropout(_DROPOUT))
            )
        )

    def forward(self, view: Tensor) -> Tensor:
        return self.layers(view)

    def make_decoder(self, n_features: int, shape: Shape) -> nn.Module:
        return nn.Sequential(nn.Linear(n_features, _UNITS), nn.ReLU(), nn.Linear(_UNITS, shape[0]))
