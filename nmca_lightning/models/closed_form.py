"""The base of models that are solved, not trained."""

from typing import Any

import torch
from torch import Tensor, nn

from nmca_lightning._data.rows import Rows
from nmca_lightning._predictor.predictor import CALIBRATION_ROWS
from nmca_lightning.errors import InputError
from nmca_lightning.models.base import MultiviewModel, Scaling, ViewShapes
from nmca_lightning.progress import Progress
from nmca_lightning.solvers.linear import Directions, fit_linear
from nmca_lightning.solvers.sparse import fit_sparse


class ClosedFormModel(MultiviewModel):
    """Solved on the CPU as fitting begins. The Trainer then takes one empty step, validates,
    saves and stops."""

    is_solved = True

    def __init__(
        self,
        view_shapes: ViewShapes,
        n_components: int | None = None,
        scaling: Scaling | list[Scaling] = "auto",
    ) -> None:
        super().__init__(view_shapes, n_components, scaling)
        if any(None in shape for shape in self.view_shapes):
            raise InputError("A view of varying length needs an encoder; use NMCA or DCCA")
        # DDP refuses a module with nothing to train, and checkpoints wait for a first step.
        self.placeholder = nn.Parameter(torch.zeros(()))

    def solve(self, rows: Rows, progress: Progress) -> tuple[Directions, Tensor | None]:
        """The linear heads for ``self.predictor.features``, whose scaling is fitted already.

        Returns:
            The heads and, if it has measured them, their (K,) correlations on held-out rows.
        """
        raise NotImplementedError

    def start(self, rows: Rows, progress: Progress) -> None:
        predictor = self.predictor
        learns_features = bool(predictor.preparation.curves) or not predictor.linearizes
        if sizes := self.record.n_selected:
            predictor.fit_adjustment(rows)
            directions, _ = fit_sparse(predictor.features, rows, self.n_components, sizes)
            return self._adopt(directions, rows, None)
        if not learns_features:
            predictor.fit_adjustment(rows)
        directions, held_out = self.solve(rows, progress)
        if learns_features and (
            self.record.adjusts or len(directions.offsets[0]) < self.n_components
        ):
            # Covariates are removed on the linearized scale, which is known only now.
            predictor.fit_adjustment(rows)
            fit = fit_linear(
                predictor.features, rows, self.n_components, getattr(self, "ridges", None)
            )
            directions, held_out = fit.directions, fit.held_out
        self._adopt(directions, rows, held_out)

    def _adopt(self, directions: Directions, rows: Rows, held_out: Tensor | None) -> None:
        self.predictor.set_heads(directions)
        sample = rows.sample(CALIBRATION_ROWS)
        self.predictor.calibrate(sample.collect(self.predictor.aligned, dim=1), sample, held_out)

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD([self.placeholder], lr=0)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        self.trainer.should_stop = True
        return 0 * self.placeholder

    def on_train_epoch_end(self) -> None:
        self.log("score", self.record.score)
