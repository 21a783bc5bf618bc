"""Today's baselines. Each loss sees the whole batch, however many processes share it."""

from itertools import combinations
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from nmca_lightning._data.rows import Batch
from nmca_lightning._predictor.towers import full_precision
from nmca_lightning.models.base import ViewShapes
from nmca_lightning.models.deep_cca import DCCA
from nmca_lightning.models.encoding import Encoded


def _covariance(first: Tensor, second: Tensor) -> Tensor:
    return (first - first.mean(dim=0)).T @ (second - second.mean(dim=0)) / (len(first) - 1)


class PairwiseModel(DCCA):
    """A loss of two views' embeddings, averaged over the pairs of views."""

    def pair_losses(self, first: Tensor, second: Tensor) -> dict[str, Tensor]:
        """Named terms, from the (rows, K) embeddings of the rows that have both views."""
        raise NotImplementedError

    def losses(self, views: list[Encoded], batch: Batch) -> dict[str, Tensor]:
        whole = self.processes.gather_rows(torch.stack([v.known_embedding for v in views], dim=1))
        found = []
        for first, second in combinations(whole.unbind(1), 2):
            # Picking rows makes a GPU wait, so it is done only if a view may be missing.
            both = slice(None) if views[0].has is None else ~(first + second)[:, 0].isnan()
            if len(first := first[both]) > 1:
                with full_precision(first):
                    found.append(self.pair_losses(first, second[both]))
        if not found:
            return {"loss": 0 * whole.nan_to_num().sum()}
        return {name: torch.stack([terms[name] for terms in found]).mean() for name in found[0]}


class DCCAEY(PairwiseModel):
    """Deep CCA by the Eckart-Young loss (Chapman et al., 2024), which inverts no covariance. Its
    least value is K minus the sum of the squared canonical correlations."""

    def pair_losses(self, first: Tensor, second: Tensor) -> dict[str, Tensor]:
        within = (_covariance(first, first) + _covariance(second, second)) / 2
        gain = 2 * _covariance(first, second).trace() - within.square().sum()
        return {"eckart_young": self.n_components - gain}


class InfoNCE(PairwiseModel):
    """Each row must pick its own partner from the batch, by cosine (van den Oord et al., 2018).

    Args:
        temperature: Divides the cosines.
    """

    def __init__(
        self,
        view_shapes: ViewShapes,
        n_components: int | None = None,
        temperature: float = 0.2,
        **kwargs: Any,
    ) -> None:
        super().__init__(view_shapes, n_components, **kwargs)

    def pair_losses(self, first: Tensor, second: Tensor) -> dict[str, Tensor]:
        logits = normalize(first) @ normalize(second).T / self.hparams["temperature"]
        partners = torch.arange(len(logits), device=logits.device)
        both_ways = cross_entropy(logits, partners) + cross_entropy(logits.T, partners)
        return {"contrast": both_ways / 2}


class VICReg(PairwiseModel):
    """Invariance, variance and covariance (Bardes et al., 2022), weighed 25 : 25 : 1 as there.

    Args:
        covariance_weight: That of the last term, where the others have 1.
    """

    def __init__(
        self,
        view_shapes: ViewShapes,
        n_components: int | None = None,
        covariance_weight: float = 1 / 25,
        **kwargs: Any,
    ) -> None:
        super().__init__(view_shapes, n_components, **kwargs)

    def pair_losses(self, first: Tensor, second: Tensor) -> dict[str, Tensor]:
        within = torch.stack([_covariance(view, view) for view in (first, second)])
        deviations = (within.diagonal(dim1=1, dim2=2) + 1e-4).sqrt()
        redundancy = 2 * within.triu(1).square().sum() / self.n_components
        return {
            "invariance": (first - second).square().mean(),
            "variance": (1 - deviations).relu().mean(),
            "covariance": self.hparams["covariance_weight"] * redundancy,
        }
