"""One view's way from its own units to linearized channels."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import call

import torch
from torch import Tensor

from nmca_lightning._numerics.moments import blank_missing, by_blocks, may_have_gaps
from nmca_lightning._numerics.splines import Curves
from nmca_lightning._numerics.threads import in_parallel
from nmca_lightning.solvers.factors import Factors, fit_cell_factors
from nmca_lightning.solvers.sensors import Sensors

# With this many pieces, curves can make views agree almost exactly.
FINE_PIECES = 10
NO_RATES = torch.zeros(0, dtype=torch.float64)


def by_channel(view: Tensor) -> Tensor:
    """(rows × times, channels) from (rows, channels) or (rows, channels, times)."""
    return view if view.ndim == 2 else view.mT.flatten(0, 1)


def compress(view: Tensor, rates: Tensor) -> Tensor:
    """(channels, rows) asinh(rate x) of a (rows, channels) view, which is like a logarithm and
    keeps zeros. A channel whose rate is 0 stays as it is, and so do all with ``NO_RATES``."""
    values = view.T.double()
    if not rates.numel():
        return values
    scaled = values * rates
    # torch's own asinh is ten times as slow, and ONNX lacks it in double precision.
    heights = (scaled.abs() + (scaled * scaled + 1).sqrt()).log() * scaled.sign()
    return torch.addcmul(heights, values, (rates == 0).double())


@dataclass(frozen=True)
class Linearizer:
    """Each channel passes ``compress`` and its curve, and comes out centred. A view is (rows,
    channels), or (rows, channels, times) with one curve at all times; its cells are flattened.

    Attributes:
        rates: (channels, 1), or empty.
        factors: What the linearized cells say of each other, which fills missing ones.
        sensors: A forward model, if there is one. It then estimates every cell from the whole row.
    """

    rates: Tensor
    curves: Curves
    factors: Factors
    sensors: Sensors | None = None

    @classmethod
    def of(cls, view: Tensor, rates: Tensor, curves: Curves) -> "Linearizer":
        """With factors that are fitted to this view."""
        heights = cls(rates, curves, Factors.independent(1)).heights
        # A steep tail makes a gross error far larger still.
        return cls(rates, curves, fit_cell_factors(view, lambda rows: heights(rows).clamp(-8, 8)))

    @property
    def is_fine(self) -> bool:
        """Whether each cell has a curve that was fitted for the views to agree almost exactly."""
        n_curves, n_knots = self.curves.basis.knots.shape
        return (
            self.sensors is None and n_knots > FINE_PIECES and n_curves == len(self.factors.means)
        )

    def along(self, values: Tensor) -> Tensor:
        """(channels, rows) the curves at (rows, channels) values."""
        return by_blocks(lambda rows: self.curves(compress(rows, self.rates)).T, values).T

    def heights(self, view: Tensor) -> Tensor:
        """(cells, rows) each cell through its channel's curve; NaN where it is missing."""
        found = self.along(by_channel(view))
        return found if view.ndim == 2 else found.unflatten(1, (-1, view.shape[2])).mT.flatten(0, 1)

    def __call__(self, view: Tensor) -> Tensor:
        """(rows, cells) the best estimate of the linearized cells, with none missing."""
        if (sensors := self.sensors) is None:
            return self.factors.fill(self.heights(view)).T

        def infer(rows: Tensor) -> Tensor:
            return sensors.infer(rows.T, self.heights(rows)).T

        return by_blocks(infer, view)

    def errors(self, view: Tensor, estimate: Tensor, weights: Tensor) -> Tensor:
        """(rows or 1, K, K) the covariance of that ``estimate``'s error, behind (cells, K) B."""
        if (sensors := self.sensors) is None:
            values = self.heights(view) if may_have_gaps(view) else view.flatten(1).T
            return self.factors.fill_errors(values, weights)
        both = torch.cat([view.double(), estimate], dim=1)
        width = view.shape[1]
        return by_blocks(lambda x: sensors.errors(x.T[:width], x.T[width:], weights), both)


def linearize(linearizers: Sequence[Linearizer], views: Sequence[Tensor]) -> list[Tensor]:
    """Each view through its linearizer; NaN in the rows that lack it."""
    found = in_parallel(call, linearizers, views, size=views[0].numel())
    return list(map(blank_missing, found, views))
