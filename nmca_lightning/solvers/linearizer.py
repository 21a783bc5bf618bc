"""One view's way from its own units to linearized channels."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from nmca_lightning._data.memory import remembered
from nmca_lightning._numerics.moments import blank_missing, by_blocks, may_have_gaps
from nmca_lightning._numerics.splines import Curves
from nmca_lightning.solvers.factors import Factors
from nmca_lightning.solvers.knots import Marginals
from nmca_lightning.solvers.sensors import Sensors

# The pieces of rank and smooth curves. More follow the training rows better, and new rows worse.
FEW_PIECES = 4
NO_RATES = torch.zeros(0, dtype=torch.float64)


def compress(view: Tensor, rates: Tensor) -> Tensor:
    """(channels, rows) asinh(rate x) of a (rows, channels) view, which is like a logarithm and
    keeps zeros. A channel whose rate is 0 stays as it is, and so do all with ``NO_RATES``."""
    values = view.T.double()
    if not rates.numel():
        return values
    scaled = values * rates
    # NumPy's is vectorised, and fifteen times as fast.
    is_plain = scaled.is_cpu and not (scaled.requires_grad or torch.compiler.is_exporting())
    if not is_plain:
        return torch.where(rates > 0, scaled.asinh(), values)
    np.arcsinh(scaled.numpy(), out=scaled.numpy())
    return scaled if rates.all() else scaled.addcmul_(values, (rates == 0).double())


@dataclass(frozen=True)
class Linearizer:
    """Each channel passes ``compress`` and its curve, and comes out standardised.

    Attributes:
        rates: (channels, 1), or empty.
        factors: What the linearized channels say of each other, which fills missing cells.
        sensors: A forward model, if there is one. It then estimates every cell from the whole row.
    """

    rates: Tensor
    curves: Curves
    factors: Factors
    sensors: Sensors | None = None

    @property
    def is_fine(self) -> bool:
        """Whether the curves were fitted finely enough for the views to agree almost exactly."""
        return self.sensors is None and self.curves.basis.knots.shape[1] > FEW_PIECES + 1

    def heights(self, view: Tensor) -> Tensor:
        """(channels, rows) each cell through its own curve; NaN where it is missing."""
        return by_blocks(lambda rows: self.curves(compress(rows, self.rates)).T, view).T

    def scores(self, view: Tensor) -> Tensor:
        """(rows, rank) the likeliest factors of each row."""
        if (sensors := self.sensors) is None:
            return self.factors.given(self.heights(view)).means.T

        def infer(rows: Tensor) -> Tensor:
            return sensors.infer(rows.T.double().contiguous(), self.heights(rows)).T

        return by_blocks(partial(remembered, infer, sensors.noise), view)

    def __call__(self, view: Tensor) -> Tensor:
        """(rows, channels) the best estimate of the linearized channels, with no cell missing."""
        if self.sensors is None:
            return self.factors.fill(self.heights(view)).T
        return self.scores(view) @ self.factors.loadings.T

    def errors(self, view: Tensor, weights: Tensor) -> Tensor:
        """(rows or 1, K, K) the covariance of that estimate's error, behind (channels, K) B."""
        if (sensors := self.sensors) is None:
            values = self.heights(view) if may_have_gaps(view) else view.T
            return self.factors.fill_errors(values, weights)
        carried = self.factors.loadings.T @ weights

        def of_rows(rows: Tensor) -> Tensor:
            covariances = sensors.covariances(rows.T.double().contiguous(), self.scores(rows).T)
            return carried.T @ covariances @ carried

        return by_blocks(of_rows, view)


def linearize(linearizers: Sequence[Linearizer], views: Sequence[Tensor]) -> list[Tensor]:
    """Each (rows, channels) view through its linearizer; NaN in the rows that lack it."""
    return [blank_missing(own(view), view) for own, view in zip(linearizers, views, strict=True)]


def from_sensors(view: Tensor, guesses: Tensor, sensors: Sensors) -> Linearizer:
    """The linearizer of a forward model that was fitted to this view from these ``guesses``."""
    values = Marginals(view.T.double())
    mixtures = sensors.factors.loadings @ sensors.infer(values.values, guesses)
    # The inverse of g would blow noise up where g is flat; matching quantiles does not.
    target = Marginals(torch.where(values.values.isnan(), torch.nan, mixtures))
    curves = values.matching(sensors.response.basis.size, target)
    return Linearizer(NO_RATES, curves.only(values.varies), sensors.factors, sensors)
