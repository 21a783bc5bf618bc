"""Paired views, as every model takes them."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class ViewSet:
    """Checked views with paired rows, and what is known about those rows.

    Attributes:
        views: One (rows, *shape) array or stream a view, with NaN for what is missing. Other
            code needs only ``shape`` and indexing by rising row numbers.
        names: What each view is called in messages and outputs.
        channels: Each view's channel names, or None where the data has none.
        row_ids: (rows,) ids to write beside results.
        labels: (rows,) classes. They score results and never guide a fit.
        groups: (rows,) rows of one group stay on one side of every split.
        sources: (rows, K) the true shared components. They too only score results.
        paired: Rising numbers of the rows that have two views or more; None if all do.
        joined: Whether the views' rows had to be rearranged to match their ids.
        caveats: Sentences on how the data was read, which a verdict on it must repeat.
        objection: Why the views may be looked at but not fitted, if that is so.
    """

    views: list[Any]
    names: list[str]
    channels: list[list[str] | None]
    row_ids: np.ndarray
    labels: np.ndarray | None = None
    groups: np.ndarray | None = None
    sources: np.ndarray | None = None
    paired: np.ndarray | None = None
    joined: bool = False
    caveats: tuple[str, ...] = ()
    objection: str | None = None

    def __len__(self) -> int:
        return len(self.row_ids)

    @property
    def shapes(self) -> list[int | tuple[int, ...]]:
        """A width for each table of channels, a tuple for each stack of images."""
        return [v.shape[1] if len(v.shape) == 2 else tuple(v.shape[1:]) for v in self.views]


def default_names(n_views: int) -> list[str]:
    return [f"view{index}" for index in range(n_views)]
