"""Panels, legends and safe labels, which all figures share."""

import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from nmca_lightning._notices import shortened

# Figures with a panel for each component show the first so many.
MAX_COMPONENTS = 12


def literal(text: object, limit: int = 28) -> str:
    """A name as matplotlib will show it verbatim: no maths, and never left out of a legend."""
    text = " ".join(str(text).split())
    text = shortened(text, limit)
    return text.replace("$", r"\$").replace("_", "\u200b_", text.startswith("_"))


@contextmanager
def quiet_fonts() -> Iterator[None]:
    """For rendering: a name in a script that the font lacks becomes boxes, without a warning."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not")
        yield


def channel_label(name: object) -> str:
    """A channel's name or, given its position from 0, its number from 1 as paths count it."""
    return f"channel {name + 1}" if isinstance(name, int | np.integer) else str(name)


def short_name(name: object) -> str:
    """A channel's label; of a lineage such as ``d__Bacteria;…;g__Blautia``, its last named rank."""
    ranks = re.findall(r"(?:^|[;|])\s*([a-z])__([^;|]*)", label := channel_label(name))
    if len(ranks) < 2 or not (named := [taxon for _, taxon in ranks if taxon]):
        return label
    return named[-1] if ranks[-1][1] else f"{named[-1]}, unnamed"


def panels(
    count: int, per_row: int = 3, size: tuple[float, float] = (3.6, 3.0)
) -> tuple[Figure, list[Any]]:
    rows = -(-count // per_row)
    columns = -(-count // rows)
    figure = Figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    axes = [figure.add_subplot(rows, columns, place + 1) for place in range(count)]
    for axis in axes:
        axis.spines[["top", "right"]].set_visible(False)
    return figure, axes


def fix_layout(figure: Figure, axes: list[Any], left: float = 0.65) -> Figure:
    """Give each of the ``panels`` fixed margins, ``left`` in inches, and the figure's key its room.

    For the pictures that every fit draws: solving for a layout takes longer than drawing it.
    """
    if len(figure.axes) > len(axes):
        return figure  # A colour scale needs the solver.
    figure.set_layout_engine("none")
    (right, top), floor = figure.get_size_inches(), 0.0
    for key in figure.legends:
        box = key.get_window_extent().transformed(figure.dpi_scale_trans.inverted())
        if key.get_gid() == "lower":
            right, floor = max(right, box.width + 0.2), box.y1
            figure.set_figwidth(right)
        else:
            figure.set_figwidth(right + box.width + 0.1)
    rows, columns = axes[0].get_gridspec().get_geometry()
    width, height = right / columns, (top - floor) / rows
    for place, axis in enumerate(axes):
        row, column = divmod(place, columns)
        below, above = 0.52 if axis.get_xlabel() else 0.3, 0.32 if axis.get_title() else 0.1
        corner = column * width + left, top - (row + 1) * height + below
        size = max(width - left - 0.15, 0.5), max(height - below - above, 0.5)
        axis.set_position(np.divide([corner, size], figure.get_size_inches()).ravel())
        axis.set_title(axis.get_title(), y=1, fontsize=11)
        axis.xaxis.set_label_coords(0.5, -0.28 / size[1])
        axis.yaxis.set_label_coords(-0.42 / size[0], 0.5)
        for ruler in (axis.xaxis, axis.yaxis):
            if ruler.isDefault_majloc:
                ruler.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    return figure


def add_legend(figure: Figure, names: Sequence[Any], colours: Sequence[Any], place: str) -> None:
    keys = [Line2D([], [], marker="o", ls="", color=colour) for colour in colours]
    where: Any = f"outside {place} center"
    figure.legend(
        keys,
        [literal(name) for name in names],
        loc=where,
        ncols=1 + len(names) // 13 if place == "right" else min(len(names), 6),
        frameon=False,
        fontsize=9,
    ).set_gid(place)
