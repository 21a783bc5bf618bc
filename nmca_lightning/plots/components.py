"""Figures about components: their values, correlations and dependence."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.artist import setp
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from nmca_lightning.plots.layout import MAX_COMPONENTS, add_legend, fix_layout, literal, panels

_MAX_POINTS, _MAX_CLASSES = 2000, 20
_BOX = (5, 25, 50, 75, 95)
_MAX_TRACE, _CLOSE_UP = 10_000, 200


def _colours(figure: Figure, labels: np.ndarray | None, count: int, place: str) -> np.ndarray:
    """(rows, 4) colours by label, with their key: classes, or a scale for many numbers."""
    if labels is None:
        return colormaps["tab10"](np.zeros(count, int))
    classes, names = pd.factorize(labels, sort=pd.api.types.infer_dtype(labels) != "mixed-integer")
    if len(names) > 20 and pd.api.types.is_numeric_dtype(numbers := pd.Series(labels.tolist())):
        scale = ScalarMappable(Normalize(numbers.min(), numbers.max()))
        figure.colorbar(scale, ax=figure.axes, label="label", aspect=40)
        colours = scale.to_rgba(numbers.to_numpy())
    else:
        palette = colormaps["tab10" if len(names) <= 10 else "tab20"]
        colours = palette(classes % 20)
        if 0 < len(names) <= 20:
            add_legend(figure, list(names), list(palette(np.arange(len(names)))), place)
    return np.where(classes[:, None] < 0, (0.75, 0.75, 0.75, 1), colours)


def _pairs(n_components: int, groups: Sequence[Sequence[int]] | None) -> list[tuple[int, int]]:
    """Neighbours within each group, then those of the components that are left."""
    sets = [list(group) for group in groups or [] if len(group) > 1]
    rest = [k for k in range(n_components) if not any(k in group for group in sets)]
    if len(rest) == 1:
        rest = sorted([*rest, rest[0] - 1 if rest[0] else 1])
    starts = [(s, min(at, len(s) - 2)) for s in (*sets, rest) for at in range(0, len(s), 2)]
    return [(members[at], members[at + 1]) for members, at in starts][: MAX_COMPONENTS // 2]


def plot_components(
    components: np.ndarray,
    labels: np.ndarray | None = None,
    groups: Sequence[Sequence[int]] | None = None,
) -> Figure:
    """Pairs of (rows, K) components against each other, coloured by any (rows,) labels.

    Pairs are taken within ``groups``, the lists of components that ISA found to belong together.
    """
    rows, n_components = np.arange(len(components)), components.shape[1]
    # Shuffled, so that no class is drawn on top and no rhythm in the rows is picked out.
    rows = np.random.default_rng(0).permutation(rows)[:_MAX_POINTS]
    points = np.c_[components[rows], rows]
    titles = [*(f"component {k + 1}" for k in range(n_components)), "row"]
    pairs = [(1, 0)] if n_components == 1 else _pairs(n_components, groups)
    figure, axes = panels(len(pairs), size=(4.6, 3.8) if len(pairs) == 1 else (3.3, 3.0))
    colours = _colours(figure, None if labels is None else labels[rows], len(rows), "right")
    size = 9 if len(rows) > 200 else 24
    for axis, (first, second) in zip(axes, pairs, strict=True):
        axis.scatter(points[:, first], points[:, second], c=colours, s=size, lw=0, alpha=0.7)
        axis.set(xlabel=titles[first], ylabel=titles[second])
    return fix_layout(figure, axes)


def plot_agreement(
    components: np.ndarray,
    names: Sequence[str],
    pairs: Sequence[Sequence[int]],
    labels: np.ndarray | None = None,
) -> Figure:
    """Each of the (views, rows, K) components in one view against another, coloured by any labels.

    Args:
        pairs: The two views to draw for each component.
    """
    rows = np.random.default_rng(0).permutation(components.shape[1])[:_MAX_POINTS]
    figure, axes = panels(min(len(pairs), MAX_COMPONENTS), per_row=4, size=(2.5, 2.5))
    colours = _colours(figure, None if labels is None else labels[rows], len(rows), "right")
    for k, (axis, pair) in enumerate(zip(axes, pairs, strict=False)):
        x, y = components[list(pair)][:, rows, k]
        axis.scatter(x, y, c=colours, s=6 if len(rows) > 200 else 16, lw=0, alpha=0.7)
        first, second = (literal(names[view], 22) for view in pair)
        axis.set(title=f"component {k + 1}", xlabel=first, ylabel=second)
    return fix_layout(figure, axes)


def plot_by_label(components: np.ndarray, labels: np.ndarray) -> Figure:
    """Each of the (rows, K) components in each class or, for many numbers, against the label."""
    is_number = pd.api.types.is_numeric_dtype(values := pd.Series(labels.tolist()))
    counts = values.value_counts().iloc[:_MAX_CLASSES]
    as_points = is_number and values.nunique() > _MAX_CLASSES
    classes = sorted(counts.index, key=None if is_number else str)
    height = 2.4 if as_points else 0.9 + 0.2 * len(classes)
    figure, axes = panels(min(components.shape[1], MAX_COMPONENTS), size=(3.6, height))
    titles = [literal(name, 20) for name in classes]
    for k, (axis, own) in enumerate(zip(axes, components.T, strict=False)):
        axis.set(title=f"component {k + 1}")
        if as_points:
            axis.scatter(values, own, s=6, lw=0, alpha=0.7)
            axis.set(xlabel="label")
            continue
        parts = [own[(values == name) & ~np.isnan(own)] for name in classes]
        low, first, median, third, high = np.array([np.percentile(p, _BOX) for p in parts]).T
        places = -np.arange(len(classes))
        colours = colormaps["tab10" if len(classes) <= 10 else "tab20"](-places)
        axis.hlines(places, low, high, colours, lw=1)
        axis.hlines(places, first, third, colours, lw=8, capstyle="butt")
        axis.plot(median, places, "k|", ms=8)
        axis.set_yticks(places, titles, fontsize=8)
        axis.set_ylim(0.4 - len(places), 0.6)
    return fix_layout(figure, axes, 0.65 if as_points else 0.25 + 0.075 * max(map(len, titles)))


def plot_time_courses(
    components: np.ndarray, row_ids: np.ndarray | None = None, labels: np.ndarray | None = None
) -> Figure:
    """(rows, K) components in row order, coloured by any labels; long ones also close up."""
    n_rows, courses = len(components), components.T[:MAX_COMPONENTS]
    spans = [np.arange(0, n_rows, -(-n_rows // _MAX_TRACE))]
    if n_rows > 5 * _CLOSE_UP:
        spans.append(n_rows // 2 + np.arange(_CLOSE_UP))
    figure = Figure(figsize=(10.8, 0.9 + 1.05 * len(courses)), layout="constrained")
    grid = figure.subplots(
        len(courses), len(spans), sharex="col", squeeze=False, width_ratios=[2, 1][: len(spans)]
    )
    every = np.concatenate(spans)
    colours = _colours(figure, None if labels is None else labels[every], len(every), "upper")
    for axes, rows, own in zip(grid.T, spans, np.split(colours, [len(spans[0])]), strict=False):
        for axis, course in zip(axes, courses, strict=True):
            points = np.c_[rows, course[rows]]
            lines = [points] if labels is None else list(np.stack([points[:-1], points[1:]], 1))
            width = 0.4 if len(rows) > _MAX_POINTS else 1.0
            axis.add_collection(LineCollection(lines, colors=own[: len(lines)], lw=width))
            axis.autoscale_view()
            axis.spines[["top", "right"]].set_visible(False)
        ticks = np.linspace(rows[0], rows[-1], 5 if rows is spans[0] else 3).astype(int)[:-1]
        ids = ticks if row_ids is None else row_ids[ticks]
        axes[-1].set_xticks(
            ticks, [f"{v:.5g}" if isinstance(v, float) else literal(v) for v in ids]
        )
        axes[-1].tick_params(axis="x", labelsize=8)
        setp(axes[-1].get_xticklabels(), ha="left")
    for k, axis in enumerate(grid[:, 0]):
        axis.set_ylabel(f"comp. {k + 1}")
    for axis, title in zip(
        grid[0], ["all rows", f"{_CLOSE_UP} rows from the middle"], strict=False
    ):
        axis.set_title(title, fontsize=10)
    return figure


def plot_correlations(
    correlations: np.ndarray,
    intervals: np.ndarray,
    linear: np.ndarray,
    null: np.ndarray,
    n_kept: int | None = None,
) -> Figure:
    """(n,) held-out correlations with (n, 2) intervals, linear CCA's, and the bar set by chance.

    Args:
        null: (n,) the correlation that unrelated views stay under 95% of the time.
        n_kept: Components after these are drawn hollow, as rejected.
    """
    places = np.arange(1, len(correlations) + 1)
    figure, (axis,) = panels(1, size=(min(10.8, 6 + 0.35 * len(places)), 3.0))
    kept = places <= (len(places) if n_kept is None else n_kept)
    axis.bar(places, null, 0.7, color="0.85", label="chance (95%)")
    axis.vlines(places - 0.1, *intervals.T, color="C0")
    for chosen, face, label in ((kept, "C0", "this model"), (~kept, "white", "rejected")):
        if chosen.any():
            axis.plot(places[chosen] - 0.1, correlations[chosen], "C0o", mfc=face, label=label)
    axis.plot(places + 0.1, linear, "C1D", ms=4.5, label="linear CCA")
    axis.axhline(0, color="0.3", lw=0.6)
    axis.xaxis.set_major_locator(MaxNLocator(20, integer=True, min_n_ticks=1))
    axis.set(xlabel="component", ylabel="held-out correlation", xlim=(0.4, len(places) + 0.6))
    axis.set_ylim(top=1.05)
    figure.legend(loc="outside right center", frameon=False, fontsize=9)
    return figure


def plot_dependence(dependence: np.ndarray, groups: Sequence[Sequence[int]]) -> Figure:
    """The (K, K) dependence between components, with each of ISA's consecutive groups framed."""
    figure, (axis,) = panels(1, size=(4.6, 3.8))
    between = np.where(np.eye(len(dependence), dtype=bool), np.nan, dependence)
    edges = 0.5, len(dependence) + 0.5
    # A floor keeps sampling noise pale when no pair is dependent.
    top = max(0.2, np.nan_to_num(between).max())
    image = axis.imshow(between, "Blues", vmin=0, vmax=top, extent=(*edges, *edges[::-1]))
    for group in groups:
        corner, side = min(group) + 0.5, len(group)
        axis.add_patch(
            Rectangle((corner, corner), side, side, fill=False, ec="C1", lw=2.5, clip_on=False)
        )
    for ruler in (axis.xaxis, axis.yaxis):
        ruler.set_major_locator(MaxNLocator(12, integer=True, min_n_ticks=1))
        ruler.set_label_text("component")
    figure.colorbar(image, label="dependence")
    return figure
