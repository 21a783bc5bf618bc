"""torchmetrics for shared components."""

from nmca_lightning.metrics.amari import AmariIndex
from nmca_lightning.metrics.clustering import ClusteringAccuracy
from nmca_lightning.metrics.correlation import (
    CanonicalCorrelation,
    ComponentCorrelation,
    SubspaceDistance,
)
from nmca_lightning.metrics.rows import CrossViewRecall, LinearProbe

__all__ = [
    "AmariIndex",
    "CanonicalCorrelation",
    "ClusteringAccuracy",
    "ComponentCorrelation",
    "CrossViewRecall",
    "LinearProbe",
    "SubspaceDistance",
]
