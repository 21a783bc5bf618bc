"""DataModules: where views come from, and how their rows are split."""

from nmca_lightning.datamodules.arrays import ArrayViews
from nmca_lightning.datamodules.base import MultiviewDataModule
from nmca_lightning.datamodules.digits import Digits
from nmca_lightning.datamodules.faces import Faces
from nmca_lightning.datamodules.files import FileViews
from nmca_lightning.datamodules.meeg import MNEViews
from nmca_lightning.datamodules.mnist import NoisyMNIST
from nmca_lightning.datamodules.synthetic import Synthetic

__all__ = [
    "ArrayViews",
    "Digits",
    "Faces",
    "FileViews",
    "MNEViews",
    "MultiviewDataModule",
    "NoisyMNIST",
    "Synthetic",
]
