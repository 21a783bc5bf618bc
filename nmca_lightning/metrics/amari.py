"""How well an unmixing separates groups of known sources."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from nmca_lightning.isa.amari import Blocks, amari_index


class AmariIndex(Metric):
    """The mean ``amari_index`` over updates: 0 is exact, and 1 is evenly mixed.

    Update it with a (D, features) unmixing and the true (features, D) mixing, or their product.

    Args:
        sizes: The sources' groups: their sizes in order, or lists of the mixing's column numbers.
        groups: The unmixing's groups of rows, such as ``ISA.groups_``. By default, as ``sizes``.
    """

    is_differentiable = False
    higher_is_better = False
    full_state_update = False
    total: Tensor
    count: Tensor

    def __init__(self, sizes: Blocks, groups: Blocks | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.sizes, self.groups = sizes, groups
        self.add_state("total", default=torch.tensor(0.0), dist_reduce_fx="sum")
        self.add_state("count", default=torch.tensor(0), dist_reduce_fx="sum")

    def update(self, unmixing: Tensor, mixing: Tensor | None = None) -> None:
        product = torch.as_tensor(unmixing).detach().cpu().double()
        if mixing is not None:
            product = product @ torch.as_tensor(mixing).detach().cpu().double()
        self.total += amari_index(product.numpy(), self.sizes, self.groups)
        self.count += 1

    def compute(self) -> Tensor:
        return self.total / self.count
