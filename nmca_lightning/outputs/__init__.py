"""Results on disk."""

from nmca_lightning.outputs.tables import TableWriter

__all__ = ["TableWriter"]
