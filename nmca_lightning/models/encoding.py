"""A training batch's way through the towers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nmca_lightning._data.rows import Batch, Rows
from nmca_lightning._numerics.moments import present
from nmca_lightning._numerics.processes import Processes
from nmca_lightning._predictor.predictor import Predictor
from nmca_lightning._predictor.preparation import Unscaled
from nmca_lightning._predictor.record import check_shapes
from nmca_lightning._predictor.towers import InputNoise
from nmca_lightning.encoders.channelwise import apply_each
from nmca_lightning.models.recipes import Recipe


class Encoded(NamedTuple):
    """One view of a batch, as ``losses`` gets it.

    Attributes:
        scaled: ``(rows, *shape)`` the prepared view, without noise.
        features: (rows, features) the encoder's output, f.
        embedding: (rows, K) B f.
        code_noise: (rows, K) noise for a decoder's input, or 0.
        has: (rows, 1) False where a row lacks the view; None if no row can.
        row_weight: What one row counts for in a mean over the batch and the processes.
    """

    scaled: Tensor
    features: Tensor
    embedding: Tensor
    code_noise: Tensor | float
    has: Tensor | None
    row_weight: float

    @property
    def known_embedding(self) -> Tensor:
        """The embedding, with NaN in the rows that lack the view."""
        if self.has is None:
            return self.embedding
        return torch.where(self.has, self.embedding, torch.nan)


def _generator(device: torch.device) -> torch.Generator:
    is_cuda = device.type == "cuda"
    return torch.cuda.default_generators[device.index] if is_cuda else torch.default_generator


@contextmanager
def seeded(device: torch.device, *key: int) -> Iterator[None]:
    """Random numbers follow from ``key`` alone, and the user's own stream is left as it was."""
    generator = _generator(device)
    state = generator.get_state()
    generator.manual_seed(hash(key) % 2**63)
    try:
        yield
    finally:
        generator.set_state(state)


class BatchEncoder:
    """Prepares and encodes batches.

    Args:
        train: The training rows, which give the input noise its shape. None encodes without noise.
        may_lack_views: False spares each step the search for missing views.
    """

    def __init__(
        self,
        predictor: Predictor,
        processes: Processes,
        recipe: Recipe,
        train: Rows | None = None,
        may_lack_views: bool = True,
    ) -> None:
        self.predictor, self.processes, self.recipe = predictor, processes, recipe
        self.may_lack_views = may_lack_views
        self._last: tuple[Batch | None, list[Tensor]] = (None, [])
        self.noises: dict[int, Any] = {}
        if train is not None and recipe.input_noise:
            sample = [view.to(predictor.device) for view in train.sample(1000).take().views]
            for index, (step, shape) in enumerate(
                zip(predictor.preparation, predictor.shapes, strict=True)
            ):
                if not isinstance(step, Unscaled) and None not in shape:
                    like = predictor.networks[index].project.weight
                    self.noises[index] = InputNoise(step(sample[index])).to(like)

    def __call__(self, batch: Batch, key: tuple[int, ...] = ()) -> list[Encoded]:
        """``key`` seeds the noise, so that a resumed run repeats it."""
        towers, scaled = self.predictor.networks, self._scaled(batch)
        inputs, code_noise = self._noisy(scaled, batch, key)
        if any(tower.mixes for tower in towers):
            features = [tower.encode(x) for tower, x in zip(towers, inputs, strict=True)]
        else:
            features = list(apply_each([tower.encoder for tower in towers], inputs))
        embeddings = [tower(x, f) for tower, x, f in zip(towers, inputs, features, strict=True)]
        has = [present(view)[:, None] if self.may_lack_views else None for view in batch.views]
        # DDP averages the processes' gradients.
        weight = self.processes.size / batch.n_shared if batch.n_shared else 1 / len(scaled[0])
        return list(
            map(Encoded, scaled, features, embeddings, code_noise, has, [weight] * len(has))
        )

    @torch.compiler.disable
    def _scaled(self, batch: Batch) -> list[Tensor]:
        predictor, towers = self.predictor, self.predictor.networks
        # When all rows fit in one batch, the loader hands over the same one at every step.
        if self._last[0] is not batch:
            check_shapes(predictor.shapes, batch.views, predictor.record.names)
            prepared = (predictor.inputs(index, batch.views) for index in range(len(towers)))
            self._last = batch, [tower.cast(x) for tower, x in zip(towers, prepared, strict=True)]
        return self._last[1]

    @torch.compiler.disable
    def _noisy(self, scaled: list[Tensor], batch: Batch, key: tuple[int, ...]) -> tuple[Any, Any]:
        if not self.noises:
            return scaled, [0.0] * len(scaled)
        # It is drawn for the whole of a shared batch, so the number of processes does not matter.
        n_rows, inputs = batch.n_shared or len(scaled[0]), list(scaled)
        own = self.processes.span(n_rows) if batch.n_shared else slice(None)
        with seeded(scaled[0].device, *key, -1 if batch.n_shared else -2 - self.processes.rank):
            for index, noise in self.noises.items():
                drawn = noise(n_rows)[own].view_as(scaled[index])
                inputs[index] = scaled[index].add(drawn, alpha=self.recipe.input_noise)
            codes = drawn.new_empty(len(scaled), n_rows, self.predictor.n_components)
            return inputs, codes.normal_(std=self.recipe.code_noise)[:, own]
