"""What every model shares: components, their fusion, evaluation and checkpoints."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import lightning
import torch
from lightning import Callback, LightningModule
from torch import Tensor, nn

from nmca_lightning.callbacks.figures import Figures
from nmca_lightning.data.distributed import gather_rows
from nmca_lightning.data.rows import Batch, Rows, rows_of
from nmca_lightning.data.viewset import ViewSet, default_names
from nmca_lightning.errors import InputError
from nmca_lightning.models import checkpoints
from nmca_lightning.models.record import Record, check_shapes
from nmca_lightning.models.scoring import Scores
from nmca_lightning.models.trainer_checks import check_trainer
from nmca_lightning.networks.fitted import Affine
from nmca_lightning.networks.fusion import Fusion
from nmca_lightning.networks.preparation import ChannelCurves, Standardizer
from nmca_lightning.numerics.moments import blank_missing
from nmca_lightning.progress import Progress
from nmca_lightning.solvers.linear import Directions

ViewShapes = Sequence[int | Sequence[int]]

MIN_ROWS = 10
# Rows on which signs and reliabilities are settled.
CALIBRATION_ROWS = 2000


class MultiviewModel(LightningModule):
    """A view passes its front (scaling or curves), the model's ``features``, and a linear head.

    The components that come out are aligned across views, of unit variance, ordered by their
    correlation on the training rows and of fixed sign.

    Args:
        view_shapes: Each view's width, or the shape of its images.
        n_components: K; by default half the narrowest view's width, and at most 10.
    """

    is_solved = False

    def __init__(self, view_shapes: ViewShapes, n_components: int | None = None) -> None:
        super().__init__()
        self.view_shapes = [
            tuple(torch.as_tensor(shape).view(-1).tolist()) for shape in view_shapes
        ]
        self.widths = [math.prod(shape) for shape in self.view_shapes]
        if len(self.widths) < 2:
            raise InputError(f"A model needs two or more views, not {len(self.widths)}")
        narrowest = min(self.widths)
        self.n_components = (
            min(10, max(1, narrowest // 2)) if n_components is None else n_components
        )
        if not hasattr(self.n_components, "__index__") or self.n_components < 1:
            raise InputError(f"n_components must be a positive whole number, not {n_components!r}")
        if self.n_components > narrowest:
            raise InputError(
                f"n_components is {n_components}, but the narrowest view, "
                f"view{self.widths.index(narrowest)}, has only {narrowest} channels"
            )
        self.n_components = int(self.n_components)
        self.save_hyperparameters(ignore="encoder", logger=False)
        self.hparams.update(view_shapes=self.view_shapes, n_components=self.n_components)
        self.record = Record(default_names(len(self.widths)), [None] * len(self.widths))
        self.fronts: Any = nn.ModuleList(Standardizer(shape) for shape in self.view_shapes)
        self.heads: Any = nn.ModuleList(Affine(width, self.n_components) for width in self.widths)
        self.fusion = Fusion(len(self.widths), self.n_components)
        self.unmixing = Affine(self.n_components, self.n_components)

    def features(self, index: int, scaled: Tensor) -> Tensor:
        """(rows, features) for view ``index``, from what its front gives."""
        return scaled.flatten(1)

    def prepare(self, rows: Rows, progress: Progress) -> None:
        """Solve whatever the model takes from the training rows before its first step."""
        raise NotImplementedError

    def forward(self, views: Sequence[Any]) -> list[Any]:
        """Each view's (rows, K) components; None for None, and NaN in a row that lacks the view."""
        tensors, dtype = self._complete(views)
        components = self.unmixing(self.aligned(tensors, views)).to(dtype)
        return [None if view is None else own for view, own in zip(views, components, strict=True)]

    def shared(self, views: Sequence[Any]) -> Tensor:
        """(rows, K) the best estimate from the views given, each weighed by its reliability."""
        return self.predict_views(views)[0]

    def predict_views(self, views: Sequence[Any]) -> Tensor:
        """(1 + views, rows, K) the shared estimate, then each view's own or NaN."""
        tensors, dtype = self._complete(views)
        components = self.aligned(tensors, views)
        shared = self.fusion(components, tensors, self.curves)
        return self.unmixing(torch.cat([shared[None], components])).to(dtype)

    def linearize(self, views: Sequence[Any]) -> list[Any]:
        """Each (rows, channels) view with its distortion removed, up to scale and offset."""
        tensors, dtype = self._complete(views)
        return [
            None
            if view is None
            else torch.where(x.isnan(), x, self.straighten(index, self.fronts[index](x))).to(dtype)
            for index, (view, x) in enumerate(zip(views, tensors, strict=True))
        ]

    @property
    def linearizes(self) -> bool:
        """Whether the model bends each channel on its own, so that ``linearize`` has a meaning."""
        return True

    def straighten(self, index: int, scaled: Tensor) -> Tensor:
        if not self.linearizes:
            raise InputError(
                f"This {type(self).__name__} mixes channels, so it cannot linearize them"
            )
        return scaled

    @property
    def curves(self) -> list[ChannelCurves]:
        return [front for front in self.fronts if isinstance(front, ChannelCurves)]

    def _complete(self, views: Sequence[Any]) -> tuple[list[Tensor], torch.dtype]:
        """Tensors on this device, NaN in place of None, and the precision of the results."""
        check_shapes(self.view_shapes, views, self.record.names)
        given = [torch.as_tensor(view, device=self.device) for view in views if view is not None]
        if len({len(view) for view in given}) != 1:
            raise InputError(f"Views must have the same number of rows: {[len(v) for v in given]}")
        dtype: Any = torch.float64 if given[0].dtype == torch.float64 else self.dtype
        blank, rest = torch.full((), torch.nan, device=self.device), iter(given)
        return [
            blank.expand(len(given[0]), *shape) if view is None else next(rest)
            for view, shape in zip(views, self.view_shapes, strict=True)
        ], dtype

    def view_features(self, views: Sequence[Tensor]) -> list[Tensor]:
        """Each view's float64 features, NaN in the rows that lack it."""
        return [self._features(index, view) for index, view in enumerate(views)]

    def _features(self, index: int, view: Tensor) -> Tensor:
        view = view.to(self.device)
        return blank_missing(self.features(index, self.fronts[index](view)).double(), view)

    def project(self, index: int, view: Tensor) -> Tensor:
        """(rows, K) one view's part of ``aligned``."""
        return self.heads[index](self._features(index, view))

    def aligned(self, views: Sequence[Tensor], given: Sequence[Any] | None = None) -> Tensor:
        """(views, rows, K) in float64, before any unmixing. Views not ``given`` are skipped."""
        blank = torch.full((len(views[0]), self.n_components), torch.nan, device=self.device)
        return torch.stack(
            [
                blank if given and given[index] is None else self.project(index, view)
                for index, view in enumerate(views)
            ]
        )

    def adopt(self, directions: Directions, components: Tensor, sample: Batch) -> Tensor:
        """Set the heads, signed so that each component rises with the first view's channel that
        follows it best. Takes and returns the sample's (views, rows, K) components."""
        channels = self.fronts[0](sample.views[0].to(self.device)).flatten(1)
        first = components[0] - components[0].nanmean(dim=0)
        covariances = channels.T @ first.nan_to_num()
        signs = torch.where(covariances.amax(dim=0) >= -covariances.amin(dim=0), 1.0, -1.0)
        for head, weights, offsets in zip(
            self.heads, directions.weights, directions.offsets, strict=True
        ):
            head.set(weights=weights * signs.cpu(), offsets=offsets * signs.cpu())
        return components * signs

    def begin(self, train: Rows, everything: Rows, progress: Progress) -> None:
        """Check the training rows, note what they are, and ``prepare``."""
        least = max(MIN_ROWS, 2 * self.n_components + 2)
        if train.count < least:
            raise InputError(
                f"Too few rows: {train.count} to train on, and {self.n_components} components "
                f"need at least {least}"
            )
        data = train.data
        check_shapes(self.view_shapes, data.views, data.names)
        with torch.no_grad():
            self.prepare(train, progress)
        self.record.names, self.record.channels = data.names, data.channels
        self.record.data, self.record.train = everything.fingerprint(), train.fingerprint()

    def check_data(self, data: ViewSet) -> None:
        """Refuse views whose shapes or channel names are not those of the fit."""
        check_shapes(self.view_shapes, data.views, data.names)
        self.record.check_channels(data)

    def setup(self, stage: str) -> None:
        check_trainer(self.trainer)
        source = getattr(self.trainer, "datamodule", None)
        if stage == "fit":
            # Lightning converts the weights only later, after the start would have been rounded.
            self.trainer.precision_plugin.convert_module(self)
            shown = self.trainer.progress_bar_callback is not None and self.trainer.is_global_zero
            with Progress(f"Solving {type(self).__name__}", shown) as progress:
                self.begin(rows_of(source, "train"), rows_of(source, "all"), progress)
        elif source is not None and not self.trainer.ckpt_path:
            self._check_source(self.record)

    def _check_source(self, record: Record) -> None:
        source, stage = getattr(self.trainer, "datamodule", None), self.trainer.state.fn
        everything = rows_of(source, "all")
        check_shapes(self.view_shapes, everything.data.views, everything.data.names)
        record.check_channels(everything.data)
        if stage == "predict":
            return
        same_data = record.data == everything.fingerprint()
        if stage == "fit" and not same_data:
            raise InputError("Cannot resume: the checkpoint was trained on other data")
        if same_data and record.train != rows_of(source, "train").fingerprint():
            raise InputError(
                "These are the views that the model was fitted to, but split differently, so rows "
                "that trained it would count as held out. Use the fit's seed and fractions"
            )

    def configure_callbacks(self) -> list[Callback]:
        # A callback that the user gave keeps its settings.
        present = [type(callback) for callback in getattr(self.trainer, "callbacks", [])]
        return [
            own
            for own in self.own_callbacks()
            if not any(issubclass(p, type(own)) for p in present)
        ]

    def own_callbacks(self) -> Iterable[Callback]:
        return [Figures()]

    def predict_step(self, batch: Batch, batch_idx: int = 0) -> dict[str, Any]:
        """The batch's ``rows``, ``shared`` (rows, K) and ``views``, whole in every process."""
        shared, *views = gather_rows(self.predict_views(batch.views).transpose(0, 1)).unbind(1)
        return {"rows": gather_rows(batch.rows), "shared": shared, "views": views}

    def on_validation_epoch_start(self) -> None:
        self._scores = Scores(self.record.names, cluster=False)

    def on_test_epoch_start(self) -> None:
        self._scores = Scores(self.record.names, cluster=True)

    def validation_step(self, batch: Batch, batch_idx: int = 0) -> None:
        # Fusion costs more than the views' components, and only dist needs it.
        if batch.sources is None:
            shared, components = None, self(batch.views)
        else:
            shared, *components = self.predict_views(batch.views)
        self._scores.update(torch.stack(components, dim=1), shared, batch)

    def test_step(self, batch: Batch, batch_idx: int = 0) -> None:
        self.validation_step(batch, batch_idx)

    def on_validation_epoch_end(self) -> None:
        self._log_scores("val")

    def on_test_epoch_end(self) -> None:
        self._log_scores("test")

    def _log_scores(self, part: str) -> None:
        for name, value in self._scores.compute().items():
            self.log(f"{part}/{name}", value, prog_bar=name in ("correlation", "dist"))

    def arguments(self) -> dict[str, Any]:
        """Plain values for the constructor."""
        return checkpoints.plain(dict(self.hparams))

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # Lightning's loaders would import and call any class named there.
        checkpoint.pop("hyper_parameters", None)
        checkpoint[checkpoints.KEY] = {
            "format": checkpoints.FORMAT_VERSION,
            "model": type(self).__name__,
            "arguments": self.arguments(),
            "record": checkpoints.plain(asdict(self.record)),
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        header = checkpoint[checkpoints.KEY]
        if header["model"] != type(self).__name__:
            raise InputError(
                f"The checkpoint holds a {header['model']}, not a {type(self).__name__}"
            )
        self.record = Record(**header["record"])
        if getattr(self._trainer, "datamodule", None) is not None:
            self._check_source(self.record)

    def save(self, path: str | Path) -> None:
        """Write a checkpoint for ``load``. It predicts, but has no optimiser to resume with."""
        checkpoint = {
            "state_dict": self.state_dict(),
            "pytorch-lightning_version": lightning.__version__,
        }
        MultiviewModel.on_save_checkpoint(self, checkpoint)
        checkpoints.write_checkpoint(checkpoint, path)

    @classmethod
    def restore_arguments(cls, saved: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
        return {**saved, **given}

    @classmethod
    def from_checkpoint(cls, checkpoint: dict[str, Any], **arguments: Any) -> Self:
        """The model in a vetted checkpoint, in eval mode; ``arguments`` replace saved ones."""
        try:
            # Making the layers draws random numbers, which loading should not.
            with torch.random.fork_rng(devices=[]):
                model = cls(
                    **cls.restore_arguments(checkpoint[checkpoints.KEY]["arguments"], arguments)
                )
            model.on_load_checkpoint(checkpoint)
            weights = checkpoint["state_dict"]
            if any(
                weights.get(name, p).dtype == torch.float64 for name, p in model.named_parameters()
            ):
                model.double()
            model.load_state_dict(weights)
        except (KeyError, TypeError, AttributeError, RuntimeError) as error:
            cause = " ".join(str(error).split())[:300]
            raise InputError(f"The checkpoint does not fit {cls.__name__}: {cause}") from error
        return model.eval()

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: str | Path,
        map_location: Any = "cpu",
        weights_only: Any = True,
        **arguments: Any,
    ) -> Self:
        checkpoint = checkpoints.read_checkpoint(checkpoint_path)
        return cls.from_checkpoint(checkpoint, **arguments).to(map_location)
