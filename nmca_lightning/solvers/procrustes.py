"""The U block of NMCA."""

import torch
from torch import Tensor

from nmca_lightning.errors import CollapseError

# Directions this much weaker than the embedding as a whole are float32 rounding.
_COLLAPSE = 1e-6


def procrustes_map(summed: Tensor, zero_mean: bool = True) -> tuple[Tensor, Tensor]:
    """The (K,) centre and (K, K) whitener that turn (rows, K) ``summed`` into equation 19's U."""
    summed = summed.double()
    if not (size := summed.norm()).isfinite():
        raise CollapseError("The embeddings are no longer finite. Lower the learning rate")
    centre = summed.mean(dim=0) * zero_mean
    _, strengths, right = torch.linalg.svd(summed - centre, full_matrices=False)
    rank = int((strengths > _COLLAPSE * size).sum())
    if rank < summed.shape[1]:
        raise CollapseError(
            f"The embedding has collapsed: it spans {rank} directions, too few for "
            f"{summed.shape[1]} components. Lower n_components or the learning rate, and check "
            "that the encoders' outputs vary"
        )
    return centre, len(summed) ** 0.5 * (right.T / strengths) @ right


def solve_procrustes(summed: Tensor, zero_mean: bool = True) -> Tensor:
    """Equation 19: the (rows, K) U nearest to ``summed`` with U'U / N = I and zero mean."""
    centre, whitener = procrustes_map(summed, zero_mean)
    return (summed - centre) @ whitener
