"""Paired views, as every model takes them."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from nmca_lightning._data.windows import Windows


class Home(NamedTuple):
    """A view's file, and its modality or feature type there. Either may be empty."""

    file: str
    modality: str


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
        covariates: (rows,) columns by name, which every model removes. Those of objects are
            categorical.
        limits: ``Record.limits``, once the gross errors have been looked for.
        depth: For each view, whether models also remove what its rows' totals explain of it.
        sources: (rows, K) the true shared components. They too only score results.
        paired: Rising numbers of the rows that have two views or more; None if all do.
        joined: Whether the views' rows had to be rearranged to match their ids.
        caveats: Sentences on how the data was read, which a verdict on it must repeat.
        objection: Why the views may be looked at but not fitted, if that is so.
        segments: (rows,) rising codes of the unbroken stretches of time, which no lag leaves.
        rate: Rows a second, in a recording.
        homes: By view name, where those views lie that came from an AnnData or a MuData.
        rematched: Whether the channels had to be rearranged to match those of a fit.
    """

    views: list[Any]
    names: list[str]
    channels: list[list[str] | None]
    row_ids: np.ndarray
    labels: np.ndarray | None = None
    groups: np.ndarray | None = None
    sources: np.ndarray | None = None
    paired: np.ndarray | None = None
    covariates: dict[str, np.ndarray] = field(default_factory=dict)
    limits: list[dict[str, list[float]]] | None = None
    depth: tuple[bool, ...] = ()
    joined: bool = False
    caveats: tuple[str, ...] = ()
    objection: str | None = None
    segments: np.ndarray | None = None
    rate: float | None = None
    homes: dict[str, Home] = field(default_factory=dict)
    rematched: bool = False

    def __len__(self) -> int:
        return len(self.row_ids)

    @cached_property
    def context(self) -> np.ndarray | None:
        """(rows, covariates + 1) the codes of the covariates, by name, and then of the group."""
        if not self.covariates and self.groups is None:
            return None
        groups = np.full(len(self), np.nan) if self.groups is None else self.groups
        columns = [self.covariates[name] for name in sorted(self.covariates)]
        return np.column_stack([value_codes(column) for column in (*columns, groups)])

    @property
    def group_noun(self) -> str:
        """What the groups are: the user's own, or those that a recording was cut into."""
        if self.rate is None or self.groups is None or self.segments is None:
            return "group"
        is_cut = (self.groups[1:] != self.groups[:-1]) & (np.diff(self.segments) == 0)
        return "block of time" if is_cut.any() else "trial"

    @property
    def lags(self) -> list[list[int] | None]:
        """Each view's lags in rows; empty if no view has any."""
        found = [view.lags if isinstance(view, Windows) else None for view in self.views]
        return found if any(found) else []

    @property
    def columns(self) -> list[list[str] | None]:
        """The names of each view's flattened cells: its channels, each at every lag."""
        found = list(self.channels)
        for index, lags in enumerate(self.lags):
            if lags:
                numbered = [f"channel {c + 1}" for c in range(self.views[index].shape[1])]
                found[index] = [
                    f"{c} at lag {lag}" for c in found[index] or numbered for lag in lags
                ]
        return found

    @property
    def shapes(self) -> list[int | tuple[int, ...]]:
        """A width for each table of channels, a tuple for each stack of images."""
        return [v.shape[1] if len(v.shape) == 2 else tuple(v.shape[1:]) for v in self.views]


def default_names(n_views: int) -> list[str]:
    return [f"view{index}" for index in range(n_views)]


def component_names(count: int) -> list[str]:
    return [f"shared_{k + 1}" for k in range(count)]


def value_codes(values: np.ndarray) -> np.ndarray:
    """(rows,) numbers as they are, a hash for text, and NaN for what is missing. A value has the
    same code in any data set."""
    if values.dtype.kind in "biuf":
        return values.astype(float)
    places, levels = pd.factorize(values)
    text = pd.Series(levels).astype(str).str.strip().str.casefold()
    hashes = (pd.util.hash_array(text.to_numpy(object)) >> np.uint64(12)).astype(float)
    numbers = pd.to_numeric(text, errors="coerce").to_numpy(float)
    found = np.where(text == "", np.nan, np.where(np.isfinite(numbers), numbers, hashes))
    return np.append(found, np.nan)[places]
