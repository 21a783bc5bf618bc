"""Networks that map one view to its features."""

from nmca_lightning.encoders.base import Encoder
from nmca_lightning.encoders.channelwise import Channelwise
from nmca_lightning.encoders.conv import Backbone, Conv
from nmca_lightning.encoders.mlp import MLP

__all__ = ["MLP", "Backbone", "Channelwise", "Conv", "Encoder"]
