"""The files that ``nmca analyze`` leaves."""

import json
from pathlib import Path

import numpy as np

from nmca_lightning.outputs import TableWriter
from nmca_lightning.outputs.atomic import atomic_write
from nmca_lightning.outputs.tables import csv_header, csv_lines
from nmca_lightning.plots.layout import channel_label
from nmca_lightning.progress import Progress
from nmca_lightning.report.analysis import Analysis
from nmca_lightning.report.page import render_page

FILES = ("report.html", "components.csv", "loadings.csv", "summary.json", "model.ckpt")


def _write_loadings(analysis: Analysis, path: Path) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        file.write(csv_header(["view", "channel", *analysis.fit.loadings_[0].columns]))
        for view, table in zip(analysis.data.names, analysis.fit.loadings_, strict=True):
            names = np.full(len(table), view), np.array([*map(channel_label, table.index)])
            file.write(csv_lines([*names, *table.to_numpy().round(6).T]))


def write_results(analysis: Analysis, folder: str | Path, overwrite: bool = False) -> None:
    """Write ``FILES`` in ``folder``: all of them, or none."""
    with atomic_write(Path(folder), FILES, overwrite) as draft, Progress("Writing the report"):
        page, table, loadings, summary, model = (draft / name for name in FILES)
        # A file's name may hold bytes that are not text.
        page.write_text(render_page(analysis), "utf-8", "replace")
        with TableWriter(table, len(analysis.data)) as writer:
            writer.write(analysis.data.row_ids, {"shared": analysis.components})
        _write_loadings(analysis, loadings)
        summary.write_text(json.dumps(analysis.summary, indent=2) + "\n")
        analysis.fit.save(model)
