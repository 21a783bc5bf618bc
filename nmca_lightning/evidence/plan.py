"""Which rows are held out to test a fit."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nmca_lightning._data.lags import apart_from
from nmca_lightning._data.rows import Rows
from nmca_lightning._data.splits import N_FOLDS, Splitter, codes
from nmca_lightning._predictor.adjustment import describe_covariates
from nmca_lightning.errors import InputError

# Up to this many rows, the final model is fitted to all of them.
MANY_ROWS = 20_000
_MOST_VALUES, _FEW_UNITS = 2**27, 20
_HELD_SHARE, _LARGE_HELD_SHARE, _MOST_HELD = 0.3, 0.15, 10_000


@dataclass(frozen=True)
class Design:
    """How rows depend on each other. Each array is (rows,), and None stands for single rows.

    Attributes:
        rows: Those that the tests use.
        serial: Whether neighbouring rows depend on each other.
        whole: Groups that no fold splits.
        units: Groups that a test takes to be independent of each other.
        strata: Groups about whose own means correlations are taken.
        runs: Stretches that may be classes or sessions. A component must also hold within them.
        splitter: The user's scikit-learn splitter, which then makes the folds.
        noun: What the groups are called.
    """

    rows: Rows
    serial: bool = False
    whole: np.ndarray | None = None
    units: np.ndarray | None = None
    strata: np.ndarray | None = None
    runs: np.ndarray | None = None
    splitter: Any = None
    noun: str = "group"


@dataclass(frozen=True)
class Plan:
    """Folds, and how their held-out rows, laid end to end, depend on each other.

    Attributes:
        folds: The training rows and the held-out rows of each.
        units, strata: (held-out rows,) codes, as in ``Design``.
        runs: (all the data's rows,) those of ``Design``.
        scheme: All this in one sentence.
    """

    folds: list[tuple[Rows, Rows]]
    serial: bool
    units: np.ndarray
    strata: np.ndarray
    runs: np.ndarray | None
    scheme: str

    def bounded(self) -> "Plan":
        """With no more training rows than an extra fit should take."""
        most = min(MANY_ROWS, max(MANY_ROWS // 4, _MOST_VALUES // self.folds[0][0].row_values))
        if all(train.count <= most for train, _ in self.folds):
            return self
        folds = [(train.sample(most), held) for train, held in self.folds]
        scheme = f"{self.scheme[:-1]}; they tested a fit to {most:,} of the others."
        return replace(self, folds=folds, scheme=scheme)


def _scheme(design: Design, held: list[np.ndarray]) -> str:
    n_rows, noun, serial = design.rows.count, design.noun, design.serial
    if design.splitter is not None:
        text = f"The {n_rows:,} rows were split by {type(design.splitter).__name__}"
    elif len(held) > 1:
        parts = "unbroken stretches" if serial else "random folds"
        text = f"The {n_rows:,} rows were cross-validated in {len(held)} {parts}"
    else:
        which = "The last" if serial else "A random"
        text = f"{which} {len(held[0]):,} of the {n_rows:,} rows were held out"
    text += f", keeping each {noun} whole" * (design.whole is not None and design.splitter is None)
    text += ", as the rows look ordered in time" * (serial and design.splitter is None)
    if design.strata is not None:
        text += f"; correlations are taken within each of {design.strata.max() + 1} {noun}s"
    if design.runs is not None:
        text += (
            f". They come in {design.runs.max() + 1} runs, which may be classes or sessions, so a "
            "component must also hold within the runs"
        )
    return f"{text}."


def _users_folds(design: Design) -> list[tuple[np.ndarray, np.ndarray]]:
    rows = design.rows
    labels = None if rows.data.labels is None else rows.data.labels[rows.index]
    try:
        folds = design.splitter.split(np.zeros((rows.count, 1)), labels, rows.groups)
        return [(np.sort(train), np.sort(held)) for train, held in folds]
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(
            f"cv must be a scikit-learn splitter that suits the rows, as KFold(5) is: {error}"
        ) from error


def plan_folds(design: Design, cross_validate: bool = False) -> Plan:
    """Hold out one part of the rows, or each in turn. The same rows always get the same plan."""
    rows, n_rows = design.rows, design.rows.count
    if design.splitter is not None:
        folds = _users_folds(design)
        # A splitter that holds out unbroken stretches says that the order matters.
        stretches = all(np.ptp(held) < len(held) > 1 for _, held in folds)
        design = replace(design, serial=stretches and design.units is None)
    else:
        splitter = Splitter(n_rows, design.whole, design.serial)
        if cross_validate:
            numbers = splitter.folds(min(N_FOLDS, splitter.n_units))
            parts = [np.flatnonzero(numbers == fold) for fold in np.unique(numbers)]
        else:
            # A test's degrees of freedom are its units, however many rows each has.
            needed = 0 if design.units is None else _FEW_UNITS / splitter.n_units
            large = max(min(_LARGE_HELD_SHARE, _MOST_HELD / n_rows), min(_HELD_SHARE, needed))
            parts = [splitter.hold_out(_HELD_SHARE if n_rows <= MANY_ROWS else large)]
        folds = [(splitter.training_rows(held), held) for held in parts]
    # One group can be far more rows than a test needs.
    tested = [held[:MANY_ROWS] for _, held in folds]
    every = np.concatenate(tested)
    strata = np.repeat(np.arange(len(tested)) * design.serial, [len(held) for held in tested])
    if design.strata is not None:
        strata = strata + len(tested) * design.strata[every]
    for covariate in describe_covariates(rows):
        if covariate["levels"]:
            levels = codes(rows.data.covariates[covariate["name"]][rows.index]) + 1
            # A fit cannot remove a level that it never saw, such as a site that is held out whole.
            unseen = [
                levels[held] * ~np.isin(levels[held], levels[train])
                for (train, _), held in zip(folds, tested, strict=True)
            ]
            strata = codes(strata) * (levels.max() + 1) + np.concatenate(unseen)
    runs = None
    if design.runs is not None:
        runs = np.zeros(len(rows.data), int)
        runs[rows.index] = design.runs
    return Plan(
        folds=[
            (
                Rows(rows.data, apart_from(rows.data, rows.index[train], rows.index[held])),
                Rows(rows.data, rows.index[held]),
            )
            for (train, _), held in zip(folds, tested, strict=True)
        ],
        serial=design.serial,
        units=codes(every if design.units is None else design.units[every]),
        strata=codes(strata),
        runs=runs,
        scheme=_scheme(design, [held for _, held in folds]),
    )
