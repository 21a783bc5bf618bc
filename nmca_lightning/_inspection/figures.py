"""A fitted model's figures."""

from collections.abc import Sequence

import torch
from matplotlib.figure import Figure

from nmca_lightning import plots
from nmca_lightning._data.rows import Rows
from nmca_lightning._inspection.loadings import loadings
from nmca_lightning._predictor.predictor import Predictor


@torch.no_grad()
def model_figures(
    model: Predictor,
    rows: Rows,
    groups: Sequence[Sequence[int]] | None = None,
    most: int | None = None,
    with_loadings: bool = True,
) -> dict[str, Figure]:
    """The first ``most`` ``components`` of ``rows`` and, where they apply, their ``loadings`` and
    the ``curves``."""
    views, data = rows.take().views, rows.data
    labels = None if data.labels is None else data.labels[rows.index]
    shared = rows.collect(model.shared)[:, :most].numpy()
    figures = {"components": plots.plot_components(shared, labels, groups)}
    if all(len(shape) == 1 and None not in shape for shape in model.shapes):
        if with_loadings:
            tables = [table.iloc[:, :most] for table in loadings(model, rows)]
            figures["loadings"] = plots.plot_loadings(tables, data.names)
        if model.linearizes:
            linearized = [view.cpu().numpy() for view in model.linearize(views)]
            raw = [view.double().numpy() for view in model.readings(views)]
            figures["curves"] = plots.plot_curves(raw, linearized, data.names, data.channels)
    return figures
