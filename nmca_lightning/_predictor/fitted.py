"""Modules whose tensors are solved for, not trained."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from nmca_lightning._numerics.linalg import principal_axes


class Fitted(nn.Module):
    """Named tensors that travel in the ``state_dict``.

    Unlike buffers they keep their precision whatever the model's, take their shapes from the
    state that is loaded, and are not broadcast at every step of a distributed run.
    """

    def __init__(self, **tensors: Tensor) -> None:
        super().__init__()
        # As a new tensor would be, each is put on the default device.
        self.tensors = {name: torch.as_tensor(tensor) for name, tensor in tensors.items()}

    def __getitem__(self, name: str) -> Tensor:
        return self.tensors[name]

    def set(self, **tensors: Tensor) -> None:
        # A copy made in inference mode could not take part in a later backward pass.
        with torch.inference_mode(False):
            for name, tensor in tensors.items():
                self.tensors[name] = tensor.detach().to(self.tensors[name].device, copy=True)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.tensors = {name: t.to(fn(t.new_empty(0)).device) for name, t in self.tensors.items()}
        self.set()
        return self

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        destination.update({prefix + name: tensor for name, tensor in self.tensors.items()})

    def _load_from_state_dict(
        self,
        state: dict[str, Tensor],
        prefix: str,
        _: Any,
        strict: bool,
        missing: list[str],
        *rest: Any,
    ) -> None:
        missing.extend(prefix + name for name in self.tensors if prefix + name not in state)
        self.set(**{name: state[prefix + name] for name in self.tensors if prefix + name in state})


def filled(value: float, *shape: int) -> Tensor:
    return torch.full(shape, value, dtype=torch.float64)


class Affine(Fitted):
    """``features @ weights - offsets`` in float64; until set, it keeps the first columns."""

    def __init__(self, n_in: int, n_out: int) -> None:
        super().__init__(weights=torch.eye(n_in, n_out).double(), offsets=filled(0, n_out))

    def forward(self, features: Tensor) -> Tensor:
        return features.double() @ self["weights"] - self["offsets"]


class ViewNetwork(nn.Module):
    """Maps one prepared view to the features that its linear head reads. This one only flattens.

    Attributes:
        mixes: Whether a feature draws on several channels, so that no channel is linearized.
    """

    mixes = False

    def features(self, prepared: Tensor) -> Tensor:
        """(rows, features)."""
        return prepared.flatten(1)

    def components(self, prepared: Tensor, head: Affine) -> Tensor:
        """(rows, K) in float64."""
        return head(self.features(prepared))

    def linearize(self, prepared: Tensor) -> Tensor:
        return prepared

    def channel_weights(self, head: Affine) -> Tensor | None:
        """(channels, K) the map from linearized channels to components, if it is linear."""
        return None if self.mixes else head["weights"]


class KernelFeatures(Fitted, ViewNetwork):
    """Nyström features of a Gaussian kernel, whose landmarks are standardised training rows."""

    mixes = True

    def __init__(self, width: int) -> None:
        super().__init__(landmarks=filled(0, 1, width), rate=filled(1), whitener=filled(1, 1, 1))

    def fit(self, sample: Tensor, bandwidth: float) -> None:
        """Take (rows, width) landmarks; ``bandwidth`` is in units of their median distance."""
        squares = torch.cdist(sample, sample).square()
        rate = 1 / (bandwidth**2 * squares[squares > 1e-9].median().nan_to_num(1))
        variances, axes = principal_axes((-rate * squares).exp())
        self.set(landmarks=sample, rate=rate, whitener=axes * variances.clamp_min(1e-5).rsqrt())

    def _kernel_times(self, prepared: Tensor, mixing: Tensor) -> Tensor:
        landmarks, rate = self["landmarks"], self["rate"]
        own = -rate * landmarks.square().sum(dim=1)

        def kernel(block: Tensor) -> Tensor:
            exponents = (block @ (2 * rate * landmarks.T)).add_(own)
            return exponents.sub_(rate * block.square().sum(dim=1, keepdim=True)).exp_()

        return torch.cat([kernel(block) @ mixing for block in in_blocks(prepared.flatten(1), 512)])

    def features(self, prepared: Tensor) -> Tensor:
        return self._kernel_times(prepared, self["whitener"])

    def components(self, prepared: Tensor, head: Affine) -> Tensor:
        # Folding the head into the whitener saves the largest product.
        return self._kernel_times(prepared, self["whitener"] @ head["weights"]) - head["offsets"]


def in_blocks(values: Tensor, n_rows: int) -> Sequence[Tensor]:
    """Blocks that stay in the processor's cache. An exported graph takes any number at once."""
    return [values] if torch.compiler.is_exporting() else values.split(n_rows)
