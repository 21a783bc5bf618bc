"""The README's picture."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from nmca_lightning import SharedComponents
from nmca_lightning.datamodules import Synthetic

TRUE, LEARNED = "#b4b4b4", "#0b5cad"


def mapped(estimate, truth):
    """``estimate`` under the affine map that brings it nearest to ``truth``."""
    design = np.column_stack([estimate, np.ones(len(estimate))])
    return design @ np.linalg.lstsq(design, truth)[0]


def views_of(data, part):
    return [view.double().numpy() for view in data.rows(part).take().views]


def draw_components(panel, sources, estimates):
    panel.suptitle("Shared components, up to an affine map", fontweight="bold")
    axes = panel.subplots(1, 1 + len(estimates), sharex=True, sharey=True)
    clouds = {"True": sources} | {name: mapped(z, sources) for name, z in estimates.items()}
    for ax, (name, cloud) in zip(axes, clouds.items(), strict=True):
        ax.scatter(*cloud.T, c=sources[:, 0], s=5, linewidths=0)
        ax.set(title=name, xlabel="component 1", xticks=[], yticks=[])
    axes[0].set_ylabel("component 2")


def draw_curves(panel, observed, undistorted, linearized):
    panel.suptitle("Each channel's inverse curve, up to sign, scale and offset", fontweight="bold")
    axes = panel.subplots(len(observed), observed[0].shape[1])
    for view, row in enumerate(axes):
        for channel, ax in enumerate(row):
            order = observed[view][:, channel].argsort()
            x, true, learned = (
                part[view][order, channel] for part in (observed, undistorted, linearized)
            )
            ax.plot(x, true, color=TRUE, linewidth=5, label="true")
            ax.plot(x, mapped(learned, true), color=LEARNED, linewidth=1.3, label="learned")
            ax.set(xticks=[], yticks=[])
        row[0].set_ylabel(f"view {view + 1}, undistorted")
    for channel, ax in enumerate(axes[-1]):
        ax.set_xlabel(f"channel {channel + 1}, observed")
    axes[0, 0].legend(frameon=False)


def picture(seed: int = 0, out: Path = Path("docs/images/recovery.png")) -> None:
    """Draw what the default model recovers on fresh rows of Synthetic."""
    data = Synthetic(seed=seed)
    train, test = views_of(data, "train"), views_of(data, "test")
    # The same seed draws the same mixtures, so this is each channel before its curve.
    undistorted = views_of(Synthetic(seed=seed, distortion="none"), "test")
    sources = data.rows("test").take().sources.double().numpy()
    spline, linear = (SharedComponents(2, model).fit(train) for model in ("spline", "cca"))

    figure = Figure(figsize=(10, 6.4), layout="constrained")
    top, bottom = figure.subfigures(2, 1, height_ratios=[3, 4], hspace=0.04)
    estimates = {"Recovered": spline.shared(test), "Linear CCA": linear.shared(test)}
    draw_components(top, sources, estimates)
    draw_curves(bottom, test, undistorted, spline.linearize(test))
    figure.savefig(out, dpi=110)
    print(f"Wrote {out}")
