"""Nonlinear Multiview Component Analysis (Lyu and Fu, 2020)."""

from functools import partial
from typing import Any

import torch
from lightning import Callback
from torch import Tensor

from nmca_lightning._data.rows import Batch, Rows
from nmca_lightning._predictor.preparation import Standardizer
from nmca_lightning._predictor.towers import Tower
from nmca_lightning._storage.files import KEY
from nmca_lightning.callbacks.procrustes import DEFAULT_PERIOD, ProcrustesUpdate
from nmca_lightning.datamodules.feed import as_batch
from nmca_lightning.encoders import MLP
from nmca_lightning.models.base import ViewShapes
from nmca_lightning.models.encoding import Encoded
from nmca_lightning.models.gradient import GradientModel
from nmca_lightning.models.target import (
    FEWEST_ROWS,
    NetworkTarget,
    TableTarget,
    embeddings_of,
    snapshot,
)
from nmca_lightning.models.warm_start import WarmStart, fit_kernel, spline_start
from nmca_lightning.progress import Progress


def _decodes_components(tower: Tower) -> bool:
    """Whether g reads B f: undoing an MLP's wide hidden layer would constrain nothing."""
    return isinstance(tower.encoder, MLP)


class NMCA(GradientModel):
    """Equation 14: each view's B f is fitted to a common U, while g undoes f.

    Tables start from the spline solver, unless ``random_start`` asks for the paper's start. With
    ``encoder="auto"`` their networks are made as the fit begins: channel-wise, or MLPs if a kernel
    fit shows that the shared part is more than a mixture of distorted channels.

    Args:
        reconstruction_weight: λ; for MLPs K over twice the mean width, at most 0.1; else 1e-3.
        procrustes_every: Optimiser steps between updates of U.
        zero_mean: False gives the paper's ablation without that constraint on U.
    """

    def __init__(
        self,
        view_shapes: ViewShapes,
        n_components: int | None = None,
        reconstruction_weight: float | None = None,
        procrustes_every: int | None = DEFAULT_PERIOD,
        zero_mean: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(view_shapes, n_components, **kwargs)
        self.updater = ProcrustesUpdate(procrustes_every, zero_mean)
        self.target: TableTarget | NetworkTarget | None = None

    def table_encoder(self) -> str:
        # Only an MLP has dropout, and only it can keep up with a convolution.
        is_mixed = any(len(shape) > 1 or None in shape for shape in self.view_shapes)
        if self.hparams["dropout"] or is_mixed or self.n_components > sorted(self.widths)[-2]:
            return "mlp"
        return "" if self.layout.warm and self.layout.is_automatic else "channelwise"

    def decoder_inputs(self, tower: Tower) -> int:
        if self.hparams["reconstruction_weight"] == 0:
            return 0
        return self.n_components if _decodes_components(tower) else tower.n_features

    def own_callbacks(self) -> list[Callback]:
        return [self.updater, *super().own_callbacks()]

    def solve_start(self, rows: Rows, progress: Progress) -> WarmStart:
        if self.layout.warm:
            mixes = any(tower.mixes for tower in self.towers) if self.record.encoder else None
            return spline_start(self.predictor, rows, mixes)
        is_scaled = all(isinstance(step, Standardizer) for step in self.predictor.preparation)
        if self.hparams["random_start"] or not is_scaled or getattr(rows, "ragged", None):
            return WarmStart()
        # The U of random networks takes dozens of updates to become a useful target.
        return WarmStart(kernel=fit_kernel(self.predictor, rows))

    def losses(self, views: list[Encoded], batch: Batch) -> dict[str, Tensor]:
        target = self._target(views, batch).to(views[0].embedding)
        # Without the noise, g would read the view's own part from differences too faint to matter.
        codes = [
            view.embedding + view.code_noise if _decodes_components(tower) else view.features
            for view, tower in zip(views, self.towers, strict=True)
        ]
        return {
            "matching": self.mean_square([view.embedding - target for view in views], views),
            **self.reconstruction(codes, views),
        }

    def _target(self, views: list[Encoded], batch: Batch) -> Tensor:
        if self.trainer.training and self.target is not None:
            return self.target(batch)
        # Held-out rows have no U, so equation 19 is solved for their batch.
        own = torch.stack([view.known_embedding for view in views]).nanmean(dim=0)
        summed = self.processes.gather_rows(own) if batch.n_shared else own
        left, _, right = torch.linalg.svd(
            (summed - summed.nanmean(dim=0)).nan_to_num().double(), False
        )
        target = len(summed) ** 0.5 * left @ right
        return target[self.processes.span(len(target))] if batch.n_shared else target

    def update_target(self, batch: Any, n_steps: int, zero_mean: bool) -> None:
        """Solve equation 19 for the ``n_steps`` that begin with this batch."""
        feed: Any = self.feed
        step, train = self.global_step, feed.rows("train")
        kernel = self.warm_start.kernel if self.warm_start and not step else None
        if feed.direct:
            seen = feed.trainer.train_dataloader.upcoming(n_steps, FEWEST_ROWS)
            embed = partial(embeddings_of, self.predictor) if kernel is None else kernel.aligned
            table = TableTarget.solve(embed, train, seen, zero_mean, self.processes, step)
            self.target = table.to(self.towers[0].project.weight)
        else:
            n_rows = max(FEWEST_ROWS, n_steps * len(as_batch(batch).views[0]))
            sample = train.sample(self.processes.decide(lambda: n_rows))
            source = snapshot(self.predictor) if kernel is None else kernel.to(self.device)
            self.target = NetworkTarget(source, sample, zero_mean, self.processes, step)

    def on_train_start(self) -> None:
        saved, feed = self.resumed.get("target"), self.feed
        self.target = None
        # A resumed run goes on with the U that it had, if it is to see the same batches.
        if saved and feed and feed.direct and saved["schedule"] in (None, self._schedule()):
            table = TableTarget(saved["step"], saved["values"], saved["rows"])
            self.target = table.to(self.towers[0].project.weight)
        super().on_train_start()

    def _schedule(self) -> list[int]:
        trainer: Any = self.trainer
        loader, own = trainer.train_dataloader, (*trainer.callbacks, self.updater)
        updater = next(callback for callback in own if isinstance(callback, ProcrustesUpdate))
        return [
            loader.batch_size,
            loader.seed,
            trainer.accumulate_grad_batches,
            updater.every_n_steps,
        ]

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(batch, batch_idx)
        trainer: Any = self.trainer
        # Lightning's Tuner runs without callbacks.
        if not any(isinstance(callback, ProcrustesUpdate) for callback in trainer.callbacks):
            self.updater.on_train_batch_start(trainer, self, batch)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        if "training" in checkpoint[KEY] and isinstance(self.target, TableTarget):
            schedule = None if self.target.rows is None else self._schedule()
            checkpoint[KEY]["training"]["target"] = {**vars(self.target), "schedule": schedule}
