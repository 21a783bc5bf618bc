"""A LightningModule as the pipeline sees it. Its embeddings are the features."""

from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning.pytorch.callbacks import Checkpoint, DeviceStatsMonitor, LearningRateMonitor

from nmca_lightning._data.rows import Rows
from nmca_lightning._data.viewset import ViewSet
from nmca_lightning._design.design import Split
from nmca_lightning._pipeline.learner import Learner
from nmca_lightning._pipeline.solved import Linear
from nmca_lightning._predictor.predictor import Predictor
from nmca_lightning.datamodules.base import MultiviewDataModule, split_rows
from nmca_lightning.models import MultiviewModel
from nmca_lightning.solvers.curves.sample import count_real
from nmca_lightning.solvers.linear import fit_linear
from nmca_lightning.training.trainers import callbacks_in, fit_quietly

_VALIDATION_FRACTION = 0.15
# Under "auto", the most components that straight lines are asked for.
_MOST_GUESSED = 64
_WRITING = ("logger", "enable_checkpointing")
_WRITERS = (Checkpoint, DeviceStatsMonitor, LearningRateMonitor)


class _ChosenRows(MultiviewDataModule):
    def __init__(self, rows: Rows, val_fraction: float, seed: int) -> None:
        super().__init__(val_fraction=val_fraction, test_fraction=0, seed=seed)
        assert rows.design is not None
        self._rows, self.design, self.time_order = rows, rows.design, rows.design.serial

    def load(self) -> ViewSet:
        return self._rows.data

    def make_split(self) -> Split:
        units = self.design.units[self._rows.index]
        return split_rows(self._rows, units, self.val_fraction, 0, self.seed, self.design.serial)


def _guess_count(rows: Rows) -> int:
    """Only a model's own components can be tested, and it may find more than straight lines do."""
    lines = Linear().features(rows, 1)
    lines.fit_adjustment(rows)
    fit = fit_linear(lines.features, rows, min(_MOST_GUESSED, max(1, rows.count // 4)), alike=True)
    count = count_real(fit.components)
    return min(count + max(3, count // 2), len(fit.held_out))


@dataclass
class ModuleLearner(Learner):
    """A model's class with its settings.

    Attributes:
        module: The last fit's.
    """

    kind: type[MultiviewModel]
    seed: int = 0
    model_options: dict[str, Any] = field(default_factory=dict)
    trainer_options: dict[str, Any] = field(default_factory=dict)
    module: MultiviewModel | None = None

    def features(
        self, rows: Rows, count: int | None, like: Predictor | None = None, is_last: bool = False
    ) -> Predictor:
        """It leaves torch's random state as it was."""
        model_options, options = self.model_options, self.trainer_options
        if not is_last:
            # An extra fit must not train the user's modules or write to their logs.
            kept = [
                callback for callback in callbacks_in(options) if not isinstance(callback, _WRITERS)
            ]
            options = {k: v for k, v in options.items() if k not in (*_WRITING, "callbacks")}
            model_options, options = (
                deepcopy(model_options),
                options | ({"callbacks": deepcopy(kept)} if kept else {}),
            )
        data = _ChosenRows(rows, 0.0 if self.kind.is_solved else _VALIDATION_FRACTION, self.seed)
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.default_generator.manual_seed(self.seed)
            self.module = self.kind(data.view_shapes, count or _guess_count(rows), **model_options)
            fit_quietly(self.module, data, **options)
        return self.module.predictor
