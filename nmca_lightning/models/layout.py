"""From the user's choice of encoders to a trained model's towers."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from torch import nn

from nmca_lightning._predictor.predictor import Predictor
from nmca_lightning._predictor.preparation import Unscaled
from nmca_lightning._predictor.towers import Tower
from nmca_lightning.encoders import MLP, Channelwise
from nmca_lightning.encoders.registry import Built, build_encoder, per_view, probe
from nmca_lightning.errors import InputError

# The usual names come first, or the command line would look for each among all torch's modules.
Choice = Literal["auto", "channelwise", "mlp", "conv"] | nn.Module | str


class Layout:
    """Which encoder each view gets.

    Attributes:
        warm: Whether the towers can begin as a solved model. That takes built-in encoders on
            standardised tables.
    """

    def __init__(
        self,
        encoder: Any,
        shapes: Sequence[Any],
        scalings: Sequence[Any],
        hparams: Mapping[str, Any],
    ) -> None:
        self.choices = per_view(encoder, len(shapes), "encoders")
        self.shapes, self.scalings = shapes, scalings
        self.options = {key: hparams[key] for key in ("hidden", "dropout") if hparams[key]}
        if not 0 <= self.options.get("dropout", 0) < 1:
            raise InputError(f"dropout must be at least 0 and below 1, not {hparams['dropout']}")
        if self.options and not any(isinstance(choice, str) for choice in self.choices):
            raise InputError(
                f"{' and '.join(self.options)} can only set encoders that are given by name. "
                "Pass such settings to your own encoder"
            )
        tie = hparams["tie_weights"]
        self.tied = list(range(len(shapes))) if tie is True else sorted(tie or [])
        if not set(self.tied) <= set(range(len(shapes))):
            raise InputError(f"tie_weights needs views that are numbered from 0; got {tie}")
        if len({repr(self.choices[n]) for n in self.tied}) > 1:
            raise InputError("Views whose weights are tied must be given the same encoder")
        has_room = hparams["n_components"] <= sorted(shape[0] or 0 for shape in shapes)[-2]
        self.warm = (
            has_room
            and not hparams["random_start"]
            and all(
                (choice in ("auto", "channelwise", "mlp") or type(choice) in (Channelwise, MLP))
                and len(shape) == 1
                and None not in shape
                and scaling in ("auto", "channel")
                for choice, shape, scaling in zip(self.choices, shapes, scalings, strict=True)
            )
        )

    @property
    def is_automatic(self) -> bool:
        return all(choice == "auto" for choice in self.choices)

    def _encoders(self, table_encoder: str, predictor: Predictor) -> list[Built]:
        built: list[Built] = []
        for index, (choice, shape) in enumerate(zip(self.choices, self.shapes, strict=True)):
            name = predictor.record.names[index]
            if index in self.tied[1:]:
                built.append(probe(built[self.tied[0]].encoder, shape, name))
                continue
            if choice == "auto" and None in shape:
                raise InputError(f"{name} varies in length, so it needs an encoder of your own")
            automatic = table_encoder if len(shape) == 1 else "conv"
            built.append(
                build_encoder(automatic if choice == "auto" else choice, shape, self.options, name)
            )
            if 0 < built[-1].n_features < predictor.n_components:
                raise InputError(
                    f"The encoder of {name} gives {built[-1].n_features} features, too few for "
                    f"{predictor.n_components} components"
                )
        return built

    def build(
        self, predictor: Predictor, table_encoder: str, decoder_inputs: Callable[[Tower], int]
    ) -> None:
        """Give ``predictor`` its towers. "auto" stands for ``table_encoder`` on tables."""
        built = self._encoders(table_encoder, predictor)
        towers = [Tower(own, predictor.n_components, self.warm) for own in built]
        for index, (tower, shape) in enumerate(zip(towers, self.shapes, strict=True)):
            if tower.takes_ids and self.scalings[index] not in ("auto", None):
                raise InputError(f"The encoder of view{index} reads ids; set its scaling to None")
            if tower.takes_ids:
                predictor.preparation[index] = Unscaled()
                predictor.shapes[index] = (None,) * len(shape)
            # A squared error means nothing for ids, and a decoder needs a fixed shape.
            elif None not in shape and (n_inputs := decoder_inputs(tower)):
                tower.add_decoder(n_inputs, shape)
        predictor.networks = nn.ModuleList(towers)
        predictor.record.encoder = table_encoder
