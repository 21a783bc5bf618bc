"""The solved models from which training starts."""

from dataclasses import dataclass

import torch

from nmca_lightning._data.rows import Rows
from nmca_lightning._predictor.predictor import Predictor
from nmca_lightning.models.classical import KCCA, LANDMARKS
from nmca_lightning.models.spline_nmca import fit_curves
from nmca_lightning.progress import Progress
from nmca_lightning.solvers.linear import Directions, tuning_rows
from nmca_lightning.solvers.procrustes import solve_procrustes

# By how much a kernel must beat the splines' held-out correlation to show that channels mix.
_KERNEL_MARGIN = 0.02
_KERNEL_RIDGE = 1.0


@dataclass(frozen=True)
class WarmStart:
    """Where training begins.

    Attributes:
        directions: The linear maps from prepared channels that the towers are at step 0.
        mixes: Whether the views need networks that mix their channels.
        kernel: A fit whose components give the first U.
        kernel_maps: The linear maps that follow it best. Training goes on from these, once
            ``directions`` have been scored.
    """

    directions: Directions | None = None
    mixes: bool = True
    kernel: Predictor | None = None
    kernel_maps: Directions | None = None


def curves_start(predictor: Predictor, rows: Rows, progress: Progress) -> WarmStart:
    """The spline fit for networks that mix their channels. Its curves become the preparation."""
    return WarmStart(fit_curves(predictor, rows, progress, smooth=False).directions)


def fit_kernel(predictor: Predictor, rows: Rows, progress: Progress) -> Predictor:
    count = predictor.n_components
    kernel = KCCA(predictor.shapes, count, max(LANDMARKS, 2 * count), 1.0, ridge=_KERNEL_RIDGE)
    kernel.begin(tuning_rows(rows), progress)
    return kernel.predictor


def _nearest_maps(predictor: Predictor, kernel: Predictor, rows: Rows) -> Directions:
    sample = rows.sample(2000).take().views
    target, weights = solve_procrustes(kernel.aligned(sample).nanmean(dim=0)), []
    for prepared in predictor.preparation(sample):
        # Ridge regression in the rows' space, which suits views of any width.
        gram = prepared @ prepared.T + len(prepared) * torch.eye(len(prepared))
        weights.append(prepared.T @ torch.linalg.solve(gram, target))
    return Directions(weights, [target[0] * 0] * len(weights))


def spline_start(
    predictor: Predictor, rows: Rows, mixes: bool | None, progress: Progress
) -> WarmStart:
    """The spline fit, whose curves become the preparation.

    Args:
        mixes: Whether the networks mix channels. None decides that from the data.
    """
    spline = fit_curves(predictor, rows, progress, smooth=not mixes)
    is_exact = spline.kinds <= {"fine", "sensor"}
    if mixes is False or (mixes is None and is_exact):
        return WarmStart(spline.directions, mixes=False)
    kernel = fit_kernel(predictor, rows, progress)
    gain = kernel.record.score - spline.held_out.mean()
    if mixes is None and gain <= _KERNEL_MARGIN and rows.row_values <= rows.count:
        return WarmStart(spline.directions, mixes=False)
    if "smooth" in spline.kinds:
        # Curves that only roughly fit squeeze away detail that an MLP could use.
        spline = fit_curves(predictor, rows, progress, smooth=False)
    return WarmStart(spline.directions, True, kernel, _nearest_maps(predictor, kernel, rows))
