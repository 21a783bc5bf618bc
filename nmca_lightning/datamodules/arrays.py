"""Views that are already in memory."""

from collections.abc import Sequence
from typing import Any

from nmca_lightning._data.lags import Lags
from nmca_lightning._data.viewset import ViewSet
from nmca_lightning.datamodules.base import MultiviewDataModule
from nmca_lightning.views import pair_views


class ArrayViews(MultiviewDataModule):
    """Arrays, tensors or data frames with paired rows.

    Args:
        views: Two or more (rows, channels) tables or (rows, colours, height, width) images.
        labels: (rows,) classes, used only to score and colour results.
        groups: (rows,) trial or subject of each row; no group is split.
        covariates: A data frame or array of what the model is to remove, such as age and site.
        lags: Each view's time lags: None, a list of rows, or a span such as "0..24".
    """

    def __init__(
        self,
        views: Sequence[Any],
        labels: Any = None,
        groups: Any = None,
        batch_size: int = 128,
        val_fraction: float = 0.1,
        test_fraction: float = 0.1,
        seed: int = 0,
        covariates: Any = None,
        lags: Lags = None,
    ) -> None:
        super().__init__(batch_size, val_fraction, test_fraction, seed, lags)
        self._checked = pair_views(
            views, labels=labels, groups=groups, min_views=1, covariates=covariates
        )

    def load(self) -> ViewSet:
        return self._checked
