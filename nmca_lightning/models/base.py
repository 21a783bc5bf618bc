"""The LightningModule round a ``Predictor``."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from lightning import Callback, LightningModule

from nmca_lightning._data.rows import Rows, Views
from nmca_lightning._data.viewset import ViewSet
from nmca_lightning._numerics.processes import ALONE
from nmca_lightning._numerics.threads import one_thread_each
from nmca_lightning._pipeline.learner import checked_count
from nmca_lightning._predictor import export
from nmca_lightning._predictor.predictor import Predictor
from nmca_lightning._predictor.preparation import Preparation, Unscaled
from nmca_lightning._predictor.record import Record
from nmca_lightning._storage.files import read_checkpoint, write_checkpoint
from nmca_lightning._storage.values import plain
from nmca_lightning.callbacks import Figures, Scores, Settings
from nmca_lightning.datamodules.feed import Feed, as_batch
from nmca_lightning.encoders.registry import per_view
from nmca_lightning.errors import InputError
from nmca_lightning.models import checkpoints
from nmca_lightning.models.checks import check_source, check_trainer, check_training_rows
from nmca_lightning.progress import Progress
from nmca_lightning.views.covariates import covariate_columns
from nmca_lightning.views.pairing import check_row_counts

ViewShapes = Sequence[int | Sequence[int | None] | None]
Scaling = Literal["auto", "channel", "global"] | None


def _as_shape(given: Any) -> tuple[int | None, ...]:
    sizes = given if isinstance(given, Iterable) else [given]
    return tuple(None if size is None else int(size) for size in sizes)


def with_covariates(views: Sequence[Any], covariates: Any, record: Record) -> Sequence[Any]:
    """The views, with the codes of the rows' covariates. Rows are paired by position."""
    if covariates is None:
        return views
    names = [covariate["name"] for covariate in record.covariates]
    columns = {name: own.values for name, own in covariate_columns(covariates, names).items()}
    n_rows = next(len(view) for view in views if view is not None)
    check_row_counts([n_rows, *map(len, columns.values())], ["each view", *columns])
    data = ViewSet([], [], [], np.arange(n_rows), covariates=columns)
    record.check_covariates(data)
    return Views(views, torch.as_tensor(data.context))


