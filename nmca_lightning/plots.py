"""Arrays to figures, for TensorBoard, the report and your own scripts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

_MAX_POINTS = 2000
_MAX_PANELS = 6
_LEGEND_LIMIT = 12


def literal(text: object, limit: int = 28) -> str:
    """A name as matplotlib will show it verbatim: no maths, and never left out of a legend."""
    text = str(text)
    text = text if len(text) <= limit else f"{text[: limit - 1]}…"
    return text.replace("$", r"\$").replace("_", "\u200b_", text.startswith("_"))


def panels(
    count: int, per_row: int = 3, size: tuple[float, float] = (3.6, 3.0)
) -> tuple[Figure, list[Any]]:
    columns = min(count, per_row)
    rows = -(-count // columns)
    figure = Figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    axes = [figure.add_subplot(rows, columns, place + 1) for place in range(count)]
    for axis in axes:
        axis.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _standard(values: np.ndarray) -> np.ndarray:
    deviation = values.std()
    return (values - values.mean()) / (deviation or 1)


def plot_curves(
    views: Sequence[np.ndarray],
    linearized: Sequence[np.ndarray],
    names: Sequence[str],
    channels: Sequence[Sequence[str] | None] | None = None,
) -> Figure:
    """Each channel's learned curve, one panel a view, from (rows, channels) views before and after.

    Beyond twelve channels the five most bent are named and the rest are grey.
    """
    figure, axes = panels(len(views), size=(4.2, 3.4))
    for index, (axis, raw, bent) in enumerate(zip(axes, views, linearized, strict=True)):
        curves = {}
        for channel, (x, y) in enumerate(zip(raw.T, bent.T, strict=True)):
            known = np.flatnonzero(~np.isnan(x))
            if len(known) and np.ptp(x[known]):
                order = known[np.argsort(x[known])]
                stops = np.unique(
                    np.rint((len(order) - 1) * (1 - np.cos(np.linspace(0, np.pi, 80))) / 2)
                )
                curves[channel] = np.c_[_standard(x[order]), _standard(y[order])][stops.astype(int)]
        named = list(curves)
        if len(named) > _LEGEND_LIMIT:
            named.sort(key=lambda channel: -np.abs(np.diff(np.abs(curves[channel]), axis=1)).mean())
            axis.add_collection(
                LineCollection([curves[c] for c in named[5:]], colors="0.8", lw=0.6)
            )
            named = named[:5]
        labels = channels[index] if channels else None
        for channel in named:
            axis.plot(
                *curves[channel].T,
                label=literal(labels[channel] if labels else f"channel {channel}"),
            )
        axis.set(title=literal(names[index]), xlabel="measured (deviations)", ylabel="linearized")
        if named:
            axis.legend(fontsize=7, frameon=False, ncols=1 + len(named) // 7)
    return figure


def plot_components(components: np.ndarray, labels: np.ndarray | None = None) -> Figure:
    """Neighbouring pairs of (rows, K) components against each other, coloured by any labels."""
    rows = slice(None, None, -(-len(components) // _MAX_POINTS))
    components, n_components = components[rows], components.shape[1]
    if n_components == 1:
        points, pairs = np.c_[np.arange(len(components)) * rows.step, components], [(0, 1)]
        titles = ["row", "component 1"]
    else:
        points, titles = components, [f"component {k + 1}" for k in range(n_components)]
        pairs = [(first, min(first + 1, n_components - 1)) for first in range(0, n_components, 2)]
        pairs = [(a - (a == b), b) for a, b in pairs][:_MAX_PANELS]
    figure, axes = panels(len(pairs), size=(4.6, 3.8) if len(pairs) == 1 else (3.6, 3.0))
    names, classes = np.array([]), np.zeros(len(points), int)
    if labels is not None:
        names, classes = np.unique(labels[rows].astype(str), return_inverse=True)
    palette = colormaps["tab10" if len(names) <= 10 else "tab20"]
    for axis, (first, second) in zip(axes, pairs, strict=True):
        axis.scatter(
            points[:, first], points[:, second], c=palette(classes % 20), s=9, lw=0, alpha=0.7
        )
        axis.set(xlabel=titles[first], ylabel=titles[second])
    if 0 < len(names) <= 20:
        keys = [
            Line2D([], [], marker="o", ls="", color=palette(number)) for number in range(len(names))
        ]
        figure.legend(
            keys, [literal(name) for name in names], loc="outside right center", frameon=False
        )
    return figure
