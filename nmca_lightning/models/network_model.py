"""The base of models that have a network for each view."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from nmca_lightning._data.rows import Rows
from nmca_lightning._numerics.moments import blank_missing
from nmca_lightning._predictor.predictor import Predictor
from nmca_lightning._predictor.preparation import Preparation, Unscaled
from nmca_lightning._predictor.readings import as_read
from nmca_lightning._predictor.record import RECORD, Record
from nmca_lightning._predictor.towers import Tower, start_towers
from nmca_lightning._storage.values import plain
from nmca_lightning.encoders import MLP, Channelwise
from nmca_lightning.encoders.registry import describe
from nmca_lightning.errors import InputError
from nmca_lightning.models.base import MultiviewModel, Scaling, ViewShapes, with_covariates
from nmca_lightning.models.encoding import seeded
from nmca_lightning.models.layout import Choice, Layout
from nmca_lightning.models.warm_start import WarmStart, curves_start
from nmca_lightning.progress import Progress
from nmca_lightning.solvers.linear import fit_linear


def adjusted_start(predictor: Predictor, rows: Rows, start: WarmStart) -> WarmStart:
    """Have the towers read channels without the covariates, and start from ridge CCA of those."""
    if any(isinstance(step, Unscaled) for step in predictor.preparation):
        raise InputError("Covariates cannot be removed from a view whose scaling is None")

    def prepared(views: list[Tensor]) -> list[Tensor]:
        return [
            blank_missing(predictor.inputs(n, views).flatten(1), v) for n, v in enumerate(views)
        ]

    predictor.input_adjustment.fit(prepared, rows, predictor.record)
    if start.directions is None:
        return WarmStart(mixes=start.mixes)
    fit = fit_linear(prepared, rows, predictor.n_components, fewest=predictor.n_components)
    return WarmStart(fit.directions, start.mixes)


def _plain_name(name: str) -> str:
    """A weight has one name, whether or not its encoder is compiled."""
    return name.replace("_orig_mod.", "")


class NetworkModel(MultiviewModel):
    """Has a ``Tower`` for each view, which is made once, before Lightning wraps the model.

    Args:
        encoder: A name or a module, for all views or in a list; ``"auto"`` lets the model choose.
        hidden: Layer widths of the encoders given by name.
        dropout: Dropout of the encoders given by name.
        random_start: Start from random weights, not from a solved model.
        tie_weights: True has all views share one encoder, and a list those views only.
    """

    def __init__(
        self,
        view_shapes: ViewShapes,
        n_components: int | None = None,
        encoder: Choice | list[Choice] = "auto",
        hidden: list[int] | None = None,
        dropout: float | None = None,
        random_start: bool = False,
        tie_weights: bool | list[int] = False,
        scaling: Scaling | list[Scaling] = "auto",
    ) -> None:
        super().__init__(view_shapes, n_components, scaling)
        self.seed = int(torch.randint(2**31, ()))
        self.layout = Layout(encoder, self.view_shapes, self.scalings, self.hparams)
        if self.layout.warm:
            self.predictor.preparation = Preparation.of_curves(self.view_shapes)
        if name := self.table_encoder():
            self._build(name)

    @property
    def towers(self) -> Any:
        return self.predictor.networks

    @property
    def encoders(self) -> list[nn.Module]:
        """Each view's encoder: the trained copy of the one that was given."""
        return [tower.encoder for tower in self.towers]

    def features(self, views: Sequence[Any], covariates: Any = None) -> list[Any]:
        """What each view's encoder makes of it: (rows, features); None for None."""
        return self.predictor.encoded(with_covariates(views, covariates, self.record))

    def table_encoder(self) -> str:
        """What "auto" stands for on tables; "" leaves that to ``solve_start``."""
        return "mlp"

    def decoder_inputs(self, tower: Tower) -> int:
        """How many columns a tower's decoder reads; 0 for no decoder."""
        return 0

    def solve_start(self, rows: Rows, progress: Progress) -> WarmStart:
        return curves_start(self.predictor, rows) if self.layout.warm else WarmStart()

    def _build(self, table_encoder: str) -> None:
        with seeded(torch.device("cpu"), self.seed), torch.inference_mode(False):
            self.layout.build(self.predictor, table_encoder, self.decoder_inputs)
            self.towers.to(self.predictor.device, self.dtype).train(self.training)

    def _limit_rows(self) -> None:
        """An encoder of the user's own may have memory for no more rows than a step has."""
        for tower in self.towers if self.record.encoder else ():
            if self.feed and not isinstance(tower.encoder, MLP | Channelwise):
                tower.most_rows = self.feed.batch_size

    def setup(self, stage: str) -> None:
        super().setup(stage)
        self._limit_rows()

    def start(self, rows: Rows, progress: Progress) -> None:
        self._limit_rows()
        self.warm_start = self.solve_start(rows, progress)
        if self.record.adjusts:
            self.warm_start = adjusted_start(self.predictor, rows, self.warm_start)
        if not self.record.encoder:
            self._build("mlp" if self.warm_start.mixes else "channelwise")
        if any(isinstance(tower.project, nn.LazyLinear) for tower in self.towers):
            with seeded(torch.device("cpu"), self.seed):
                self.predictor.unadjusted(next(iter(rows)).views)
        if any(tower.mixes for tower in self.towers):
            self.predictor.preparation.hide_shared_gaps(as_read(self.record, rows))
        if self.warm_start.directions is not None:
            start_towers(self.towers, self.warm_start.directions)

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """The state says which networks were chosen, as the data may have decided that."""
        if RECORD in state_dict and not self.table_encoder():
            name = Record.from_tensor(state_dict[RECORD]).encoder
            if name and name != self.record.encoder:
                self._build(name)
        names = {_plain_name(name): name for name in super().state_dict()}
        state = {names.get(_plain_name(name), name): v for name, v in state_dict.items()}
        return super().load_state_dict(state, *args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return {_plain_name(name): v for name, v in super().state_dict(*args, **kwargs).items()}

    def arguments(self) -> dict[str, Any]:
        if not self.record.encoder:
            return super().arguments()
        return {**super().arguments(), "encoder": plain([describe(t.encoder) for t in self.towers])}
