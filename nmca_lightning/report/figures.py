"""The pictures of an analysis."""

from itertools import combinations

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure

from nmca_lightning import plots
from nmca_lightning._inspection.figures import model_figures
from nmca_lightning._numerics.columns import column_correlations
from nmca_lightning.report.analysis import Analysis

_DRAWN_ROWS = 2000


@torch.no_grad()
def _agreement(analysis: Analysis) -> Figure:
    """For each component, the two views in which it agrees best."""
    rows, data = analysis.rows.sample(_DRAWN_ROWS), analysis.data
    own = rows.collect(lambda views: torch.stack(analysis.fit.model_(views)), dim=1).numpy()
    pairs = list(combinations(range(len(own)), 2))
    best = np.argmax([np.diag(column_correlations(own[a], own[b])) for a, b in pairs], axis=0)
    labels = None if data.labels is None else data.labels[rows.index]
    return plots.plot_agreement(own, data.names, [pairs[place] for place in best], labels)


def _intervals(analysis: Analysis) -> list[np.ndarray] | None:
    if (table := analysis.channels) is None:
        return None
    ends = table[["loading_low", "loading_high"]].to_numpy()
    ends = ends.reshape(-1, analysis.fit.n_components_, 2)
    return np.split(ends, np.cumsum([len(own) for own in analysis.fit.loadings_[:-1]]))


def report_figures(analysis: Analysis) -> dict[str, Figure]:
    """Those that apply of ``variance``, ``correlations``, ``agreement``, ``components``,
    ``labels``, ``loadings``, ``curves``, ``responses``, ``time_courses``, ``dependence``,
    ``topomaps``, ``spectra`` and ``averages``."""
    fit, evidence, data = analysis.fit, analysis.evidence, analysis.data
    scores = evidence.correlations, evidence.intervals, evidence.linear, evidence.null
    figures = {"correlations": plots.plot_correlations(*scores, fit.n_components_)}
    if not fit.n_components_:
        return figures
    figures |= model_figures(fit.model_.predictor, analysis.rows.quick(), fit.groups_, None, False)
    figures["agreement"] = _agreement(analysis)
    if fit.variance_explained_ is not None:
        figures["variance"] = plots.plot_variance(fit.variance_explained_, fit.variance_split_)
    if data.labels is not None and pd.notna(data.labels).any():
        rows = analysis.rows.sample(_DRAWN_ROWS).index
        figures["labels"] = plots.plot_by_label(analysis.components[rows], data.labels[rows])
    if all(isinstance(shape, int) for shape in data.shapes):
        figures["loadings"] = plots.plot_loadings(fit.loadings_, data.names, _intervals(analysis))
    if fit.weights_ is not None:
        named = zip(data.names, fit.response_functions(), strict=True)
        if responses := {name: own for name, own in named if own is not None}:
            figures["responses"] = plots.plot_responses(responses, "s" if data.rate else "rows")
    if evidence.serial or analysis.recordings is not None:
        courses = plots.plot_time_courses(analysis.components, data.row_ids, data.labels)
        figures["time_courses"] = courses
        if fit.n_components_ == 1:
            del figures["components"]  # It too is drawn against the row.
    if fit.isa_ is not None and fit.n_components_ > 1:
        figures["dependence"] = plots.plot_dependence(fit.isa_.dependence_, fit.isa_.groups_)
    if analysis.recordings is not None:
        heads = plots.plot_topomaps(analysis.recordings.patterns(analysis.components))
        figures |= {} if heads is None else {"topomaps": heads}
        first = analysis.recordings.recordings[0]
        trials = analysis.recordings.trials(analysis.components)
        figures["spectra"] = plots.plot_spectra(np.nan_to_num(trials), first.info["sfreq"])
        if first.kind == "epochs":
            figures["averages"] = plots.plot_averages(trials, first.times, first.conditions)
    return figures
