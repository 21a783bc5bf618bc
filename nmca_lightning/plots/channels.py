"""Figures about channels: their curves, loadings and places on the head."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from nmca_lightning._notices import percentage
from nmca_lightning._numerics.columns import known_mean, standardise
from nmca_lightning.plots.layout import (
    MAX_COMPONENTS,
    add_legend,
    fix_layout,
    literal,
    panels,
    short_name,
)

_LEGEND_LIMIT, _MAX_CURVES = 12, 150
_BARS, _NAME_LENGTH = 9, 34


def _standard(values: np.ndarray) -> np.ndarray:
    deviation = values.std()
    return (values - values.mean()) / (deviation or 1)


def _least_linear(raw: np.ndarray, linear: np.ndarray) -> np.ndarray:
    """Rising numbers of the channels to draw; more would only darken the picture."""
    before, after = (standardise(values) for values in (raw, linear))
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

    Beyond twelve channels up to five of the least linear are named, and the next 145 are grey.
    """
    figure, axes = panels(len(views), size=(4.2, 3.4) if len(views) < 4 else (3.5, 2.6))
    key: list[str] = []
    for index, (axis, raw, linear) in enumerate(zip(axes, views, linearized, strict=True)):
        curves = {}
        for channel in _least_linear(raw, linear):
            x, y = raw[:, channel], linear[:, channel]
            known = np.flatnonzero(~np.isnan(x))
            if len(known) and np.ptp(x[known]):
                order = known[np.argsort(x[known])]
                stops = np.unique(
                    np.rint((len(order) - 1) * (1 - np.cos(np.linspace(0, np.pi, 80))) / 2)
                )
                curves[channel] = np.c_[_standard(x[order]), _standard(y[order])][stops.astype(int)]
        named = list(curves)
        if len(named) > _LEGEND_LIMIT:
            departures = {c: np.abs(np.diff(np.abs(curve))).mean() for c, curve in curves.items()}
            named = sorted(
                (c for c in named if departures[c] > 1e-3), key=lambda c: -departures[c]
            )[:5]
            rest = [curve for c, curve in curves.items() if c not in named]
            axis.add_collection(LineCollection(rest, colors="0.75", lw=0.6))
            axis.autoscale_view()
        labels = channels[index] if channels else None
        for channel in named:
            axis.plot(
                *curves[channel].T,
                label=literal(short_name(labels[channel] if labels else channel)),
            )
        axis.set(title=literal(names[index]), xlabel="measured (deviations)", ylabel="linearized")
        # A panel without a key has that of the panel before it.
        if named and key != (key := [line.get_label() for line in axis.lines]):
            axis.legend(fontsize=7, edgecolor="none", ncols=1 + len(named) // 7)
    return fix_layout(figure, axes)


def plot_loadings(
    loadings: Sequence[pd.DataFrame],
    names: Sequence[str],
    intervals: Sequence[np.ndarray] | None = None,
) -> Figure:
    """Each component's strongest channels in each view, from (channels, K) correlations.

    Args:
        intervals: For each view, their (channels, K, 2) intervals.
    """
    n_components, each = min(loadings[0].shape[1], MAX_COMPONENTS), max(2, -(-_BARS // len(names)))
    height = 0.7 + 0.19 * sum(min(each, len(table)) for table in loadings)
    figure, axes = panels(n_components, per_row=2, size=(5.2, height))
    colours, longest = colormaps["tab10"](np.arange(len(names)) % 10), 0
    for k, axis in enumerate(axes):
        chosen = [np.argsort(-np.abs(t.to_numpy()[:, k]), kind="stable")[:each] for t in loadings]
        tops = [table.iloc[rows, k] for table, rows in zip(loadings, chosen, strict=True)]
        places, owners = np.arange(sum(map(len, tops))), [len(top) for top in tops]
        own = np.repeat(colours, owners, axis=0)
        axis.hlines(-places, 0, np.concatenate(tops), own, lw=9, capstyle="butt")
        if intervals is not None:
            ends = np.vstack([own[rows, k] for own, rows in zip(intervals, chosen, strict=True)])
            axis.hlines(-places, *ends.T, "black", lw=1)
        channels = [literal(short_name(name), _NAME_LENGTH) for top in tops for name in top.index]
        axis.set_yticks(-places, channels, fontsize=8)
        axis.tick_params(left=False)
        axis.set_ylim(0.4 - len(places), 0.6)
        longest = max(longest, *map(len, channels))
        axis.axvline(0, color="0.3", lw=0.6)
        axis.set(title=f"component {k + 1}", xlim=(-1, 1), xticks=[-1, 0, 1])
    add_legend(figure, names, list(colours), "lower")
    return fix_layout(figure, axes, 0.25 + 0.075 * longest)


def plot_variance(explained: pd.DataFrame, split: pd.DataFrame) -> Figure:
    """(views, K) shares of each view's variance, beside its shared, private and other shares."""
    shares, names = explained.to_numpy()[:, :MAX_COMPONENTS], [*map(literal, explained.index)]
    figure = Figure(figsize=(10.8, 1.3 + 0.45 * len(names)), layout="constrained")
    grid, bars = figure.subplots(1, 2, sharey=True, width_ratios=[max(3, shares.shape[1]), 5])
    top = max(0.05, np.nan_to_num(shares).max())
    grid.imshow(shares, "Blues", vmin=0, vmax=1.2 * top, aspect="auto")
    for (view, k), share in np.ndenumerate(shares):
        colour = "white" if share > 0.7 * top else "black"
        grid.text(k, view, percentage(share), ha="center", va="center", color=colour, fontsize=9)
    grid.set_xticks(range(shares.shape[1]), range(1, shares.shape[1] + 1))
    grid.set_yticks(range(len(names)), names)
    grid.set(xlabel="component")
    starts = split.cumsum(axis=1) - split
    for part, colour in zip(split, ("C0", "C1", "0.85"), strict=True):
        bars.barh(range(len(names)), split[part], 0.7, starts[part], color=colour, label=part)
    bars.set(xlabel="share of the view's variance", xlim=(0, 1))
    bars.xaxis.set_major_formatter(PercentFormatter(1))
    bars.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False, fontsize=9)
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
