"""NMCA with a monotone spline for each channel."""

import math
from copy import deepcopy
from dataclasses import replace
from functools import partial

from torch import Tensor

from nmca_lightning._data.rows import Rows
from nmca_lightning._predictor.depth import rows_at_one_depth
from nmca_lightning._predictor.heads import fit_heads
from nmca_lightning._predictor.predictor import Predictor
from nmca_lightning._predictor.preparation import Preparation, Standardizer
from nmca_lightning._predictor.windows import WindowCurves
from nmca_lightning.errors import InputError
from nmca_lightning.models.base import ViewShapes
from nmca_lightning.models.closed_form import ClosedFormModel
from nmca_lightning.progress import Progress
from nmca_lightning.solvers.curves import SplineFit, fit_spline
from nmca_lightning.solvers.factors import factor_rows
from nmca_lightning.solvers.linear import Directions
from nmca_lightning.solvers.sparse import NSelected, checked_sizes
from nmca_lightning.solvers.starts import fixed_curves, log_rates
from nmca_lightning.solvers.window_curves import fit_window_curves


def fit_curves(
    predictor: Predictor, rows: Rows, progress: Progress, smooth: bool = True
) -> SplineFit:
    """Run the spline solver, and make its curves the predictor's preparation."""
    # Curves are learned from components that every view can hold.
    count = min(predictor.n_components, *(view.shape[1] for view in rows.data.views))
    fit = fit_spline(rows_at_one_depth(predictor.record, rows), count, progress.update, smooth)
    for step, linearizer in zip(predictor.preparation.curves, fit.linearizers, strict=True):
        step.adopt(linearizer)
    predictor.record.curves = fit.curves
    return fit


def _fit_curves_for_selection(predictor: Predictor, rows: Rows, progress: Progress) -> None:
    """Curves for sparse heads. A few channels among many cannot sway the contest of curves, and
    outliers would decide which are selected, so ranks take the place of straight lines."""
    ranks = {"kind": "ranks", "reason": "Ranks suit the selection of channels.", "paired": False}
    record = predictor.record
    sample = predictor.scaled(rows.sample(factor_rows(rows.row_values)).take().views)
    chosen = fit_curves(predictor, rows, progress).curves if rows.count > rows.row_values else []
    record.curves = []
    for index, (step, view) in enumerate(zip(predictor.preparation.curves, sample, strict=True)):
        if chosen and chosen[index]["kind"] != "linear":
            # A forward model would read every channel.
            step.adopt(replace(step.linearizer, sensors=None))
            record.curves.append(chosen[index])
        else:
            step.adopt(fixed_curves("ranks", view, log_rates(view)))
            record.curves.append({**ranks, "not_tried": {}})


def _fit_curves_of_windows(predictor: Predictor, rows: Rows, progress: Progress) -> None:
    """For views with lags, or trials as rows. A channel has one curve at all its times."""
    steps, rows = list(predictor.preparation), rows_at_one_depth(predictor.record, rows)
    scalers = [partial(Standardizer.linearize, step) for step in steps]
    count = min(predictor.n_components, *(math.prod(view.shape[1:]) for view in rows.data.views))
    curves, described = fit_window_curves(scalers, rows, count, progress.update)
    for step, own in zip(steps, curves, strict=True):
        step.adopt(None if described["kind"] == "linear" else own)
    # Missing cells are filled on the scale of the new curves.
    predictor.preparation.fit(rows)
    predictor.record.curves = [dict(described) for _ in steps]


class SplineNMCA(ClosedFormModel):
    """Equation 14 with strictly rising splines for f, which need no decoder to be invertible.

    Each view starts from its raw values, their logarithms, their ranks or a model of its sensors.
    Held-out rows choose among those, and decide how much further the curves are learned. In a view
    of (channels, times), such as lags or whole trials, a channel has one curve at all its times.

    Args:
        n_selected: Channels with a weight in each component, or "auto": for all views or for each.
    """

    def __init__(
        self, view_shapes: ViewShapes, n_components: int | None = None, n_selected: NSelected = None
    ) -> None:
        super().__init__(view_shapes, n_components)
        for index, shape in enumerate(self.view_shapes):
            if len(shape) > 2:
                raise InputError(f"view{index} holds images; flatten them, or use NMCA or DCCA")
        self.has_windows = any(len(shape) == 2 for shape in self.view_shapes)
        self.predictor.preparation = (
            Preparation(map(WindowCurves, self.view_shapes))
            if self.has_windows
            else Preparation.of_curves(self.widths)
        )
        self.record.n_selected = checked_sizes(n_selected, self.widths)
        self._keeps_curves = self.lacks_rows = False

    @property
    def has_plain_heads(self) -> bool:
        """Whether the heads are ridge CCA of the curves, and were not fitted along with them."""
        return not any(own["paired"] and own["kind"] != "smooth" for own in self.record.curves)

    def keep_curves_of(self, other: "SplineNMCA") -> None:
        """Have the next fit solve only for the heads."""
        self.predictor.preparation = deepcopy(other.predictor.preparation)
        self.record.curves, self._keeps_curves = other.record.curves, True

    def solve(self, rows: Rows, progress: Progress) -> tuple[Directions, Tensor]:
        if self.has_windows or self._keeps_curves:
            heads = fit_heads(self.predictor, rows)
            return heads.directions, heads.held_out
        fit = fit_curves(self.predictor, rows, progress)
        self.lacks_rows = fit.lacks_rows
        return fit.directions, fit.held_out

    def start(self, rows: Rows, progress: Progress) -> None:
        if self.has_windows and not self._keeps_curves:
            _fit_curves_of_windows(self.predictor, rows, progress)
        elif self.record.n_selected and not self._keeps_curves:
            _fit_curves_for_selection(self.predictor, rows, progress)
        super().start(rows, progress)
        self._keeps_curves = False
