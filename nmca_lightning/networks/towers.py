"""One view's trainable layers."""

import torch
from torch import Tensor, nn

from nmca_lightning.encoders import MLP, Channelwise, Encoder
from nmca_lightning.encoders.base import Shape, dense_decoder
from nmca_lightning.solvers.linear import Directions

_NOISE_RANK = 256


def full_precision(like: Tensor) -> torch.autocast:
    return torch.autocast("cuda" if like.is_cuda else "cpu", enabled=False)


class Tower(nn.Module):
    """The encoder f, the matrix B, and the decoder g where the model has one.

    Args:
        starts: Make room for a start: a channel-wise encoder becomes residual, and a linear path
            goes round an MLP.
    """

    def __init__(
        self, encoder: nn.Module, n_features: int, shape: Shape, n_components: int, starts: bool
    ) -> None:
        super().__init__()
        self.encoder, self.n_features, self.shape = encoder, n_features, shape
        self.channelwise = isinstance(encoder, Channelwise)
        self.project = nn.Linear(n_features, n_components, bias=not self.channelwise or starts)
        self.skip: nn.Linear | None = None
        self.decoder: nn.Module | None = None
        if starts and isinstance(encoder, Channelwise):
            encoder.as_residual()
        elif starts:
            self.skip = nn.Linear(shape[0], n_components, bias=False)

    @staticmethod
    def can_start(encoder: nn.Module, shape: Shape) -> bool:
        return type(encoder) in (Channelwise, MLP) and len(shape) == 1

    def add_decoder(self, n_inputs: int) -> None:
        own = isinstance(self.encoder, Encoder)
        self.decoder = (self.encoder.make_decoder if own else dense_decoder)(n_inputs, self.shape)  # type: ignore[operator]

    def forward(self, scaled: Tensor, features: Tensor | None = None) -> Tensor:
        """(rows, K) B f; ``features`` is f, if the caller has it already."""
        features = self.encoder(scaled) if features is None else features
        # B cancels interference far stronger than the components, which 16 bits cannot do.
        with full_precision(scaled):
            embedding = self.project(features.to(scaled.dtype))
            return embedding if self.skip is None else embedding + self.skip(scaled)

    @torch.no_grad()
    def start_at(self, directions: Directions, index: int) -> None:
        """Make the tower the linear map that ``directions`` has for view ``index``."""
        self.project.weight.zero_()
        self.project.bias.copy_(-directions.offsets[index])
        (self.skip or self.project).weight.copy_(directions.weights[index].T)


class InputNoise(nn.Module):
    """Gaussian noise of unit mean variance, whose covariance is the square root of the view's.

    It blurs the view most where it varies most, but still covers its weak directions.
    """

    mixing: Tensor

    def __init__(self, sample: Tensor) -> None:
        super().__init__()
        sample = sample.flatten(1)
        _, strengths, axes = torch.linalg.svd(sample - sample.mean(dim=0), full_matrices=False)
        variances = strengths * sample.shape[1] / strengths.sum()
        self.register_buffer("mixing", (variances.sqrt()[:, None] * axes)[:_NOISE_RANK])
        self.white = float(variances[_NOISE_RANK:].sum() / sample.shape[1]) ** 0.5

    def forward(self, n_rows: int) -> Tensor:
        """(rows, channels)."""
        noise = self.mixing.new_empty(n_rows, len(self.mixing)).normal_() @ self.mixing
        return noise.add_(torch.randn_like(noise), alpha=self.white) if self.white else noise
