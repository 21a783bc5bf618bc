"""UCI Multiple Features: descriptors of 2,000 handwritten digits (R.P.W. Duin, CC BY 4.0)."""

from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np

from nmca_lightning._data.viewset import ViewSet
from nmca_lightning._design.design import Split, split_units
from nmca_lightning.datamodules.base import MultiviewDataModule
from nmca_lightning.errors import InputError
from nmca_lightning.views import pair_views

_WIDTHS = {"fou": 76, "kar": 64, "zer": 47, "fac": 216, "pix": 240, "mor": 6}
_BUNDLED = ("fou", "kar", "zer")
_LABELS = np.repeat(np.arange(10), 200)


class Digits(MultiviewDataModule):
    """Views of handwritten digits, split 1200/400/400 by default.

    Args:
        views: Any two or more of fou, kar and zer; with ``root``, of fac, pix and mor too.
        root: A folder of the UCI files ``mfeat-fou``, ``mfeat-kar``, and so on.
    """

    def __init__(
        self,
        views: list[str] | tuple[str, ...] = _BUNDLED,
        root: str | Path | None = None,
        val_fraction: float = 0.2,
        test_fraction: float = 0.2,
        **kwargs: Any,
    ) -> None:
        super().__init__(val_fraction=val_fraction, test_fraction=test_fraction, **kwargs)
        for name in views:
            if name not in _WIDTHS:
                raise InputError(f"Digits has no view {name!r}; it has {', '.join(_WIDTHS)}")
            if root is None and name not in _BUNDLED:
                raise InputError(
                    f"The view {name!r} is not bundled. Get the UCI Multiple Features data "
                    "(doi 10.24432/C5HC70) and give its folder as root"
                )
        self.views = list(views)
        self.root = root

    def load(self) -> ViewSet:
        return pair_views([self._read(name) for name in self.views], self.views, _LABELS)

    def make_split(self) -> Split:
        """The paper's 1,200, 400 and 400 random rows, which may part the few digits that repeat."""
        return split_units(
            np.arange(len(self.data)), self.val_fraction, self.test_fraction, self.seed
        )

    def _read(self, name: str) -> np.ndarray:
        if self.root is None:
            with (files("nmca_lightning.datamodules") / "bundled" / "digits.npz").open(
                "rb"
            ) as file:
                return np.load(file)[name]
        path = Path(self.root) / f"mfeat-{name}"
        try:
            view = np.loadtxt(path)
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot read {path}: {error}") from error
        if view.shape != (len(_LABELS), _WIDTHS[name]):
            raise InputError(f"{path} has shape {view.shape}, not {len(_LABELS), _WIDTHS[name]}")
        return view
