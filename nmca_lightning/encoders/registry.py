"""From what the user gives as an encoder to a built module, and to what a checkpoint stores."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.metadata import EntryPoint, entry_points
from typing import Any, NamedTuple

import torch
from torch import nn

from nmca_lightning.encoders.base import Encoder
from nmca_lightning.encoders.channelwise import Channelwise
from nmca_lightning.encoders.conv import Backbone, Conv
from nmca_lightning.encoders.mlp import MLP
from nmca_lightning.errors import InputError

_PROBED_LENGTH = 16
BUILT_IN: dict[str, type[Encoder]] = {
    "channelwise": Channelwise,
    "mlp": MLP,
    "conv": Conv,
    "backbone": Backbone,
}


def plugins(kind: str = "encoders") -> list[EntryPoint]:
    """The encoders or models that installed packages offer. Listing them imports nothing."""
    return list(entry_points(group=f"nmca_lightning.{kind}"))


def look_up(name: str, built_in: Mapping[str, Any], kind: str) -> Any:
    """The class that has this name among the ``kind``, which is "encoders" or "models"."""
    offers = {point.value: point for point in plugins(kind) if point.name == name}
    if len(offers) + (name in built_in) > 1:
        raise InputError(
            f"The {kind[:-1]} name {name!r} is claimed twice; uninstall one of {[*offers]}"
        )
    if not offers and name not in built_in:
        known = ", ".join([*built_in, *(point.name for point in plugins(kind))])
        raise InputError(f"{kind[:-1]} must be one of {known}, not {name!r}")
    return built_in[name] if name in built_in else offers.popitem()[1].load()


def named_encoder(name: str, options: dict[str, Any]) -> nn.Module:
    factory = look_up(name, BUILT_IN, "encoders")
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


def per_view(given: Any, n_views: int, what: str) -> list[Any]:
    """One setting a view, from one for all or a list."""
    if not isinstance(given, Sequence) or isinstance(given, str):
        return [given] * n_views
    if len(given) != n_views:
        raise InputError(f"There are {len(given)} {what} for {n_views} views")
    return list(given)


class Built(NamedTuple):
    """An encoder that is ready for its view, its number of features, and whether it reads ids.
    The number is 0 if only a real batch can tell, as for a view that is a dict of tensors."""

    encoder: nn.Module
    n_features: int
    takes_ids: bool


def build_encoder(
    given: str | nn.Module, sizes: Sequence[int | None], options: dict[str, Any], view: str
) -> Built:
    """A copy of the encoder for a view of this shape, in which None is an axis of any length."""
    if not isinstance(given, str | nn.Module):
        raise InputError(f"An encoder is a name or a torch module, not {given!r}")
    encoder = named_encoder(given, options) if isinstance(given, str) else copy.deepcopy(given)
    if isinstance(encoder, Encoder):
        encoder.build(tuple(size or _PROBED_LENGTH for size in sizes))
    return probe(encoder, sizes, view)


def probe(encoder: nn.Module, sizes: Sequence[int | None], view: str) -> Built:
    """What a built encoder makes of such a view."""
    shape = tuple(size or _PROBED_LENGTH for size in sizes)
    what = f"The encoder of {view} ({type(encoder).__name__})"
    like = next((p for p in encoder.parameters() if p.is_floating_point()), torch.zeros(()))
    first = next((part for part in encoder.modules() if [*part.parameters(False)]), None)
    kinds = [like.dtype, torch.long]
    failures = []
    for dtype in kinds[::-1] if isinstance(first, nn.Embedding | nn.EmbeddingBag) else kinds:
        try:
            with torch.no_grad(), evaluating(encoder):
                # Ones, as a row of zeros is often all padding.
                output = encoder(torch.ones(3, *shape, dtype=dtype, device=like.device))
            break
        except Exception as error:
            failures.append(error)
    else:
        if tuple(sizes) == (None,):
            return Built(encoder, 0, False)
        raise InputError(f"{what} fails on a batch of shape {(3, *shape)}: {failures[0]}")
    if not isinstance(output, torch.Tensor) or output.ndim != 2 or len(output) != 3:
        got = tuple(output.shape) if isinstance(output, torch.Tensor) else type(output).__name__
        raise InputError(f"{what} must return (rows, features), but for 3 rows it returns {got}")
    return Built(encoder, output.shape[1], dtype == torch.long)


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Eval mode, after which each submodule gets its own mode back, frozen ones included."""
    modes = {part: part.training for part in module.modules()}
    if any(modes.values()):
        module.eval()
    try:
        yield
    finally:
        for part, mode in modes.items():
            if part.training != mode:
                part.training = mode
