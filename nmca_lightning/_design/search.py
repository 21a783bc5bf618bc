"""The one search for a design: what the user stated first, and then what the rows show."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Literal, Protocol

import numpy as np
import pandas as pd

from nmca_lightning._design.design import MANY_GROUPS, Design, Fold
from nmca_lightning._design.order import find_order
from nmca_lightning._design.repeats import equal_rows, near_copies
from nmca_lightning._numerics.groups import codes, group_means
from nmca_lightning.errors import InputError

# Principal components that stand for a view.
_SIGNALS = 16


class Splitter(Protocol):
    def split(self, X: np.ndarray, y: Any, groups: Any) -> Iterable[Fold]: ...


CV = Literal["independent", "time"] | int | Splitter | None


def _signals(ranks: np.ndarray) -> np.ndarray:
    """(rows, signals) the leading principal components, at unit variance."""
    centred = np.nan_to_num(ranks / (np.isfinite(ranks).sum(axis=0) + 1) - 0.5)
    squares, axes = np.linalg.eigh(centred.T @ centred / len(centred))
    kept = np.flatnonzero(squares > 1e-10)[-_SIGNALS:]
    return centred @ (axes[:, kept] / np.sqrt(squares[kept]))


def _turns(ranks: list[np.ndarray], units: np.ndarray, strata: np.ndarray | None) -> np.ndarray:
    """The rows in a random order that follows from their ranks, and not from the order of rows or
    of columns. Each unit, and each stratum, stays in one piece."""
    keys = np.zeros(len(units), np.uint64)
    for view in ranks:
        keys = pd.util.hash_array(keys) + pd.util.hash_array(view.ravel()).reshape(view.shape).sum(
            1
        )
    levels = (units,) if strata is None else (units, strata)
    return np.lexsort([keys, *(pd.Series(keys).groupby(g).transform("min") for g in levels)])


def _stated_folds(
    splitter: Splitter, rows: np.ndarray, labels: np.ndarray | None, groups: np.ndarray | None
) -> list[Fold]:
    try:
        folds = list(splitter.split(np.zeros((len(rows), 1)), labels, groups))
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(
            'cv must be "independent", "time", two or more folds, or a scikit-learn splitter that '
            f"suits the rows, as KFold(5) is: {error}"
        ) from error
    return [(np.sort(train), np.sort(test)) for train, test in folds]


def find_design(
    tables: list[np.ndarray],
    rows: np.ndarray,
    groups: np.ndarray | None = None,
    labels: np.ndarray | None = None,
    cv: CV = None,
    is_series: bool = False,
    noun: str = "group",
) -> tuple[Design, np.ndarray]:
    """The design, and the ``rows`` in the order in which it holds them out.

    Args:
        tables: Some channels of each view, (rows, channels).
        rows: (rows,) their rising numbers in the data.
        labels: They serve only a splitter that stratifies.
        is_series: The rows are known to be instants, as they have lags or a sampling rate.
        noun: What the groups are. Only the user's own can be worked within.
    """
    design, order = Design(np.arange(0), is_stated=cv is not None), None
    if isinstance(cv, int | np.integer) and cv > 1:
        design = replace(design, stated_folds=int(cv), is_stated=False)
    elif cv in ("independent", "time"):
        order = str(cv)
    elif cv is not None:
        folds = _stated_folds(cv, rows, labels, groups)  # type: ignore[arg-type]
        named = type(cv).__name__, [(rows[train], rows[test]) for train, test in folds]
        design = replace(design, stated_folds=named)
        # A splitter that holds out unbroken stretches says that the order matters.
        stretches = groups is None and all(np.ptp(test) < len(test) > 1 for _, test in folds)
        order = "time" if stretches else "independent"

    ranks = [pd.DataFrame(table).rank().to_numpy() for table in tables]
    signals, strata = [_signals(view) for view in ranks], None
    units = None if groups is None else codes(groups)
    if units is not None and units.max() + 1 in (1, len(rows)):
        units = None
    is_many = units is not None and units.max() + 1 >= MANY_GROUPS
    if is_series and order is None and (not is_many or noun == "block of time"):
        order = "time"
    if units is not None and not is_many and noun == "group":
        units, strata = None, units
    if units is None and order != "time":
        units, noun = equal_rows(np.hstack(ranks), 1 / 2), "set of repeated rows"
    order = order or find_order(
        signals if units is None else [group_means(x, units) for x in signals]
    )
    if order != "time" and noun == "set of repeated rows":
        # Rows may also repeat in one view alone, as a genotype does at each visit.
        is_whole = np.all([np.isfinite(view).any(axis=1) for view in ranks], axis=0)
        found = [units, *map(equal_rows, ranks), near_copies(np.hstack(signals), is_whole)]
        units = min((sets for sets in found if sets is not None), key=np.max, default=None)
    if units is None:
        units, noun = np.arange(len(rows)), ""

    turns = np.argsort(-units, kind="stable") if order == "time" else _turns(ranks, units, strata)

    def spread(values: np.ndarray, places: np.ndarray) -> np.ndarray:
        every = np.full(rows.max() + 1, -1)
        every[places] = values
        return every

    design = replace(design, units=spread(codes(units[turns]), rows[turns]), order=order, noun=noun)
    return replace(design, strata=None if strata is None else spread(strata, rows)), rows[turns]
