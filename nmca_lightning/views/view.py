"""One view, with the names that came with it."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nmca_lightning._data.viewset import Home

# The key of row numbers that nobody named: weaker evidence of a row's identity than an id.
UNNAMED = ""
# How the keys of columns that the user named as ids begin.
CHOSEN = "chosenid"


@dataclass(frozen=True, eq=False)
class View:
    """Values that ``numpy.asarray`` converts, and what their rows and columns are called.

    Attributes:
        values: A (rows, *shape) array or stream.
        name: What outputs call the view.
        origin: What messages call it: the file and the place in it.
        channels: The columns' names, where known.
        keys: The (rows,) columns that could identify rows, by name, the likeliest first.
        groups: The (rows,) id columns that may repeat, by title, the likeliest group first.
        corner: The title of the column or index that names the rows.
        column_ids: (channels,) ids for the columns, should those be the samples.
        codes: Numbers that the file declares to stand for a missing value.
        home: Where it lies, if in an AnnData, a MuData or a file of one.
    """

    values: Any = field(repr=False)
    name: str
    origin: str
    channels: list[str] | None = field(default=None, repr=False)
    keys: dict[str, np.ndarray] = field(default_factory=dict, repr=False)
    groups: dict[str, np.ndarray] = field(default_factory=dict, repr=False)
    corner: str = field(default="", repr=False)
    column_ids: np.ndarray | None = field(default=None, repr=False)
    codes: tuple[float, ...] = field(default=(), repr=False)
    home: Home | None = field(default=None, repr=False)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def row_ids(self) -> np.ndarray:
        named = [ids for name, ids in self.keys.items() if name != UNNAMED]
        return named[0] if named else self.keys.get(UNNAMED, np.arange(len(self)))

    def channel(self, column: int) -> str:
        return self.channels[column] if self.channels else str(column)

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self.values, dtype, copy=copy)
