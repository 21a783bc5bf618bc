"""Trainer settings and data under which a model's result cannot be right."""

from contextlib import suppress

from lightning import Trainer
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy

from nmca_lightning._data.rows import Rows
from nmca_lightning._notices import notify
from nmca_lightning._pipeline.learner import check_row_count
from nmca_lightning._predictor.predictor import Predictor
from nmca_lightning._predictor.record import Record, check_shapes
from nmca_lightning.datamodules.feed import Feed
from nmca_lightning.errors import InputError

_PRECISIONS = ("32-true", "64-true", "bf16-mixed", "16-mixed")


def check_trainer(trainer: Trainer) -> None:
    strategy = trainer.strategy
    if strategy.root_device.type not in ("cpu", "cuda"):
        raise InputError(
            f"Scaling and moments need float64, which {strategy.root_device.type} devices lack. "
            "Use accelerator='cpu' or 'cuda'"
        )
    if isinstance(strategy, DeepSpeedStrategy) or not isinstance(
        strategy, SingleDeviceStrategy | DDPStrategy
    ):
        raise InputError(
            f"{type(strategy).__name__} splits the weights among processes, but each process must "
            "encode its rows on its own to solve for U and the alignment. Use strategy='ddp'"
        )
    if trainer.precision not in _PRECISIONS:
        raise InputError(
            f"precision={trainer.precision!r} rounds the data before it is scaled, and tesla round "
            f"to zero. Use one of {', '.join(_PRECISIONS)}"
        )


def check_training_rows(predictor: Predictor, rows: Rows | None) -> Rows:
    rows = check_row_count(rows, predictor.n_components)
    if len(rows.data.views) == len(predictor.shapes) + 1:
        raise InputError(
            f"The model takes {len(predictor.shapes)} views, not {len(rows.data.views)}. If one "
            "holds labels, give a loader's batch as (views, labels)"
        )
    for block in rows if getattr(rows, "ragged", None) else [rows.data]:
        check_shapes(predictor.shapes, block.views, rows.data.names)
    return rows


def check_source(predictor: Predictor, record: Record, feed: Feed) -> None:
    """Refuse data that does not suit the fit in ``record``, or that would leak into its scores."""
    source, stage = feed.source, feed.trainer.state.fn
    if record.n_found == 0 and stage in ("validate", "test"):
        raise InputError("This fit found no component, so there is nothing to score")
    if source is None or not record.data:
        return
    if stage == "predict" and feed.direct:
        data = source.align(record, predictor.shapes)
        check_shapes(predictor.shapes, data.views, data.names)
        record.check_views(data)
        return record.note_far_rows(data)
    if source.data.lags != record.lags:
        raise InputError(f"The data must have the lags of the fit, {record.lags or None}")
    if feed.direct:
        check_shapes(predictor.shapes, source.data.views, source.data.names)
    record.check_views(source.data)
    if stage == "predict":
        return
    if record.data != source.rows("all").fingerprint():
        if stage == "fit":
            raise InputError("Cannot resume: the checkpoint was trained on other data")
        return
    for keeps_groups in (True, False):
        with suppress(InputError):  # The groups may be too few to split.
            source.resplit(record.time_order, keeps_groups)
            if record.train == source.rows("train").fingerprint():
                if not keeps_groups:
                    notify("The fit did not keep groups or repeated rows whole; its split is used")
                return
    source.resplit(record.time_order)
    raise InputError(
        "These are the views that the model was fitted to, but split differently, so rows that "
        "trained it would count as held out. Use the fit's seed, fractions and groups"
    )
