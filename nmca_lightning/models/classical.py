"""The solved models as LightningModules. Each wraps a ``Solver``."""

from typing import Any

from nmca_lightning._pipeline.solved import LANDMARKS, Kernel, Linear, Principal, Spline
from nmca_lightning.errors import InputError
from nmca_lightning.models.base import ViewShapes
from nmca_lightning.models.closed_form import ClosedFormModel
from nmca_lightning.solvers.sparse import NSelected


class SplineNMCA(ClosedFormModel):
    """Equation 14 with strictly rising splines for f, which need no decoder to be invertible.

    Each view starts from the curves that its own values suggest, and held-out rows decide how far
    to leave them. In a view of (channels, times), a channel has one curve at all its times.

    Args:
        n_selected: Channels with a weight in each component, or "auto": for all views or for each.
    """

    def __init__(
        self, view_shapes: ViewShapes, n_components: int | None = None, n_selected: NSelected = None
    ) -> None:
        super().__init__(view_shapes, n_components)
        self.use(Spline(n_selected))


class CCA(ClosedFormModel):
    """Ridge CCA of standardised channels; for three or more views, the generalised problem.

    Args:
        ridge: Added to each channel's unit variance: one for all views, or one a view. By default
            each view's is chosen by cross-validation on the training rows.
        n_selected: Channels with a weight in each component, or "auto": for all views or for each.
    """

    def __init__(
        self,
        view_shapes: ViewShapes,
        n_components: int | None = None,
        ridge: float | list[float] | None = None,
        n_selected: NSelected = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(view_shapes, n_components, **kwargs)
        self.use(Linear(ridge, n_selected, self.hparams["scaling"]))


class KCCA(CCA):
    """Gaussian-kernel CCA on Nyström features, so that its cost is linear in the rows.

    The kernel reads the default model's starting curves, unless a ``scaling`` is given.

    Args:
        n_landmarks: Training rows that span the features. The checkpoint holds them.
        bandwidth: In units of the median distance between rows; by default the best of 0.5, 1
            and 2 on held-out rows.
    """

    def __init__(
        self,
        view_shapes: ViewShapes,
        n_components: int | None = None,
        n_landmarks: int = LANDMARKS,
        bandwidth: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(view_shapes, n_components, **kwargs)
        if self.record.n_selected:
            raise InputError("KCCA mixes channels, so it takes no n_selected")
        self.use(Kernel(n_landmarks, bandwidth, self.hparams["ridge"], self.hparams["scaling"]))


class PCA(ClosedFormModel):
    """Each standardised view's K principal components, rotated so that the views line up."""

    def __init__(
        self, view_shapes: ViewShapes, n_components: int | None = None, **kwargs: Any
    ) -> None:
        super().__init__(view_shapes, n_components, **kwargs)
        self.use(Principal(self.hparams["scaling"]))
