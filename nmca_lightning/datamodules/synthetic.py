"""Simulated views whose shared components are known."""

from typing import Any, get_args

import numpy as np

from nmca_lightning._data.viewset import ViewSet
from nmca_lightning._design.design import Split
from nmca_lightning.datamodules.base import MultiviewDataModule
from nmca_lightning.datamodules.simulation import (
    Distortion,
    Mixing,
    Sources,
    distort,
    draw_sources,
    mix_views,
)
from nmca_lightning.errors import InputError
from nmca_lightning.views import pair_views


class Synthetic(MultiviewDataModule):
    """Section V-B of the paper, by default. Each seed has its own mixing matrices.

    Args:
        n_samples: Training rows, the paper's N.
        n_components: Shared components, K.
        n_views: Views. They take the settings of the paper's two in turn.
        n_channels: Channels in every view, or a list that also sets the number of views.
        scir_db: Power of the shared components over that of the interference. The paper's
            parabola has about -10 dB when this is left out.
        distortion: The paper's ten curves, Figure 5's ``alpha * x**3 + x``, or none.
        alpha: Strength of the cubic distortion.
        noise: Sensor noise, as a fraction of each distorted channel's deviation.
        sources: The paper's parabola, Figure 5's standard Gaussian sources and interference, or
            a set of independent groups for ISA, such as ``"letters"``.
        n_held_out: Further rows drawn to validate on, and as many again to test on.
        seed: Draws the sources, the mixing matrices and the noise, and orders the batches.
        mixing: "authors" fixes the mixing matrices to those of Lyu and Fu's public demo. Random
            ones are often ill-conditioned, and harder.

    Attributes:
        mixtures: Each (rows, channels) view before its distortion, once the data is loaded.
    """

    def __init__(
        self,
        n_samples: int = 1000,
        n_components: int = 2,
        n_views: int = 2,
        n_channels: int | list[int] = 5,
        scir_db: float | None = None,
        distortion: Distortion = "paper",
        alpha: float = 1.0,
        noise: float = 0.0,
        sources: Sources = "parabola",
        n_held_out: int = 1000,
        batch_size: int = 1000,
        seed: int = 0,
        mixing: Mixing = "random",
    ) -> None:
        super().__init__(batch_size=batch_size, seed=seed)
        choices: list[Any] = [(distortion, Distortion), (sources, Sources), (mixing, Mixing)]
        for value, kind in choices:
            if value not in get_args(kind):
                raise InputError(f"{value!r} is not one of {', '.join(get_args(kind))}")
        self.n_samples, self.n_held_out, self.n_components = n_samples, n_held_out, n_components
        self.widths = [n_channels] * n_views if isinstance(n_channels, int) else n_channels
        self.sources, self.scir_db, self.mixing = sources, scir_db, mixing
        self.distortion, self.alpha, self.noise = distortion, alpha, noise

    def load(self) -> ViewSet:
        rng = np.random.default_rng(self.seed)
        n_rows = self.n_samples + 2 * self.n_held_out
        sources = draw_sources(self.sources, n_rows, self.n_components, rng)
        standard = self.sources == "gaussian"
        self.mixtures = mix_views(sources, self.widths, rng, self.scir_db, standard, self.mixing)
        views = distort(self.mixtures, self.distortion, self.alpha, self.noise, rng)
        return pair_views(views, sources=sources)

    def make_split(self) -> Split:
        ends = [self.n_samples, self.n_samples + self.n_held_out]
        return Split(*np.split(np.arange(len(self.data)), ends))
