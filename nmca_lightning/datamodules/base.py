"""The base of every DataModule."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, cast

import numpy as np
from lightning import LightningDataModule

from nmca_lightning.data.rows import Rows, paired_rows
from nmca_lightning.data.splits import Split
from nmca_lightning.data.viewset import ViewSet
from nmca_lightning.datamodules.batches import OrderedBatches, TrainingBatches
from nmca_lightning.errors import InputError


class MultiviewDataModule(LightningDataModule, ABC):
    """Splits and batches the views that a subclass's ``load`` returns.

    Args:
        batch_size: Rows in a training step.
        val_fraction: Share of the rows (or groups) that decides when training stops.
        test_fraction: Share of the rows (or groups) kept for testing.
        seed: Fixes the split and the order of the batches.
    """

    def __init__(
        self,
        batch_size: int = 128,
        val_fraction: float = 0.1,
        test_fraction: float = 0.1,
        seed: int = 0,
    ) -> None:
        super().__init__()
        if batch_size < 2:
            raise InputError(f"batch_size must be at least 2, not {batch_size}")
        self.batch_size = batch_size
        self.val_fraction = val_fraction
        self.test_fraction = test_fraction
        self.seed = seed

    @abstractmethod
    def load(self) -> ViewSet:
        """Read or make the views, usually through ``pair_views``. Called once."""

    def make_split(self) -> Split:
        """Choose each part's rows. Called once."""
        return paired_rows(self.data).split(self.val_fraction, self.test_fraction, self.seed)

    @cached_property
    def data(self) -> ViewSet:
        return self.load()

    @cached_property
    def split(self) -> Split:
        return self.make_split()

    @property
    def view_shapes(self) -> list[int | tuple[int, ...]]:
        return self.data.shapes

    def rows(self, part: str) -> Rows:
        """The ``"train"``, ``"val"`` or ``"test"`` rows, or ``"all"``."""
        index = np.arange(len(self.data)) if part == "all" else getattr(self.split, part)
        return Rows(self.data, index)

    def setup(self, stage: str) -> None:
        part = {"validate": "val", "test": "test"}.get(stage)
        if part and not self.rows(part).count:
            raise InputError(f"There are no rows to {stage} on: {part}_fraction is 0")

    def train_dataloader(self) -> TrainingBatches:
        rows = self.rows("train")
        # A solved model's one empty step is not worth a shuffle of millions of rows.
        if self.trainer and getattr(self.trainer.lightning_module, "is_solved", False):
            rows = rows.sample(self.batch_size)
        return TrainingBatches(rows, self.batch_size, self.seed, self._batches_done)

    def val_dataloader(self) -> OrderedBatches | list[OrderedBatches]:
        rows = self.rows("val")
        return OrderedBatches(rows) if rows.count else []

    def test_dataloader(self) -> OrderedBatches:
        return OrderedBatches(self.rows("test"))

    def predict_dataloader(self) -> OrderedBatches:
        return OrderedBatches(self.rows("all"))

    def transfer_batch_to_device(self, batch: Any, device: Any, dataloader_idx: int) -> Any:
        # Walking the batch costs a tenth of a fast step.
        if device.type == "cpu":
            return batch
        return super().transfer_batch_to_device(batch, device, dataloader_idx)

    def _batches_done(self) -> int:
        if self.trainer is None:
            return 0
        return cast(Any, self.trainer.fit_loop.epoch_loop.batch_progress.total).processed