class MultiviewModel(LightningModule):
    """Fits ``self.predictor``, a plain torch module that does all the predicting.

    Args:
        view_shapes: Each view's width, or the shape of its rows, with None for any length.
        n_components: K; by default half the narrowest view's width, and at most 10.
        scaling: For all views or for each: "channel", "global" or None. "auto" scales each
            channel, except in views of ids or of varying length.

    Attributes:
        feed, processes: The data and the processes of the Trainer that is running the model.
    """

    is_solved = False

    def __init__(
        self,
        view_shapes: ViewShapes,
        n_components: int | None = None,
        scaling: Scaling | list[Scaling] = "auto",
    ) -> None:
        super().__init__()
        self.view_shapes: list[Any] = [_as_shape(shape) for shape in view_shapes]
        self.widths = [math.prod(filter(None, shape)) for shape in self.view_shapes]
        if len(self.widths) < 2:
            raise InputError(f"A model needs two or more views, not {len(self.widths)}")
        self.scalings = per_view(scaling, len(self.widths), "scalings")
        preparation = Preparation.of_scalings(self.view_shapes, self.scalings)
        bounds = {
            index: width
            for index, (width, step) in enumerate(zip(self.widths, preparation, strict=True))
            # An encoder may be wider than its view.
            if self.is_solved or not (isinstance(step, Unscaled) or n_components)
        }
        self.n_components = checked_count(n_components, bounds, len(self.widths))
        self.save_hyperparameters(ignore=["encoder", "optimizer", "lr_scheduler"], logger=False)
        self.hparams.update(view_shapes=self.view_shapes, n_components=self.n_components)
        self.predictor = Predictor(self.view_shapes, self.n_components, preparation)
        self.feed: Feed | None = None
        self.processes = ALONE
        self.warm_start: Any = None

    @property
    def record(self) -> Record:
        return self.predictor.record

    # Only a training step's networks and losses gain from being compiled.
    @torch.compiler.disable
    def forward(self, views: Sequence[Any], covariates: Any = None) -> list[Any]:
        """Each view's (rows, K) components; None for None. A fit with ``covariates`` needs them."""
        return self.predictor(with_covariates(views, covariates, self.record))

    def shared(self, views: Sequence[Any], covariates: Any = None) -> torch.Tensor:
        """(rows, K) the best estimate from the views given."""
        return self.predict_views(views, covariates)[0]

    @torch.compiler.disable
    def predict_views(self, views: Sequence[Any], covariates: Any = None) -> torch.Tensor:
        """(1 + views, rows, K) the shared estimate, then each view's own."""
        return self.predictor.predict_views(with_covariates(views, covariates, self.record))

    def linearize(self, views: Sequence[Any]) -> list[Any]:
        """Each view with its distortion removed."""
        return self.predictor.linearize(views)

    def start(self, rows: Rows, progress: Progress) -> None:
        """Solve whatever the model takes from its training rows, once they are prepared."""
        raise NotImplementedError

    @torch.no_grad()
    @one_thread_each()
    def begin(self, rows: Rows | None, progress: Progress) -> None:
        """Check the training rows, prepare them and ``start``, all on the CPU."""
        rows = check_training_rows(self.predictor, rows)
        if rows.design is None and not getattr(rows, "ragged", None):
            rows = rows.with_design()
        self.predictor.prepare(rows)
        if self.is_solved or not self.record.fitted:
            self.start(rows, progress)
        self.record.fitted = True

    def setup(self, stage: str) -> None:
        trainer = self.trainer
        check_trainer(trainer)
        checkpoints.vet_loading(trainer)
        self.feed = Feed(trainer)
        self.processes = self.feed.processes
        if stage != "fit":
            return check_source(self.predictor, self.record, self.feed)
        # Lightning converts the weights only later, after the start would have been rounded.
        trainer.precision_plugin.convert_module(self)
        rows = self.feed.rows("train")
        self.cpu()

        def begin() -> tuple[dict[str, Any], Any]:
            shown = trainer.progress_bar_callback is not None
            with Progress(f"Solving {type(self).__name__}", shown) as progress:
                self.begin(rows, progress)
            return self.state_dict(), self.warm_start

        state, self.warm_start = self.processes.decide(begin)
        if not trainer.is_global_zero:
            self.load_state_dict(state)
        self.record.data = self.record.train = ""
        if self.feed.source is not None:
            self.feed.source.describe(self.record)

    def teardown(self, stage: str) -> None:
        self.feed, self.processes = None, ALONE

    def configure_callbacks(self) -> list[Callback]:
        # A callback that the user gave keeps its settings.
        present = tuple(type(callback) for callback in getattr(self.trainer, "callbacks", []))
        own = self.own_callbacks()
        return [new for new in own if not any(issubclass(kind, type(new)) for kind in present)]

    def own_callbacks(self) -> list[Callback]:
        return [Scores(), Settings(), Figures()]

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Any:
        """The batch's ``rows``, ``shared`` (rows, K) and ``views``. The processes' slices of one of
        our batches are put together again."""
        batch = as_batch(batch)
        gather = (self.processes if batch.n_shared else ALONE).gather_rows
        shared, *views = gather(self.predict_views(batch.views).transpose(0, 1)).unbind(1)
        rows = None if batch.rows is None else gather(batch.rows)
        return {"rows": rows, "shared": shared, "views": views}

    def validation_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Any:
        """What the ``Scores`` callback scores."""
        batch = as_batch(batch)
        # Fusion costs more than the views' components, and only dist needs it.
        if batch.sources is None:
            return {"batch": batch, "views": self(batch.views)}
        shared, *views = self.predict_views(batch.views)
        return {"batch": batch, "views": views, "shared": shared}

    test_step = validation_step

    def arguments(self) -> dict[str, Any]:
        """Plain values for the constructor."""
        return plain(dict(self.hparams))

    def settings(self) -> dict[str, Any]:
        """The arguments, with the values really used in place of those left to the model."""
        return self.arguments()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoints.add_header(checkpoint, self)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        record = checkpoints.record_for(self, checkpoint)
        if self.feed is not None:
            check_source(self.predictor, record, self.feed)

    def save(self, path: str | Path) -> None:
        """Write a checkpoint for ``load``. It predicts, but has no optimiser to resume with."""
        checkpoint = {"state_dict": self.state_dict()}
        checkpoints.add_header(checkpoint, self)
        write_checkpoint(checkpoint, path)

    def to_onnx(self, file_path: Any = None, input_sample: Any = None, **options: Any) -> Any:
        """As Lightning's, for any number of rows. ``input_sample`` is a list of the views."""
        views: Any = self.example_input_array if input_sample is None else input_sample
        if views is None:
            views = [torch.ones(2, *(size or 2 for size in shape)) for shape in self.view_shapes]
            for index, lags in enumerate(self.record.lags):
                views[index] = views[index][..., 0] if lags else views[index]
        return export.to_onnx(
            self.predictor, file_path, views[0] if len(views) == 1 else views, **options
        )

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: str | Path,
        map_location: Any = "cpu",
        weights_only: Any = True,
        **arguments: Any,
    ) -> Self:
        checkpoint = read_checkpoint(checkpoint_path)
        return checkpoints.rebuild(cls, checkpoint, arguments).to(map_location)
