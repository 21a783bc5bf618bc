"""The classical baselines: ridge CCA of the channels, of kernel features, or of principal axes."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from nmca_lightning._data.rows import Rows
from nmca_lightning._numerics.moments import present
from nmca_lightning._predictor.depth import rows_at_one_depth
from nmca_lightning._predictor.fitted import KernelFeatures
from nmca_lightning._predictor.heads import fit_heads
from nmca_lightning.encoders.registry import per_view
from nmca_lightning.errors import InputError
from nmca_lightning.models.base import ViewShapes
from nmca_lightning.models.closed_form import ClosedFormModel
from nmca_lightning.progress import Progress
from nmca_lightning.solvers.linear import Directions, RidgeChoice, fit_linear, fit_principal_axes
from nmca_lightning.solvers.sparse import NSelected, checked_sizes

LANDMARKS = 400
_BANDWIDTH_ROWS = 4000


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
        self.ridges = None if ridge is None else per_view(ridge, len(self.widths), "ridges")
        if self.ridges is not None and min(self.ridges) < 0:
            raise InputError(f"ridge must be 0 or more, for all views or for each; got {ridge}")
        self.record.n_selected = checked_sizes(n_selected, self.widths)

    def solve(self, rows: Rows, progress: Progress) -> tuple[Directions, Tensor]:
        fit = fit_heads(self.predictor, rows, self.ridges)
        return fit.directions, fit.held_out


class KCCA(CCA):
    """Gaussian-kernel CCA on Nyström features, so that its cost is linear in the rows.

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
        if n_landmarks <= self.n_components or (bandwidth is not None and bandwidth <= 0):
            raise InputError("KCCA needs more landmarks than components, and a positive bandwidth")
        if self.record.n_selected:
            raise InputError("KCCA mixes channels, so it takes no n_selected")
        self.n_landmarks = n_landmarks
        self.bandwidths: Sequence[float] = (0.5, 1.0, 2.0) if bandwidth is None else (bandwidth,)
        self.predictor.networks = nn.ModuleList(KernelFeatures(width) for width in self.widths)

    def solve(self, rows: Rows, progress: Progress) -> tuple[Directions, Tensor]:
        predictor, views = self.predictor, rows.sample(self.n_landmarks).take().views
        predictor.preparation.hide_shared_gaps(rows_at_one_depth(self.record, rows))
        landmarks = predictor.preparation([view[present(view)] for view in predictor.scaled(views)])
        tuning = rows.sample(_BANDWIDTH_ROWS) if len(self.bandwidths) > 1 else rows

        def choose(rows: Rows) -> RidgeChoice:
            # Kernels put all views on one footing, and with many of them a solve takes seconds.
            alike = len(self.widths) > 4
            return RidgeChoice(predictor.features, rows, self.n_components, self.ridges, alike)

        def attempt(bandwidth: float) -> tuple[RidgeChoice, dict[str, Any]]:
            for kernel, sample in zip(predictor.networks, landmarks, strict=True):
                kernel.fit(sample.flatten(1), bandwidth)
            progress.update()
            return choose(tuning), predictor.networks.state_dict()

        choice, kernels = max(map(attempt, self.bandwidths), key=lambda a: a[0].held_out.mean())
        predictor.networks.load_state_dict(kernels)
        fit = (choice if tuning is rows else choose(rows)).solve()
        return fit.directions, fit.held_out


class PCA(ClosedFormModel):
    """Each standardised view's K principal components, rotated so that the views line up."""

    def solve(self, rows: Rows, progress: Progress) -> tuple[Directions, Tensor]:
        features = self.predictor.features
        axes = fit_principal_axes(features, rows, self.n_components)

        def scores(views: list[Tensor]) -> list[Tensor]:
            return [view @ own for view, own in zip(features(views), axes, strict=True)]

        fit = fit_linear(scores, rows, self.n_components, [0.0] * len(axes))
        weights = [own @ turn for own, turn in zip(axes, fit.directions.weights, strict=True)]
        return Directions(weights, fit.directions.offsets), fit.held_out
