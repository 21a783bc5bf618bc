"""From what the user gives as an encoder to a built module, and to what a checkpoint stores."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import EntryPoint, entry_points
from typing import Any

import torch
from torch import nn

from nmca_lightning.encoders.base import Encoder, Shape
from nmca_lightning.encoders.channelwise import Channelwise
from nmca_lightning.encoders.conv import Backbone, Conv
from nmca_lightning.encoders.mlp import MLP
from nmca_lightning.errors import InputError

BUILT_IN: dict[str, type[Encoder]] = {
    "channelwise": Channelwise,
    "mlp": MLP,
    "conv": Conv,
    "backbone": Backbone,
}


def plugins() -> list[EntryPoint]:
    """The encoders that installed packages offer. Listing them imports nothing."""
    return list(entry_points(group="nmca_lightning.encoders"))


def named_encoder(name: str, options: dict[str, Any]) -> nn.Module:
    offers = {point.value: point for point in plugins() if point.name == name}
    if len(offers) + (name in BUILT_IN) > 1:
        raise InputError(
            f"The encoder name {name!r} is claimed twice; uninstall one of {[*offers]}"
        )
    if not offers and name not in BUILT_IN:
        known = ", ".join([*BUILT_IN, *(point.name for point in plugins())])
        raise InputError(f"No encoder is named {name!r}. Installed: {known}")
    factory = BUILT_IN[name] if name in BUILT_IN else offers.popitem()[1].load()
    try:
        return factory(**options)
    except TypeError as error:
        raise InputError(f"The {name} encoder does not take {options}: {error}") from error


def describe(encoder: nn.Module) -> dict[str, Any]:
    """Plain values that make ``encoder`` again; ``name`` is None if only its owner can."""
    path = f"{type(encoder).__module__}:{type(encoder).__qualname__}"
    names = [name for name, kind in BUILT_IN.items() if kind is type(encoder)]
    names = names or [point.name for point in plugins() if point.value == path]
    if names:
        return {"name": names[0], "options": getattr(encoder, "options", {})}
    return {"name": None, "class": path}


def per_view(encoder: Any, n_views: int) -> list[Any]:
    """One name or module a view, from one for all or a list."""
    if not isinstance(encoder, Sequence) or isinstance(encoder, str):
        return [encoder] * n_views
    if len(encoder) != n_views:
        raise InputError(f"There are {len(encoder)} encoders for {n_views} views")
    return list(encoder)


def build_encoder(
    given: str | nn.Module, shape: Shape, options: dict[str, Any], view: str
) -> tuple[nn.Module, int]:
    """A copy of the encoder, ready for a view of this shape, and its number of features."""
    if not isinstance(given, str | nn.Module):
        raise InputError(f"An encoder is a name or a torch module, not {given!r}")
    encoder = named_encoder(given, options) if isinstance(given, str) else copy.deepcopy(given)
    if isinstance(encoder, Encoder):
        encoder.build(shape)
    what = f"The encoder of {view} ({type(encoder).__name__})"
    like = next((p for p in encoder.parameters() if p.is_floating_point()), torch.zeros(()))
    try:
        with torch.no_grad(), evaluating(encoder):
            output = encoder(torch.zeros(3, *shape, dtype=like.dtype, device=like.device))
    except (RuntimeError, ValueError, AssertionError) as error:
        raise InputError(f"{what} fails on a batch of shape {(3, *shape)}: {error}") from error
    if not isinstance(output, torch.Tensor) or output.ndim != 2 or len(output) != 3:
        got = tuple(output.shape) if isinstance(output, torch.Tensor) else type(output).__name__
        raise InputError(f"{what} must return (rows, features), but for 3 rows it returns {got}")
    return encoder, output.shape[1]


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Eval mode, after which each submodule gets its own mode back, frozen ones included."""
    modes = {part: part.training for part in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for part, mode in modes.items():
            part.training = mode
