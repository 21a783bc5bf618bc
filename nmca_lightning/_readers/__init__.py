"""Files to paired views. Nothing here imports Lightning, and nothing is unpickled."""

from nmca_lightning._readers.dispatch import read_views

__all__ = ["read_views"]
