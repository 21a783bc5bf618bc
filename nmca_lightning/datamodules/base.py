"""The base of every DataModule."""

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from lightning import LightningDataModule

from nmca_lightning._data.lags import Lags, apart_from, with_lags, without_lags
from nmca_lightning._data.rows import Rows, paired_rows
from nmca_lightning._data.viewset import ViewSet
from nmca_lightning._design.design import Design, Split, split_units
from nmca_lightning._design.search import CV
from nmca_lightning._predictor.record import Record
from nmca_lightning.datamodules.batches import OrderedBatches, TrainingBatches
from nmca_lightning.errors import InputError
from nmca_lightning.views.alignment import align_views
from nmca_lightning.views.gather import PairedViews


def split_rows(
    rows: Rows,
    units: np.ndarray,
    val_fraction: float,
    test_fraction: float,
    seed: int,
    serial: bool,
) -> Split:
    """``split_units`` as row numbers, without those whose lags reach into a later part."""
    parts = split_units(units, val_fraction, test_fraction, seed, serial)
    train, val, test = (rows.index[part] for part in (parts.train, parts.val, parts.test))
    train = apart_from(rows.data, train, np.concatenate([val, test]))
    return Split(train, apart_from(rows.data, val, test), test)


class MultiviewDataModule(LightningDataModule, ABC):
    """Splits and batches the views that a subclass's ``load`` returns.

    Args:
        batch_size: Rows in a training step.
        val_fraction: Share of the rows (or groups) that decides when training stops.
        test_fraction: Share of the rows (or groups) kept for testing.
        seed: Fixes the split and the order of the batches.
        lags: Each view's time lags: None, a list of rows, or a span such as "0..24" or "0..0.4s".
    """

    # Found from the data, unless ``resplit`` has set it.
    time_order: bool | None = None
    keeps_groups = True

    def __init__(
        self,
        batch_size: int = 128,
        val_fraction: float = 0.1,
        test_fraction: float = 0.1,
        seed: int = 0,
        lags: Lags = None,
    ) -> None:
        super().__init__()
        if batch_size < 2:
            raise InputError(f"batch_size must be at least 2, not {batch_size}")
        self.batch_size = batch_size
        self.val_fraction = val_fraction
        self.test_fraction = test_fraction
        self.seed = seed
        self.lags = lags

    @abstractmethod
    def load(self) -> ViewSet:
        """Read or make the views, usually through ``pair_views``. Called once."""

    def load_new(self) -> ViewSet:
        """As ``load``, for a prediction, which one view is enough for."""
        return self.data

    def align(self, record: Record, shapes: list[Any]) -> ViewSet:
        """Set ``to_predict``: a model's views, channels and lags, with NaN for what is absent."""
        data = align_views(
            PairedViews(without_lags(self.load_new())), record.names, record.channels
        )
        data = with_lags(data, record.lags, record.rate)
        views = [
            np.broadcast_to(np.float32("nan"), (len(data), *shape)) if view is None else view
            for view, shape in zip(data.views, shapes, strict=True)
        ]
        self.to_predict = replace(data, views=views)
        return self.to_predict

    def make_split(self) -> Split:
        """Choose each part's rows. Called once."""
        rows = paired_rows(self.data)
        # The user's groups stay whole, however few they are.
        units = self.design.units[rows.index] if rows.groups is None else rows.groups
        if not self.keeps_groups:
            units = rows.index
        self.time_order = self.design.serial
        return split_rows(
            rows, units, self.val_fraction, self.test_fraction, self.seed, self.time_order
        )

    def resplit(self, time_order: bool, keeps_groups: bool = True) -> None:
        """Say whether the latest rows are held out, and whether groups stay whole."""
        if (time_order, keeps_groups) != (self.time_order, self.keeps_groups):
            self.time_order, self.keeps_groups = time_order, keeps_groups
            for name in ("split", "design"):
                vars(self).pop(name, None)

    @cached_property
    def data(self) -> ViewSet:
        return with_lags(self.load(), self.lags)

    @cached_property
    def to_predict(self) -> ViewSet:
        return self.data

    @cached_property
    def design(self) -> Design:
        """How the rows depend on each other. A Trainer's model removes no group's offset."""
        stated: dict[bool | None, CV] = {None: None, True: "time", False: "independent"}
        rows = paired_rows(self.data, quiet=True).with_design(stated[self.time_order])
        assert rows.design is not None
        return replace(rows.design, strata=None)

    @cached_property
    def split(self) -> Split:
        return self.make_split()

    @property
    def view_shapes(self) -> list[int | tuple[int, ...]]:
        return self.data.shapes

    def rows(self, part: str) -> Rows:
        """The ``"train"``, ``"val"`` or ``"test"`` rows, or ``"all"``."""
        index = np.arange(len(self.data)) if part == "all" else getattr(self.split, part)
        return Rows(self.data, index, self.design if part == "train" else None)

    def describe(self, record: Record) -> None:
        """Leave in a model's record what it needs to know this data and its split again."""
        record.remember(self.rows("train"))
        record.time_order = bool(self.time_order)

    def setup(self, stage: str) -> None:
        part = {"validate": "val", "test": "test"}.get(stage)
        if part and not self.rows(part).count:
            raise InputError(f"There are no rows to {stage} on: {part}_fraction is 0")

    def train_dataloader(self) -> TrainingBatches:
        return TrainingBatches(self.rows("train"), self.batch_size, self.seed, self.trainer)

    def val_dataloader(self) -> OrderedBatches | list[OrderedBatches]:
        rows = self.rows("val")
        return OrderedBatches(rows, self.trainer) if rows.count else []

    def test_dataloader(self) -> OrderedBatches:
        return OrderedBatches(self.rows("test"), self.trainer)

    def predict_dataloader(self) -> OrderedBatches:
        return OrderedBatches(Rows(self.to_predict, np.arange(len(self.to_predict))), self.trainer)

    def transfer_batch_to_device(self, batch: Any, device: Any, dataloader_idx: int) -> Any:
        # Walking the batch costs a tenth of a fast step.
        if device.type == "cpu":
            return batch
        return super().transfer_batch_to_device(batch, device, dataloader_idx)
