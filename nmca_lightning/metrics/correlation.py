"""Metrics of a covariance that is summed over all batches and processes."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from nmca_lightning._numerics.linalg import canonical_correlations, mean_pairwise
from nmca_lightning._numerics.moments import spans


def _merge(parts: Tensor) -> Tensor:
    """Merge (parts, D + 1, D + 1) summaries, each [[count, mean], [mean, scatter]]."""
    counts, means = parts[:, 0, 0], parts[:, 0, 1:]
    mean = counts @ means / counts.sum().clamp_min(1)
    between = (means - mean).T * counts @ (means - mean)
    return _summary(counts.sum(), mean, parts[:, 1:, 1:].sum(dim=0) + between)


def _summary(count: Tensor, mean: Tensor, scatter: Tensor) -> Tensor:
    return torch.cat([torch.cat([count[None], mean])[None], torch.cat([mean[:, None], scatter], 1)])


class _PairMetric(Metric):
    """Keeps, for each pair of inputs, the moments of the rows where both are known."""

    is_differentiable = False
    full_state_update = False
    summaries: list[Tensor]

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("summaries", default=[], dist_reduce_fx="cat")
        self.widths: list[int] = []

    def _add(self, parts: Sequence[Tensor]) -> None:
        self.widths = [part.shape[1] for part in parts]
        summaries = []
        for pair in combinations(parts, 2):
            block = torch.cat([part.detach().double() for part in pair], dim=1)
            known = ~block.isnan().any(dim=1, keepdim=True)
            mean = torch.where(known, block, 0).sum(dim=0) / known.sum().clamp_min(1)
            centred = torch.where(known, block - mean, 0)
            summaries.append(_summary(known.sum().double(), mean, centred.T @ centred))
        # One entry a process: a list, since the widths are not known before the first batch.
        if self.summaries:
            earlier = self._pairs()
            summaries = [_merge(torch.stack(both)) for both in zip(earlier, summaries, strict=True)]
        self.summaries = [torch.cat([summary.flatten() for summary in summaries])[None]]

    def _pairs(self) -> list[Tensor]:
        """Each pair's merged summary."""
        flat = torch.cat(self.summaries) if isinstance(self.summaries, list) else self.summaries
        sides = [first + second + 1 for first, second in combinations(self.widths, 2)]
        where = spans([side**2 for side in sides])
        return [_merge(flat[:, s].reshape(-1, n, n)) for s, n in zip(where, sides, strict=True)]


class CanonicalCorrelation(_PairMetric):
    """The mean canonical correlation between (rows, K) views, averaged over pairs of views.

    It is blind to any invertible mixing of a view's columns. Update it with the views as
    arguments, or with one list of them.
    """

    higher_is_better = True

    def update(self, *views: Any) -> None:
        self._add(views[0] if len(views) == 1 else views)

    def compute(self) -> Tensor:
        pairs = zip(self._pairs(), combinations(self.widths, 2), strict=True)
        return torch.stack(
            [canonical_correlations(s[1:, 1:], w).mean() for s, (w, _) in pairs]
        ).mean()


class ComponentCorrelation(CanonicalCorrelation):
    """(K,) the correlation of each component with its namesake in the other views.

    Nothing is refitted to the rows it scores, so it is fair on few held-out rows.
    """

    def compute(self) -> Tensor:
        width, pairs = self.widths[0], self._pairs()
        scatters = torch.stack([summary[1:, 1:].reshape(2, width, 2, width) for summary in pairs])
        counts = torch.stack([summary[0, 0] for summary in pairs])
        correlations = mean_pairwise(scatters.diagonal(0, 2, 4).permute(0, 3, 1, 2))
        return counts @ correlations / counts.sum().clamp_min(1)


class SubspaceDistance(_PairMetric):
    """The paper's dist: the sine of the widest angle from the estimate to the true subspace.

    0 is exact. It is 1 if the estimate has collapsed or has more components than the truth.

    Args:
        center: Remove each column's mean first. The paper's formula does not, as its components
            have zero mean on the rows that it scores.
    """

    higher_is_better = False

    def __init__(self, center: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.center = center

    def update(self, preds: Tensor, target: Tensor) -> None:
        self._add([preds, target])

    def compute(self) -> Tensor:
        (summary,) = self._pairs()
        products = summary[1:, 1:]
        if not self.center:
            products = products + summary[0, 0] * summary[0, 1:].outer(summary[0, 1:])
        least = canonical_correlations(products, self.widths[0])[-1]
        return (1 - least**2 * (self.widths[0] <= self.widths[1])).sqrt()
