"""From a table and the user's choices to the trials of each cell."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from nmca_lightning._reproduce.methods import Method
from nmca_lightning._reproduce.tables import PaperTable
from nmca_lightning._reproduce.trials import Trial
from nmca_lightning.errors import InputError
from nmca_lightning.models.catalog import model_class
from nmca_lightning.models.gradient import GradientModel


@dataclass(frozen=True)
class Schedule:
    """How much of a table to run.

    Attributes:
        seeds: How many, counted from 0.
        trained_seeds: The same for trained models, which take far longer.
        steps: Of every trained model; None leaves the paper's number, or early stopping.
        methods: The rows; all if empty.
        columns: The columns to run, counted from 1; all if empty.
        data: Further arguments of the DataModule.
    """

    table: PaperTable
    seeds: int
    trained_seeds: int
    steps: int | None = None
    methods: Sequence[str] = ()
    columns: Sequence[int] = ()
    data: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if unknown := [name for name in self.methods if name not in self.table.methods]:
            known = ", ".join(self.table.methods)
            raise InputError(f"This table has no method {unknown[0]!r}; it has {known}")
        if any(not 1 <= number <= len(self.table.columns) for number in self.columns):
            raise InputError(f"This table's columns are 1 to {len(self.table.columns)}")
        for name in ("seeds", "trained_seeds", "steps"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise InputError(f"{name} must be at least 1, not {value}")

    @property
    def rows(self) -> dict[str, Method]:
        chosen = self.methods or self.table.methods
        return {name: method for name, method in self.table.methods.items() if name in chosen}

    def cells(self, name: str) -> list[list[Trial]]:
        """The row's trials for each column, one a seed; none where it does not apply."""
        method = self.table.methods[name]
        trained = method.model is not None and issubclass(model_class(method.model), GradientModel)
        trainer = {"max_steps": self.steps} if trained and self.steps else method.trainer
        return [
            [
                Trial(
                    self.table.task,
                    {**column.data, **method.data, **self.data},
                    seed,
                    method.model,
                    method.options | (column.options if method.model else {}),
                    trainer,
                    method.search,
                )
                for seed in range(self.trained_seeds if trained else self.seeds)
                if name in (column.only or [name]) and number in (self.columns or [number])
            ]
            for number, column in enumerate(self.table.columns, 1)
        ]
