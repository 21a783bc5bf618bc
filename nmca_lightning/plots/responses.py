"""Weights against time."""

from collections.abc import Mapping

import pandas as pd
from matplotlib.figure import Figure

from nmca_lightning.plots.layout import channel_label, literal, panels

_MOST_COMPONENTS, _MOST_VIEWS, _MOST_NAMED = 4, 6, 5


def plot_responses(responses: Mapping[str, pd.DataFrame], unit: str = "rows") -> Figure:
    """``response_functions`` by view name: a panel for each view and component, and a line for
    each channel. The strongest channels are named, and the others are grey."""
    shown = list(responses.items())[:_MOST_VIEWS]
    count = min(shown[0][1].shape[1], _MOST_COMPONENTS)
    figure, axes = panels(count * len(shown), count, (min(4.5, 10.8 / count), 2.6))
    for place, axis in enumerate(axes):
        (name, table), k = shown[place // count], place % count
        channels, times = (table.index.unique(level) for level in range(2))
        lines = table.iloc[:, k].to_numpy().reshape(len(channels), -1)
        sizes = table.pow(2).sum(axis=1).to_numpy().reshape(lines.shape).sum(axis=1)
        axis.plot(times, lines.T, color="0.8", lw=0.6)
        for c in (-sizes).argsort()[:_MOST_NAMED]:
            axis.plot(times, lines[c], lw=1.3, label=literal(channel_label(channels[c]), 16))
        axis.set_title(f"{literal(name, 16)}, component {k + 1}", fontsize=10)
        axis.set_xlabel(f"lag ({unit})" if times.name == "lag" else "sample of the trial")
        if not k:
            axis.set_ylabel("weight")
            axis.legend(frameon=False, fontsize=8)
    return figure
