"""Costly results for single rows, kept while one fit reads the same rows many times."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import torch
from torch import Tensor

from nmca_lightning._data.repeats import row_keys

_MOST_ROWS = 50_000
_MEMORY: ContextVar[dict[Hashable, dict[int, np.ndarray]] | None] = ContextVar("rows", default=None)


@contextmanager
def remembering() -> Iterator[None]:
    token = _MEMORY.set({} if (outer := _MEMORY.get()) is None else outer)
    try:
        yield
    finally:
        _MEMORY.reset(token)


def remembered(function: Callable[[Tensor], Tensor], name: Tensor, view: Tensor) -> Tensor:
    """(rows, n) a ``function`` of each row of a (rows, channels) view. While ``remembering``, it
    is called only on rows that are new to it.

    Args:
        name: Values that tell this function from others, and that its copies have too.
    """
    if torch.compiler.is_exporting() or (memory := _MEMORY.get()) is None:
        return function(view)
    if not view.is_cpu or view.requires_grad or not len(view):
        return function(view)
    known = memory.setdefault(name.numpy().tobytes(), {})
    if len(known) > _MOST_ROWS:
        known.clear()
    keys = row_keys(view.double().numpy()).tolist()
    if new := [row for row, key in enumerate(keys) if key not in known]:
        known.update(zip([keys[row] for row in new], function(view[new]).numpy(), strict=True))
    return torch.from_numpy(np.array([known[key] for key in keys]))
