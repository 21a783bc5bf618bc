"""What held-out rows say about a fit."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

LEVEL = 0.05
# At 5%, "auto" would add a false component to one true answer in twenty.
FURTHER_LEVEL = 0.01
# If chance reaches this, a strong correlation of 0.5 would be missed more than one time in five.
_HIGHEST_NULL = 1 / 3


@dataclass(frozen=True)
class Evidence:
    """Figures for n components, in falling order of correlation and before any unmixing.

    n is K. Under ``"auto"`` it is K + 1 and the last is the rejected candidate, unless no
    candidate was left. A figure that could not be measured is NaN.

    Attributes:
        correlations: (n,) between views, averaged over pairs, on rows that the fit never saw.
        intervals: (n, 2) their 95% intervals.
        linear: (n,) linear CCA's correlations, fitted and scored on the same rows.
        p_values: (n,) against "the views share no more than the earlier components". They never
            fall from one component to the next.
        null: (n,) the correlation that chance exceeds 5% of the time.
        marks: For each component "", or a caution in plain words.
        scheme: How rows were held out, what was assumed of them, and how to state otherwise.
        serial: Whether the rows look ordered in time.
        n_held_out: How many rows the figures come from.
        stability: (K,) how well a refit without the held-out rows reproduces each component
            there, as a correlation: 1 for the same subspace. None if K is 0 or there was no refit.
        unmixed: (K,) held-out correlations of the components after ISA; None without it.
    """

    correlations: np.ndarray
    intervals: np.ndarray
    linear: np.ndarray
    p_values: np.ndarray
    null: np.ndarray
    marks: list[str]
    scheme: str
    serial: bool
    n_held_out: int = 0
    stability: np.ndarray | None = None
    unmixed: np.ndarray | None = None

    @property
    def verdict(self) -> Literal["found", "nothing", "inconclusive"]:
        """Inconclusive means that these rows could not have shown even a strong component."""
        if np.any(self.p_values[:1] < LEVEL):
            return "found"
        return "nothing" if np.any(self.null[:1] < _HIGHEST_NULL) else "inconclusive"
