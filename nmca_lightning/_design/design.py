"""How rows depend on each other, and so how they are held out."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from nmca_lightning._numerics.budgets import MANY_ROWS
from nmca_lightning._numerics.groups import codes
from nmca_lightning.errors import InputError

N_FOLDS = 5
# A test's degrees of freedom are its units. With fewer groups than this, it has too few.
MANY_GROUPS = 10
# The share of the rows that tests a single fit; half of it is enough of very many rows. Up to
# half of the rows are held out to give the test enough units.
_HELD_SHARE = 0.3
# In a time series, this share of the rows beside a test stretch neither trains nor tests.
_GAP_SHARE, _LONGEST_GAP = 0.05, 1000

Fold = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Split:
    """The row numbers of each part."""

    train: np.ndarray
    val: np.ndarray
    test: np.ndarray


@dataclass(frozen=True)
class Design:
    """The methods take row numbers, so that one design serves every subset of its data.

    Attributes:
        units: (all rows,) codes of the rows that stay together, in the order in which they are
            held out.
        order: "independent"; "sorted", for independent rows about steps or a trend; or "time".
        noun: What a unit is called; empty if the units are single rows.
        strata: (all rows,) codes of groups that are too few to be units, and are worked within.
        is_stated: Whether the user stated the order.
        stated_folds: Those that the user asked for: a number, or a splitter's name and its folds.
    """

    units: np.ndarray
    order: str = "independent"
    noun: str = ""
    strata: np.ndarray | None = None
    is_stated: bool = False
    stated_folds: int | tuple[str, list[Fold]] | None = None

    @property
    def serial(self) -> bool:
        return self.order == "time"

    def _turns(self, rows: np.ndarray) -> np.ndarray:
        """(rows,) how far through these rows, from 0 to 1, the middle of each one's unit lies."""
        _, places, sizes = np.unique(self.units[rows], return_inverse=True, return_counts=True)
        return ((sizes.cumsum() - sizes / 2) / len(rows))[places]

    def folds(self, rows: np.ndarray, count: int = N_FOLDS) -> np.ndarray:
        """(rows,) each one's fold, from 0. Units of unlike sizes may leave fewer than ``count``."""
        return np.unique((count * self._turns(rows)).astype(int), return_inverse=True)[1]

    def split(self, rows: np.ndarray, every_row: bool = False) -> Iterator[Fold]:
        """Training and test rows, as from a scikit-learn splitter: one pair, or enough to test
        ``every_row``. Folds that the user stated come first."""
        if isinstance(self.stated_folds, tuple):
            yield from self.stated_folds[1]
            return
        if self.stated_folds or every_row:
            folds = self.folds(rows, self.stated_folds or N_FOLDS)
            parts = [folds == fold for fold in range(folds.max() + 1)]
        else:
            turns = self._turns(rows)
            share = (
                _HELD_SHARE
                if len(rows) <= MANY_ROWS
                else min(_HELD_SHARE, MANY_ROWS / len(rows)) / 2
            )
            share = max(share, min(1 / 2, MANY_GROUPS / len(np.unique(turns))))
            parts = [turns <= max(share, turns.min())]
        gap = min(_LONGEST_GAP, int(_GAP_SHARE * len(rows))) * self.serial
        for is_held in parts:
            passed = np.pad(is_held, (gap + 1, gap)).cumsum()
            yield rows[passed[2 * gap + 1 :] == passed[: len(rows)]], rows[is_held]

    def describe(self, n_rows: int, sizes: list[int]) -> str:
        """How ``n_rows`` were held out in folds of these sizes, and what was assumed of them."""
        if isinstance(self.stated_folds, tuple):
            return f"The {n_rows:,} rows were split by {self.stated_folds[0]}."
        if len(sizes) > 1:
            parts = "unbroken stretches" if self.serial else "random folds"
            text = f"The {n_rows:,} rows were cross-validated in {len(sizes)} {parts}"
        else:
            which = "The last" if self.serial else "A random"
            text = f"{which} {sizes[0]:,} of the {n_rows:,} rows were held out"
        text += f", keeping each {self.noun} whole." if self.noun else "."
        if self.strata is not None:
            text += (
                f" The {self.strata.max() + 1} groups are too few to test between, so only what "
                "varies within them counts."
            )
        things = f"{self.noun.split()[0]}s" if self.noun else "rows"
        assumed = "ordered in time" if self.serial else "independent"
        if self.is_stated:
            return f"{text} The {things} are {assumed}, as stated."
        remedy = 'cv="independent"' if self.serial else 'groups or cv="time"'
        return f"{text} The {things} were taken to be {assumed}; if they are not, give {remedy}."


def split_units(
    units: np.ndarray, val_fraction: float, test_fraction: float, seed: int, serial: bool = False
) -> Split:
    """Rising positions among (rows,) ``units``, of which these fractions are held out: at random,
    or the latest."""
    if min(val_fraction, test_fraction) < 0 or val_fraction + test_fraction >= 1:
        raise InputError(
            f"val_fraction ({val_fraction}) and test_fraction ({test_fraction}) must not be "
            "negative, and must sum to less than 1"
        )
    units = codes(units)
    count = int(units.max()) + 1
    # A correlation needs three rows; one group is usually many.
    least, noun = (3, "rows") if count == len(units) else (1, "groups")
    n_val, n_test = (
        max(least, round(f * count)) if f else 0 for f in (val_fraction, test_fraction)
    )
    if n_val + n_test >= count:
        raise InputError(
            f"Too few {noun}: holding out {n_val} to validate and {n_test} to test leaves none of "
            f"the {count} to train on"
        )
    turns = count - 1 - units if serial else np.random.default_rng(seed).permutation(count)[units]
    parts = np.digitize(turns, [n_test, n_test + n_val])
    return Split(*(np.flatnonzero(parts == part) for part in (2, 1, 0)))
