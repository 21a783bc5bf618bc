"""Trainer settings under which a result cannot be right."""

from lightning import Trainer
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

from nmca_lightning.errors import InputError
from nmca_lightning.models.checkpoints import VettedCheckpointIO

_PRECISIONS = ("32-true", "64-true", "bf16-mixed", "16-mixed")


def check_trainer(trainer: Trainer) -> None:
    """Refuse such settings, and have the Trainer read checkpoints through our vetting."""
    strategy = trainer.strategy
    if strategy.root_device.type not in ("cpu", "cuda"):
        raise InputError(
            f"Scaling and moments need float64, which {strategy.root_device.type} devices lack. "
            "Use accelerator='cpu' or 'cuda'"
        )
    if not isinstance(strategy, SingleDeviceStrategy | DDPStrategy) or hasattr(
        strategy, "zero_stage_3"
    ):
        raise InputError(
            f"{type(strategy).__name__} splits the weights among processes, but each process must "
            "encode its rows on its own to solve for U and the alignment. Use strategy='ddp'"
        )
    if getattr(strategy, "_start_method", "popen") != "popen":
        raise InputError(
            "Spawned and forked processes hand back only weights, without the choice of networks "
            "or the record of the fit. Use strategy='ddp' from a script or the command line"
        )
    if trainer.precision not in _PRECISIONS:
        raise InputError(
            f"precision={trainer.precision!r} rounds the data before it is scaled, and tesla round "
            f"to zero. Use one of {', '.join(_PRECISIONS)}"
        )
    if type(strategy.checkpoint_io) is TorchCheckpointIO:
        strategy.checkpoint_io = VettedCheckpointIO()
