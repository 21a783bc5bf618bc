"""A fitted model as a plain torch module."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nmca_lightning._data.bundle import Bundle
from nmca_lightning._data.rows import Rows, Views
from nmca_lightning._data.viewset import default_names
from nmca_lightning._numerics.budgets import FEW_ROWS
from nmca_lightning._numerics.linalg import component_correlations, weighted_mean
from nmca_lightning._numerics.moments import blank_missing
from nmca_lightning._numerics.threads import in_parallel
from nmca_lightning._predictor.adjustment import Adjustment, describe_covariates
from nmca_lightning._predictor.fitted import Affine, ViewNetwork
from nmca_lightning._predictor.fusion import Fusion
from nmca_lightning._predictor.preparation import Preparation, Unscaled
from nmca_lightning._predictor.readings import as_read, describe_depths, find_limits, readings
from nmca_lightning._predictor.record import Record, Shapes, check_shapes, training_ranges
from nmca_lightning._predictor.windows import is_series, over_windows
from nmca_lightning.errors import InputError
from nmca_lightning.solvers.linear import Directions
from nmca_lightning.solvers.reliability import view_variances


class Predictor(nn.Module):
    """Each view passes its preparation, its network and its linear head; fusion then weighs them.

    The components are aligned across views, of unit variance, ordered by their correlation on the
    training rows and of fixed sign. A view is a (rows, *shape) array in its own units, or None.
    One that has lags may also be (rows, channels), which is taken as one unbroken stretch of time.
    """

    def __init__(self, shapes: Shapes, n_components: int, preparation: Preparation) -> None:
        super().__init__()
        self.shapes = list(shapes)
        self.record = Record(default_names(len(shapes)), [None] * len(shapes))
        self.preparation = preparation
        self.networks: Any = nn.ModuleList(ViewNetwork() for _ in shapes)
        # Covariates are removed from the features and, before a tower, from its input too.
        self.input_adjustment, self.adjustment = Adjustment(), Adjustment()
        self._table: tuple[np.ndarray, list[Tensor]] | None = None
        self.resize(n_components)

    def resize(self, n_components: int) -> None:
        """Begin the heads, and all that follows them, afresh."""
        self.n_components = n_components
        self.heads: Any = nn.ModuleList(Affine(n_components, n_components) for _ in self.shapes)
        self.fusion = Fusion(len(self.shapes), n_components)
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
        views = self.readings(tensors)
        prepared = in_parallel(
            lambda step, view: None if view is None else step(view),
            self.preparation,
            views,
            size=self._task_size(views),
        )
        components = self.aligned(tensors, prepared)
        shared = self.fusion(components, views, prepared, self.preparation)
        if self.record.view_weights is not None:
            weights = components.new_tensor(self.record.view_weights)
            is_partial = weights.any(dim=0) & ~shared.isnan()
            shared = torch.where(is_partial, weighted_mean(components, weights), shared)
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
            for index, x in enumerate(self.readings(tensors))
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
        shapes, marks = list(self.shapes), [getattr(views, n, None) for n in ("context", "numbers")]
        views = [Bundle.wrap(view) for view in views]
        for index, (view, lags) in enumerate(zip(views, self.record.lags, strict=False)):
            shapes[index] = shapes[index][:1] if is_series(view, lags) else shapes[index]
        check_shapes(shapes, views, self.record.names)

        def moved(view: Any) -> Any:
            is_bundle = isinstance(view, Bundle)
            return view.to(self.device) if is_bundle else torch.as_tensor(view, device=self.device)

        tensors = Views((None if view is None else moved(view) for view in views), *marks)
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

    def readings(self, views: Sequence[Any]) -> list[Any]:
        """What the preparation reads."""
        return [readings(self.record, index, view) for index, view in enumerate(views)]

    def inputs(self, index: int, views: Sequence[Any], prepared: Tensor | None = None) -> Tensor:
        """What view ``index``'s network reads. ``prepared`` spares the preparation its work."""
        if prepared is None:
            view = readings(self.record, index, views[index].to(self.device))
            prepared = self.preparation[index](view)
        return self.input_adjustment(index, prepared, views, self.record)

    def tabulate(self, rows: Rows | None) -> None:
        """Compute the features of these rising rows once, for all the steps of a fit. None ends
        that, as is needed before other data, whose rows have numbers too."""
        if rows and self._table and np.array_equal(rows.index, self._table[0]):
            return
        self._table = None
        if rows is not None:
            blocks = [self.unadjusted(block.views) for block in rows]
            self._table = rows.index, [torch.cat(parts) for parts in zip(*blocks, strict=True)]

    def _tabulated(self, views: Sequence[Any]) -> list[Tensor] | None:
        if self._table is None or (numbers := getattr(views, "numbers", None)) is None:
            return None
        index, features = self._table
        places = index.searchsorted(numbers).clip(max=len(index) - 1)
        return [view[places] for view in features] if (index[places] == numbers).all() else None

    def encoded(self, views: Sequence[Any]) -> list[Any]:
        """What each tower's encoder makes of its view: (rows, features); None for None."""
        tensors = self._tensors(views)[0]
        return [
            None if view is None else tower.frozen(tower.encode, self.inputs(index, tensors))
            for index, (tower, view) in enumerate(zip(self.networks, tensors, strict=True))
        ]

    def unadjusted(self, views: Sequence[Tensor]) -> list[Tensor]:
        """What each network gives: (rows, features) in float64, NaN in rows that lack the view."""

        def of_view(index: int) -> Tensor:
            features = self.networks[index].features(self.inputs(index, views))
            return blank_missing(features.double(), views[index].to(self.device))

        indices = range(len(views))
        return self._tabulated(views) or in_parallel(of_view, indices, size=self._task_size(views))

    def _task_size(self, views: Sequence[Any]) -> int:
        """A network may be tied to another view's, and switches its mode, so only views without
        one go in parallel."""
        size = next(view for view in views if view is not None).numel()
        return 0 if self.record.encoder or torch.compiler.is_exporting() else size

    def features(
        self, views: Sequence[Tensor], adjustment: Adjustment | None = None
    ) -> list[Tensor]:
        """What each view's head reads: those, less what covariates and groups explain."""
        adjust = self.adjustment if adjustment is None else adjustment
        return [adjust(n, x, views, self.record) for n, x in enumerate(self.unadjusted(views))]

    def aligned(self, views: Sequence[Any], prepared: Sequence[Any] | None = None) -> Tensor:
        """(views, rows, K) in float64, before any unmixing; NaN for a view that is None."""

        if self._table is not None and getattr(views, "numbers", None) is not None:
            return self.directions(self.features(views))

        def of_view(index: int) -> Tensor:
            network, head = self.networks[index], self.heads[index]
            x = self.inputs(index, views, prepared[index] if prepared else None)
            if len(self.adjustment):
                x = head(self.adjustment(index, network.features(x).double(), views, self.record))
            else:
                x = network.components(x, head)
            return blank_missing(x, views[index].to(self.device))

        given = [index for index, view in enumerate(views) if view is not None]
        found = dict(
            zip(given, in_parallel(of_view, given, size=self._task_size(views)), strict=True)
        )
        blank = torch.full_like(next(iter(found.values())), torch.nan)
        return torch.stack([found.get(index, blank) for index in range(len(views))])

    @property
    def directions(self) -> Directions:
        return Directions(*([head[name] for head in self.heads] for name in ("weights", "offsets")))

    def set_heads(self, directions: Directions) -> None:
        for head, weights, offsets in zip(
            self.heads, directions.weights, directions.offsets, strict=True
        ):
            head.set(weights=weights, offsets=offsets)

    def adopt_heads(self, directions: Directions, held_out: Tensor | None, rows: Rows) -> None:
        """Set the final heads of these training rows, and ``calibrate`` them."""
        self.set_heads(directions)
        self.calibrate((sample := rows.few()).collect(self.aligned, dim=1), sample, held_out)
        self.record.fitted = True

    def fit_adjustment(self, rows: Rows) -> None:
        """Learn what covariates and groups explain of the features."""
        self.adjustment.fit(self.unadjusted, rows, self.record)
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
        n_rows = max(FEW_ROWS // 8, FEW_ROWS * 3 // max(3, len(components)))
        positions = np.arange(rows.count)[:: -(-rows.count // n_rows)]
        views = self.readings([view.to(self.device) for view in rows.take(positions).views])
        components = components[:, positions.tolist()][..., order].to(self.device)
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

    def prepare(self, rows: Rows) -> None:
        """Take note of the training rows, forget any earlier findings, and fit the scaling. A
        trained model that has been fitted keeps its scaling and its adjustment."""
        record, goes_on = self.record, self.record.fitted and bool([*self.parameters()])
        if goes_on and len(self.input_adjustment):
            record.check_covariates(rows.data)
        else:
            record.covariates, record.depths = describe_covariates(rows), describe_depths(rows)
            record.centres_groups = rows.design is not None and rows.design.strata is not None
            self.adjustment.resize(0)
        record.names, record.channels = rows.data.names, rows.data.channels
        record.ranges = training_ranges(rows, self.shapes)
        record.n_found = record.groups = None
        self.unmixing.set(**Affine(self.n_components, self.n_components).tensors)
        if not goes_on:
            record.limits = find_limits(rows) if rows.data.limits is None else rows.data.limits
            # A view that is left in its own units is left whole.
            pairs = zip(record.limits, self.preparation, strict=True)
            record.limits = [{} if isinstance(step, Unscaled) else found for found, step in pairs]
            self.preparation.fit(
                as_read(record, rows) if any(record.limits + record.depths) else rows
            )


def member_weights(components: Tensor, members: Tensor) -> list[list[float]]:
    """(views, K) the precision of each view that shares a component with only some others."""
    weights = torch.zeros(members.shape, dtype=torch.float64)
    for k, own in enumerate(members.T):
        if own.any() and not own.all():
            weights[own, k] = 1 / view_variances(components[own, :, k, None])[:, 0]
    return weights.tolist()
