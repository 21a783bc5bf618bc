"""The weights that a training run keeps besides the live ones: their average, and the best."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from nmca_lightning._data.rows import Rows
from nmca_lightning._numerics.groups import codes
from nmca_lightning._numerics.linalg import component_correlations
from nmca_lightning._numerics.moments import ViewMoments
from nmca_lightning._numerics.processes import Processes
from nmca_lightning._predictor.predictor import Predictor
from nmca_lightning.errors import CollapseError, InputError
from nmca_lightning.metrics import CrossViewRecall, LinearProbe
from nmca_lightning.solvers.linear import Directions, RidgePath
from nmca_lightning.solvers.robust import robust_residuals

# Rows that align the views, and rows that score them, after each epoch.
_MOST_ROWS = 10_000


class Average:
    """An exponential moving average of parameters over about ``span`` steps.

    Lightning's ``WeightAveraging`` swaps its average in only for the validation loop, and puts it
    in checkpoints, which here hold the best state.
    """

    def __init__(self, model: nn.Module, span: int, step: int = 0) -> None:
        self.parameters = list(model.parameters()) if span > 1 else []
        self.values = [parameter.detach().clone() for parameter in self.parameters]
        self.span, self.step = span, step

    @torch.no_grad()
    def update(self, step: int) -> None:
        if self.values and step != self.step:
            # Early on, the average covers only the last quarter of the steps taken.
            rate, self.step = min(1.0, max(1 / self.span, 4 / step)), step
            torch._foreach_lerp_(self.values, [p.data for p in self.parameters], rate)

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        live = [parameter.data for parameter in self.parameters]
        for parameter, value in zip(self.parameters, self.values, strict=True):
            parameter.data = value
        try:
            yield
        finally:
            for parameter, value in zip(self.parameters, live, strict=True):
                parameter.data = value


def _embed(predictor: Predictor, rows: Rows, processes: Processes) -> Tensor:
    """(views, rows, K) B f of all ``rows``, on every process's CPU."""
    own = rows.share(processes).collect(lambda views: torch.stack(predictor.features(views), dim=1))
    return processes.gather_rows(own).transpose(0, 1)


def _align(embeddings: Tensor, names: list[str]) -> Directions:
    """Linear CCA of (views, rows, K) embeddings."""
    if embeddings.isinf().any() or embeddings.isnan().all(dim=(1, 2)).any():
        raise CollapseError(
            "The embeddings are no longer finite. Lower the learning rate, and check that the loss "
            "is finite on every batch; an epoch's last one may have a single row"
        )
    n_views, _, count = embeddings.shape
    moments = ViewMoments([count] * n_views).add(list(embeddings))
    path = RidgePath(moments).require(count, [f"The embedding of {name}" for name in names])
    return path.solve([0.0] * n_views, count)


def _row_score(monitor: str, components: Tensor, rows: Rows) -> float:
    if monitor == "recall":
        return float(CrossViewRecall(sync_on_compute=False)(list(components)))
    if monitor != "probe" or rows.data.labels is None:
        raise InputError(
            f"monitor must be 'correlation', 'recall' or, with labels, 'probe', not {monitor!r}"
        )
    classes = torch.as_tensor(codes(rows.data.labels[rows.index]))
    return float(LinearProbe(sync_on_compute=False)(list(components), classes))


class Best:
    """The state that has done best on the validation rows, or else on the training rows.

    Attributes:
        state: Its ``state_dict``; empty before the first ``update``.
        score, step: Its monitored score, and when it was found. Step 0 is the start.
        residual_limit: A solved start's typical disagreement. A single far-off row can decide the
            correlation, so a challenger must not be worse on the other rows either.
        last_score, last_step: Of the latest ``update``.
    """

    def __init__(self) -> None:
        self.state: dict[str, Tensor] = {}
        self.score, self.step, self.residual_limit = -math.inf, 0, math.inf
        self.last_score, self.last_step = 0.0, -1

    @torch.no_grad()
    def update(self, model: Any, keep_last: bool, is_solved: bool = False) -> None:
        """Align the model's views on training rows, score them, and keep the state if it wins.

        Args:
            is_solved: The model is still its solved start, which the solver has aligned with more
                care for outliers.
        """
        predictor, processes = model.predictor, model.processes
        train, val = model.feed.rows("train").sample(_MOST_ROWS), model.feed.rows("val")
        # A tower can find covariates again in the spread of its adjusted input.
        predictor.fit_adjustment(train)
        embeddings = _embed(predictor, train, processes)
        judged = train if val is None else val.sample(_MOST_ROWS)
        others = embeddings if val is None else _embed(predictor, judged, processes)

        def score() -> tuple[Directions, Tensor, float, float]:
            directions = _align(embeddings, predictor.record.names)
            if is_solved:
                directions = Directions.identity(len(embeddings), predictor.n_components)
            scored = directions(list(others))
            residual = float(robust_residuals(scored).log().mean())
            monitor, correlations = model.hparams["monitor"], component_correlations(scored)
            if monitor == "correlation":
                return directions, correlations, float(correlations.mean()), residual
            return directions, correlations, _row_score(monitor, scored, judged), -math.inf

        directions, correlations, self.last_score, residual = processes.decide(score)
        self.last_step = model.global_step
        wins = keep_last or (self.last_score > self.score and residual <= self.residual_limit)
        predictor.set_heads(directions)
        held_out = None if val is None else correlations
        predictor.calibrate(directions(list(embeddings)), train, held_out, fuse=wins)
        if wins:
            self.state = {k: v.to("cpu", copy=True) for k, v in model.state_dict().items()}
            self.score, self.step = self.last_score, self.last_step
        if is_solved:
            self.residual_limit = residual
