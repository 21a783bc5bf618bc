"""Predictions to a file, in row order."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from lightning import Callback, LightningModule, Trainer

from nmca_lightning.errors import InputError
from nmca_lightning.outputs import TableWriter


class ComponentWriter(Callback):
    """Writes each row's id, its shared estimate and each view's own components.

    Args:
        path: Ends in ``.csv``, ``.npz`` or ``.h5``. The file appears only once it is whole.
        overwrite: Replace a file of that name.
    """

    def __init__(self, path: str | Path, overwrite: bool = False) -> None:
        self.path, self.overwrite = Path(path), overwrite
        self._open = ExitStack()
        self._waiting: list[np.ndarray] = []

    def on_predict_start(self, trainer: Trainer, pl_module: Any) -> None:
        source, self._waiting = pl_module.feed.source, []
        self._ids = None if source is None else source.to_predict.row_ids
        self._names = ["shared", *(pl_module.record if source is None else source.to_predict).names]
        if source is None and trainer.world_size > 1:
            raise InputError(
                "A DataLoader's rows have no ids to put them in order by; use one device"
            )
        if source is not None and trainer.is_global_zero:
            self._begin(len(source.to_predict))

    def _begin(self, n_rows: int) -> None:
        self._table = self._open.enter_context(TableWriter(self.path, n_rows, self.overwrite))

    def on_predict_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any, **__: Any
    ) -> None:
        blocks = [block.cpu().numpy() for block in (outputs["shared"], *outputs["views"])]
        if self._ids is None:
            # How many rows a DataLoader has is known only at its end.
            self._waiting.append(np.stack(blocks))
        elif trainer.is_global_zero:
            ids = self._ids[outputs["rows"].cpu().numpy()]
            self._table.write(ids, dict(zip(self._names, blocks, strict=True)))

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._waiting:
            whole = np.concatenate(self._waiting, axis=1)
            self._begin(whole.shape[1])
            self._table.write(np.arange(whole.shape[1]), dict(zip(self._names, whole, strict=True)))
        self._open.close()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._open.__exit__(type(exception), exception, exception.__traceback__)
