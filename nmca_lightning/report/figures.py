"""The pictures of an analysis."""

from matplotlib.figure import Figure

from nmca_lightning import plots
from nmca_lightning.inspection.figures import model_figures
from nmca_lightning.inspection.loadings import bounded
from nmca_lightning.report.analysis import Analysis


def report_figures(analysis: Analysis) -> dict[str, Figure]:
    """Those that apply of ``correlations``, ``components``, ``loadings``, ``curves``,
    ``time_courses``, ``dependence`` and ``topomaps``."""
    fit, evidence, data = analysis.fit, analysis.evidence, analysis.data
    scores = evidence.correlations, evidence.intervals, evidence.linear, evidence.null
    figures = {"correlations": plots.plot_correlations(*scores, fit.n_components_)}
    if not fit.n_components_:
        return figures
    figures |= model_figures(fit.model_.predictor, bounded(analysis.rows), fit.groups_)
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
    return figures
