"""How well components cluster into known classes."""

import warnings
from typing import Any

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

# Spectral clustering grows faster than its input, and this many rows settle an accuracy.
_MAX_ROWS = 5000


class ClusteringAccuracy(Metric):
    """The share of rows in their class's cluster, under the best matching of clusters to classes.

    Update it with (rows,) cluster numbers, or with (rows, K) components. Components are first
    split by spectral clustering into as many clusters as there are classes.
    """

    is_differentiable = False
    higher_is_better = True
    full_state_update = False
    preds: list[Tensor]
    target: list[Tensor]

    def __init__(self, n_neighbors: int = 10, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.n_neighbors = n_neighbors
        self.add_state("preds", default=[], dist_reduce_fx="cat")
        self.add_state("target", default=[], dist_reduce_fx="cat")

    def update(self, preds: Tensor, target: Tensor) -> None:
        known = ~preds.isnan().reshape(len(target), preds.shape[1:].numel()).any(dim=1)
        self.preds.append(preds.detach()[known].double())
        self.target.append(target[known])

    def compute(self) -> Tensor:
        from sklearn.metrics.cluster import contingency_matrix

        preds, target = (dim_zero_cat(state).cpu().numpy() for state in (self.preds, self.target))
        if preds.ndim == 2:
            kept = np.sort(np.random.default_rng(0).permutation(len(preds))[:_MAX_ROWS])
            preds, target = self._cluster(preds[kept], len(np.unique(target[kept]))), target[kept]
        table = contingency_matrix(target, preds)
        matched = table[linear_sum_assignment(table, maximize=True)].sum()
        return torch.tensor(matched / len(target), device=self.device)

    def _cluster(self, components: np.ndarray, n_clusters: int) -> np.ndarray:
        from sklearn.cluster import SpectralClustering

        if n_clusters >= len(components):
            return np.arange(len(components))
        neighbours = min(self.n_neighbors, len(components))
        clustering = SpectralClustering(
            n_clusters, affinity="nearest_neighbors", n_neighbors=neighbours, random_state=0
        )
        with warnings.catch_warnings():
            # Well-separated clusters are the aim, not a fault.
            warnings.filterwarnings("ignore", "Graph is not fully connected")
            warnings.filterwarnings("ignore", "The spectral clustering API has changed")
            return clustering.fit_predict(components)
