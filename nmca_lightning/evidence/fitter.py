"""One recipe for fitting a model, on all rows or on some."""

from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any, cast

import torch
from lightning.pytorch.callbacks import Checkpoint, DeviceStatsMonitor, LearningRateMonitor

from nmca_lightning._data.rows import Rows
from nmca_lightning._data.splits import Split
from nmca_lightning._data.viewset import ViewSet
from nmca_lightning.datamodules.base import MultiviewDataModule
from nmca_lightning.models import MultiviewModel, SplineNMCA
from nmca_lightning.training.trainers import callbacks_in, fit_quietly

_VALIDATION_FRACTION = 0.15
_WRITING = ("logger", "enable_checkpointing")
_WRITERS = (Checkpoint, DeviceStatsMonitor, LearningRateMonitor)


class _ChosenRows(MultiviewDataModule):
    def __init__(self, rows: Rows, val_fraction: float, seed: int) -> None:
        super().__init__(val_fraction=val_fraction, test_fraction=0, seed=seed)
        self._rows = rows

    def load(self) -> ViewSet:
        return self._rows.data

    def make_split(self) -> Split:
        return self.split_rows(self._rows)


@dataclass(frozen=True)
class Fitter:
    """A model's class with its settings."""

    kind: type[MultiviewModel]
    seed: int = 0
    model_options: dict[str, Any] = field(default_factory=dict)
    trainer_options: dict[str, Any] = field(default_factory=dict)

    def __call__(self, rows: Rows, n_components: int | None, curves_of: Any = None) -> Any:
        """A new model, fitted to ``rows``. It leaves torch's random state as it was."""
        data = _ChosenRows(rows, 0.0 if self.kind.is_solved else _VALIDATION_FRACTION, self.seed)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.seed)
            model = self.kind(data.view_shapes, n_components, **self.model_options)
            if curves_of is not None:
                cast(SplineNMCA, model).keep_curves_of(curves_of)
            fit_quietly(model, data, **self.trainer_options)
        return model

    def spare(self) -> "Fitter":
        """For an extra fit, which must not train the user's modules or write to their logs."""
        options = {k: v for k, v in self.trainer_options.items() if k not in _WRITING}
        if callbacks := [own for own in callbacks_in(options) if not isinstance(own, _WRITERS)]:
            options["callbacks"] = deepcopy(callbacks)
        else:
            options.pop("callbacks", None)
        return replace(self, model_options=deepcopy(self.model_options), trainer_options=options)
