"""A model's components on any rows, followed by the next best directions of its features."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from nmca_lightning.data.rows import Rows
from nmca_lightning.errors import CollapseError
from nmca_lightning.models.base import MultiviewModel
from nmca_lightning.models.classical import CCA
from nmca_lightning.models.spline_nmca import SplineNMCA
from nmca_lightning.networks.predictor import CALIBRATION_ROWS
from nmca_lightning.numerics.linalg import RANK_CUTOFF
from nmca_lightning.solvers.linear import Directions, fit_linear


def can_extend(kind: type[MultiviewModel]) -> bool:
    """Whether a model with one more component would take it from the same features."""
    return issubclass(kind, CCA | SplineNMCA)


class _Leftover:
    """Each view's features, less what the model's own components explain of them."""

    def __init__(self, model: MultiviewModel, rows: Rows) -> None:
        self.model = model.predictor
        views = rows.sample(CALIBRATION_ROWS).take().views
        self.patterns, self.is_empty = [], False
        for own, features in zip(
            self.model.aligned(views), self.model.features(views), strict=True
        ):
            own, features = [(x - x.nanmean(dim=0)).nan_to_num() for x in (own, features)]
            self.patterns.append(torch.linalg.pinv(own) @ features)
            # Where the components are all that a view has, only rounding error is left.
            left = features - own @ self.patterns[-1]
            self.is_empty |= bool(left.square().sum() <= RANK_CUTOFF * features.square().sum())

    def __call__(self, views: Sequence[Tensor]) -> list[Tensor]:
        parts = zip(self.model.features(views), self.model.heads, self.patterns, strict=True)
        return [features - head(features) @ pattern for features, head, pattern in parts]


@dataclass(frozen=True)
class Candidates:
    """Maps rows to a model's components before any unmixing, and to further directions."""

    model: MultiviewModel
    further: tuple[_Leftover, Directions] | None = None

    @classmethod
    @torch.no_grad()
    def extending(cls, model: MultiviewModel, rows: Rows, total: int) -> "Candidates":
        """``total`` in all, or as many as ``rows`` have room for, by ridge CCA of the leftover."""
        count = min(total, *model.widths) - model.n_components
        if count > 0 and can_extend(type(model)):
            leftover = _Leftover(model, rows)
            while count > 0 and not leftover.is_empty:
                try:
                    return cls(model, (leftover, fit_linear(leftover, rows, count).directions))
                except CollapseError:
                    count = min(count - 1, count * 3 // 4)
        return cls(model)

    @property
    def count(self) -> int:
        extra = 0 if self.further is None else len(self.further[1].offsets[0])
        return self.model.n_components + extra

    def _block(self, views: list[Tensor]) -> Tensor:
        own = self.model.predictor.aligned(views)
        if self.further is None:
            return own
        leftover, directions = self.further
        return torch.cat([own, directions(leftover(views))], dim=2)

    @torch.no_grad()
    def __call__(self, rows: Rows) -> np.ndarray:
        """(views, rows, candidates), NaN where a row lacks a view."""
        return rows.collect(self._block, dim=1).numpy()


def consensus(components: np.ndarray) -> np.ndarray:
    """(rows, n) the centred mean of (views, rows, n) components over the views that a row has."""
    mean = np.nansum(components, axis=0) / np.isfinite(components).sum(axis=0).clip(1)
    return mean - mean.mean(axis=0)


def pool(fits: Sequence[Candidates], folds: Sequence[tuple[Rows, Rows]]) -> np.ndarray:
    """(views, held-out rows, n) each fold's components on its own held-out rows, signed alike."""
    parts = [fit(held) for fit, (_, held) in zip(fits, folds, strict=True)]
    count = min(part.shape[2] for part in parts)
    if len(parts) == 1:
        return parts[0]
    first, *others = (consensus(fit(folds[0][0]))[:, :count] for fit in fits)
    signs = [np.where((first * other).sum(axis=0) < 0, -1, 1) for other in (first, *others)]
    return np.hstack([part[..., :count] * sign for part, sign in zip(parts, signs, strict=True)])
