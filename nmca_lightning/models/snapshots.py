"""The weights that a training run keeps besides the live ones."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn


class Average:
    """An exponential moving average of parameters over about ``span`` steps."""

    def __init__(self, parameters: Iterable[nn.Parameter], span: int) -> None:
        self.parameters = list(parameters) if span > 1 else []
        self.values = [parameter.detach().clone() for parameter in self.parameters]
        self.span = span

    @torch.no_grad()
    def update(self, step: int) -> None:
        if self.values:
            # Early on, the average covers only the last quarter of the steps taken.
            rate = min(1.0, max(1 / self.span, 4 / step))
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


@dataclass
class Best:
    """The state that did best on the validation rows so far.

    Attributes:
        score: Its mean correlation.
        gap_limit: A solved start's typical disagreement. A single far-off row can decide the
            correlation, so a challenger must not be worse on the other rows either.
        step: When it was found; 0 is the start.
    """

    state: dict[str, Tensor] = field(default_factory=dict)
    score: float = -math.inf
    gap_limit: float = math.inf
    step: int = 0

    def is_beaten_by(self, score: float, gap: float) -> bool:
        return score > self.score and gap <= self.gap_limit

    def replace(self, model: nn.Module, score: float, step: int) -> None:
        self.state = {
            name: value.to("cpu", copy=True) for name, value in model.state_dict().items()
        }
        self.score, self.step = score, step
