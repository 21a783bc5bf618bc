"""When NMCA solves for U."""

from typing import Any

from lightning import Callback, Trainer

from nmca_lightning.errors import InputError

DEFAULT_PERIOD = 100


class ProcrustesUpdate(Callback):
    """Has the model solve for U, the target that every view is fitted to (equation 19).

    Args:
        every_n_steps: Optimiser steps between solves.
        zero_mean: False gives the paper's ablation without that constraint.
    """

    def __init__(self, every_n_steps: int | None = DEFAULT_PERIOD, zero_mean: bool = True) -> None:
        if every_n_steps is not None and every_n_steps < 1:
            raise InputError(f"U needs an update every 1 or more steps, not {every_n_steps}")
        self.every_n_steps = every_n_steps or DEFAULT_PERIOD
        self.zero_mean = zero_mean

    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, batch: Any, *_: Any) -> None:
        step, target = trainer.global_step, pl_module.target
        n_left = self.every_n_steps - step % self.every_n_steps
        # Under gradient accumulation several batches start on the same step.
        if target is None or (n_left == self.every_n_steps and step != target.step):
            pl_module.update_target(batch, n_left, self.zero_mean)
