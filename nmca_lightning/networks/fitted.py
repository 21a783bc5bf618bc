"""Modules whose tensors are solved for, not trained."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from nmca_lightning.numerics.linalg import principal_axes


class Fitted(nn.Module):
    """Named tensors that travel in the ``state_dict``.

    Unlike buffers they keep their precision whatever the model's, take their shapes from the
    state that is loaded, and are not broadcast at every step of a distributed run.
    """

    def __init__(self, **tensors: Tensor) -> None:
        super().__init__()
        self.tensors = tensors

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


class KernelFeatures(Fitted):
    """Nyström features of a Gaussian kernel, whose landmarks are standardised training rows."""

    def __init__(self, width: int) -> None:
        super().__init__(landmarks=filled(0, 1, width), rate=filled(1), whitener=filled(1, 1, 1))

    def fit(self, sample: Tensor, bandwidth: float) -> None:
        """Take (rows, width) landmarks; ``bandwidth`` is in units of their median distance."""
        squares = torch.cdist(sample, sample).square()
        rate = 1 / (bandwidth**2 * squares[squares > 1e-9].median().nan_to_num(1))
        variances, axes = principal_axes((-rate * squares).exp())
        self.set(landmarks=sample, rate=rate, whitener=axes * variances.clamp_min(1e-5).rsqrt())

    def forward(self, view: Tensor, weights: Tensor | None = None) -> Tensor:
        """The features or, far sooner than by way of them, their product with ``weights``."""
        mixing = self["whitener"] if weights is None else self["whitener"] @ weights
        # Distances for this many rows stay in the cache.
        distances = (torch.cdist(part, self["landmarks"]) for part in view.split(512))
        return torch.cat([(d * d).mul_(-self["rate"]).exp_() @ mixing for d in distances])
