"""Finished trials as a Markdown table, or as Figure 5."""

from collections.abc import Sequence
from decimal import Decimal

import numpy as np
from matplotlib.figure import Figure

from nmca_lightning._reproduce.plan import Schedule
from nmca_lightning._reproduce.store import Store
from nmca_lightning._reproduce.trials import Result
from nmca_lightning.plots.layout import panels


def _results(plan: Schedule, store: Store, name: str) -> list[list[Result]]:
    """The row's finished results for each column."""
    return [[result for trial in cell if (result := store.get(trial))] for cell in plan.cells(name)]


def _number(value: float, decimals: int | None) -> str:
    if decimals is not None:
        return f"{value:.{decimals}f}"
    return f"{value:.2f}" if value >= 0.1 else format(Decimal(f"{value:.1e}"), "f")


def _cell(results: Sequence[Result], score: str, decimals: int | None, n_seeds: int) -> str:
    if not results:
        return "–"
    values = [result[score] for result in results if score in result]
    if score == "right_groups":
        return f"{sum(values):.0f} of {len(values)}"
    text = _number(float(np.mean(values)), decimals) if values else ""
    if len(values) > 1:
        text += f" ± {_number(float(np.std(values, ddof=1)), decimals)}"
    if n_collapsed := sum("collapsed" in result for result in results):
        text += f" ({n_collapsed} collapsed)"
    if len(results) < n_seeds:
        text += f" (n = {len(results)})"
    return text.strip()


def markdown(plan: Schedule, store: Store) -> str:
    """Mean ± sample deviation over seeds, with the paper's mean in brackets where it has one."""
    table = plan.table
    lines = [["Method", "Seeds", *(column.label for column in table.columns)]]
    lines.append(["---"] * len(lines[0]))
    if "paper" in table.published:
        figures = [f"[{figure:g}]" for figure in table.published["paper"]]
        lines.append(["NMCA as published", "", *figures])
    for name, method in plan.rows.items():
        results = _results(plan, store, name)
        n_seeds = max(map(len, results))
        cells = [
            _cell(own, method.score or column.score, table.decimals, n_seeds)
            for own, column in zip(results, table.columns, strict=True)
        ]
        if name != "paper":
            for place, figure in enumerate(table.published.get(name, ())):
                cells[place] += f" [{figure:g}]"
        lines.append([method.label, str(n_seeds), *cells])
    padded = [line + [""] * (len(lines[0]) - len(line)) for line in lines]
    legend = "Mean ± deviation over seeds."
    if table.published:
        legend += " Figures in brackets are the paper's, not measured here."
    if plan.steps:
        legend += f" Trained models took {plan.steps:,} steps."
    if any("(n = " in cell for line in lines for cell in line):
        legend += " n counts the seeds of a cell that has fewer than its row."
    if "split_by" in plan.data:
        legend += f" Split by {plan.data['split_by']}."
    body = "\n".join(f"| {' | '.join(line)} |" for line in padded)
    return f"{table.title}\n\n{body}\n\n{legend}\n"


def composite_curves(plan: Schedule, store: Store) -> Figure:
    """For the first seed and channel: the distortion, and each NMCA's curve applied after it."""
    figure, axes = panels(len(plan.table.columns), per_row=5, size=(2.6, 2.8))
    rows = {name: row for name, row in plan.rows.items() if row.model in ("nmca", "spline")}
    for place, (axis, column) in enumerate(zip(axes, plan.table.columns, strict=True)):
        lines = {}
        for name, method in rows.items():
            results = _results(plan, store, name)[place]
            if results and (curves := results[0].get("curves")):
                clean, lines["Distortion"], lines[method.label] = np.array(curves)
        for number, (label, line) in enumerate(lines.items()):
            # A curve is recovered only up to its sign, scale and offset.
            scaled = (line - line.mean()) / (line.std() or 1) * np.sign(line[-1] - line[0])
            axis.plot(clean, scaled, ["k:", "-", "-", "--"][number], label=label)
        axis.set(title=column.label, xlabel="x", yticks=[])
    if axes[0].lines:
        figure.legend(handles=axes[0].lines, loc="outside lower center", ncols=4, frameon=False)
    return figure
