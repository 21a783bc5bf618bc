"""Loaders. Each process gets its share of every batch, so all take the same number of steps."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from lightning import Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden

from nmca_lightning._data.rows import Batch, Rows
from nmca_lightning._numerics.processes import Processes

# Lightning validates and saves after each epoch, which would swamp an epoch of a few batches.
MIN_EPOCH_BATCHES = 100


def batch_hook(trainer: Any, name: str) -> Any:
    """The hook of this name that Lightning calls on each batch: the DataModule's or the model's."""
    source = trainer.datamodule
    owner = source if is_overridden(name, source) else trainer.lightning_module
    return getattr(owner, name)


def edits_batches(trainer: Any) -> bool:
    """Whether the user's hooks come between the rows and the steps."""
    return trainer is not None and any(
        is_overridden(name, owner)
        for owner in (trainer.datamodule, trainer.lightning_module)
        for name in ("on_before_batch_transfer", "on_after_batch_transfer")
    )


class OrderedBatches:
    """All ``rows`` once, in order."""

    def __init__(self, rows: Rows, trainer: Trainer | None = None) -> None:
        self.rows, self.trainer, self.processes = rows, trainer, Processes.of(trainer)

    def _share(self, positions: np.ndarray) -> Batch:
        own = self.rows.take(positions[self.processes.span(len(positions))])
        return own._replace(n_shared=len(positions))

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Batch]:
        count, size = self.rows.count, self.rows.block_rows
        for start in range(0, count, size):
            yield self._share(np.arange(start, min(start + size, count)))


class TrainingBatches(OrderedBatches):
    """Shuffled passes over ``rows``. A batch depends on the seed and the Trainer's step alone, so
    a resumed run sees the same ones.

    An epoch is one pass, or as many as fill 100 batches. Rows left over at the end of a pass
    wait for the next shuffle, so no batch is too small for a covariance.
    """

    def __init__(self, rows: Rows, batch_size: int, seed: int, trainer: Trainer | None) -> None:
        super().__init__(rows, trainer)
        self.batch_size, self.seed = min(batch_size, rows.count), seed
        self.per_pass = rows.count // self.batch_size
        self._orders: dict[int, np.ndarray] = {}

    def __len__(self) -> int:
        return max(MIN_EPOCH_BATCHES, self.per_pass)

    def _positions(self, number: int) -> np.ndarray:
        lap, place = divmod(number, self.per_pass)
        if lap not in self._orders:
            order = np.random.default_rng([self.seed, lap]).permutation(self.rows.count)
            self._orders = {n: own for n, own in self._orders.items() if n == lap - 1} | {
                lap: order
            }
        return self._orders[lap][place * self.batch_size :][: self.batch_size]

    def _next_number(self) -> int:
        trainer: Any = self.trainer
        if trainer is None or trainer.overfit_batches:
            return 0
        return trainer.global_step * trainer.accumulate_grad_batches

    def upcoming(self, n_steps: int, fewest_rows: int) -> np.ndarray | None:
        """Rising positions of the rows in the next steps, or in as many more as make
        ``fewest_rows``. None if that is about all of them."""
        trainer: Any = self.trainer
        n_batches = n_steps * trainer.accumulate_grad_batches
        n_batches = trainer.num_training_batches if trainer.overfit_batches else n_batches
        n_batches, first = max(n_batches, fewest_rows // self.batch_size), self._next_number()
        if n_batches >= self.per_pass:
            return None
        return np.unique([self._positions(number) for number in range(first, first + n_batches)])

    def __iter__(self) -> Iterator[Batch]:
        # A hook may change its batch in place, so it must get a new one each time.
        if self.batch_size == self.rows.count and not edits_batches(self.trainer):
            yield from [self._share(np.arange(self.rows.count))] * len(self)
            return
        first = self._next_number()
        for number in range(first, first + len(self)):
            yield self._share(np.sort(self._positions(number)))
