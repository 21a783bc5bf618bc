"""A fit in words, numbers and pictures."""

from nmca_lightning.report.analysis import Analysis
from nmca_lightning.report.figures import report_figures
from nmca_lightning.report.folder import FILES, write_results
from nmca_lightning.report.page import render_page

__all__ = ["FILES", "Analysis", "render_page", "report_figures", "write_results"]
