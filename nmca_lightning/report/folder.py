"""The files that ``nmca analyze`` leaves."""

import csv
import json
from pathlib import Path

from nmca_lightning.outputs import TableWriter, drafting, spreadsheet_text
from nmca_lightning.plots import channel_label
from nmca_lightning.progress import Progress
from nmca_lightning.report.analysis import Analysis
from nmca_lightning.report.page import render_page

FILES = ("report.html", "components.csv", "loadings.csv", "summary.json", "model.ckpt")
_BLOCK_ROWS = 50_000


def _write_loadings(analysis: Analysis, path: Path) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["view", "channel", *analysis.fit.loadings_[0].columns])
        for view, table in zip(analysis.data.names, analysis.fit.loadings_, strict=True):
            writer.writerows(
                [*spreadsheet_text([view, channel_label(channel)]), *values]
                for channel, values in zip(table.index, table.to_numpy().round(6), strict=True)
            )


def write_results(analysis: Analysis, folder: str | Path, overwrite: bool = False) -> None:
    """Write ``FILES`` in ``folder``: all of them, or none."""
    ids, components = analysis.data.row_ids, analysis.components
    with (
        drafting(Path(folder), FILES, overwrite) as draft,
        Progress("Writing the report") as bar,
    ):
        page, table, loadings, summary, model = (draft / name for name in FILES)
        # A file's name may hold bytes that are not text.
        page.write_text(render_page(analysis, bar.update), "utf-8", "replace")
        with TableWriter(table, len(ids)) as writer:
            for start in range(0, len(ids), _BLOCK_ROWS):
                block = slice(start, start + _BLOCK_ROWS)
                writer.write(ids[block], {"shared": components[block]})
                bar.update()
        _write_loadings(analysis, loadings)
        summary.write_text(json.dumps(analysis.summary, indent=2) + "\n")
        analysis.fit.model_.save(model)
