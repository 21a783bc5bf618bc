"""Scores that show what a correlation hides. Each keeps the rows that it is given."""

from collections.abc import Sequence
from itertools import permutations
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

# A partner is sought among this many rows, so that larger sets of rows have comparable recalls.
_GALLERY = 1000


class _RowMetric(Metric):
    is_differentiable = False
    higher_is_better = True
    full_state_update = False
    components: list[Tensor]

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("components", default=[], dist_reduce_fx="cat")


class CrossViewRecall(_RowMetric):
    """How often a row's partner is among its ``k`` nearest rows in another view, of at most 1,000.

    Update it with a list of each view's (rows, K) components. NaN marks a row that lacks a view.
    """

    def __init__(self, k: int = 10, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.k = k

    def update(self, views: Sequence[Tensor]) -> None:
        self.components.append(torch.stack(list(views), dim=1).detach().double())

    def compute(self) -> Tensor:
        rows, hits = dim_zero_cat(self.components), []
        for first, second in permutations(rows.unbind(1), 2):
            known = (first + second)[:, 0].isfinite().nonzero()[:, 0]
            chosen = known[torch.linspace(0, len(known) - 1, min(_GALLERY, len(known))).long()]
            distances = torch.cdist(first[chosen], second[chosen])
            # Ties count against it, or a collapsed model would have perfect recall.
            hits.append((distances <= distances.diagonal()[:, None]).sum(dim=1) <= self.k)
        return torch.cat(hits).double().mean()


class LinearProbe(_RowMetric):
    """The accuracy of linear discriminant analysis from a view's components to the classes. Each
    half of the rows is classified by the other half, and the views' accuracies are averaged.

    Update it with a list of each view's (rows, K) components, and (rows,) whole-number labels.
    """

    labels: list[Tensor]

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("labels", default=[], dist_reduce_fx="cat")

    def update(self, views: Sequence[Tensor], labels: Tensor) -> None:
        self.components.append(torch.stack(list(views), dim=1).detach().double())
        self.labels.append(labels)

    def compute(self) -> Tensor:
        labels, order = dim_zero_cat(self.labels).unique(return_inverse=True)[1].sort(stable=True)
        members = torch.nn.functional.one_hot(labels).double()
        is_odd, hits = torch.arange(len(labels), device=labels.device) % 2 == 1, []
        for view in dim_zero_cat(self.components)[order].unbind(1):
            for half in (is_odd, ~is_odd):
                train, test = (rows & view[:, 0].isfinite() for rows in (half, ~half))
                sizes = members[train].sum(dim=0)
                means = members[train].T @ view[train] / sizes.clamp_min(1)[:, None]
                within = view[train] - means[labels[train]]
                weights = means @ torch.linalg.pinv(within.T @ within / sizes.sum().clamp_min(1))
                scores = view[test] @ weights.T - (weights * means).sum(dim=1) / 2 + sizes.log()
                hits.append(scores.argmax(dim=1) == labels[test])
        return torch.cat(hits).double().mean()
