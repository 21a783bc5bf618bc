"""What is hidden of Lightning's output."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from lightning.pytorch.utilities import rank_zero_only

from nmca_lightning.errors import DataWarning

_ABOUT_ITSELF = (
    r"`isinstance\(treespec, LeafSpec\)` is deprecated",
    # Lightning sets DDP up on a side stream of the GPU.
    "The AccumulateGrad node's stream does not match",
)
_STRAY_WARNINGS = (
    *_ABOUT_ITSELF,
    "GPU available but not used",
    r"Found \d+ module\(s\) in eval mode",
    ".*It is recommended to use `self.log.*sync_dist=True",
    "You're resuming from a checkpoint that ended before the epoch ended",
    "Checkpoint directory .* exists and is not empty",
    "Be aware that when using `ckpt_path`",
    "The dirpath has changed from",
    "Using `DistributedSampler` with the dataloaders",
    "The `srun` command is available",
    "Starting from v1.9.0, `tensorboardX`",
)


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Drop Lightning's notes, its warnings about things that this package handles, and the notices
    that further processes would repeat."""
    loggers = [logging.getLogger(f"lightning.{name}") for name in ("pytorch", "fabric")]
    levels = {logger: logger.level for logger in loggers}
    with warnings.catch_warnings():
        for message in _STRAY_WARNINGS:
            warnings.filterwarnings("ignore", message)
        if getattr(rank_zero_only, "rank", 0):
            warnings.simplefilter("ignore", DataWarning)
        try:
            for logger in loggers:
                logger.setLevel(logging.WARNING)
            yield
        finally:
            for logger, level in levels.items():
                logger.setLevel(level)
