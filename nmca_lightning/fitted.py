"""Modules whose tensors are solved for, not trained."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn

from nmca_lightning.distributed import own_rows, sum_across_ranks
from nmca_lightning.linalg import principal_axes
from nmca_lightning.moments import may_have_gaps
from nmca_lightning.rows import Rows
from nmca_lightning.splines import Basis, Curves, Linearizer


class Fitted(nn.Module):
    """Named tensors that travel in the ``state_dict``.

    Unlike buffers they keep their precision whatever the model's, take their shapes from the
    state that is loaded, and are not broadcast at every step of a distributed run.
    """

    def __init__(self, **tensors: Tensor) -> None:
        super().__init__()
        self.tensors = tensors

    def __getitem__(self, name: str) -> Tensor:
        return self.tensors[name]

    def set(self, **tensors: Tensor) -> None:
        # A copy made in inference mode could not take part in a later backward pass.
        with torch.inference_mode(False):
            for name, tensor in tensors.items():
                self.tensors[name] = tensor.detach().to(self.tensors[name].device, copy=True)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.tensors = {name: t.to(fn(t.new_empty(0)).device) for name, t in self.tensors.items()}
        self.set()
        return self

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        destination.update({prefix + name: tensor for name, tensor in self.tensors.items()})

    def _load_from_state_dict(
        self,
        state: dict[str, Tensor],
        prefix: str,
        _: Any,
        strict: bool,
        missing: list[str],
        *rest: Any,
    ) -> None:
        missing.extend(prefix + name for name in self.tensors if prefix + name not in state)
        self.set(**{name: state[prefix + name] for name in self.tensors if prefix + name in state})


def _filled(value: float, *shape: int) -> Tensor:
    return torch.full(shape, value, dtype=torch.float64)


class Affine(Fitted):
    """``features @ weights - offsets`` in float64; until set, it keeps the first columns."""

    def __init__(self, n_in: int, n_out: int) -> None:
        super().__init__(weights=torch.eye(n_in, n_out).double(), offsets=_filled(0, n_out))

    def forward(self, features: Tensor) -> Tensor:
        return features.double() @ self["weights"] - self["offsets"]


class Standardizer(Fitted):
    """Gives each channel, or each colour of an image, zero mean and unit variance in float64.

    Gaps and channels that were constant in training come out as 0.
    """

    def __init__(self, shape: Sequence[int]) -> None:
        kept = (shape[0], *[1] * (len(shape) - 1)) if len(shape) != 2 else (1, 1)
        super().__init__(mean=_filled(0, *kept), gain=_filled(1, *kept))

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
    for block in own_rows(rows):
        for scaler, view, centre, total in zip(scalers, block.views, centres, sums, strict=True):
            offset = view - centre
            if may_have_gaps(offset):
                total[0] -= scaler.pooled(offset.isnan())
                offset.nan_to_num_()
            total[0] += view.numel() // centre.numel()
            total[1] += scaler.pooled(offset)
            total[2] += scaler.pooled(offset.square_())
    for scaler, centre, total in zip(scalers, centres, sums, strict=True):
        count, first, second = sum_across_ranks(total)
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
        super().__init__(knots=knots, coefficients=Basis(knots).sites, fill=_filled(0, width, 1))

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


class KernelFeatures(Fitted):
    """Nyström features of a Gaussian kernel, whose landmarks are standardised training rows."""

    def __init__(self, width: int) -> None:
        super().__init__(landmarks=_filled(0, 1, width), rate=_filled(1), whitener=_filled(1, 1, 1))

    def fit(self, sample: Tensor, bandwidth: float) -> None:
        """Take (rows, width) landmarks; ``bandwidth`` is in units of their median distance."""
        squares = torch.cdist(sample, sample).square()
        rate = 1 / (bandwidth**2 * squares[squares > 1e-9].median().nan_to_num(1))
        variances, axes = principal_axes((-rate * squares).exp())
        self.set(landmarks=sample, rate=rate, whitener=axes * variances.clamp_min(1e-5).rsqrt())

    def forward(self, view: Tensor, weights: Tensor | None = None) -> Tensor:
        """The features or, far sooner than by way of them, their product with ``weights``."""
        mixing = self["whitener"] if weights is None else self["whitener"] @ weights
        # Distances for this many rows stay in the cache.
        distances = (torch.cdist(part, self["landmarks"]) for part in view.split(512))
        return torch.cat([(d * d).mul_(-self["rate"]).exp_() @ mixing for d in distances])
