"""Models by name, and from checkpoints."""

from pathlib import Path
from typing import Any

from nmca_lightning.errors import InputError
from nmca_lightning.models.base import MultiviewModel
from nmca_lightning.models.checkpoints import KEY, read_checkpoint
from nmca_lightning.models.classical import CCA, KCCA, PCA
from nmca_lightning.models.deep_cca import DCCA, DCCAE, DGCCA
from nmca_lightning.models.nmca import NMCA
from nmca_lightning.models.spline_nmca import SplineNMCA

MODELS: dict[str, type[MultiviewModel]] = {
    "spline": SplineNMCA,
    "nmca": NMCA,
    "dcca": DCCA,
    "dccae": DCCAE,
    "dgcca": DGCCA,
    "cca": CCA,
    "kcca": KCCA,
    "pca": PCA,
}


def model_class(name: str) -> type[MultiviewModel]:
    if name not in MODELS:
        raise InputError(f"model must be one of {', '.join(MODELS)}, not {name!r}")
    return MODELS[name]


def saved_class(checkpoint: dict[str, Any]) -> type[MultiviewModel]:
    """The class of a checkpoint's model, which must be one of ours."""
    name = checkpoint[KEY]["model"]
    for kind in MODELS.values():
        if kind.__name__ == name:
            return kind
    raise InputError(
        f"The checkpoint holds a model of your own ({name!r}), and a checkpoint never chooses what "
        "code runs. Name the class yourself: YourModel.load_from_checkpoint(path), or --model"
    )


def load(path: str | Path, **arguments: Any) -> MultiviewModel:
    """The model in a checkpoint, on the CPU and in eval mode. Nothing that the file names is run.

    Args:
        arguments: Replace the saved ones. An encoder of your own must be passed again.
    """
    checkpoint = read_checkpoint(path)
    return saved_class(checkpoint).from_checkpoint(checkpoint, **arguments)
