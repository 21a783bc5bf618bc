"""One view's trainable layers."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

import torch
from torch import Tensor, nn

from nmca_lightning._data.bundle import Bundle
from nmca_lightning._predictor.fitted import Affine, ViewNetwork, in_blocks
from nmca_lightning.encoders import MLP, Channelwise, Encoder
from nmca_lightning.encoders.base import Shape, dense_decoder
from nmca_lightning.encoders.registry import Built, evaluating
from nmca_lightning.solvers.linear import Directions

_NOISE_RANK = 256
# Rows whose hidden layers stay in a processor's cache.
_IMAGE_BLOCK, _TABLE_BLOCK = 256, 1024


def full_precision(like: Tensor) -> AbstractContextManager[Any]:
    device = "cuda" if like.device.type == "cuda" else "cpu"
    return (
        torch.autocast(device, enabled=False)
        if torch.is_autocast_enabled(device)
        else nullcontext()
    )


def _is_untrained(encoder: nn.Module) -> bool:
    """Whether all of it is to be trained, from weights within the bound that torch draws them in.
    Training soon takes some weight beyond it."""
    kinds = nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d
    layers = [part for part in encoder.modules() if isinstance(part, kinds)]
    weights = [layer.weight.detach() for layer in layers]
    return (
        bool(layers)
        and all(parameter.requires_grad for parameter in encoder.parameters())
        and all(w.abs().max() <= 1.001 * w[0].numel() ** -0.5 for w in weights)
    )


class Tower(ViewNetwork):
    """The encoder f, the matrix B, and the decoder g where the model has one.

    Args:
        warm: Make room for a solved start: a channel-wise encoder becomes residual, and a linear
            path goes round an MLP.

    Attributes:
        is_untrained: Whether the encoder mixes channels, and came without anything to forget.
        most_rows: The most that an encoder of the user's own gets at once outside a step.
    """

    def __init__(self, built: Built, n_components: int, warm: bool) -> None:
        super().__init__()
        self.encoder, self.n_features, self.takes_ids = built
        self.mixes = not isinstance(self.encoder, Channelwise)
        self.most_rows = 0
        self.is_untrained = isinstance(self.encoder, MLP) or (
            self.mixes and not self.takes_ids and _is_untrained(self.encoder)
        )
        self._asleep = [part for part in self.encoder.modules() if not part.training]
        self.project: nn.Linear = (
            nn.Linear(self.n_features, n_components, bias=self.mixes or warm)
            if self.n_features
            else nn.LazyLinear(n_components)
        )
        self.skip: nn.Linear | None = None
        self.decoder: nn.Module | None = None
        if warm and isinstance(self.encoder, Channelwise):
            self.encoder.as_residual()
        elif warm and isinstance(self.encoder, MLP):
            self.skip = nn.Linear(self.encoder.n_inputs, n_components, bias=False)

    def add_decoder(self, n_inputs: int, shape: Shape) -> None:
        make = self.encoder.make_decoder if isinstance(self.encoder, Encoder) else dense_decoder
        self.decoder = make(n_inputs, shape)

    def train(self, mode: bool = True) -> Self:
        """What the user gave in eval mode stays so."""
        super().train(mode)
        for part in self._asleep:
            part.training = False
        return self

    def cast(self, prepared: Any) -> Any:
        """As the encoder takes it."""
        if isinstance(prepared, Bundle):
            return prepared
        return prepared.to(torch.long if self.takes_ids else self.project.weight.dtype)

    def encode(self, inputs: Any) -> Tensor:
        """(rows, features) f."""
        is_limited = self.most_rows and not (self.training or torch.compiler.is_exporting())
        if is_limited and len(inputs) > self.most_rows:
            return torch.cat([self.encode(block) for block in inputs.split(self.most_rows)])
        return self.encoder(inputs.tree if isinstance(inputs, Bundle) else inputs)

    def forward(self, inputs: Any, features: Tensor | None = None) -> Tensor:
        """(rows, K) B f; ``features`` is f, if the caller has it already."""
        features = self.encode(inputs) if features is None else features
        # B cancels interference far stronger than the components, which 16 bits cannot do.
        with full_precision(features):
            embedding = self.project(features.to(self.project.weight.dtype))
            return embedding if self.skip is None else embedding + self.skip(inputs)

    def frozen(self, method: Callable[[Any], Tensor], prepared: Any) -> Tensor:
        """As in prediction: at full precision, without dropout, and with batch norm fixed."""
        size = _IMAGE_BLOCK if prepared.ndim > 2 else _TABLE_BLOCK
        with full_precision(prepared), evaluating(self):
            return torch.cat([method(block) for block in in_blocks(self.cast(prepared), size)])

    def features(self, prepared: Tensor) -> Tensor:
        """(rows, K) B f."""
        return self.frozen(self, prepared)

    def linearize(self, prepared: Tensor) -> Tensor:
        return prepared if self.mixes else self.encoder(self.cast(prepared))

    def channel_weights(self, head: Affine) -> Tensor | None:
        # An MLP that is still at its start is its linear path alone.
        if self.mixes and (self.skip is None or self.project.weight.any()):
            return None
        return (self.skip or self.project).weight.T.double() @ head["weights"]


@torch.no_grad()
def start_towers(towers: Sequence[Any], directions: Directions) -> None:
    """Make each warm tower the linear map that ``directions`` has for its view."""
    for tower, weights, offsets in zip(towers, directions.weights, directions.offsets, strict=True):
        tower.project.weight.zero_()
        tower.project.bias.copy_(-offsets)
        (tower.skip or tower.project).weight.copy_(weights.T)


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
