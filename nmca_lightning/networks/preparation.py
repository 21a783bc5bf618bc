"""What every model does to its channels first."""

from collections.abc import Iterable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from nmca_lightning.data.rows import Rows
from nmca_lightning.networks.fitted import Fitted, filled
from nmca_lightning.numerics.moments import may_have_gaps
from nmca_lightning.numerics.splines import Basis, Curves, Linearizer


class Standardizer(Fitted):
    """Gives each channel, or each colour of an image, zero mean and unit variance in float64.

    Gaps and channels that were constant in training come out as 0.
    """

    def __init__(self, shape: Sequence[int]) -> None:
        kept = (shape[0], *[1] * (len(shape) - 1)) if len(shape) != 2 else (1, 1)
        super().__init__(mean=filled(0, *kept), gain=filled(1, *kept))

    def forward(self, view: Tensor) -> Tensor:
        return (view - self["mean"]).mul_(self["gain"]).nan_to_num_(0)

    def pooled(self, values: Tensor) -> Tensor:
        """The sum over everything that shares one mean."""
        return values.sum(dim=0).sum_to_size(self["mean"].shape)


def fit_standardizers(scalers: Iterable[Standardizer], rows: Rows) -> None:
    """Learn all views' scales in one pass."""
    scalers = list(scalers)
    # Sums are taken about a rough centre, as squares of a large offset would swamp the variance.
    rough = [view.double() for view in rows.sample(256).take().views]
    centres = [
        (s.pooled(view.nan_to_num()) / s.pooled(~view.isnan())).nan_to_num()
        for s, view in zip(scalers, rough, strict=True)
    ]
    sums = [centre.new_zeros(3, *centre.shape) for centre in centres]
    for block in rows:
        for scaler, view, centre, total in zip(scalers, block.views, centres, sums, strict=True):
            offset = view - centre
            if may_have_gaps(offset):
                total[0] -= scaler.pooled(offset.isnan())
                offset.nan_to_num_()
            total[0] += view.numel() // centre.numel()
            total[1] += scaler.pooled(offset)
            total[2] += scaler.pooled(offset.square_())
    for scaler, centre, total in zip(scalers, centres, sums, strict=True):
        count, first, second = total
        mean, variance = (
            centre + (first / count).nan_to_num(),
            second / count - (first / count) ** 2,
        )
        varies = variance.sqrt() > 1e-13 * mean.abs()
        scaler.set(mean=mean, gain=torch.where(varies, variance.rsqrt(), 0))


class ChannelCurves(Fitted):
    """One view's monotone splines, from its own units to unit variance. Gaps take the median."""

    def __init__(self, width: int) -> None:
        knots = torch.tensor([0.0, 1.0], dtype=torch.float64).repeat(width, 1)
        super().__init__(knots=knots, coefficients=Basis(knots).sites, fill=filled(0, width, 1))

    def set(self, **tensors: Tensor) -> None:
        super().set(**tensors)
        vars(self).pop("linearizer", None)

    def adopt(self, linearizer: Linearizer, channels: slice) -> None:
        curves = linearizer.curves
        self.set(
            knots=curves.basis.knots[channels],
            coefficients=curves.coefficients[channels],
            fill=linearizer.fill[channels],
        )

    @cached_property
    def linearizer(self) -> Linearizer:
        return Linearizer(Curves(Basis(self["knots"]), self["coefficients"]), self["fill"])

    def forward(self, view: Tensor) -> Tensor:
        return self.linearizer.curves(self.linearizer.values([view])).T
