"""The base of models that have a network for each view."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, cast

import torch
from torch import Tensor, nn

from nmca_lightning.data.distributed import gather_rows, own_rows
from nmca_lightning.data.rows import Rows
from nmca_lightning.encoders.registry import (
    build_encoder,
    describe,
    evaluating,
    named_encoder,
    per_view,
)
from nmca_lightning.errors import InputError
from nmca_lightning.models.base import MultiviewModel, ViewShapes
from nmca_lightning.models.checkpoints import plain
from nmca_lightning.networks.fitted import Affine
from nmca_lightning.networks.towers import Tower, full_precision
from nmca_lightning.solvers.linear import Directions

# Rows whose hidden layers stay in a processor's cache.
_IMAGE_BLOCK, _TABLE_BLOCK = 256, 1024
# The usual names come first, or the command line would look for each among all torch's modules.
Choice = Literal["auto", "channelwise", "mlp", "conv"] | nn.Module | str


class NetworkModel(MultiviewModel):
    """Builds, runs and saves one ``Tower`` a view.

    Args:
        encoder: A name or a module, for all views or in a list; ``"auto"`` lets the model choose.
        hidden: Layer widths of the encoders given by name.
        dropout: Dropout of the encoders given by name.
        random_start: Start from random weights, not from a solved model.
    """

    def __init__(
        self,
        view_shapes: ViewShapes,
        n_components: int | None = None,
        encoder: Choice | list[Choice] = "auto",
        hidden: list[int] | None = None,
        dropout: float | None = None,
        random_start: bool = False,
    ) -> None:
        super().__init__(view_shapes, n_components)
        if dropout is not None and not 0 <= dropout < 1:
            raise InputError(f"dropout must be at least 0 and below 1, not {dropout}")
        self.heads = nn.ModuleList(
            Affine(self.n_components, self.n_components) for _ in self.widths
        )
        self.choices = per_view(encoder, len(self.widths))
        self.build_towers(self.default_table_encoder())

    def default_table_encoder(self) -> str:
        return "mlp"

    def decoder_inputs(self, tower: Tower) -> int:
        """How many columns a tower's decoder reads; 0 for no decoder."""
        return 0

    def build_towers(self, table_encoder: str) -> None:
        options = {key: self.hparams[key] for key in ("hidden", "dropout") if self.hparams[key]}
        built = []
        for choice, shape, name in zip(
            self.choices, self.view_shapes, self.record.names, strict=True
        ):
            automatic = table_encoder if len(shape) == 1 else "conv"
            encoder, n_features = build_encoder(
                automatic if choice == "auto" else choice, shape, options, name
            )
            if n_features < self.n_components:
                raise InputError(
                    f"The encoder of {name} gives {n_features} features, too few for "
                    f"{self.n_components} components"
                )
            built.append((encoder, n_features, shape))
        can_start = all(Tower.can_start(encoder, shape) for encoder, _, shape in built)
        self.starts = can_start and not self.hparams["random_start"]
        self.towers: Any = nn.ModuleList(
            Tower(*parts, self.n_components, self.starts) for parts in built
        )
        for tower in cast(list[Tower], self.towers):
            if n_inputs := self.decoder_inputs(tower):
                tower.add_decoder(n_inputs)
        self.towers.to(self.dtype)

    @property
    def channelwise(self) -> bool:
        return all(tower.channelwise for tower in self.towers)

    @property
    def linearizes(self) -> bool:
        return self.channelwise or bool(self.curves)

    def straighten(self, index: int, scaled: Tensor) -> Tensor:
        if self.channelwise:
            return self.towers[index].encoder(scaled.to(self.dtype))
        return super().straighten(index, scaled)

    def features(self, index: int, scaled: Tensor) -> Tensor:
        blocks = scaled.to(self.dtype).split(_IMAGE_BLOCK if scaled.ndim > 2 else _TABLE_BLOCK)
        # The heads were solved at full precision, whatever that of the training steps.
        with full_precision(scaled):
            return torch.cat([self.towers[index](block) for block in blocks])

    @contextmanager
    def frozen(self) -> Iterator[None]:
        with torch.no_grad(), evaluating(self):
            yield

    def embed(self, rows: Rows, summed: bool = False) -> Tensor:
        """(views, rows, K) B f of all ``rows``, on every process's CPU; (1, rows, K) if ``summed``
        over the views, of which one that a row lacks counts as the mean of the others."""

        def embed_block(views: list[Tensor]) -> Tensor:
            each = torch.stack(self.view_features(views), dim=1)
            return each.nanmean(dim=1, keepdim=True) * len(views) if summed else each

        shape = 1 if summed else len(self.widths), self.n_components
        with self.frozen():
            return gather_rows(own_rows(rows).collect(embed_block, *shape)).transpose(0, 1)

    def start_towers(self, directions: Directions) -> None:
        for index, tower in enumerate(self.towers):
            tower.start_at(directions, index)

    def arguments(self) -> dict[str, Any]:
        return {**super().arguments(), "encoder": plain([describe(t.encoder) for t in self.towers])}

    @classmethod
    def restore_arguments(cls, saved: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
        if "encoder" in given:
            return {**saved, **given}
        if own := [spec["class"] for spec in saved["encoder"] if spec["name"] is None]:
            raise InputError(
                f"This model has an encoder of your own ({own[0]}), and a checkpoint never chooses "
                "what code runs. Pass it again: load(path, encoder=...), or on the command line "
                "--config with the fit's config.yaml, or both --model and --model.encoder"
            )
        encoders = [named_encoder(spec["name"], spec["options"]) for spec in saved["encoder"]]
        for encoder, spec in zip(encoders, saved["encoder"], strict=True):
            # Such an option could have a backbone fetch its weights, say.
            if extra := set(spec["options"]) - set(getattr(encoder, "options", {})):
                raise InputError(f"A checkpoint cannot set {min(extra)!r} of {spec['name']}")
        return {**saved, "encoder": encoders, **given}
