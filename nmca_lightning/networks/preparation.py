"""What every model does to its channels first."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor, nn

from nmca_lightning.data.rows import Rows
from nmca_lightning.errors import InputError
from nmca_lightning.networks.fitted import Fitted, filled
from nmca_lightning.numerics.moments import may_have_gaps
from nmca_lightning.numerics.splines import Basis, Curves, Linearizer

Scaling = Literal["channel", "global"] | None


class Unscaled(nn.Module):
    """Leaves a view in its own units, as tokens and pretrained networks need. Gaps become 0."""

    def forward(self, view: Tensor) -> Tensor:
        return view.double().nan_to_num(0)


class Standardizer(Fitted):
    """Gives each channel zero mean and unit variance in float64. Channels are a row's first axis,
    so an image's colours or a trial's sensors.

    Gaps and channels that were constant in training come out as 0.

    Args:
        pooled: One mean and one scale for the whole view.
    """

    def __init__(self, shape: Sequence[Any], pooled: bool = False) -> None:
        kept = (1 if pooled else shape[0], *[1] * (len(shape) - 1))
        super().__init__(mean=filled(0, *kept), gain=filled(1, *kept))

    def forward(self, view: Tensor) -> Tensor:
        return (view - self["mean"]).mul_(self["gain"]).nan_to_num_(0)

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


class Preparation(nn.ModuleList):
    """The step before every model: a module a view, from its own units to standardised channels.

    It is learned on training rows only, and saved with the model.
    """

    @classmethod
    def of_scalings(cls, shapes: Sequence[Any], scalings: Sequence[Scaling]) -> "Preparation":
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
    def of_curves(cls, widths: Sequence[int]) -> "Preparation":
        """Its curves are set by the solver, which learns them from all views together."""
        return cls(ChannelCurves(width) for width in widths)

    @property
    def curves(self) -> list[ChannelCurves]:
        return [step for step in self if isinstance(step, ChannelCurves)]

    def fit(self, rows: Rows) -> None:
        """Learn all views' scales in one pass."""
        scalers = {index: step for index, step in enumerate(self) if isinstance(step, Standardizer)}
        if not scalers:
            return
        sample = next(iter(rows.sample(256))).views
        for index, scaler in scalers.items():
            scaler.centre_roughly(sample[index])
        totals: dict[int, Any] = dict.fromkeys(scalers, 0)
        for block in rows:
            for index, scaler in scalers.items():
                totals[index] += scaler.sums(block.views[index])
        for index, scaler in scalers.items():
            scaler.fit(*totals[index])

    def forward(self, views: Sequence[Tensor]) -> list[Tensor]:
        """Each (rows, *shape) view in float64, without gaps."""
        return [step(view) for step, view in zip(self, views, strict=True)]
