"""A view that is no single tensor, such as a tokenizer's output."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor


def _tensors(tree: Any) -> Iterator[Tensor]:
    if isinstance(tree, Tensor):
        yield tree
    elif isinstance(tree, Mapping | list | tuple):
        for part in tree.values() if isinstance(tree, Mapping) else tree:
            yield from _tensors(part)


def _mapped(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    kind: Any = type(tree)
    if isinstance(tree, Mapping):
        return kind({name: _mapped(function, part) for name, part in tree.items()})
    if isinstance(tree, list | tuple):
        return getattr(kind, "_make", kind)(_mapped(function, part) for part in tree)
    return function(tree) if isinstance(tree, Tensor) else tree


class Bundle:
    """Dicts and tuples of tensors, each with the rows first. To the code that moves and slices
    rows it looks like a tensor of varying length; only its encoder sees the ``tree``."""

    ndim, dtype = 2, None

    def __init__(self, tree: Any) -> None:
        self.tree, self._first = tree, next(_tensors(tree))
        self.shape, self.device = (len(self._first), 1), self._first.device

    @classmethod
    def wrap(cls, view: Any) -> Any:
        """Anything but such a collection is returned as it is."""
        holds_tensors = not isinstance(view, Tensor) and next(_tensors(view), None) is not None
        return cls(view) if holds_tensors else view

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> "Bundle":
        return Bundle(_mapped(lambda tensor: tensor[rows], self.tree))

    def numel(self) -> int:
        return sum(tensor.numel() for tensor in _tensors(self.tree))

    def to(self, device: torch.device | str, **options: Any) -> "Bundle":
        return Bundle(_mapped(lambda tensor: tensor.to(device, **options), self.tree))

    def split(self, n_rows: int) -> Sequence["Bundle"]:
        return [self[start : start + n_rows] for start in range(0, max(1, len(self)), n_rows)]
