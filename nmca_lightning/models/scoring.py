"""The figures that validation and testing report."""

from collections.abc import Sequence

from torch import Tensor

from nmca_lightning.data.distributed import gather_rows
from nmca_lightning.data.rows import Batch
from nmca_lightning.metrics import ClusteringAccuracy, ComponentCorrelation, SubspaceDistance


class Scores:
    """Correlation; dist where the truth is known; clustering accuracy where labels are.

    Every process scores whole batches, so each row counts once and nothing is left to reduce.
    """

    def __init__(self, names: Sequence[str], cluster: bool) -> None:
        self.correlation = ComponentCorrelation(sync_on_compute=False)
        self.distance = SubspaceDistance(sync_on_compute=False)
        self.accuracies = {
            name: ClusteringAccuracy(sync_on_compute=False) for name in names if cluster
        }

    def update(self, components: Tensor, shared: Tensor | None, batch: Batch) -> None:
        """Add this process's (rows, views, K) components and (rows, K) shared estimate."""
        views = list(gather_rows(components).cpu().unbind(1))
        self.correlation.update(views)
        if shared is not None and batch.sources is not None:
            self.distance.update(gather_rows(shared).cpu(), gather_rows(batch.sources).cpu())
        if batch.labels is not None:
            labels = gather_rows(batch.labels).cpu()
            for metric, view in zip(self.accuracies.values(), views, strict=False):
                metric.update(view, labels)

    def compute(self) -> dict[str, Tensor]:
        scores = {"correlation": self.correlation.compute().mean()}
        metrics = {f"clustering_{name}": metric for name, metric in self.accuracies.items()}
        for name, metric in {"dist": self.distance, **metrics}.items():
            if metric.update_called:
                scores[name] = metric.compute()
        return scores
