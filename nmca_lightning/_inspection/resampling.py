"""How far loadings, weights and selected channels would differ in another sample."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from scipy.linalg import orthogonal_procrustes
from scipy.optimize import linear_sum_assignment
from scipy.stats import t as student

from nmca_lightning._data.rows import Rows
from nmca_lightning._inspection.variance import Decomposition
from nmca_lightning._numerics.columns import column_correlations, known_mean
from nmca_lightning._numerics.moments import ViewMoments
from nmca_lightning.progress import Progress
from nmca_lightning.solvers.linear import RidgePath, fit_linear
from nmca_lightning.solvers.sparse import fit_sparse
from nmca_lightning.solvers.subspace import in_bases, row_space

_RESAMPLES = 40
# Rows in time order are resampled in so many unbroken stretches.
_STRETCHES = 20
# A resample's rows times its channels, up to which it takes half of the rows, and its fewest rows.
_MOST_VALUES, _FEWEST_ROWS = 2**19, 300


def _filled(values: np.ndarray) -> np.ndarray:
    """Missing cells at the mean, and NaN only in the rows that lack the view."""
    return np.where(np.isnan(values).all(axis=1, keepdims=True), np.nan, np.nan_to_num(values))


def _ridges(views: list[np.ndarray], rows: Rows, count: int) -> Sequence[float]:
    """For (rows, channels) features of all of a sample's rows."""
    return fit_linear(
        lambda _: [*map(torch.from_numpy, views)], rows, count, alike=len(views) > 2
    ).ridges


def _ridge_weights(
    views: list[torch.Tensor], ridges: Sequence[float], count: int
) -> list[torch.Tensor]:
    reduced = in_bases(views, bases := [*map(row_space, views)])
    path = RidgePath(ViewMoments([view.shape[1] for view in reduced]).add(reduced))
    found = zip(path.solve(ridges, count).weights, bases, strict=True)
    return [weights if basis is None else basis @ weights for weights, basis in found]


def _matching(likeness: np.ndarray, rotates: bool) -> np.ndarray:
    """(K, K) the rotation, or else the order and signs, that best turns rows into columns."""
    if rotates:
        return orthogonal_procrustes(np.eye(len(likeness)), likeness)[0]
    found, pairs = np.zeros_like(likeness), linear_sum_assignment(np.abs(likeness), maximize=True)
    found[pairs] = np.where(likeness[pairs] < 0, -1, 1)
    return found


def _fisher(correlations: np.ndarray) -> np.ndarray:
    return np.arctanh(correlations.clip(-1 + 1e-12, 1 - 1e-12))


def resample_channels(
    whole: Decomposition,
    loadings: list[pd.DataFrame],
    weights: list[pd.DataFrame] | None,
    refits: bool,
) -> pd.DataFrame:
    """A row for each view, channel and component: its ``loading`` and ``weight`` with their 95%
    intervals and, for a sparse fit, its ``frequency`` of selection.

    The errors are those of the delete-d jackknife, with the curves held fixed.

    Args:
        refits: Refit the weights to the channels. Otherwise the components are only rotated.
    """
    record, rows, count = whole.model.record, whole.rows, whole.components.shape[2]
    assert rows.design is not None
    units = np.unique(rows.design.units[rows.index], return_inverse=True)[1]
    if rows.design.serial:
        units = rows.design.folds(rows.index, _STRETCHES)
    refits, n_units = refits and weights is not None, units.max() + 1
    inputs = [_filled(whole.centred(x)) for x in (whole.channels if refits else whole.components)]
    sizes = None
    if record.n_selected and weights and record.groups is None:
        sizes = np.array([(table != 0).sum() for table in weights])
    ridges = _ridges(inputs, rows, count) if refits and sizes is None else [1e-9] * len(inputs)
    affordable = max(_FEWEST_ROWS, _MOST_VALUES // sum(own.shape[1] for own in inputs))
    n_drawn = max(1, int(n_units * min(0.5, affordable / rows.count)))
    # ISA, and components of only some views, are rotations that CCA alone would not find again.
    rotates = sizes is None and (record.groups, record.view_weights) != (None, None)
    counted = whole.members | ~whole.members.any(axis=0)
    # For each view, the squared errors of the loadings and of the weights, and the selections.
    sums = [np.zeros((3, *table.shape)) for table in loadings]
    rng = np.random.default_rng(0)
    with Progress("Resampling") as bar:
        for number in range(_RESAMPLES):
            bar.detail = f"{number + 1} of {_RESAMPLES}"
            drawn = rng.permutation(n_units)[units] < n_drawn
            part = [own[drawn] for own in inputs]
            tensors = [*map(torch.from_numpy, part)]
            if sizes is None:
                found = [w.numpy() for w in _ridge_weights(tensors, ridges, count)]
            else:
                sparse = fit_sparse(tensors, sizes.T.tolist())[0].weights
                found = [np.pad(w.numpy(), [(0, 0), (0, count - w.shape[1])]) for w in sparse]
            found = [
                w / np.nanstd(x @ w, axis=0).clip(1e-12) for x, w in zip(part, found, strict=True)
            ]
            components = np.stack([*map(np.matmul, part, found)])
            likeness = column_correlations(
                known_mean(components), known_mean(whole.components[:, drawn])
            )
            turn = _matching(likeness, rotates)
            components = components @ turn
            shared = known_mean(np.where(counted[:, None], components, np.nan))
            for index, (total, values) in enumerate(zip(sums, whole.channels, strict=True)):
                own = np.where(counted[index], components[index], shared)
                loading = column_correlations(values[drawn], own)
                total[0] += np.square(_fisher(loading) - _fisher(loadings[index].to_numpy()))
                if refits and weights is not None:
                    weight = found[index] @ turn
                    total[1:] += [np.square(weight - weights[index].to_numpy()), weight != 0]
    factor = student.isf(0.025, max(1, min(n_units, _RESAMPLES) - 1))
    factor *= (n_drawn / max(1, n_units - n_drawn)) ** 0.5
    tables = {}
    for index, total in enumerate(sums):
        means, loading = total / _RESAMPLES, loadings[index].to_numpy()
        reach = factor * means[:2] ** 0.5
        low, high = np.tanh(_fisher(loading) + np.multiply.outer([-1, 1], reach[0]))
        columns = {"loading": loading, "loading_low": low, "loading_high": high}
        if weights is not None:
            weight = weights[index].to_numpy()
            reach[1][(weight == 0) | (not refits)] = np.nan
            low, high = weight - reach[1], weight + reach[1]
            columns |= {"weight": weight, "weight_low": low, "weight_high": high}
        if sizes is not None:
            columns["frequency"] = means[2]
        cells = pd.MultiIndex.from_product(loadings[index].axes)
        flat = {title: values.ravel() for title, values in columns.items()}
        tables[rows.data.names[index]] = pd.DataFrame(flat, cells)
    return pd.concat(tables, names=["view", "channel", "component"]).reset_index()
