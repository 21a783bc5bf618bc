"""The U block of NMCA."""

from typing import Any, Protocol, cast

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from nmca_lightning.data.rows import Rows, rows_of
from nmca_lightning.errors import CollapseError, InputError

# Directions this much weaker than the embedding as a whole are float32 rounding.
_COLLAPSE = 1e-6
_STEPS, _MOST_IN_A_PASS = 100, 8


def solve_procrustes(summed: Tensor, zero_mean: bool = True) -> Tensor:
    """Equation 19: the (rows, K) U nearest to ``summed`` with U'U / N = I and zero mean."""
    summed = summed.double()
    if not (size := summed.norm()).isfinite():
        raise CollapseError("The embeddings are no longer finite. Lower the learning rate")
    centre = summed.mean(dim=0) * zero_mean
    # In blocks, as an SVD of millions of rows would copy them several times.
    factors = [torch.linalg.qr(block - centre, mode="r").R for block in summed.split(2**16)]
    _, strengths, right = torch.linalg.svd(torch.cat(factors), full_matrices=False)
    rank = int((strengths > _COLLAPSE * size).sum())
    if rank < summed.shape[1]:
        raise CollapseError(
            f"The embedding has collapsed: it spans {rank} directions, too few for "
            f"{summed.shape[1]} components. Lower n_components or the learning rate, and check "
            "that the encoders' outputs vary"
        )
    whitener = len(summed) ** 0.5 * (right.T / strengths) @ right
    return (summed @ whitener).sub_(centre @ whitener)


class HasTarget(Protocol):
    target: Tensor | None

    def summed_embeddings(self, rows: Rows) -> Tensor: ...


class ProcrustesUpdate(Callback):
    """Owns U, the (training rows, K) target that every view is fitted to.

    Args:
        every_n_steps: Optimiser steps between solves, each over all training rows. By default
            100, or an eighth of a pass if that is more, so that a pass costs no more than its rows.
        zero_mean: False gives the paper's ablation without that constraint.
    """

    def __init__(self, every_n_steps: int | None = None, zero_mean: bool = True) -> None:
        if every_n_steps is not None and every_n_steps < 1:
            raise InputError(f"U needs an update every 1 or more steps, not {every_n_steps}")
        self.every_n_steps = every_n_steps
        self.zero_mean = zero_mean
        self.target: Tensor | None = None
        self.updated_at, self._period = -1, _STEPS

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        source: Any = getattr(trainer, "datamodule", None)
        step_rows = source.batch_size * trainer.accumulate_grad_batches
        in_a_pass = rows_of(source, "train").count // step_rows
        self._period = self.every_n_steps or max(_STEPS, in_a_pass // _MOST_IN_A_PASS)
        # A resumed run goes on with the U that it had, not a fresh one.
        if self.target is None or trainer.global_step == 0:
            self.update(trainer, pl_module)
        else:
            self._hand_over(pl_module)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        step = trainer.global_step
        # Under gradient accumulation several batches end on the same step.
        if step % self._period == 0 and step != self.updated_at:
            self.update(trainer, pl_module)

    def update(self, trainer: Trainer, pl_module: LightningModule) -> None:
        rows = rows_of(getattr(trainer, "datamodule", None), "train")
        self.target = cast(HasTarget, pl_module).target = None  # Frees room for the new one.
        summed = cast(HasTarget, pl_module).summed_embeddings(rows)
        self.target, self.updated_at = solve_procrustes(summed, self.zero_mean), trainer.global_step
        self._hand_over(pl_module)

    def _hand_over(self, pl_module: LightningModule) -> None:
        assert self.target is not None
        cast(HasTarget, pl_module).target = self.target.to(next(pl_module.parameters()))

    def state_dict(self) -> dict[str, Any]:
        return {"target": self.target, "updated_at": self.updated_at}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.target, self.updated_at = state_dict["target"], state_dict["updated_at"]
