"""Work that is shared among the processes of one training run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from nmca_lightning.errors import InputError

T = TypeVar("T")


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
        return _Sum.apply(gradient)


@dataclass(frozen=True)
class Processes:
    """This process's place among those that share a run.

    It is passed explicitly, because torch's process group outlives the run that made it. With one
    process, every method leaves its input as it is.
    """

    rank: int = 0
    size: int = 1

    @classmethod
    def of(cls, trainer: Any) -> Self:
        return cls() if trainer is None else cls(trainer.global_rank, trainer.world_size)

    def span(self, count: int) -> slice:
        """This process's share of ``count`` things. Shares are never padded, and may be empty."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def sum(self, share: Tensor) -> Tensor:
        return share if self.size == 1 else _Sum.apply(share)

    def gather_rows(self, share: Tensor) -> Tensor:
        """Every process's rows, one process after another. Gradients flow back to their owners."""
        if self.size == 1:
            return share
        counts = self.sum(len(share) * (torch.arange(self.size) == self.rank).long()).tolist()
        parts = [share.new_zeros(count, *share.shape[1:]) for count in counts]
        parts[self.rank] = share
        return self.sum(torch.cat(parts))

    def gather(self, own: T) -> list[T]:
        """Every process's object."""
        found = [own] * self.size
        if self.size > 1:
            dist.all_gather_object(found, own)
        return found

    def decide(self, choose: Callable[[], T]) -> T:
        """What the first process makes of ``choose``. Unlike processors round differently, so a
        choice that each made for itself could differ."""
        if self.size == 1:
            return choose()
        try:
            result: Any = choose() if self.rank == 0 else None
        except InputError as error:
            result = error
        first: Any = self.gather(result)[0]
        if isinstance(first, InputError):
            raise first
        return first


ALONE = Processes()
