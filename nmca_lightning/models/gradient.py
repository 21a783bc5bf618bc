"""The base of models that are trained by gradient steps."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nmca_lightning.data.distributed import own_span, rank, world_size
from nmca_lightning.data.rows import Batch, Rows, rows_of
from nmca_lightning.encoders import MLP
from nmca_lightning.encoders.channelwise import apply_each
from nmca_lightning.errors import CollapseError, InputError
from nmca_lightning.models.base import CALIBRATION_ROWS, ViewShapes
from nmca_lightning.models.checkpoints import KEY
from nmca_lightning.models.network_model import NetworkModel
from nmca_lightning.models.recipes import PLAIN, regularised, scarcity
from nmca_lightning.models.snapshots import Average, Best
from nmca_lightning.networks.preparation import fit_standardizers
from nmca_lightning.networks.towers import InputNoise
from nmca_lightning.numerics.linalg import component_correlations
from nmca_lightning.numerics.moments import ViewMoments, blank_missing, present
from nmca_lightning.progress import Progress
from nmca_lightning.solvers.linear import Directions, RidgePath, fit_linear
from nmca_lightning.solvers.robust import robust_residuals

# Rows that align the views, and rows that judge them, after each epoch.
_JUDGING_ROWS = 10_000


class Encoded(NamedTuple):
    """One view of a training batch.

    Attributes:
        blur: (rows, K) noise for a decoder's input, or 0.
        has: (rows, 1), or None if no row can lack the view.
    """

    scaled: Tensor
    features: Tensor
    embedding: Tensor
    blur: Tensor | float
    has: Tensor | None


class GradientModel(NetworkModel):
    """After each epoch the views are aligned and judged on the validation rows. The model that
    training leaves, and that every checkpoint predicts with, is the best so far.

    Settings left at None follow the encoders: MLPs are regularised, and others get plain Adam.

    Args:
        learning_rate: AdamW's; 3e-3 for MLPs, else 1e-3.
        weight_decay: AdamW's; 0.15 for MLPs, else 0.
        input_noise: Deviation of the noise added to standardised inputs. For MLPs 0.5, and less
            where rows are plentiful; else 0.
        averaging_steps: Steps over which weights are averaged; 200 for MLPs, else 1.
        keep_best: False leaves the last weights instead of the best.
    """

    def __init__(
        self,
        view_shapes: ViewShapes,
        n_components: int | None = None,
        learning_rate: float | None = None,
        weight_decay: float | None = None,
        input_noise: float | None = None,
        averaging_steps: int | None = None,
        keep_best: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(view_shapes, n_components, **kwargs)
        self.seed = int(torch.randint(2**31, ()))
        self.best, self.average = Best(), Average([], 1)
        self._noises: list[InputNoise] = []
        self._noise_level = 0.0
        self._scaled: tuple[Batch | None, list[Tensor]] = (None, [])
        self._resumed_average: list[Tensor] | None = None
        self._judged_at, self._score = -1, 0.0

    def __setattr__(self, name: str, value: Any) -> None:
        # Lightning sets this some forty times a step, and torch's checks cost a tenth of that step.
        if name == "_current_fx_name":
            object.__setattr__(self, name, value)
        else:
            super().__setattr__(name, value)

    def build_towers(self, table_encoder: str) -> None:
        super().build_towers(table_encoder)
        mlps = all(isinstance(tower.encoder, MLP) for tower in self.towers)
        recipe = regularised(self.n_components, self.widths) if mlps else PLAIN
        self.recipe = recipe.overridden(self.hparams)

    def losses(self, views: list[Encoded], batch: Batch) -> dict[str, Tensor]:
        """Named terms. Their sum is minimised."""
        raise NotImplementedError

    # Before the first step

    def prepare(self, rows: Rows, progress: Progress) -> None:
        self.cpu()
        if not self.record.data:
            self.start(rows, progress)
        given = self.hparams["input_noise"] is not None
        self._noise_level = self.recipe.input_noise * (1 if given else scarcity(rows))
        sample = rows.sample(1000).take().views
        self._noises = [
            InputNoise(front(view))
            for front, view in zip(self.fronts, sample, strict=True)
            if self.recipe.input_noise
        ]
        self._may_lack_views = any(not present(v).all() for block in rows for v in block.views)
        self.best, self._judged_at = Best(), -1

    def start(self, rows: Rows, progress: Progress) -> None:
        """Learn the scaling and, unless the start is random, begin at ridge CCA."""
        fit_standardizers(self.fronts, rows)
        if self.starts:
            self.start_towers(self.fit_scaled(rows))

    def fit_scaled(self, rows: Rows) -> Directions:
        def scaled(views: list[Tensor]) -> list[Tensor]:
            return [blank_missing(front(v), v) for front, v in zip(self.fronts, views, strict=True)]

        return fit_linear(scaled, rows, self.n_components).directions

    def configure_optimizers(self) -> Any:
        return torch.optim.AdamW(
            self.towers.parameters(),
            lr=self.recipe.learning_rate,
            weight_decay=self.recipe.weight_decay,
            # Lightning cannot clip a fused optimiser's gradients under mixed precision.
            fused=not self.trainer.gradient_clip_val,
        )

    def on_fit_start(self) -> None:
        # A loaded model is in eval mode. Modules that the user froze in a fresh one stay so.
        if not self.training:
            self.train()

    def on_train_start(self) -> None:
        source: Any = getattr(self.trainer, "datamodule", None)
        self._batch_rows = min(source.batch_size, rows_of(source, "train").count)
        self._noises = [noise.to(next(self.parameters())) for noise in self._noises]
        self.seed = int(self.trainer.strategy.broadcast(self.seed))
        self.average = Average(self.towers.parameters(), self.recipe.averaging_steps)
        for value, saved in zip(self.average.values, self._resumed_average or [], strict=False):
            value.copy_(saved)
        self._resumed_average, self._averaged_at = None, self.global_step
        if not self.best.state:
            self.judge()
            self.after_start_is_judged()

    def after_start_is_judged(self) -> None:
        """The start is safe as the best so far; the live weights may now leave it."""

    # Each step

    def _seed_step(self, batch_idx: int, stream: int) -> None:
        """Noise and dropout follow from the step's number, so a resumed run repeats them."""
        seed = hash((self.seed, self.global_step, batch_idx, stream)) % 2**63
        (torch.cuda if self.device.type == "cuda" else torch.default_generator).manual_seed(seed)

    def encode(self, batch: Batch, batch_idx: int) -> list[Encoded]:
        # When all rows fit in one batch, the loader hands over the same one at every step.
        if self._scaled[0] is not batch:
            pairs = zip(self.fronts, batch.views, strict=True)
            self._scaled = batch, [front(view).to(self.dtype) for front, view in pairs]
        inputs = scaled = self._scaled[1]
        blurs: Any = [0.0] * len(scaled)
        if self._noises:
            # Drawn for the whole batch, so that the number of processes does not change it.
            self._seed_step(batch_idx, -1)
            own = own_span(self._batch_rows)
            inputs = [
                view.add(noise(self._batch_rows)[own].view_as(view), alpha=self._noise_level)
                for view, noise in zip(scaled, self._noises, strict=True)
            ]
            blurs = scaled[0].new_empty(len(scaled), self._batch_rows, self.n_components)
            blurs = blurs.normal_(std=self.recipe.input_noise)[:, own]
        self._seed_step(batch_idx, rank())
        encoded = apply_each([tower.encoder for tower in self.towers], inputs)
        embeddings = [t(x, f) for t, x, f in zip(self.towers, inputs, encoded, strict=True)]
        has = [present(view)[:, None] if self._may_lack_views else None for view in batch.views]
        return list(map(Encoded, scaled, encoded, embeddings, blurs, has))

    def mean_square(self, errors: Sequence[Tensor], views: Sequence[Encoded]) -> Tensor:
        """Summed over views and coordinates, as in equation 14, and averaged over rows."""
        sums = [
            (e if v.has is None else e.flatten(1) * v.has).square().sum()
            for e, v in zip(errors, views, strict=True)
        ]
        # DDP averages the processes' gradients.
        return sum(sums[1:], sums[0]) * (world_size() / self._batch_rows)

    def reconstruction(
        self, codes: Sequence[Tensor], views: Sequence[Encoded]
    ) -> dict[str, Tensor]:
        if not self.recipe.reconstruction_weight:
            return {}
        rebuilt = apply_each([tower.decoder for tower in self.towers], codes)
        errors = [own - view.scaled for own, view in zip(rebuilt, views, strict=True)]
        return {
            "reconstruction": self.recipe.reconstruction_weight * self.mean_square(errors, views)
        }

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        terms = self.losses(self.encode(batch, batch_idx), batch)
        first, *others = terms.values()
        loss = sum(others, first)
        # One call of self.log costs a fifth of a fast step.
        if (self.global_step + 1) % max(1, getattr(self.trainer, "log_every_n_steps", 1)) == 0:
            values = {
                f"train/{name}": term.detach() for name, term in {**terms, "loss": loss}.items()
            }
            self.log_dict(values, sync_dist=True)
        return loss

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        self._update_average()

    def _update_average(self) -> None:
        if self._averaged_at != self.global_step:
            self._averaged_at = self.global_step
            self.average.update(self.global_step)

    # After each epoch

    def align(self, embeddings: Tensor, names: Sequence[str]) -> Directions:
        if embeddings.isinf().any() or embeddings.isnan().all(dim=(1, 2)).any():
            raise CollapseError("The embeddings are no longer finite. Lower the learning rate")
        widths = [self.n_components] * len(embeddings)
        names = [f"The embedding of {name}" for name in names]
        path = RidgePath(ViewMoments(widths).add(list(embeddings)), self.n_components, names)
        return path.solve([0.0] * len(widths))

    def judge(self) -> None:
        """Align the views on training rows, score them on validation rows, and keep the best."""
        if self._judged_at == self.global_step:
            return
        self._judged_at, is_start = self.global_step, not self.best.state
        self._update_average()
        source = getattr(self.trainer, "datamodule", None)
        train, val = (rows_of(source, part).sample(_JUDGING_ROWS) for part in ("train", "val"))
        with self.average.swapped_in(), self.frozen():
            embeddings = self.embed(train)
            directions = self.align(embeddings, train.data.names)
            if is_start and self.starts and not self.record.held_out:
                # The solver has aligned its start, and with more care for outliers.
                identity = torch.eye(self.n_components, dtype=torch.float64)
                directions = Directions(
                    [identity] * len(embeddings), [identity[0] * 0] * len(embeddings)
                )
            judged = directions(list(self.embed(val) if val.count else embeddings))
            correlations, gap = (
                component_correlations(judged),
                float(robust_residuals(judged).log().mean()),
            )
            self._score = float(correlations.mean())
            positions = np.arange(train.count)[:: -(-train.count // CALIBRATION_ROWS)]
            sample = train.take(positions)
            components = directions(list(embeddings[:, positions])).to(self.device)
            components = self.adopt(directions, components, sample)
            if self.best.is_beaten_by(self._score, gap) or not self.hparams["keep_best"]:
                self.fit_fusion(components, sample)
                self.record.held_out = correlations.tolist()
                self.best.replace(self, self._score, self.global_step)
                if is_start and self.starts:
                    self.best.gap_limit = gap

    def fit_fusion(self, components: Tensor, sample: Batch) -> None:
        if not self.curves or not (self.channelwise or not self.best.state):
            return self.fusion.fit(components)
        weights = [
            (tower.skip or tower.project).weight.T.double() @ head["weights"]
            for tower, head in zip(self.towers, self.heads, strict=True)
        ]
        self.fusion.fit_channels(
            components, [v.to(self.device) for v in sample.views], self.curves, weights
        )

    def on_validation_start(self) -> None:
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            self.judge()

    def validation_step(self, batch: Batch, batch_idx: int = 0) -> None:
        with self.average.swapped_in():
            super().validation_step(batch, batch_idx)

    def on_train_epoch_end(self) -> None:
        self.judge()
        self.log("score", self._score)

    def on_train_end(self) -> None:
        self.judge()
        self.load_state_dict(self.best.state)
        self._scaled = (None, [])
        self.average = Average([], 1)

    # Checkpoints

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        if not self.best.state:
            return
        if self.average.values:
            self._update_average()
        if "optimizer_states" in checkpoint:
            checkpoint[KEY]["training"] = {
                "weights": checkpoint["state_dict"],
                "average": self.average.values,
                "best": [self.best.score, self.best.gap_limit, self.best.step],
                "judged": [self._judged_at, self._score],
                "seed": self.seed,
            }
        checkpoint["state_dict"] = self.best.state

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if self._trainer is None or self.trainer.state.fn != "fit":
            return
        if (training := checkpoint[KEY].get("training")) is None:
            raise InputError(
                "Cannot resume: the checkpoint holds a finished model and no optimiser"
            )
        self.best = Best(checkpoint["state_dict"], *training["best"])
        self._judged_at, self._score = training["judged"]
        self.seed, self._resumed_average = training["seed"], training["average"]
        checkpoint["state_dict"] = training["weights"]
