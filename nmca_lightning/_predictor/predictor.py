"""A fitted model as a plain torch module."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nmca_lightning._data.memory import remembering
from nmca_lightning._data.rows import Rows, Views
from nmca_lightning._data.viewset import default_names
from nmca_lightning._numerics.linalg import component_correlations
from nmca_lightning._numerics.moments import blank_missing
from nmca_lightning._predictor.adjustment import Adjustment, describe_covariates
from nmca_lightning._predictor.depth import at_one_depth, describe_depths
from nmca_lightning._predictor.fitted import Affine, ViewNetwork
from nmca_lightning._predictor.fusion import Fusion
from nmca_lightning._predictor.preparation import Preparation
from nmca_lightning._predictor.record import Record, Shapes, check_shapes, training_ranges
from nmca_lightning._predictor.windows import is_series, over_windows
from nmca_lightning.errors import InputError
from nmca_lightning.solvers.linear import Directions
from nmca_lightning.solvers.reliability import view_variances

# Rows on which signs and reliabilities are settled.
CALIBRATION_ROWS = 2000


class Predictor(nn.Module):
    """Each view passes its preparation, its network and its linear head; fusion then weighs them.

    The components are aligned across views, of unit variance, ordered by their correlation on the
    training rows and of fixed sign. A view is a (rows, *shape) array in its own units, or None.
    One that has lags may also be (rows, channels), which is taken as one unbroken stretch of time.
    """

    def __init__(self, shapes: Shapes, n_components: int, preparation: Preparation) -> None:
        super().__init__()
        self.shapes, self.n_components = list(shapes), n_components
        self.record = Record(default_names(len(shapes)), [None] * len(shapes))
        self.preparation = preparation
        self.networks: Any = nn.ModuleList(ViewNetwork() for _ in shapes)
        # Covariates are removed from the features and, before a tower, from its input too.
        self.input_adjustment, self.adjustment = Adjustment(), Adjustment()
        self.heads: Any = nn.ModuleList(Affine(n_components, n_components) for _ in shapes)
        self.fusion = Fusion(len(shapes), n_components)
        self.unmixing = Affine(n_components, n_components)

    def get_extra_state(self) -> Tensor:
        return self.record.to_tensor()

    def set_extra_state(self, state: Tensor) -> None:
        self.record = Record.from_tensor(state)
        n_views = len(self.shapes) * self.record.adjusts
        self.adjustment.resize(n_views)
        self.input_adjustment.resize(n_views * (next(self.parameters(), None) is not None))

    @property
    def device(self) -> torch.device:
        return self.unmixing["weights"].device

    def forward(self, views: Sequence[Any]) -> list[Any]:
        """Each view's (rows, K) components; None for None, and NaN in a row that lacks the view."""
        tensors, dtype = self._tensors(views)
        components = self._outputs(over_windows(self.aligned, tensors, self.record.lags), dtype)
        return [None if view is None else components[index] for index, view in enumerate(views)]

    def shared(self, views: Sequence[Any]) -> Tensor:
        """(rows, K) the best estimate from the views given, each weighed by its reliability."""
        return self.predict_views(views)[0]

    def predict_views(self, views: Sequence[Any]) -> Tensor:
        """(1 + views, rows, K) the shared estimate, then each view's own or NaN."""
        tensors, dtype = self._tensors(views)
        return self._outputs(over_windows(self._fused, tensors, self.record.lags), dtype)

    def _fused(self, tensors: Sequence[Any]) -> Tensor:
        with remembering():
            components = self.aligned(tensors)
            shared = self.fusion(components, self.scaled(tensors), self.preparation)
        if self.record.view_weights is not None:
            weights = components.new_tensor(self.record.view_weights)[:, None]
            known = weights * ~components.isnan()
            # Views that do not share a component say nothing about it, so its best guess is 0.
            own = (known * components.nan_to_num()).sum(dim=0) / known.sum(dim=0).clamp_min(1e-300)
            shared = torch.where(weights.any(dim=0) & ~shared.isnan(), own, shared)
        return torch.cat([shared[None], components])

    @property
    def linearizes(self) -> bool:
        """Whether each channel has a curve of its own, so that ``linearize`` has a meaning."""
        return bool(self.preparation.curves) or not any(own.mixes for own in self.networks)

    def linearize(self, views: Sequence[Any]) -> list[Any]:
        """Each (rows, channels) view with its distortion removed, up to scale and offset."""
        if not self.linearizes:
            raise InputError("This model mixes channels, so it cannot linearize them")
        tensors, dtype = self._tensors(views)
        return [
            None if x is None else self.linearized(index, x).to(dtype)
            for index, x in enumerate(self.scaled(tensors))
        ]

    def linearized(self, index: int, view: Tensor) -> Tensor:
        """One view's cells, each through its channel's curve. Windows may lack their last axis."""
        x = view[..., None] if view.ndim == len(self.shapes[index]) else view
        prepared = list(self.preparation)[index].linearize(x).nan_to_num(0)
        return x.where(x.isnan(), self.networks[index].linearize(prepared)).view_as(view)

    def _tensors(self, views: Sequence[Any]) -> tuple[Views, torch.dtype]:
        """The views on this device, and the precision of the results."""
        weight = next(self.parameters(), None)
        if weight is None and not self.record.fitted:
            raise InputError("This model has not been fitted yet")
        shapes = list(self.shapes)
        for index, (view, lags) in enumerate(zip(views, self.record.lags, strict=False)):
            shapes[index] = shapes[index][:1] if is_series(view, lags) else shapes[index]
        check_shapes(shapes, views, self.record.names)
        given = (None if v is None else torch.as_tensor(v, device=self.device) for v in views)
        tensors = Views(given, getattr(views, "context", None))
        if not (present := [view for view in tensors if view is not None]):
            raise InputError("Give at least one view that is not None")
        if any(view.shape[0] != present[0].shape[0] for view in present):
            raise InputError(
                f"Views must have the same number of rows: {[len(v) for v in present]}"
            )
        own = torch.float32 if weight is None else weight.dtype
        return tensors, torch.float64 if present[0].dtype == torch.float64 else own

    def _outputs(self, components: Tensor, dtype: torch.dtype) -> Tensor:
        return self.unmixing(components)[..., : self.record.n_found].to(dtype)

    def scaled(self, views: Sequence[Any]) -> list[Any]:
        """What the preparation reads."""
        return [at_one_depth(self.record, index, view) for index, view in enumerate(views)]

    def prepared(self, index: int, views: Sequence[Any]) -> Tensor:
        """What view ``index``'s network reads."""
        prepared = self.preparation[index](
            at_one_depth(self.record, index, views[index].to(self.device))
        )
        return self.input_adjustment(index, prepared, views, self.record)

    def _features(self, index: int, views: Sequence[Any]) -> Tensor:
        features = self.networks[index].features(self.prepared(index, views)).double()
        return self.adjustment(index, features, views, self.record)

    def features(self, views: Sequence[Tensor]) -> list[Tensor]:
        """What each view's head reads: (rows, features) in float64, NaN in rows that lack it."""
        return [
            blank_missing(self._features(n, views), v.to(self.device)) for n, v in enumerate(views)
        ]

    def aligned(self, views: Sequence[Any]) -> Tensor:
        """(views, rows, K) in float64, before any unmixing; NaN for a view that is None."""
        found = {}
        for index, view in enumerate(views):
            if view is not None:
                head = self.heads[index]
                if len(self.adjustment):
                    own = head(self._features(index, views))
                else:
                    own = self.networks[index].components(self.prepared(index, views), head)
                found[index] = blank_missing(own, view.to(self.device))
        blank = torch.full_like(next(iter(found.values())), torch.nan)
        return torch.stack([found.get(index, blank) for index in range(len(views))])

    def set_heads(self, directions: Directions) -> None:
        for head, weights, offsets in zip(
            self.heads, directions.weights, directions.offsets, strict=True
        ):
            head.set(weights=weights, offsets=offsets)

    def fit_adjustment(self, rows: Rows) -> None:
        """Learn what covariates and groups explain of the features."""
        self.adjustment.fit(self.features, rows, self.record)
        self.adjustment.to(self.device)

    def calibrate(
        self,
        components: Tensor,
        rows: Rows,
        held_out: Tensor | None,
        fuse: bool = True,
        members: Tensor | None = None,
    ) -> None:
        """Order the heads, fix their signs, and learn how far to trust each view.

        Args:
            components: (views, rows, K) what the heads now make of these training ``rows``.
            held_out: (K,) the components' correlations on other rows, if there are any.
            fuse: False leaves the fusion as it is, which saves most of the time.
            members: (views, K) which views share each component, if not all do. The components
                then keep their order.
        """
        correlations, order = component_correlations(components).sort(descending=True, stable=True)
        if members is not None:
            correlations, order = correlations[order.argsort()], torch.arange(len(order))
        self.record.view_weights = None if members is None else member_weights(components, members)
        # A row of many views says more, and costs more.
        n_rows = max(250, CALIBRATION_ROWS * 3 // max(3, len(components)))
        positions = np.arange(rows.count)[:: -(-rows.count // n_rows)]
        views = self.scaled([view.to(self.device) for view in rows.take(positions).views])
        components = components[:, positions][..., order].to(self.device)
        # Each component rises with the first view's channel that follows it best.
        first = (components[0] - components[0].nanmean(dim=0)).nan_to_num()
        covariances = self.preparation[0](views[0]).flatten(1).T @ first
        signs = torch.where(covariances.amax(dim=0) >= -covariances.amin(dim=0), 1.0, -1.0)
        for head in self.heads:
            head.set(**{name: head[name][..., order] * signs for name in ("weights", "offsets")})
        self.record.in_sample = correlations.tolist()
        self.record.held_out = [] if held_out is None else held_out[order].tolist()
        if not fuse:
            return
        maps = [
            own.channel_weights(head) for own, head in zip(self.networks, self.heads, strict=True)
        ]
        self.fusion.fit(components * signs, views, self.preparation, maps)

    def describe_data(self, rows: Rows) -> None:
        """Note the names and covariates of the training rows, and forget any earlier findings."""
        record, data = self.record, rows.data
        if record.fitted and len(self.input_adjustment):
            record.check_covariates(data)
        else:
            record.covariates = describe_covariates(rows)
            record.centres_groups, record.depths = data.centres_groups, describe_depths(rows)
            self.adjustment.resize(0)
        record.names, record.channels = data.names, data.channels
        record.ranges = training_ranges(rows, self.shapes)
        record.n_found = record.groups = None
        self.unmixing.set(**Affine(self.n_components, self.n_components).tensors)


def member_weights(components: Tensor, members: Tensor) -> list[list[float]]:
    """(views, K) the precision of each view that shares a component with only some others."""
    weights = torch.zeros(members.shape, dtype=torch.float64)
    for k, own in enumerate(members.T):
        if own.any() and not own.all():
            weights[own, k] = 1 / view_variances(components[own, :, k, None])[:, 0]
    return weights.tolist()
