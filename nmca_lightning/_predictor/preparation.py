"""What every model does to its channels first."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor, nn

from nmca_lightning._data.bundle import Bundle
from nmca_lightning._data.lags import at_one_lag
from nmca_lightning._data.rows import Rows
from nmca_lightning._numerics.moments import may_have_gaps
from nmca_lightning._numerics.splines import Basis, Curves, EvenBasis
from nmca_lightning._predictor.fitted import Fitted, filled
from nmca_lightning.errors import InputError
from nmca_lightning.solvers.curves.linearizer import NO_RATES, Linearizer
from nmca_lightning.solvers.factors import Factors, fit_cell_factors, share_gaps
from nmca_lightning.solvers.marginals import Marginals
from nmca_lightning.solvers.sensors import Sensors

Scaling = Literal["channel", "global"] | None
_N_QUANTILES = 128
_NO_EXTRAS = dict.fromkeys(("rates", "response_knots", "response", "sensor_noise"), NO_RATES)


class Unscaled(nn.Module):
    """Leaves a view in its own units, as tokens and pretrained networks need. NaN becomes 0."""

    def forward(self, view: Any) -> Any:
        return view if isinstance(view, Bundle) else view.double().nan_to_num(0)

    linearize = forward


class _WithFactors(Fitted):
    """Keeps a factor model of the channels that come out, from which missing cells are filled."""

    def __init__(self, width: int, **tensors: Tensor) -> None:
        super().__init__(**vars(Factors.independent(width)), quantiles=filled(0, 0), **tensors)

    @property
    def factors(self) -> Factors:
        return Factors(self["means"], self["loadings"], self["noise"])

    def _fill(self, values: Tensor) -> Tensor:
        """(channels, rows) with no cell missing."""
        if self["quantiles"].numel() and may_have_gaps(values):
            return self.factors.draw(values, self["quantiles"])
        return self.factors.fill(values)


class Standardizer(_WithFactors):
    """Gives each channel zero mean and unit variance in float64. Channels are a row's first axis,
    so an image's colours or a trial's sensors. One that was constant in training comes out as 0.

    Args:
        pooled: One mean and one scale for the whole view.
    """

    def __init__(self, shape: Sequence[Any], pooled: bool = False) -> None:
        kept = (1 if pooled else shape[0], *[1] * (len(shape) - 1))
        # Rows of varying length have no fixed cells to learn from. One channel stands for them all.
        self.is_fixed = None not in shape
        width = math.prod(shape) if self.is_fixed else 1
        super().__init__(width, mean=filled(0, *kept), gain=filled(1, *kept))

    def linearize(self, view: Tensor) -> Tensor:
        """Standardised, with missing cells still NaN."""
        return (view - self["mean"]).mul_(self["gain"])

    def cells(self, view: Tensor) -> Tensor:
        return self.linearize(view).flatten(1).T

    def forward(self, view: Tensor) -> Tensor:
        if not self.is_fixed:
            return self.linearize(view).nan_to_num_(0)
        return self._fill(self.cells(view)).T.reshape(view.shape)

    def errors(self, view: Tensor, prepared: Tensor, weights: Tensor) -> Tensor:
        """As ``Linearizer.errors``."""
        return self.factors.fill_errors(self.cells(view), weights)

    def _total(self, values: Tensor) -> Tensor:
        """The sum over everything that shares one mean."""
        return values.sum(dim=0).sum_to_size(self["mean"].shape)

    def centre_roughly(self, view: Tensor) -> None:
        """Sums are taken about this, as squares of a large offset would swamp the variance."""
        view = view.double()
        self.set(mean=(self._total(view.nan_to_num()) / self._total(~view.isnan())).nan_to_num())

    def sums(self, view: Tensor) -> Tensor:
        """(3, *mean's shape) the count, sum and sum of squares of a block about the mean."""
        offset = view - self["mean"]
        count = torch.full_like(self["mean"], view.numel() // self["mean"].numel())
        if may_have_gaps(offset):
            count -= self._total(offset.isnan())
            offset.nan_to_num_()
        return torch.stack([count, self._total(offset), self._total(offset.square_())])

    def fit(self, count: Tensor, first: Tensor, second: Tensor) -> None:
        mean, variance = self["mean"] + (first / count).nan_to_num(), second / count
        variance = variance - (first / count) ** 2
        varies = variance.sqrt() > 1e-13 * mean.abs()
        self.set(mean=mean, gain=torch.where(varies, variance.rsqrt(), 0))


class ChannelCurves(_WithFactors):
    """One view's ``Linearizer``. Until that is set, the channels pass unchanged."""

    def __init__(self, shape: Sequence[int]) -> None:
        knots = torch.tensor([0.0, 1.0], dtype=torch.float64).repeat(shape[0], 1)
        super().__init__(
            math.prod(shape), knots=knots, coefficients=Basis(knots).sites, **_NO_EXTRAS
        )

    def set(self, **tensors: Tensor) -> None:
        super().set(**tensors)
        vars(self).pop("_linearizer", None)

    def adopt(self, linearizer: Linearizer) -> None:
        curves, sensors = linearizer.curves, linearizer.sensors
        self.set(**_NO_EXTRAS | vars(linearizer.factors) | {"rates": linearizer.rates})
        self.set(quantiles=filled(0, 0))
        self.set(knots=curves.basis.knots, coefficients=curves.coefficients)
        if sensors is not None:
            knots, coefficients = sensors.response.basis.knots, sensors.response.coefficients
            self.set(response_knots=knots, response=coefficients, sensor_noise=sensors.noise)

    @property
    def linearizer(self) -> Linearizer:
        # What is cached during an export would hold its stand-ins for tensors.
        return self._make_linearizer() if torch.compiler.is_exporting() else self._linearizer

    @cached_property
    def _linearizer(self) -> Linearizer:
        return self._make_linearizer()

    def _make_linearizer(self) -> Linearizer:
        curves, sensors = Curves(Basis(self["knots"]), self["coefficients"]), None
        if self["response"].numel():
            response = Curves(EvenBasis(self["response_knots"]), self["response"])
            sensors = Sensors(self.factors, response, self["sensor_noise"])
        return Linearizer(self["rates"], curves, self.factors, sensors)

    def linearize(self, view: Tensor) -> Tensor:
        """Each cell through its own curve, with missing cells still NaN."""
        return self.linearizer.heights(view).T.reshape(view.shape)

    def forward(self, view: Tensor) -> Tensor:
        linearizer = self.linearizer
        cells = linearizer(view) if linearizer.sensors else self._fill(linearizer.heights(view)).T
        return cells.reshape(view.shape)

    def errors(self, view: Tensor, prepared: Tensor, weights: Tensor) -> Tensor:
        return self.linearizer.errors(view, prepared, weights)


class Preparation(nn.ModuleList):
    """The step before every model: a module a view, from its own units to standardised channels.

    It is learned on training rows only, and saved with the model.
    """

    @classmethod
    def of_scalings(cls, shapes: Sequence[Any], scalings: Sequence[Any]) -> "Preparation":
        """``"auto"`` scales each channel, except in a view of varying length."""
        pairs = zip(shapes, scalings, strict=True)
        scalings = [
            (None if None in s else "channel") if how == "auto" else how for s, how in pairs
        ]
        for shape, scaling in zip(shapes, scalings, strict=True):
            if scaling not in ("channel", "global", None) or (
                scaling == "channel" and not shape[0]
            ):
                raise InputError(f"A view of shape {shape} cannot have the scaling {scaling!r}")
        return cls(
            Standardizer(shape, scaling == "global") if scaling else Unscaled()
            for shape, scaling in zip(shapes, scalings, strict=True)
        )

    @classmethod
    def of_curves(cls, shapes: Sequence[Sequence[int]]) -> "Preparation":
        """Its curves are set by the solver, which learns them from all views together."""
        return cls(map(ChannelCurves, shapes))

    def __iter__(self) -> Iterator[Any]:
        return super().__iter__()

    @property
    def curves(self) -> list[ChannelCurves]:
        return [step for step in self if isinstance(step, ChannelCurves)]

    def fit(self, rows: Rows) -> None:
        """Learn all views' scales in one pass, and their factors from a sample."""
        scalers = {index: step for index, step in enumerate(self) if isinstance(step, Standardizer)}
        if not scalers:
            return
        sample = next(iter(rows.sample(256))).views
        for index, scaler in scalers.items():
            scaler.centre_roughly(sample[index])
        totals: dict[int, Any] = dict.fromkeys(scalers, 0)
        for block in Rows(at_one_lag(rows.data), rows.index) if rows.data.lags else rows:
            for index, scaler in scalers.items():
                totals[index] += scaler.sums(block.views[index])
        for index, scaler in scalers.items():
            scaler.fit(*totals[index])
        sample = rows.few().take().views
        for index, scaler in scalers.items():
            if scaler.is_fixed:
                factors = fit_cell_factors(sample[index], scaler.cells)
                scaler.set(quantiles=filled(0, 0), **vars(factors))

    def hide_shared_gaps(self, rows: Rows) -> None:
        """If the views tend to miss cells in the same rows, fill those by draws from now on.

        A mean is too typical a value: a model that mixes channels can tell the rows that have
        many, and would take their pattern for a component.
        """
        steps: dict[int, Any] = {
            index: step
            for index, step in enumerate(self)
            if isinstance(step, _WithFactors) and getattr(step, "is_fixed", True)
        }
        views = rows.few().take().views
        if not share_gaps([views[index] for index in steps]):
            return
        levels = (torch.arange(_N_QUANTILES, dtype=torch.float64) + 0.5) / _N_QUANTILES
        for index, step in steps.items():
            values = Marginals(step.linearize(views[index]).flatten(1).T)
            quantiles = values.standardise(values.values).nanquantile(levels, dim=1)
            step.set(quantiles=quantiles.T.nan_to_num(0))
