"""U, the target that NMCA fits every view to, for the rows of any batch."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from nmca_lightning._data.rows import Batch, Rows
from nmca_lightning._numerics.moments import blank_missing
from nmca_lightning._numerics.processes import Processes
from nmca_lightning._predictor.predictor import Predictor
from nmca_lightning.solvers.linear import Directions
from nmca_lightning.solvers.procrustes import procrustes_map, solve_procrustes

# U is solved over no fewer rows than this, if there are as many.
FEWEST_ROWS = 1000
Embed = Callable[[list[Tensor]], Tensor]


def embeddings_of(predictor: Predictor, views: list[Tensor]) -> Tensor:
    """(views, rows, K) B f, as a training step has it."""
    return torch.stack(
        [
            blank_missing(
                tower.features(predictor.inputs(index, views)).double(), view.to(predictor.device)
            )
            for index, (tower, view) in enumerate(zip(predictor.networks, views, strict=True))
        ]
    )


def snapshot(predictor: Predictor) -> Predictor:
    """A copy whose ``aligned`` gives each view's B f, with the weights as they are now."""
    copy = deepcopy(predictor).eval().requires_grad_(False)
    copy.set_heads(Directions.identity(len(copy.heads), copy.n_components))
    return copy


@torch.no_grad()
def _mean_embedding(embed: Embed, rows: Rows, processes: Processes) -> Tensor:
    """(rows, K) over the views that each row has. U does not depend on its scale."""
    own = rows.share(processes).collect(lambda views: embed(views).nanmean(dim=0))
    return processes.gather_rows(own)


@dataclass
class TableTarget:
    """U for the training rows that the next steps will see.

    Attributes:
        step: When it was solved.
        values: (rows, K).
        rows: (rows,) rising positions among the training rows; None for all of them.
    """

    step: int
    values: Tensor
    rows: Tensor | None

    @classmethod
    def solve(
        cls,
        embed: Embed,
        train: Rows,
        seen: np.ndarray | None,
        zero_mean: bool,
        processes: Processes,
        step: int,
    ) -> "TableTarget":
        rows = train if seen is None else train.at(train.index[seen])
        values = solve_procrustes(_mean_embedding(embed, rows, processes), zero_mean)
        return cls(step, values, None if seen is None else torch.from_numpy(seen))

    def to(self, like: Tensor) -> "TableTarget":
        rows = None if self.rows is None else self.rows.to(like.device)
        return TableTarget(self.step, self.values.to(like), rows)

    def __call__(self, batch: Batch) -> Tensor:
        places = batch.rows if self.rows is None else torch.searchsorted(self.rows, batch.rows)
        return self.values.index_select(0, places)


class NetworkTarget:
    """U for rows that are not known in advance, such as a DataLoader's.

    Equation 19 whitens the sum of the embeddings. So a row's U follows from the networks as they
    were at the update, and from the centre and whitener that a ``sample`` then had.
    """

    def __init__(
        self, source: Predictor, sample: Rows, zero_mean: bool, processes: Processes, step: int
    ) -> None:
        self.step, self.source = step, source
        summed = _mean_embedding(source.aligned, sample, processes)
        self.centre, self.whitener = (
            x.to(source.device) for x in procrustes_map(summed, zero_mean)
        )

    @torch.no_grad()
    def __call__(self, batch: Batch) -> Tensor:
        summed = self.source.aligned(batch.views).nanmean(dim=0)
        return ((summed - self.centre) @ self.whitener).nan_to_num()
