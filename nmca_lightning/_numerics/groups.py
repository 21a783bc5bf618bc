"""Totals and means over groups of rows."""

import numpy as np
import pandas as pd


def codes(values: np.ndarray) -> np.ndarray:
    """Number the distinct values from 0, in order of appearance."""
    return pd.factorize(values, use_na_sentinel=False)[0]


def sums_by(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """(groups, ...) the totals of (rows, ...) values, given each row's code."""
    totals = np.zeros((groups.max() + 1, *values.shape[1:]))
    np.add.at(totals, groups, values)
    return totals


def group_means(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """(groups, ...) the means of the values that are not NaN; 0 where a group has none."""
    known = ~np.isnan(values)
    return sums_by(np.where(known, values, 0), groups) / sums_by(known, groups).clip(1)


def within_groups(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """(rows, ...) values less the mean of their group."""
    return values - group_means(values, groups)[groups]
