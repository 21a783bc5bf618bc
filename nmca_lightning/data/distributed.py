"""Sums across processes. With one process, each function leaves its input as it is."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nmca_lightning.data.rows import Rows


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def own_span(count: int) -> slice:
    """This process's share of ``count`` things. Shares are never padded, and may be empty."""
    return slice(count * rank() // world_size(), count * (rank() + 1) // world_size())


def own_rows(rows: Rows) -> Rows:
    return rows if world_size() == 1 else Rows(rows.data, rows.index[own_span(rows.count)])


class _Sum(torch.autograd.Function):
    """Every process's loss depends on every share, so gradients are summed too."""

    @staticmethod
    def forward(ctx: Any, share: Tensor) -> Tensor:
        # NCCL exchanges only what is on the GPU.
        device = "cuda" if dist.get_backend() == "nccl" else share.device
        total = share.to(device, copy=True, memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total.to(share.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return sum_across_ranks(gradient)


def sum_across_ranks(share: Tensor) -> Tensor:
    return share if world_size() == 1 else _Sum.apply(share)


def gather_rows(share: Tensor) -> Tensor:
    """Every process's rows, one process after another."""
    if world_size() == 1:
        return share
    counts = sum_across_ranks(len(share) * (torch.arange(world_size()) == rank()).long()).tolist()
    whole = share.new_zeros(sum(counts), *share.shape[1:])
    whole.split(counts)[rank()].copy_(share)
    return sum_across_ranks(whole)
