"""Nonlinear Multiview Component Analysis (Lyu and Fu, 2020)."""

from collections.abc import Iterable
from typing import Any

import torch
from lightning import Callback
from torch import Tensor, nn

from nmca_lightning.callbacks.procrustes import ProcrustesUpdate, solve_procrustes
from nmca_lightning.data.rows import Batch, Rows
from nmca_lightning.encoders import MLP
from nmca_lightning.models.base import ViewShapes
from nmca_lightning.models.classical import KCCA, LANDMARKS
from nmca_lightning.models.gradient import Encoded, GradientModel
from nmca_lightning.models.snapshots import Average
from nmca_lightning.models.spline_nmca import fit_curves
from nmca_lightning.networks.preparation import ChannelCurves
from nmca_lightning.networks.towers import Tower
from nmca_lightning.progress import Progress
from nmca_lightning.solvers.linear import Directions, pilot_rows

# By how much a kernel must beat the splines' held-out correlation to show that channels mix.
_KERNEL_MARGIN = 0.02
_KERNEL_RIDGE = 1.0


def _ends_in_components(tower: Tower) -> bool:
    """Whether g reads B f: undoing an MLP's wide hidden layer would constrain nothing."""
    return isinstance(tower.encoder, MLP)


class NMCA(GradientModel):
    """Equation 14: each view's B f is fitted to a common U, while g undoes f.

    Tables start from the spline solver, unless ``random_start`` asks for the paper's start. With
    ``encoder="auto"`` the encoders are channel-wise, or MLPs if a kernel fit shows that the shared
    part is more than a mixture of bent channels.

    Args:
        reconstruction_weight: λ; for MLPs K over twice the mean width, at most 0.1; else 1e-3.
        procrustes_every: Optimiser steps between updates of U; 100, or an eighth of a pass if that
            is more.
        zero_mean: False gives the paper's ablation without that constraint on U.
    """

    def __init__(
        self,
        view_shapes: ViewShapes,
        n_components: int | None = None,
        reconstruction_weight: float | None = None,
        procrustes_every: int | None = None,
        zero_mean: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(view_shapes, n_components, **kwargs)
        ProcrustesUpdate(procrustes_every)
        self.target: Tensor | None = None
        self._first_sum: Tensor | None = None
        self._kernel_maps: Directions | None = None
        if self.starts:
            self.fronts = nn.ModuleList(ChannelCurves(width) for width in self.widths)

    def default_table_encoder(self) -> str:
        # Only an MLP has dropout, and only it can keep up with a convolution.
        mixes = self.hparams["dropout"] or any(len(shape) > 1 for shape in self.view_shapes)
        return "mlp" if mixes else "channelwise"

    def decoder_inputs(self, tower: Tower) -> int:
        if self.hparams["reconstruction_weight"] == 0:
            return 0
        return self.n_components if _ends_in_components(tower) else tower.n_features

    def own_callbacks(self) -> Iterable[Callback]:
        update = ProcrustesUpdate(self.hparams["procrustes_every"], self.hparams["zero_mean"])
        return [update, *super().own_callbacks()]

    def start(self, rows: Rows, progress: Progress) -> None:
        if not self.starts:
            super().start(rows, progress)
            if not self.hparams["random_start"]:
                # The U of random networks takes dozens of updates to become a useful target.
                self._aim_at(self._fit_kernel(rows, progress), rows)
            return
        spline = fit_curves(self.curves, rows, self.n_components, progress)
        may_choose = all(choice == "auto" for choice in self.choices) and spline.typical is None
        if may_choose or not self.channelwise:
            kernel = self._fit_kernel(rows, progress)
            gain = torch.tensor(kernel.record.held_out).mean() - spline.held_out.mean()
            if may_choose and (gain > _KERNEL_MARGIN or sum(self.widths) > rows.count):
                self.build_towers("mlp")
            if not self.channelwise:
                if spline.prior is not None and spline.typical is None:
                    # Curves that only roughly fit squeeze away detail that an MLP could use.
                    spline = fit_curves(self.curves, rows, self.n_components, progress, bend=False)
                self._aim_at(kernel, rows)
                self._kernel_maps = self._nearest_maps(kernel, rows)
        self.start_towers(spline.directions)

    def _fit_kernel(self, rows: Rows, progress: Progress) -> KCCA:
        landmarks = max(LANDMARKS, 2 * self.n_components)
        kernel = KCCA(self.view_shapes, self.n_components, landmarks, 1.0, ridge=_KERNEL_RIDGE)
        kernel.prepare(pilot_rows(rows), progress)
        return kernel

    def _aim_at(self, kernel: KCCA, rows: Rows) -> None:
        """Have the first U come from the kernel fit's components."""
        self._first_sum = rows.collect(
            lambda views: kernel.aligned(views).nanmean(dim=0), self.n_components
        )

    def _nearest_maps(self, kernel: KCCA, rows: Rows) -> Directions:
        """The linear maps that best follow the kernel fit's components."""
        sample = rows.sample(2000).take().views
        target, weights = solve_procrustes(kernel.aligned(sample).nanmean(dim=0)), []
        for front, view in zip(self.fronts, sample, strict=True):
            # Ridge regression in the rows' space, which suits views of any width.
            scaled = front(view)
            gram = scaled @ scaled.T + len(view) * torch.eye(len(view))
            weights.append(scaled.T @ torch.linalg.solve(gram, target))
        return Directions(weights, [target[0] * 0] * len(weights))

    def after_start_is_judged(self) -> None:
        if self._kernel_maps is not None:
            self.start_towers(self._kernel_maps)
            self.average = Average(self.towers.parameters(), self.recipe.averaging_steps)
        self._first_sum = self._kernel_maps = None

    def summed_embeddings(self, rows: Rows) -> Tensor:
        """(rows, K) the sum over views of B f, which equation 19 turns into U."""
        if self._first_sum is not None and self.global_step == 0:
            return self._first_sum
        return self.embed(rows, summed=True)[0]

    def losses(self, views: list[Encoded], batch: Batch) -> dict[str, Tensor]:
        assert self.target is not None
        target = self.target.index_select(0, batch.rows)
        # Without the blur, g would read the view's own part from differences too faint to matter.
        codes = [
            view.embedding + view.blur if _ends_in_components(tower) else view.features
            for view, tower in zip(views, self.towers, strict=True)
        ]
        return {
            "matching": self.mean_square([view.embedding - target for view in views], views),
            **self.reconstruction(codes, views),
        }
