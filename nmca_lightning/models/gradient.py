"""The base of models that are trained by gradient steps."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, Literal

import torch
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from torch import Tensor

from nmca_lightning._data.rows import Batch
from nmca_lightning._predictor.towers import start_towers
from nmca_lightning._storage.files import KEY
from nmca_lightning.datamodules.feed import as_batch
from nmca_lightning.encoders.channelwise import apply_each
from nmca_lightning.errors import InputError
from nmca_lightning.models import optimizers
from nmca_lightning.models.base import ViewShapes
from nmca_lightning.models.encoding import BatchEncoder, Encoded, seeded
from nmca_lightning.models.network_model import NetworkModel
from nmca_lightning.models.recipes import choose_recipe
from nmca_lightning.models.selection import Average, Best
from nmca_lightning.models.warm_start import WarmStart


class GradientModel(NetworkModel):
    """After each epoch the views are aligned and scored on the validation rows. The model that
    training leaves, and that every checkpoint predicts with, is the best so far.

    Settings left at None follow the encoders: untrained ones that mix channels are regularised,
    and others get plain Adam.

    Args:
        learning_rate: 3e-3 if regularised, else 1e-3.
        weight_decay: 0.15 if regularised, else 0.
        input_noise: Deviation of the noise added to standardised inputs. If regularised 0.5, and
            less where rows are plentiful; else 0.
        averaging_steps: Steps over which weights are averaged; 200 if regularised, else 1.
        keep_best: False leaves the last weights instead of the best. By default it is True, unless
            a ``ModelCheckpoint`` monitors something other than ``monitor``.
        encoder_learning_rate: A rate of their own for the encoders, or for each, as for a backbone.
        optimizer: Makes an optimiser from parameter groups, in place of AdamW.
        lr_scheduler: Makes a scheduler from the optimiser.
        lr_scheduler_interval: When the scheduler steps.
        monitor: The score that chooses the best state and stops a fit. "probe" needs labels.
    """

    def __init__(
        self,
        view_shapes: ViewShapes,
        n_components: int | None = None,
        learning_rate: float | None = None,
        weight_decay: float | None = None,
        input_noise: float | None = None,
        averaging_steps: int | None = None,
        keep_best: bool | None = None,
        encoder_learning_rate: float | list[float | None] | None = None,
        optimizer: OptimizerCallable | None = None,
        lr_scheduler: LRSchedulerCallable | None = None,
        lr_scheduler_interval: Literal["epoch", "step"] = "epoch",
        monitor: Literal["correlation", "recall", "probe"] = "correlation",
        **kwargs: Any,
    ) -> None:
        super().__init__(view_shapes, n_components, **kwargs)
        self.optimizer, self.lr_scheduler = optimizer, lr_scheduler
        self.recipe = choose_recipe(self.predictor, self.widths, 0, self.hparams)
        self.best, self.average = Best(), Average(self, 1)
        self.resumed: dict[str, Any] = {}
        self._encoder: BatchEncoder | None = None

    def losses(self, views: list[Encoded], batch: Batch) -> dict[str, Tensor]:
        """Named terms, from each view's ``Encoded`` rows of ``batch``. Their sum is minimised."""
        raise NotImplementedError

    def _terms(self, views: list[Encoded], batch: Batch) -> dict[str, Tensor]:
        terms = self.losses(views, batch)
        return {"loss": terms} if isinstance(terms, Tensor) else terms

    def mean_square(self, errors: Sequence[Tensor], views: Sequence[Encoded]) -> Tensor:
        """Summed over views and coordinates, as in equation 14, and averaged over rows."""
        sums = [
            (e if v.has is None else e.flatten(1) * v.has).square().sum()
            for e, v in zip(errors, views, strict=True)
        ]
        return sum(sums[1:], sums[0]) * views[0].row_weight

    def reconstruction(
        self, codes: Sequence[Tensor], views: Sequence[Encoded]
    ) -> dict[str, Tensor]:
        """λ times the error with which the decoders rebuild their views from ``codes``."""
        own = [index for index, tower in enumerate(self.towers) if tower.decoder is not None]
        if not own:
            return {}
        rebuilt = apply_each([self.towers[n].decoder for n in own], [codes[n] for n in own])
        errors = [view - views[n].scaled for n, view in zip(own, rebuilt, strict=True)]
        error = self.mean_square(errors, [views[n] for n in own])
        return {"reconstruction": self.recipe.reconstruction_weight * error}

    def _choose_recipe(self) -> None:
        """Again, as it depends on the networks and the rows, which a fit or a checkpoint brings."""
        feed: Any = self.feed
        n_rows = feed.rows("train").count if feed and feed.trainer.state.fn == "fit" else 0
        self.recipe = choose_recipe(self.predictor, self.widths, n_rows, self.hparams)

    def setup(self, stage: str) -> None:
        self.best, self.average = Best(), Average(self, 1)
        super().setup(stage)
        self._choose_recipe()
        if stage != "fit":
            return
        # A loaded model is in eval mode. Modules that the user froze in a fresh one stay so.
        if not self.training:
            self.train()
        for callback in self._averagers():
            # It copied the model before the fit had made its networks.
            callback.setup(self.trainer, self, stage)

    def _averagers(self) -> list[WeightAveraging]:
        callbacks = getattr(self.trainer, "callbacks", [])
        return [callback for callback in callbacks if isinstance(callback, WeightAveraging)]

    def configure_optimizers(self) -> Any:
        return optimizers.configure(self)

    def settings(self) -> dict[str, Any]:
        used = {name: v for name, v in asdict(self.recipe).items() if name in self.hparams}
        used["keep_best"] = self._keeps_best()
        return {**self.arguments(), **used, **optimizers.settings(self.trainer)}

    def on_train_start(self) -> None:
        feed: Any = self.feed
        saved, self.resumed = self.resumed, {}
        self.seed = self.processes.decide(lambda: saved.get("seed", self.seed))
        self._encoder = BatchEncoder(
            self.predictor, self.processes, self.recipe, feed.rows("train"), feed.may_lack_views()
        )
        self.best = Best()
        vars(self.best).update(saved.get("best", {}))
        if not saved:
            start = self.warm_start or WarmStart()
            self.best.update(self, keep_last=True, is_solved=start.directions is not None)
            if start.kernel_maps is not None:
                start_towers(self.towers, start.kernel_maps)
        span = 1 if self._averagers() else self.recipe.averaging_steps
        self.average = Average(self, span, self.global_step)
        for value, stored in zip(self.average.values, saved.get("average", []), strict=False):
            value.copy_(stored)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self.average.update(self.global_step)

    @torch.compiler.disable(recursive=False)
    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        assert self._encoder is not None
        batch, key = as_batch(batch), (self.seed, self.global_step, batch_idx)
        # Dropout follows from the step's number, so a resumed run repeats it.
        with seeded(self.device, *key, self.processes.rank):
            terms = self._terms(self._encoder(batch, key), batch)
        first, *others = terms.values()
        loss = sum(others, first)
        self._log_step({**terms, "loss": loss}, len(batch.views[0]))
        return loss

    @torch.compiler.disable
    def _log_step(self, terms: dict[str, Tensor], n_rows: int) -> None:
        # One call of self.log costs a fifth of a fast step.
        if (self.global_step + 1) % max(1, getattr(self.trainer, "log_every_n_steps", 1)) == 0:
            values = {f"train/{name}": value.detach() for name, value in terms.items()}
            values["train/learning_rate"] = self.trainer.optimizers[0].param_groups[0]["lr"]
            self.log_dict(values, sync_dist=True, batch_size=n_rows)

    def _keeps_best(self) -> bool:
        if (given := self.hparams["keep_best"]) is not None:
            return given
        # A checkpoint must hold the weights that its monitor measured.
        monitors = {getattr(own, "monitor", None) for own in self.trainer.checkpoint_callbacks}
        return monitors <= {None, "score", f"val/{self.hparams['monitor']}"}

    def _update_best(self) -> None:
        if self.best.last_step != self.global_step:
            self.average.update(self.global_step)
            with self.average.swapped_in():
                self.best.update(self, keep_last=not self._keeps_best())

    def on_validation_epoch_start(self) -> None:
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            self._update_best()
            # For checkpoints that are written before the epoch ends. Loggers get it then.
            self.log("score", self.best.last_score, logger=False)

    @torch.compiler.disable
    def validation_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Any:
        batch, encode = as_batch(batch), BatchEncoder(self.predictor, self.processes, self.recipe)
        with self.average.swapped_in(), seeded(self.device, self.seed):
            loss = sum(self._terms(encode(batch), batch).values())
            return {**super().validation_step(batch), "loss": loss}

    def on_train_epoch_end(self) -> None:
        self._update_best()
        self.log("score", self.best.last_score)

    def on_train_end(self) -> None:
        if self._averagers():
            self.best.last_step = -1  # It has just put its average in place.
        self._update_best()
        self.load_state_dict(self.best.state)
        self.average, self._encoder = Average(self, 1), None

    def on_fit_end(self) -> None:
        # A further fit goes on from the trained weights.
        self.warm_start = None

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        if not self.best.state:
            return
        self.average.update(self.global_step)
        if "optimizer_states" in checkpoint:
            checkpoint[KEY]["training"] = {
                "weights": checkpoint["state_dict"],
                "average": self.average.values,
                "best": {name: value for name, value in vars(self.best).items() if name != "state"},
                "seed": self.seed,
                "optimizer": optimizers.kinds(self.trainer),
            }
        checkpoint["state_dict"] = self.best.state

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if self.feed is None:
            return
        self.load_state_dict(checkpoint["state_dict"])
        self._choose_recipe()
        if self.trainer.state.fn != "fit":
            return
        if "optimizer_states" not in checkpoint:
            raise InputError(
                "Cannot resume: the checkpoint holds a finished model and no optimiser"
            )
        # The Tuner restores a checkpoint from before the first step, which has no such entry.
        if training := checkpoint[KEY].get("training"):
            optimizers.prepare_resuming(self, checkpoint, training["optimizer"])
            self.resumed = {
                **training,
                "best": {**training["best"], "state": checkpoint["state_dict"]},
            }
            checkpoint["state_dict"] = training["weights"]
