"""What the pipeline asks of a model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from nmca_lightning._data.rows import Rows
from nmca_lightning._predictor.predictor import Predictor
from nmca_lightning.errors import InputError
from nmca_lightning.solvers.linear import Directions, Features
from nmca_lightning.solvers.sharing import separate

MIN_ROWS = 10


def check_row_count(rows: Rows | None, n_components: int) -> Rows:
    least = max(MIN_ROWS, 2 * n_components + 2)
    if rows is None or rows.count < least:
        raise InputError(
            f"Too few rows: {rows.count if rows else 0} to train on, and {n_components} "
            f"components need at least {least}"
        )
    return rows


def checked_count(n_components: Any, widths: Mapping[int, int], n_views: int) -> int:
    """K, given the width of each view that bounds it."""
    narrowest = min(widths.values(), default=20)
    count = min(10, max(1, narrowest // 2)) if n_components is None else n_components
    if not hasattr(count, "__index__") or count < 1:
        raise InputError(f"n_components must be a positive whole number, not {n_components!r}")
    # A component needs two views. Narrower ones then take part in only some.
    ranked = sorted(widths, key=widths.__getitem__)
    if len(ranked) > n_views - 2 and count > widths[view := ranked[n_views - 2]]:
        which = "narrowest" if n_views == 2 else "second widest"
        raise InputError(
            f"n_components is {count}, but the {which} view, view{view}, has only "
            f"{widths[view]} channels"
        )
    return int(count)


def by_views(
    directions: Directions, features: Features, rows: Rows, ridges: list[float]
) -> tuple[Directions, Tensor]:
    """Heads of three or more views, turned so that each belongs to as few as it can, and (views, K)
    how strongly each view takes part."""
    if len(ridges) == 2:
        return directions, torch.ones(2, len(directions.offsets[0]), dtype=torch.float64)
    return separate(directions, directions(features(rows.few().take().views)), ridges)


class Learner(ABC):
    """The defaults suit a model that is fitted in one piece, heads and all."""

    @abstractmethod
    def features(
        self, rows: Rows, count: int | None, like: Predictor | None = None, is_last: bool = False
    ) -> Predictor:
        """A new predictor, fitted at least as far as its features.

        Args:
            count: K, or None if that is yet to be found.
            like: One whose choices, such as the kind of curves, are to be kept.
            is_last: Whether the user will get this one.
        """

    def heads(
        self, model: Predictor, features: Features, rows: Rows, count: int
    ) -> tuple[Directions, Tensor]:
        """At most ``count`` components to test, as from ``by_views``."""
        first = torch.eye(model.n_components, dtype=torch.float64)[:, :count]
        heads = model.directions.mixed([first] * len(model.shapes))
        return by_views(heads, features, rows, [0.0] * len(model.shapes))

    def finish(self, model: Predictor, rows: Rows, count: int) -> Predictor:
        """With its final heads."""
        return model

    def saw_pairs(self, model: Predictor) -> bool:
        """Whether its features were fitted to the pairing of their rows."""
        return True

    def keeps(self, model: Predictor, train: Rows, rows: Rows, count: int) -> bool:
        """Whether features that were fitted to ``train`` also serve the final model of ``rows``."""
        return False

    def is_straight(self, model: Predictor) -> bool:
        """Whether the model is ridge CCA, and so its own linear baseline."""
        return False
