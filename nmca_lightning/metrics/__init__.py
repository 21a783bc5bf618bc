"""torchmetrics for shared components."""

from nmca_lightning.metrics.amari import AmariIndex
from nmca_lightning.metrics.clustering import ClusteringAccuracy
from nmca_lightning.metrics.correlation import (
    CanonicalCorrelation,
    ComponentCorrelation,
    SubspaceDistance,
)

__all__ = [
    "AmariIndex",
    "CanonicalCorrelation",
    "ClusteringAccuracy",
    "ComponentCorrelation",
    "SubspaceDistance",
]
