"""The CCA objectives as tensor functions. They see the whole batch, however it is shared out."""

from collections.abc import Sequence
from itertools import combinations

import torch
from torch import Tensor

from nmca_lightning._numerics.linalg import whiten_views
from nmca_lightning._numerics.moments import spans
from nmca_lightning._numerics.processes import ALONE, Processes

# As a share of a view's mean variance. It keeps a batch with fewer rows than K solvable.
BATCH_RIDGE = 1e-4


def _white_covariance(embeddings: Sequence[Tensor], ridge: float, processes: Processes) -> Tensor:
    """(Q K, Q K) from Q (rows, K) embeddings. A missing view's rows (NaN) take its mean."""
    joint = torch.cat(list(embeddings), dim=1).double()
    known = ~joint.isnan()
    total, count = processes.sum(torch.stack([joint.nan_to_num().sum(0), known.double().sum(0)]))
    centred = torch.where(known, joint - total / count.clamp_min(1), 0)
    covariance = processes.sum(centred.T @ centred) / count.max().clamp_min(1)
    variances = covariance.diagonal().view(len(embeddings), -1)
    floor = (ridge * variances.mean(dim=1, keepdim=True) + 1e-30).expand_as(variances)
    return whiten_views(covariance + floor.flatten().diag(), [e.shape[1] for e in embeddings])[0]


def cca_loss(
    embeddings: Sequence[Tensor], processes: Processes = ALONE, ridge: float = BATCH_RIDGE
) -> Tensor:
    """Minus the sum of canonical correlations (Andrew et al., 2013), averaged over pairs."""
    white = _white_covariance(embeddings, ridge, processes)
    pairs = combinations(spans([embedding.shape[1] for embedding in embeddings]), 2)
    return -torch.linalg.svdvals(torch.stack([white[a, b] for a, b in pairs])).sum(dim=1).mean()


def gcca_loss(
    embeddings: Sequence[Tensor], processes: Processes = ALONE, ridge: float = BATCH_RIDGE
) -> Tensor:
    """The summed squared error with which the views predict their best common K-dimensional
    target (Benton et al., 2017): Q K minus the K leading eigenvalues."""
    white = _white_covariance(embeddings, ridge, processes)
    return len(white) - torch.linalg.eigvalsh(white)[-embeddings[0].shape[1] :].sum()
