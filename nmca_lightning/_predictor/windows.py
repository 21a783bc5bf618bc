"""The parts of a predictor that serve views whose rows are windows of time."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nmca_lightning._data.rows import Views, as_tensor
from nmca_lightning._data.windows import Windows
from nmca_lightning._numerics.splines import Basis, Curves
from nmca_lightning._predictor.fitted import filled
from nmca_lightning._predictor.preparation import Standardizer
from nmca_lightning.solvers.window_curves import along_channels

_BLOCK_ROWS = 1024


class WindowCurves(Standardizer):
    """Standardises each channel and passes it through one curve, the same at every time."""

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__(shape)
        self.tensors |= {"knots": filled(0, 0, 0), "coefficients": filled(0, 0, 0)}

    def set(self, **tensors: Tensor) -> None:
        super().set(**tensors)
        self._curves = self._make_curves()

    def _make_curves(self) -> Curves:
        return Curves(Basis(self["knots"]), self["coefficients"])

    def adopt(self, curves: Curves | None) -> None:
        """None stands for straight lines."""
        blank = filled(0, 0, 0)
        knots, heights = (curves.basis.knots, curves.coefficients) if curves else (blank, blank)
        self.set(knots=knots, coefficients=heights)

    def linearize(self, view: Tensor) -> Tensor:
        scaled = super().linearize(view)
        if not self["knots"].numel():
            return scaled
        # What is cached during an export would hold its stand-ins for tensors.
        curves = self._make_curves() if torch.compiler.is_exporting() else self._curves
        return along_channels(curves, scaled)


def is_series(view: Any, lags: list[int] | None) -> bool:
    """Whether a view that has lags is given as (rows, channels), and not yet as its windows."""
    return bool(lags) and getattr(view, "ndim", 0) == 2


def over_windows(
    function: Callable[[Any], Tensor], views: Views, lags: Sequence[list[int] | None]
) -> Tensor:
    """What ``function`` makes of each block of one unbroken stretch of rows, joined along the
    second axis. Views that have lags reach it as windows."""
    if not any(map(is_series, views, lags)):
        return function(views)
    n_rows = next(len(view) for view in views if view is not None)
    series = {
        index: Windows(view.detach().cpu().double().numpy(), own, np.zeros(n_rows))
        for index, (view, own) in enumerate(zip(views, lags, strict=True))
        if own and is_series(view, own)
    }
    found = []
    for rows in np.array_split(np.arange(n_rows), -(-n_rows // _BLOCK_ROWS)):
        span = slice(rows[0], rows[-1] + 1)
        block = [None if view is None else view[span] for view in views]
        for index, own in series.items():
            block[index] = as_tensor(own[rows]).to(views[index].device)
        found.append(function(Views(block, None if views.context is None else views.context[span])))
    return torch.cat(found, dim=1)
