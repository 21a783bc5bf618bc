"""Predictions to a file, in row order."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from lightning import Callback, LightningModule, Trainer

from nmca_lightning.data.rows import rows_of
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

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            self._data = rows_of(getattr(trainer, "datamodule", None), "all").data
            self._table = self._open.enter_context(
                TableWriter(self.path, len(self._data), self.overwrite)
            )

    def on_predict_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any, **__: Any
    ) -> None:
        if trainer.is_global_zero:
            blocks = zip(
                ["shared", *self._data.names], [outputs["shared"], *outputs["views"]], strict=True
            )
            ids = self._data.row_ids[outputs["rows"].cpu().numpy()]
            self._table.write(ids, {name: block.cpu().numpy() for name, block in blocks})

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._open.close()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._open.__exit__(type(exception), exception, exception.__traceback__)
