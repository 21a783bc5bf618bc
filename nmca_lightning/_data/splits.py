"""Which rows train, validate and test."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from nmca_lightning.errors import InputError

N_FOLDS = 5
_RUNS_PER_FOLD = 8
_EMBARGO_SHARE, _LONGEST_EMBARGO = 0.05, 1000


@dataclass(frozen=True)
class Split:
    """Rising row numbers of each part."""

    train: np.ndarray
    val: np.ndarray
    test: np.ndarray


def codes(values: np.ndarray) -> np.ndarray:
    """Number the distinct values from 0, in order of appearance."""
    return pd.factorize(values, use_na_sentinel=False)[0]


def sums_by(values: np.ndarray, units: np.ndarray) -> np.ndarray:
    """(units, ...) the totals of (rows, ...) values, given each row's code."""
    totals = np.zeros((units.max() + 1, *values.shape[1:]))
    np.add.at(totals, units, values)
    return totals


def means_by(values: np.ndarray, units: np.ndarray, known: np.ndarray | None = None) -> np.ndarray:
    """(rows, ...) for each row, its unit's mean over the values that are ``known``, or 0."""
    known = np.broadcast_to(True if known is None else known, values.shape)
    return (sums_by(np.where(known, values, 0), units) / sums_by(known, units).clip(1))[units]


class Splitter:
    """The one way to hold rows out. A group stays whole, and rows in time order are held out in
    unbroken stretches.

    Args:
        groups: (rows,) each row's group, if there are groups.
        serial: Whether neighbouring rows depend on each other.
        seed: Shuffles the units, unless they are in time order.

    Attributes:
        units: (rows,) codes of what stays whole: groups, or else single rows.
    """

    def __init__(
        self, n_rows: int, groups: np.ndarray | None = None, serial: bool = False, seed: int = 0
    ) -> None:
        self.grouped, self.serial, self.seed = groups is not None, serial, seed
        self.units = np.arange(n_rows) if groups is None else codes(groups)
        self.n_units = int(self.units.max(initial=-1)) + 1

    @cached_property
    def places(self) -> np.ndarray:
        """(rows,) the turn in which each row's unit is held out. The latest go first."""
        if self.serial:
            return self.n_units - 1 - self.units
        return np.random.default_rng(self.seed).permutation(self.n_units)[self.units]

    def split(self, val_fraction: float, test_fraction: float) -> Split:
        """Hold out these fractions of the units."""
        if min(val_fraction, test_fraction) < 0 or val_fraction + test_fraction >= 1:
            raise InputError(
                f"val_fraction ({val_fraction}) and test_fraction ({test_fraction}) must not be "
                "negative, and must sum to less than 1"
            )
        if not val_fraction and not test_fraction:
            return Split(np.arange(len(self.units)), np.arange(0), np.arange(0))
        # A correlation needs three rows; one group is usually many.
        least = 1 if self.grouped else 3
        n_val, n_test = (
            max(least, round(f * self.n_units)) if f else 0 for f in (val_fraction, test_fraction)
        )
        if n_val + n_test >= self.n_units:
            raise InputError(
                f"Too few {'groups' if self.grouped else 'rows'}: holding out {n_val} to validate "
                f"and {n_test} to test leaves none of the {self.n_units} to train on"
            )
        return Split(
            train=np.flatnonzero(self.places >= n_test + n_val),
            val=np.flatnonzero((self.places >= n_test) & (self.places < n_test + n_val)),
            test=np.flatnonzero(self.places < n_test),
        )

    def hold_out(self, share: float) -> np.ndarray:
        """Rising numbers of the rows of whole units that come nearest to this share of the rows."""
        taken = np.bincount(self.places).cumsum()[:-1]
        return np.flatnonzero(self.places <= np.abs(taken - share * len(self.units)).argmin())

    def folds(self, n_folds: int) -> np.ndarray:
        """(rows,) the cross-validation fold of each row."""
        return self.places * n_folds // self.n_units

    def training_rows(self, held: np.ndarray) -> np.ndarray:
        """The rows that may train a fit which ``held`` tests; in time order, not its neighbours."""
        trains = np.ones(len(self.units), bool)
        embargo = min(_LONGEST_EMBARGO, int(_EMBARGO_SHARE * len(trains))) * self.serial
        trains[held] = trains[max(0, held[0] - embargo) : held[0]] = False
        trains[held[-1] : held[-1] + embargo + 1] = False
        return np.flatnonzero(trains)

    def interleaved_folds(self) -> np.ndarray:
        """(rows,) folds that suit rows in any order, for choosing settings.

        Runs of neighbouring rows are dealt out in turn. Rows in time order then rarely have a near
        copy in another fold, and rows sorted by class still put every class in every fold.
        """
        if self.grouped and self.n_units >= N_FOLDS:
            return self.units % N_FOLDS
        n_rows = len(self.units)
        return np.arange(n_rows) * min(n_rows, N_FOLDS * _RUNS_PER_FOLD) // n_rows % N_FOLDS
