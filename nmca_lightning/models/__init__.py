"""LightningModules. Each starts ``(view_shapes, n_components, ...)``."""

from nmca_lightning.models.base import MultiviewModel
from nmca_lightning.models.classical import CCA, KCCA, PCA, SplineNMCA
from nmca_lightning.models.closed_form import ClosedFormModel
from nmca_lightning.models.deep_cca import DCCA, DCCAE, DGCCA
from nmca_lightning.models.encoding import Encoded
from nmca_lightning.models.gradient import GradientModel
from nmca_lightning.models.nmca import NMCA
from nmca_lightning.models.self_supervised import DCCAEY, InfoNCE, VICReg

__all__ = [
    "CCA",
    "DCCA",
    "DCCAE",
    "DCCAEY",
    "DGCCA",
    "KCCA",
    "NMCA",
    "PCA",
    "ClosedFormModel",
    "Encoded",
    "GradientModel",
    "InfoNCE",
    "MultiviewModel",
    "SplineNMCA",
    "VICReg",
]
