"""Paired views, and the checks that all data passes on its way in."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nmca_lightning.errors import InputError


@dataclass(frozen=True)
class ViewSet:
    """Checked views with paired rows, and what is known about those rows.

    Attributes:
        views: One (rows, *shape) array a view. Other code needs only ``shape`` and indexing by
            rising row numbers.
        names: What each view is called in messages and outputs.
        channels: Each view's channel names, or None where the data has none.
        row_ids: (rows,) ids to write beside results.
        labels: (rows,) classes. They score results and never guide a fit.
        groups: (rows,) rows of one group stay on one side of every split.
        sources: (rows, K) the true shared components. They too only score results.
    """

    views: list[Any]
    names: list[str]
    channels: list[list[str] | None]
    row_ids: np.ndarray
    labels: np.ndarray | None = None
    groups: np.ndarray | None = None
    sources: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.row_ids)

    @property
    def shapes(self) -> list[int | tuple[int, ...]]:
        """A width for each table of channels, a tuple for each stack of images."""
        return [v.shape[1] if len(v.shape) == 2 else tuple(v.shape[1:]) for v in self.views]


def default_names(n_views: int) -> list[str]:
    return [f"view{index}" for index in range(n_views)]


def channel_names(view: Any) -> list[str] | None:
    """The column names of a data frame; None for a plain array."""
    return [str(column) for column in view.columns] if hasattr(view, "columns") else None


def check_view(view: ArrayLike, name: str) -> np.ndarray:
    """Return ``view`` as a finite (rows, *shape) array of real numbers."""
    try:
        array = np.asarray(view)
        if array.dtype.kind not in "fiuc":
            array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must hold only numbers: {error}") from error
    if array.dtype.kind == "c":
        raise InputError(f"{name} holds complex numbers; give real and imaginary parts as channels")
    if array.ndim < 2 or 0 in array.shape:
        raise InputError(f"{name} has shape {array.shape}; a view is (rows, channels), not empty")
    finite = np.isfinite(array).reshape(len(array), -1)
    if not finite.all():
        row, column = np.argwhere(~finite)[0]
        channels = channel_names(view)
        raise InputError(
            f"{name} holds {np.sum(~finite)} NaN or infinite values, the first in row {row}, "
            f"column {repr(channels[column]) if channels else column}"
        )
    return array


def check_pairing(views: Sequence[Any], names: Sequence[str]) -> None:
    counts = [view.shape[0] for view in views]
    if len(set(counts)) > 1:
        sizes = ", ".join(f"{name} has {count}" for name, count in zip(names, counts, strict=True))
        raise InputError(f"Views must have the same number of rows, one a sample: {sizes}")


def pair_views(
    views: Sequence[ArrayLike],
    names: Sequence[str] | None = None,
    labels: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    sources: ArrayLike | None = None,
) -> ViewSet:
    """Check two or more views, and anything given per row, against each other."""
    if not isinstance(views, Sequence) or len(views) < 2:
        raise InputError("Give a list of two or more views, each (rows, channels)")
    names = default_names(len(views)) if names is None else list(names)
    arrays = [check_view(view, name) for view, name in zip(views, names, strict=True)]
    check_pairing(arrays, names)
    n_rows = len(arrays[0])
    return ViewSet(
        views=arrays,
        names=names,
        channels=[channel_names(view) for view in views],
        row_ids=np.arange(n_rows),
        labels=_per_row(labels, "labels", n_rows),
        groups=_per_row(groups, "groups", n_rows),
        sources=None if sources is None else check_view(sources, "sources"),
    )


def _per_row(values: ArrayLike | None, name: str, n_rows: int) -> np.ndarray | None:
    if values is None:
        return None
    array = np.asarray(values)
    if array.shape not in ((n_rows,), (n_rows, 1)):
        raise InputError(
            f"{name} has shape {array.shape}; give one value for each of {n_rows} rows"
        )
    return array.reshape(n_rows)
