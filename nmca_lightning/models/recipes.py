"""The training settings that a model takes unless the user gives others."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import inf
from statistics import fmean
from typing import Any

from nmca_lightning._predictor.predictor import Predictor
from nmca_lightning.encoders import MLP
from nmca_lightning.errors import InputError

# With more rows a channel than this, input noise only hides faint shared directions.
_SCARCE_ROWS_PER_CHANNEL = 12


@dataclass(frozen=True)
class Recipe:
    learning_rate: float = 1e-3
    weight_decay: float = 0.0
    input_noise: float = 0.0
    averaging_steps: int = 1
    reconstruction_weight: float = 1e-3
    code_noise: float = 0.0


def given_settings(hparams: Mapping[str, Any]) -> dict[str, Any]:
    given = {name: hparams[name] for name in vars(Recipe()) if hparams.get(name) is not None}
    for name, value in given.items():
        if not 0 <= value < inf:
            raise InputError(f"{name} must be at least 0 and finite, not {value}")
    return given | ({"code_noise": given["input_noise"]} if "input_noise" in given else {})


def choose_recipe(
    predictor: Predictor, widths: Sequence[int], n_rows: int, hparams: Mapping[str, Any]
) -> Recipe:
    """Networks that mix channels can memorise the pairing of a few thousand rows, which noise,
    decay and averaging stop. Those would harm pretrained weights, which get plain Adam."""
    recipe, towers = Recipe(), predictor.networks
    if all(getattr(tower, "is_untrained", False) for tower in towers):
        recipe = Recipe(
            learning_rate=3e-3,
            weight_decay=0.15,
            input_noise=0.5 * min(1.0, _SCARCE_ROWS_PER_CHANNEL * sum(widths) / max(1, n_rows)),
            averaging_steps=200,
            code_noise=0.5,
        )
    if all(isinstance(getattr(tower, "encoder", None), MLP) for tower in towers):
        # The reconstruction error sums over channels, so its weight falls as views widen.
        weight = min(0.1, 0.5 * predictor.n_components / fmean(widths))
        recipe = replace(recipe, reconstruction_weight=weight)
    return replace(recipe, **given_settings(hparams))
