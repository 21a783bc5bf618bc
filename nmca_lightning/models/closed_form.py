"""The base of models that are solved, not trained."""

from typing import Any

import torch
from torch import nn

from nmca_lightning.data.rows import Batch, Rows
from nmca_lightning.models.base import CALIBRATION_ROWS, MultiviewModel, ViewShapes
from nmca_lightning.progress import Progress
from nmca_lightning.solvers.linear import Directions


class ClosedFormModel(MultiviewModel):
    """Solved on the CPU as fitting begins. The Trainer then takes one empty step, validates,
    saves and stops."""

    is_solved = True

    def __init__(self, view_shapes: ViewShapes, n_components: int | None = None) -> None:
        super().__init__(view_shapes, n_components)
        # DDP refuses a module with nothing to train, and checkpoints wait for a first step.
        self.placeholder = nn.Parameter(torch.zeros(()))

    def solve(self, rows: Rows, progress: Progress) -> tuple[Directions, torch.Tensor]:
        """Fit the fronts and features; return the heads and their (K,) held-out correlations."""
        raise NotImplementedError

    def prepare(self, rows: Rows, progress: Progress) -> None:
        self.cpu()
        directions, held_out = self.solve(rows, progress)
        self.record.held_out = held_out.tolist()
        sample = rows.sample(CALIBRATION_ROWS).take()
        components = self.adopt(directions, directions(self.view_features(sample.views)), sample)
        if self.curves:
            weights = [head["weights"] for head in self.heads]
            self.fusion.fit_channels(components, sample.views, self.curves, weights)
        else:
            self.fusion.fit(components)

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD([self.placeholder], lr=0)

    def training_step(self, batch: Batch, batch_idx: int) -> torch.Tensor:
        self.trainer.should_stop = True
        return 0 * self.placeholder

    def on_train_epoch_end(self) -> None:
        self.log("score", sum(self.record.held_out) / self.n_components)
