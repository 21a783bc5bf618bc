"""What a model remembers of the data that it was fitted to, and the checks that use it."""

import json
import re
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import permutations
from statistics import fmean
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from nmca_lightning._data.rows import Rows
from nmca_lightning._data.streams import blocks
from nmca_lightning._data.viewset import ViewSet, value_codes
from nmca_lightning._notices import notify, some
from nmca_lightning._numerics.budgets import AMPLE_VALUES, FEW_ROWS
from nmca_lightning._numerics.columns import known_mean
from nmca_lightning.errors import InputError
from nmca_lightning.solvers.curves.contest import Choice

Shapes = Sequence[tuple[int | None, ...]]
# The entry of a LightningModule's state_dict that holds the ``Record``.
RECORD = "predictor._extra_state"


@dataclass
class Record:
    """Plain values that travel in the ``state_dict``.

    Attributes:
        names: The views' names.
        channels: Each view's channel names, where it had any.
        data, train: Fingerprints of all rows and of the training rows; empty for a DataLoader's.
        time_order: Whether the latest rows were held out, and not random ones.
        held_out: Each component's correlation on the rows that chose the model's settings. Empty
            if none were held out.
        in_sample: Each component's correlation on the training rows. Empty before a fit.
        curves: For each view, which kind of curve was chosen and why.
        covariates: The name, knots and levels of each covariate that the model removes.
        centres_groups: Whether it also removes each group's offset.
        depths: For each view whose depth is removed, the knots of its log totals and its channels'
            means. None for the other views.
        limits: For each view, the bounds beyond which a cell counts as missing, by the number of
            each channel that had a gross error.
        bandwidth: That of a kernel.
        n_selected: For sparse heads, each view's channels in a component; 0 for "auto".
        ranges: Each table's least and greatest training values, by channel.
        lags: Each view's time lags in rows, or None; empty if no view has any.
        rate: The sampling rate at which they were fitted, if the data had one.
        view_weights: (views, K) each view's weight in ``shared``, if some components belong to only
            a few views. A column of zeros leaves that component to the fusion.
        encoder: What ``encoder="auto"`` stands for on tables.
        n_found: How many components the outputs have, if the evidence kept fewer than were fitted.
        groups: Independent groups of components, once ISA has unmixed them.
    """

    names: list[str]
    channels: list[list[str] | None]
    fitted: bool = False
    data: str = ""
    train: str = ""
    time_order: bool = False
    held_out: list[float] = field(default_factory=list)
    in_sample: list[float] = field(default_factory=list)
    curves: list[Choice] = field(default_factory=list)
    covariates: list[dict[str, Any]] = field(default_factory=list)
    centres_groups: bool = False
    depths: list[dict[str, Any] | None] = field(default_factory=list)
    limits: list[dict[str, list[float]]] = field(default_factory=list)
    bandwidth: float | None = None
    n_selected: list[int] | None = None
    ranges: list[list[list[float]] | None] = field(default_factory=list)
    lags: list[list[int] | None] = field(default_factory=list)
    rate: float | None = None
    view_weights: list[list[float]] | None = None
    encoder: str = ""
    n_found: int | None = None
    groups: list[list[int]] | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Copies share the lists that have an entry for each channel, and are never edited."""
        memo |= {id(own): own for own in (self.channels, self.ranges, self.depths)}
        return type(self)(**deepcopy(vars(self), memo))

    def to_tensor(self) -> Tensor:
        """JSON's bytes, since tools expect nothing but tensors in a ``state_dict``."""
        return torch.frombuffer(bytearray(json.dumps(vars(self)).encode()), dtype=torch.uint8)

    @classmethod
    def from_tensor(cls, stored: Tensor) -> Self:
        return cls(**json.loads(stored.numpy(force=True).tobytes()))

    @property
    def score(self) -> float:
        """The mean correlation on held-out rows or, without any, on the training rows."""
        return fmean(self.held_out or self.in_sample)

    @property
    def adjusts(self) -> bool:
        return bool(self.covariates) or self.centres_groups or any(self.depths)

    def remember(self, rows: Rows) -> None:
        """Note which data, and which rows of it, the model is fitted to."""
        self.data = Rows(rows.data, np.arange(len(rows.data))).fingerprint()
        self.train = rows.fingerprint()
        self.names, self.channels = rows.data.names, rows.data.channels
        self.lags, self.rate = rows.data.lags, rows.data.rate if rows.data.lags else None

    def check_covariates(self, data: ViewSet) -> None:
        known = [covariate["name"] for covariate in self.covariates]
        if known != sorted(data.covariates):
            raise InputError(
                f"The model was fitted with the covariates {some(known) or 'none'}, but is given "
                f"{some(sorted(data.covariates)) or 'none'}"
            )
        for covariate in self.covariates:
            name, knots = covariate["name"], covariate["knots"]
            codes = value_codes(values := data.covariates[name])
            if not knots:
                if len(new := values[~np.isin(codes, covariate["levels"]) & ~np.isnan(codes)]):
                    notify(
                        f"The fit never saw {some(pd.unique(new))} as {name!r}; it removes the mean"
                    )
            elif len(text := values[np.isnan(pd.to_numeric(values, "coerce")) & ~np.isnan(codes)]):
                raise InputError(f"{name!r} was fitted as numbers, but holds {some(text)}")
            elif len(far := values[np.abs(codes - np.mean(knots)) > 1.5 * np.ptp(knots)]):
                notify(
                    f"{name!r} is far outside the training range in {len(far)} rows: {some(far)}"
                )

    def check_views(self, data: ViewSet) -> None:
        """Refuse views whose order, channels or covariates are not those of the fit."""
        names, channels = data.names, data.channels
        self.check_order(names)
        self.check_covariates(data)
        for name, known, given in zip(names, self.channels, channels, strict=True):
            if known is None or given is None or known == given:
                continue
            if lacking := sorted(set(known) - set(given)):
                raise InputError(
                    f"{name} lacks channels that the model was fitted to: {some(lacking)}"
                )
            raise InputError(f"{name} must have its channels in the fitted order: {some(known)}")

    def note_far_rows(self, data: ViewSet) -> None:
        """Name the rows whose components rest on curves that are extended far past their data."""
        for name, view, limits in zip(data.names, data.views, self.ranges, strict=False):
            if view is None or limits is None:
                continue
            if len(far := _far_rows(view, *np.array(limits))):
                notify(
                    f"{len(far):,} of {len(data):,} rows of {name} lie far outside the training "
                    f"range, so their components are unreliable: {some(data.row_ids[far])}"
                )

    def check_order(self, names: Sequence[str | None]) -> None:
        """Refuse a view whose name has the words that set another fitted view apart, and none of
        its own. Equal headers would let such a swap through."""
        fitted = [_words(name) for name in self.names]
        for own, other in permutations(range(len(names)), 2):
            given, theirs = _words(names[own] or ""), fitted[other] - fitted[own]
            if theirs and theirs <= given and not (fitted[own] - fitted[other]) & given:
                raise InputError(
                    f"{names[own]} is given as view {own + 1}, but the model was fitted to "
                    f"{', '.join(self.names)}, in that order. Reorder or rename the views"
                )


