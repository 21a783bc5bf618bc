"""The base of models that are solved, not trained."""

from typing import Any

import torch
from torch import Tensor, nn

from nmca_lightning._data.rows import Rows
from nmca_lightning._pipeline.solved import Solver
from nmca_lightning.errors import InputError
from nmca_lightning.models.base import MultiviewModel, Scaling, ViewShapes
from nmca_lightning.progress import Progress
from nmca_lightning.solvers.linear import Directions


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
        self.solver = Solver()

    def use(self, solver: Solver) -> None:
        self.solver, self.predictor = solver, solver.build(self.view_shapes, self.n_components)

    def solve(self, rows: Rows, progress: Progress) -> tuple[Directions, Tensor | None]:
        """The linear heads for ``self.predictor.features``, whose scaling is fitted already.

        Returns:
            The heads and, if it has measured them, their (K,) correlations on held-out rows.
        """
        return self.solver.solve(self.predictor, rows)

    def start(self, rows: Rows, progress: Progress) -> None:
        self.record.held_out = []
        self.solver.learn(self.predictor, rows, self.n_components, None)
        self.predictor.fit_adjustment(rows)
        self.predictor.adopt_heads(*self.solve(rows, progress), rows)

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD([self.placeholder], lr=0)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        self.trainer.should_stop = True
        return 0 * self.placeholder

    def on_train_epoch_end(self) -> None:
        self.log("score", self.record.score)
