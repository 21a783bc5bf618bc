"""Arrays to figures, for TensorBoard, the report and your own scripts."""

from nmca_lightning.plots.channels import plot_curves, plot_loadings, plot_topomaps, plot_variance
from nmca_lightning.plots.components import (
    plot_agreement,
    plot_by_label,
    plot_components,
    plot_correlations,
    plot_dependence,
    plot_time_courses,
)
from nmca_lightning.plots.responses import plot_responses
from nmca_lightning.plots.signals import plot_averages, plot_spectra

__all__ = [
    "plot_agreement",
    "plot_averages",
    "plot_by_label",
    "plot_components",
    "plot_correlations",
    "plot_curves",
    "plot_dependence",
    "plot_loadings",
    "plot_responses",
    "plot_spectra",
    "plot_time_courses",
    "plot_topomaps",
    "plot_variance",
]
