"""Arrays to figures, for TensorBoard, the report and your own scripts."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.artist import setp
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from nmca_lightning.columns import Scale, known_mean
from nmca_lightning.notices import shortened

# Figures with a panel for each component show the first so many.
MAX_COMPONENTS = 12
_MAX_POINTS = 2000
_MAX_TRACE, _CLOSE_UP = 10_000, 200
_LEGEND_LIMIT, _MAX_CURVES = 12, 150
_BARS = 9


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


def _fix_layout(figure: Figure, axes: list[Any], left: float = 0.65) -> Figure:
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


def _legend(figure: Figure, names: Sequence[Any], colours: Sequence[Any], place: str) -> None:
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
            _legend(figure, list(names), list(palette(np.arange(len(names)))), place)
    return np.where(classes[:, None] < 0, (0.75, 0.75, 0.75, 1), colours)


def _standard(values: np.ndarray) -> np.ndarray:
    deviation = values.std()
    return (values - values.mean()) / (deviation or 1)


def _most_bent(raw: np.ndarray, bent: np.ndarray) -> np.ndarray:
    """Rising numbers of the channels to draw; more would only darken the picture."""
    before, after = (Scale(values)(values) for values in (raw, bent))
    straightness = np.abs(known_mean(before * after))
    straightness[straightness == 0] = np.inf  # Constant channels have no curve.
    return np.sort(np.argsort(straightness, kind="stable")[:_MAX_CURVES])


def plot_curves(
    views: Sequence[np.ndarray],
    linearized: Sequence[np.ndarray],
    names: Sequence[str],
    channels: Sequence[Sequence[str] | None] | None = None,
) -> Figure:
    """Each channel's learned curve, one panel a view, from (rows, channels) views before and after.

    Beyond twelve channels up to five of the most bent are named, and the next 145 are grey.
    """
    figure, axes = panels(len(views), size=(4.2, 3.4) if len(views) < 4 else (3.5, 2.6))
    key: list[str] = []
    for index, (axis, raw, bent) in enumerate(zip(axes, views, linearized, strict=True)):
        curves = {}
        for channel in _most_bent(raw, bent):
            x, y = raw[:, channel], bent[:, channel]
            known = np.flatnonzero(~np.isnan(x))
            if len(known) and np.ptp(x[known]):
                order = known[np.argsort(x[known])]
                stops = np.unique(
                    np.rint((len(order) - 1) * (1 - np.cos(np.linspace(0, np.pi, 80))) / 2)
                )
                curves[channel] = np.c_[_standard(x[order]), _standard(y[order])][stops.astype(int)]
        named = list(curves)
        if len(named) > _LEGEND_LIMIT:
            bends = {c: np.abs(np.diff(np.abs(curve))).mean() for c, curve in curves.items()}
            named = sorted((c for c in named if bends[c] > 1e-3), key=lambda c: -bends[c])[:5]
            rest = [curve for c, curve in curves.items() if c not in named]
            axis.add_collection(LineCollection(rest, colors="0.75", lw=0.6))
            axis.autoscale_view()
            if not named:
                axis.text(0.05, 0.9, "no channel was bent", transform=axis.transAxes)
        labels = channels[index] if channels else None
        for channel in named:
            axis.plot(
                *curves[channel].T,
                label=literal(channel_label(labels[channel] if labels else channel)),
            )
        axis.set(title=literal(names[index]), xlabel="measured (deviations)", ylabel="linearized")
        # A panel without a key has that of the panel before it.
        if named and key != (key := [line.get_label() for line in axis.lines]):
            axis.legend(fontsize=7, edgecolor="none", ncols=1 + len(named) // 7)
    return _fix_layout(figure, axes)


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
    return _fix_layout(figure, axes)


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


def plot_loadings(loadings: Sequence[pd.DataFrame], names: Sequence[str]) -> Figure:
    """Each component's strongest channels in each view, from (channels, K) correlations."""
    n_components, each = min(loadings[0].shape[1], MAX_COMPONENTS), max(2, -(-_BARS // len(names)))
    height = 0.7 + 0.19 * sum(min(each, len(table)) for table in loadings)
    figure, axes = panels(n_components, size=(3.6, height))
    colours, longest = colormaps["tab10"](np.arange(len(names)) % 10), 0
    for k, axis in enumerate(axes):
        tops = [t.iloc[:, k].sort_values(key=np.abs, ascending=False).iloc[:each] for t in loadings]
        places, owners = np.arange(sum(map(len, tops))), [len(top) for top in tops]
        own = np.repeat(colours, owners, axis=0)
        axis.hlines(-places, 0, np.concatenate(tops), own, lw=9, capstyle="butt")
        channels = [literal(channel_label(name), 20) for top in tops for name in top.index]
        axis.set_yticks(-places, channels, fontsize=8)
        axis.tick_params(left=False)
        axis.set_ylim(0.4 - len(places), 0.6)
        longest = max(longest, *map(len, channels))
        axis.axvline(0, color="0.3", lw=0.6)
        axis.set(title=f"component {k + 1}", xlim=(-1, 1), xticks=[-1, 0, 1])
    _legend(figure, names, list(colours), "lower")
    return _fix_layout(figure, axes, 0.25 + 0.075 * longest)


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


def _placed_sensors(patterns: Mapping[str, Any]) -> dict[str, Any]:
    """Each view's pattern at one type of sensor, for the channels that have a position."""
    found = {}
    for name, pattern in patterns.items():
        places = np.array([channel["loc"][:3] for channel in pattern.info["chs"]])
        types = np.where(np.nan_to_num(places).any(1), pattern.get_channel_types(), "")
        for kind in ("mag", "grad", "eeg"):
            if len(picks := np.flatnonzero(types == kind)) > 3:
                part = pattern.copy().pick(picks, verbose="error")
                found[name if name == kind else f"{name} ({kind})"] = part
    return found


def plot_topomaps(patterns: Mapping[str, Any]) -> Figure | None:
    """``MNEViews.patterns`` on the head, a row for each sensor type; None without positions."""
    import mne

    if not (maps := _placed_sensors(patterns)):
        return None
    count = min(next(iter(maps.values())).data.shape[1], MAX_COMPONENTS)
    side = min(2.0, 10.4 / count)
    figure = Figure(figsize=(0.4 + side * count, 0.3 + max(side, 1.1) * len(maps)))
    figure.set_layout_engine("constrained")
    grid = figure.subplots(len(maps), count, squeeze=False)
    for axes, (name, pattern) in zip(grid, maps.items(), strict=True):
        for axis, values in zip(axes, pattern.data.T, strict=False):
            with mne.use_log_level("error"):
                mne.viz.plot_topomap(
                    values, pattern.info, axes=axis, show=False, contours=0, sensors=count < 7
                )
        axes[0].set_ylabel(literal(name, 16))
    for k, axis in enumerate(grid[0]):
        axis.set_title(f"component {k + 1}" if count < 9 else k + 1, fontsize=10)
    return figure
