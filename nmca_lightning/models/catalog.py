"""Models by name, and from checkpoints."""

from pathlib import Path
from typing import Any

from nmca_lightning._storage.files import KEY, read_checkpoint
from nmca_lightning.encoders.registry import look_up, plugins
from nmca_lightning.errors import InputError
from nmca_lightning.models.base import MultiviewModel
from nmca_lightning.models.checkpoints import rebuild
from nmca_lightning.models.classical import CCA, KCCA, PCA, SplineNMCA
from nmca_lightning.models.deep_cca import DCCA, DCCAE, DGCCA
from nmca_lightning.models.nmca import NMCA
from nmca_lightning.models.self_supervised import DCCAEY, InfoNCE, VICReg

MODELS: dict[str, type[MultiviewModel]] = {
    "spline": SplineNMCA,
    "nmca": NMCA,
    "dcca": DCCA,
    "dccae": DCCAE,
    "dgcca": DGCCA,
    "dcca-ey": DCCAEY,
    "infonce": InfoNCE,
    "vicreg": VICReg,
    "cca": CCA,
    "kcca": KCCA,
    "pca": PCA,
}


def model_class(model: str | type[MultiviewModel]) -> type[MultiviewModel]:
    """The class itself, or the one that is built in or installed under this name."""
    kind = look_up(model, MODELS, "models") if isinstance(model, str) else model
    if not (isinstance(kind, type) and issubclass(kind, MultiviewModel)):
        raise InputError(f"model must be a name or a subclass of MultiviewModel, not {model!r}")
    return kind


def saved_class(checkpoint: dict[str, Any]) -> type[MultiviewModel]:
    """The class of a checkpoint's model, which must be built in or installed."""
    name = checkpoint[KEY]["model"]
    known = {point.attr: point.name for point in plugins("models")}
    known |= {kind.__name__: key for key, kind in MODELS.items()}
    if name in known:
        return model_class(known[name])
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
    return rebuild(saved_class(checkpoint), checkpoint, arguments)
