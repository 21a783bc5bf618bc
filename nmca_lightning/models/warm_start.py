"""The solved models from which training starts."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from nmca_lightning._data.rows import Rows
from nmca_lightning._pipeline.solved import LANDMARKS, Kernel, Spline, adopt
from nmca_lightning._predictor.predictor import Predictor
from nmca_lightning._predictor.readings import as_read
from nmca_lightning.solvers.curves.contest import Contest, fit_again
from nmca_lightning.solvers.curves.kinds import KINDS
from nmca_lightning.solvers.curves.linearizer import linearize
from nmca_lightning.solvers.linear import Directions, fit_linear
from nmca_lightning.solvers.procrustes import solve_procrustes

# By how much a kernel must beat the splines' held-out correlation to show that channels mix.
_KERNEL_MARGIN = 0.02
_KERNEL_RIDGE = 1.0
# Curves that fit only roughly squeeze away detail that a network which mixes channels could use.
_NOT_ROUGH = [key for key in KINDS if key != "smooth"]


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


def _adopt(predictor: Predictor, rows: Rows, contest: Contest) -> tuple[Directions, Tensor]:
    """Its curves become the preparation. Returns the heads and their held-out correlations."""
    if found := adopt(predictor, contest):
        return found
    features = partial(linearize, [step.linearizer for step in predictor.preparation.curves])
    count = predictor.n_components
    fit = fit_linear(features, as_read(predictor.record, rows), count, fewest=count)
    return fit.directions, fit.held_out


def curves_start(predictor: Predictor, rows: Rows) -> WarmStart:
    """The spline fit for networks that mix their channels."""
    contest = Spline().contest(predictor, rows, predictor.n_components, None, _NOT_ROUGH)
    return WarmStart(_adopt(predictor, rows, contest)[0])


def fit_kernel(predictor: Predictor, rows: Rows) -> Predictor:
    count, rows = predictor.n_components, rows.ample()
    rows = Rows(replace(rows.data, limits=predictor.record.limits), rows.index, rows.design)
    solver = Kernel(max(LANDMARKS, 2 * count), 1.0, _KERNEL_RIDGE)
    return solver.finish(solver.features(rows, count), rows, count)


def _nearest_maps(predictor: Predictor, kernel: Predictor, rows: Rows) -> Directions:
    sample = rows.few().take().views
    target, weights = solve_procrustes(kernel.aligned(sample).nanmean(dim=0)), []
    for index in range(len(sample)):
        prepared = predictor.inputs(index, sample)
        # Ridge regression in the rows' space, which suits views of any width.
        gram = prepared @ prepared.T + len(prepared) * torch.eye(len(prepared))
        weights.append(prepared.T @ torch.linalg.solve(gram, target))
    return Directions(weights, [target[0] * 0] * len(weights))


def spline_start(predictor: Predictor, rows: Rows, mixes: bool | None) -> WarmStart:
    """The spline fit, whose curves become the preparation.

    Args:
        mixes: Whether the networks mix channels. None decides that from the data.
    """
    count = predictor.n_components
    contest = Spline().contest(predictor, rows, count, None, _NOT_ROUGH if mixes else KINDS)
    heads, held_out = _adopt(predictor, rows, contest)
    if mixes is False or (mixes is None and set(contest.best.kinds) <= {"fine", "sensor"}):
        return WarmStart(heads, mixes=False)
    kernel = fit_kernel(predictor, rows)
    gain = kernel.record.score - held_out.mean()
    if mixes is None and gain <= _KERNEL_MARGIN and rows.row_values <= rows.count:
        return WarmStart(heads, mixes=False)
    if "smooth" in contest.best.kinds:
        earlier = fit_again(as_read(predictor.record, rows), count, contest.choices, _NOT_ROUGH)
        heads = _adopt(predictor, rows, earlier)[0]
    return WarmStart(heads, True, kernel, _nearest_maps(predictor, kernel, rows))
