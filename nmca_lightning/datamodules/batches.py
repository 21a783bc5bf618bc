"""Loaders. Each process gets its share of every batch, so all take the same number of steps."""

from collections.abc import Callable, Iterator

import numpy as np

from nmca_lightning.data.distributed import own_span
from nmca_lightning.data.rows import Batch, Rows

# Lightning validates and saves after each epoch, which would swamp an epoch of a few batches.
MIN_EPOCH_BATCHES = 100


def _own_share(rows: Rows, positions: np.ndarray) -> Batch:
    return rows.take(positions[own_span(len(positions))])


class OrderedBatches:
    """All ``rows`` once, in order."""

    def __init__(self, rows: Rows) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Batch]:
        count, size = self.rows.count, self.rows.block_rows
        for start in range(0, count, size):
            yield _own_share(self.rows, np.arange(start, min(start + size, count)))


class TrainingBatches:
    """Shuffled passes over ``rows``, in batches that depend on the seed and their number alone.

    An epoch is one pass, or as many as fill 100 batches. Rows left over at the end of a pass
    wait for the next shuffle, so no batch is too small for a covariance.

    Args:
        batches_done: How many batches the run has had, so that a resumed run goes on from there.
    """

    def __init__(
        self, rows: Rows, batch_size: int, seed: int, batches_done: Callable[[], int]
    ) -> None:
        self.rows = rows
        self.batch_size = min(batch_size, rows.count)
        self.seed = seed
        self.batches_done = batches_done
        self.per_pass = rows.count // self.batch_size

    def __len__(self) -> int:
        return max(MIN_EPOCH_BATCHES, self.per_pass)

    def __iter__(self) -> Iterator[Batch]:
        if self.batch_size == self.rows.count:
            yield from [_own_share(self.rows, np.arange(self.rows.count))] * len(self)
            return
        first = self.batches_done()
        for number in range(first, first + len(self)):
            lap, place = divmod(number, self.per_pass)
            if number == first or place == 0:
                order = np.random.default_rng([self.seed, lap]).permutation(self.rows.count)
            start = place * self.batch_size
            yield _own_share(self.rows, np.sort(order[start : start + self.batch_size]))
