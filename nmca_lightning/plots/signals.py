"""Components of a recording, in frequency and about the trials' events."""

import numpy as np
from matplotlib.figure import Figure
from scipy.signal import welch

from nmca_lightning.plots.layout import MAX_COMPONENTS, literal, panels

# A resolution of half a hertz.
_WINDOW_SECONDS = 2


def plot_spectra(trials: np.ndarray, rate: float) -> Figure:
    """The power of (trials, K, times) components, in which bad spans are 0."""
    window = min(trials.shape[2], round(_WINDOW_SECONDS * rate))
    frequencies, power = welch(trials[:, :MAX_COMPONENTS], rate, nperseg=window)
    figure, axes = panels(power.shape[1], 4, (2.7, 2.2))
    for k, (axis, spectrum) in enumerate(zip(axes, power.mean(axis=0), strict=True)):
        axis.semilogy(frequencies[1:], spectrum[1:], lw=1)
        axis.set(title=f"Component {k + 1}", xlabel="Hz")
    return figure


def plot_averages(trials: np.ndarray, times: np.ndarray, conditions: np.ndarray) -> Figure:
    """The mean of (trials, K, times) components in each of the trials' ``conditions``."""
    figure, axes = panels(min(MAX_COMPONENTS, trials.shape[1]), 4, (2.7, 2.2))
    for k, axis in enumerate(axes):
        for name in np.unique(conditions)[:MAX_COMPONENTS]:
            axis.plot(times, trials[conditions == name, k].mean(axis=0), lw=1, label=literal(name))
        axis.set(title=f"Component {k + 1}", xlabel="s")
    axes[0].legend(frameon=False, fontsize=8)
    return figure
