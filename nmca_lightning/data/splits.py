"""Which rows train, validate and test."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from nmca_lightning.errors import InputError

N_FOLDS = 5
_RUNS_PER_FOLD = 8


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


def random_split(
    n_rows: int,
    val_fraction: float,
    test_fraction: float,
    seed: int,
    groups: np.ndarray | None = None,
) -> Split:
    """Hold out a fraction of the rows at random, or of the groups where there are groups."""
    if min(val_fraction, test_fraction) < 0 or val_fraction + test_fraction >= 1:
        raise InputError(
            f"val_fraction ({val_fraction}) and test_fraction ({test_fraction}) must not be "
            "negative, and must sum to less than 1"
        )
    if not val_fraction and not test_fraction:
        return Split(np.arange(n_rows), np.arange(0), np.arange(0))
    units = np.arange(n_rows) if groups is None else codes(groups)
    n_units = int(units.max()) + 1
    # A correlation needs three rows; one group is usually many.
    least = 3 if groups is None else 1
    n_val, n_test = (
        max(least, round(f * n_units)) if f else 0 for f in (val_fraction, test_fraction)
    )
    if n_val + n_test >= n_units:
        raise InputError(
            f"Too few {'rows' if groups is None else 'groups'}: holding out {n_val} to validate "
            f"and {n_test} to test leaves none of the {n_units} to train on"
        )
    rank = np.random.default_rng(seed).permutation(n_units)[units]
    return Split(
        train=np.flatnonzero(rank >= n_test + n_val),
        val=np.flatnonzero((rank >= n_test) & (rank < n_test + n_val)),
        test=np.flatnonzero(rank < n_test),
    )


def fold_numbers(n_rows: int, groups: np.ndarray | None = None) -> np.ndarray:
    """(rows,) the cross-validation fold of each row.

    Runs of neighbouring rows are dealt out in turn. Rows in time order then rarely have a near
    copy in another fold, and rows sorted by class still put every class in every fold.
    """
    if groups is not None and (units := codes(groups)).max() + 1 >= N_FOLDS:
        return units % N_FOLDS
    n_runs = min(n_rows, N_FOLDS * _RUNS_PER_FOLD)
    return np.arange(n_rows) * n_runs // n_rows % N_FOLDS
