"""The files that ``nmca analyze`` leaves."""

import json
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from nmca_lightning._data.viewset import ViewSet
from nmca_lightning._readers.annotated import edited_copy
from nmca_lightning.outputs import TableWriter
from nmca_lightning.outputs.atomic import atomic_write
from nmca_lightning.outputs.tables import csv_header, csv_lines
from nmca_lightning.plots.layout import channel_label
from nmca_lightning.progress import Progress
from nmca_lightning.report.analysis import Analysis
from nmca_lightning.report.page import render_page

FILES = (
    "report.html",
    "components.csv",
    "loadings.csv",
    "channels.csv",
    "summary.json",
    "model.ckpt",
)
_KEYS = ["view", "channel"]


def _write_channels(table: pd.DataFrame, path: Path) -> None:
    table = table.assign(channel=[*map(channel_label, table["channel"])]).round(6)
    with path.open("w", encoding="utf-8", newline="") as file:
        file.write(csv_header(list(table)))
        if len(table):
            file.write(csv_lines([table[title].to_numpy() for title in table]))


def _parts(data: ViewSet, path: Path) -> list[str | None] | None:
    """Each view's modality in this file; None if no view was read from it."""
    found = {n: h.modality for n, h in data.homes.items() if h.file and path.samefile(h.file)}
    return [*map(found.get, data.names)] if found else None


def annotated_names(paths: Sequence[Path]) -> list[str]:
    """What the copies of these AnnData and MuData files are called."""
    return [f"annotated_{path.name}" for path in paths]


def write_results(
    analysis: Analysis, folder: str | Path, overwrite: bool = False, annotated: Sequence[Path] = ()
) -> None:
    """Write ``FILES`` in ``folder``: all of them, or none.

    Args:
        annotated: ``.h5ad`` and ``.h5mu`` files, of which to add copies that hold the results.
    """
    copies = annotated_names(annotated)
    with (
        atomic_write(Path(folder), [*FILES, *copies], overwrite) as draft,
        Progress("Writing the report"),
    ):
        page, table, loadings, channels, summary, model = (draft / name for name in FILES)
        # A file's name may hold bytes that are not text.
        page.write_text(render_page(analysis), "utf-8", "replace")
        with TableWriter(table, len(analysis.data)) as writer:
            writer.write(analysis.data.row_ids, {"shared": analysis.components})
        tables = pd.concat(analysis.fit.loadings_, keys=analysis.data.names, names=_KEYS)
        _write_channels(tables.reset_index(), loadings)
        resampled = analysis.channels
        _write_channels(pd.DataFrame(columns=_KEYS) if resampled is None else resampled, channels)
        summary.write_text(json.dumps(analysis.summary, indent=2) + "\n")
        analysis.fit.save(model)
        for path, name in zip(annotated, copies, strict=True):
            with edited_copy(path, draft / name) as target:
                analysis.fit.annotate(target, analysis.data, modalities=_parts(analysis.data, path))