def training_ranges(rows: Rows, shapes: Shapes) -> list[list[list[float]] | None]:
    """``Record.ranges``, from a bounded sample of the rows."""
    found: dict[int, list[np.ndarray]] = {
        index: [] for index, shape in enumerate(shapes) if len(shape) == 1 and shape[0]
    }
    for block in rows.sample(max(FEW_ROWS, AMPLE_VALUES // 4 // rows.row_values)) if found else ():
        for index, ends in found.items():
            ends += [
                pick.reduce(block.views[index].numpy(force=True)) for pick in (np.fmin, np.fmax)
            ]
    return [
        [pick.reduce(found[index]).tolist() for pick in (np.fmin, np.fmax)]
        if index in found
        else None
        for index in range(len(shapes))
    ]


def _far_rows(view: Any, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """The rows whose channels pass their limits, in root mean square, by half their range."""
    widths, far = np.where(high > low, high - low, np.inf), [np.arange(0)]
    floor, ceiling = low - widths / 2, high + widths / 2
    for start, block in blocks(view):
        rows = np.unique(np.flatnonzero((block < floor) | (block > ceiling)) // len(widths))
        excess = (block[rows] - block[rows].clip(low, high)) / widths
        far.append(start + rows[known_mean(np.square(excess).T) > 0.5**2])
    return np.concatenate(far)


def _words(name: str) -> set[str]:
    return set(re.findall(r"[^\W\d_]+\d*|\d+", name.casefold()))


def check_shapes(expected: Shapes, views: Sequence[Any], names: Sequence[str]) -> None:
    """Each of ``views`` is None, or has rows of the expected shape, where None is any length."""
    if len(views) != len(expected):
        raise InputError(f"The model takes {len(expected)} views, not {len(views)}")
    for view, shape, name in zip(views, expected, names, strict=True):
        found = tuple(getattr(view, "shape", ()))
        fits = len(found) == len(shape) + 1 and all(
            size is None or size == given for size, given in zip(shape, found[1:], strict=True)
        )
        if view is not None and not fits:
            wanted = ", ".join(map(str, shape))
            raise InputError(f"{name} has shape {found}, but the model takes (rows, {wanted})")
