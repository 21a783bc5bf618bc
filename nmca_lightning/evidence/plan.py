"""Which rows are held out to judge a fit."""

from dataclasses import dataclass, replace

import numpy as np

from nmca_lightning.data.rows import Rows
from nmca_lightning.data.splits import Splitter, codes

# Up to this many rows, the final model is fitted to all of them.
MANY_ROWS = 20_000
_HELD_SHARE, _LARGE_HELD_SHARE, _MOST_HELD = 0.3, 0.15, 10_000
# Fewer held-out groups than this cannot serve as the units of a test.
_ENOUGH_GROUPS = 10


@dataclass(frozen=True)
class Plan:
    """Folds, and how their held-out rows, laid end to end, depend on each other.

    Attributes:
        folds: The training rows and the held-out rows of each.
        serial: Whether neighbouring rows depend on each other.
        strata: (held-out rows,) codes. Correlations are taken about each stratum's own mean.
        groups: (held-out rows,) codes of the groups that are a test's units, if there are enough.
        scheme: All this in one sentence.
    """

    folds: list[tuple[Rows, Rows]]
    serial: bool
    strata: np.ndarray
    groups: np.ndarray | None
    scheme: str

    def bounded(self) -> "Plan":
        """With no more training rows than an extra fit should take."""
        if all(train.count <= MANY_ROWS for train, _ in self.folds):
            return self
        folds = [(train.sample(MANY_ROWS), held) for train, held in self.folds]
        scheme = f"{self.scheme[:-1]}; they judged a fit to {MANY_ROWS:,} of the others."
        return replace(self, folds=folds, scheme=scheme)


def _fold_count(n_rows: int, n_units: int, serial: bool) -> int:
    if n_rows <= 150:
        return min(10 if n_rows <= 60 else 5, n_units)
    few_groups = n_units < _ENOUGH_GROUPS / _HELD_SHARE and not serial
    return min(3, n_units) if n_rows <= 500 or few_groups else 1


def _scheme(held: list[np.ndarray], n_rows: int, serial: bool, grouped: bool) -> str:
    whole = ", keeping each group whole" if grouped else ""
    why = ", as the rows look ordered in time" if serial else ""
    if len(held) > 1:
        parts = "unbroken stretches" if serial else "random folds"
        return f"The {n_rows:,} rows were cross-validated in {len(held)} {parts}{whole}{why}."
    which = f"The last {len(held[0]):,}" if serial else f"A random {len(held[0]):,}"
    return f"{which} of the {n_rows:,} rows were held out{whole}{why}."


def plan_folds(rows: Rows, serial: bool, cross_validate: bool = False) -> Plan:
    """Hold out one part of ``rows``, or each in turn if they are few and ``cross_validate``.

    The same rows always get the same plan.
    """
    n_rows = rows.count
    groups = None if rows.data.groups is None else codes(rows.data.groups[rows.index])
    groups = groups if groups is not None and groups.any() else None
    splitter = Splitter(n_rows, groups, serial)
    n_folds = _fold_count(n_rows, splitter.n_units, serial) if cross_validate else 1
    if n_folds > 1:
        held = [np.flatnonzero(splitter.folds(n_folds) == fold) for fold in range(n_folds)]
    else:
        share = _HELD_SHARE if n_rows <= MANY_ROWS else min(_LARGE_HELD_SHARE, _MOST_HELD / n_rows)
        held = [splitter.hold_out(share)]

    # One group can be far more rows than a test needs.
    tested = [own[:MANY_ROWS] for own in held]
    folds = [
        (
            Rows(rows.data, rows.index[splitter.training_rows(own)]),
            Rows(rows.data, rows.index[part]),
        )
        for own, part in zip(held, tested, strict=True)
    ]
    strata = np.concatenate([np.full(len(own), fold * serial) for fold, own in enumerate(tested)])
    scheme = _scheme(held, n_rows, serial, groups is not None)
    if groups is not None:
        groups = codes(groups[np.concatenate(tested)])
        if groups.max() + 1 < _ENOUGH_GROUPS:
            scheme = f"{scheme[:-1]}; with so few groups, correlations are taken within them."
            strata, groups = groups, None
    return Plan(folds, serial, strata, groups, scheme)
