"""The training settings that a model takes unless the user gives others."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import inf
from statistics import fmean
from typing import Any, Self

from nmca_lightning.data.rows import Rows
from nmca_lightning.errors import InputError

_SCARCE_ROWS_PER_CHANNEL = 12


@dataclass(frozen=True)
class Recipe:
    learning_rate: float
    weight_decay: float
    input_noise: float
    averaging_steps: int
    reconstruction_weight: float

    def overridden(self, given: Mapping[str, Any]) -> Self:
        """With each setting that is not None in ``given``."""
        changes = {name: given[name] for name in vars(self) if given.get(name) is not None}
        for name, value in changes.items():
            if not 0 <= value < inf:
                raise InputError(f"{name} must be at least 0 and finite, not {value}")
        return replace(self, **changes)


PLAIN = Recipe(1e-3, 0.0, 0.0, 1, 1e-3)


def regularised(n_components: int, widths: Sequence[int]) -> Recipe:
    """An MLP can memorise the pairing of a few thousand rows; noise, decay and averaging stop it.

    The reconstruction error sums over channels, so its weight falls as views widen.
    """
    return Recipe(3e-3, 0.15, 0.5, 200, min(0.1, 0.5 * n_components / fmean(widths)))


def scarcity(rows: Rows) -> float:
    """The share of the input noise that ``rows`` need. More only hides faint shared directions."""
    return min(1.0, _SCARCE_ROWS_PER_CHANNEL * rows.row_values / rows.count)
