"""The deep-CCA baselines."""

from typing import Any

from torch import Tensor

from nmca_lightning._data.rows import Batch
from nmca_lightning._predictor.towers import Tower
from nmca_lightning.errors import InputError
from nmca_lightning.models.base import ViewShapes
from nmca_lightning.models.encoding import Encoded
from nmca_lightning.models.gradient import GradientModel
from nmca_lightning.models.losses import BATCH_RIDGE, cca_loss, gcca_loss

# As a share of an embedding's mean variance.
_COLD_RIDGE = 0.3


class DCCA(GradientModel):
    """Deep CCA (Andrew et al., 2013): maximises the sum of canonical correlations in each batch,
    averaged over pairs of views. Tables start from ridge CCA."""

    @property
    def ridge(self) -> float:
        """The loss is blind to the embedding's conditioning. From random weights, a direction of
        little variance is then whitened into a large, noisy gradient, unless a ridge covers it."""
        return BATCH_RIDGE if self.layout.warm else _COLD_RIDGE

    def setup(self, stage: str) -> None:
        if stage == "fit" and self.trainer.accumulate_grad_batches > 1:
            raise InputError(
                "This loss is not a sum over rows, so accumulating gradients would not make "
                "its batch larger. Raise batch_size instead"
            )
        super().setup(stage)

    def losses(self, views: list[Encoded], batch: Batch) -> dict[str, Tensor]:
        embeddings = [view.known_embedding for view in views]
        # Lightning's search for a learning rate needs a loss that is not negative.
        return {"correlation": self.n_components + cca_loss(embeddings, self.processes, self.ridge)}


class DCCAE(DCCA):
    """Deep CCA with decoders that rebuild each view from its K components (Wang et al., 2015).

    Args:
        reconstruction_weight: λ; for MLPs K over twice the mean width, at most 0.1; else 1e-3.
    """

    def __init__(
        self,
        view_shapes: ViewShapes,
        n_components: int | None = None,
        reconstruction_weight: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(view_shapes, n_components, **kwargs)

    def decoder_inputs(self, tower: Tower) -> int:
        return 0 if self.hparams["reconstruction_weight"] == 0 else self.n_components

    def losses(self, views: list[Encoded], batch: Batch) -> dict[str, Tensor]:
        codes = [view.embedding for view in views]
        return {**super().losses(views, batch), **self.reconstruction(codes, views)}


class DGCCA(DCCA):
    """Deep generalised CCA (Benton et al., 2017): all views predict one common target."""

    def losses(self, views: list[Encoded], batch: Batch) -> dict[str, Tensor]:
        return {
            "matching": gcca_loss(
                [view.known_embedding for view in views], self.processes, self.ridge
            )
        }
