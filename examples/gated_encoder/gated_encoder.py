from torch import Tensor, nn

from nmca_lightning.encoders import Encoder


class Gated(Encoder):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.options = {"width": width}

    def build(self, shape: tuple[int, ...]) -> None:
        self.layers = nn.Sequential(nn.Linear(shape[0], 2 * self.options["width"]), nn.GLU())

    def forward(self, view: Tensor) -> Tensor:
        return self.layers(view)
