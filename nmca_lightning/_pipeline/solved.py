"""The models that are solved, not trained. The LightningModules of the same names wrap these."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from nmca_lightning._data.rows import Rows
from nmca_lightning._numerics.budgets import FEW_ROWS
from nmca_lightning._numerics.linalg import component_correlations
from nmca_lightning._numerics.moments import present
from nmca_lightning._pipeline.learner import Learner, by_views, checked_count
from nmca_lightning._predictor.fitted import KernelFeatures
from nmca_lightning._predictor.predictor import Predictor
from nmca_lightning._predictor.preparation import Preparation, Scaling
from nmca_lightning._predictor.readings import as_read
from nmca_lightning.encoders.registry import per_view
from nmca_lightning.errors import CollapseError, InputError
from nmca_lightning.progress import Progress
from nmca_lightning.solvers.curves.contest import Contest, beats, fit_again, hold_contest
from nmca_lightning.solvers.curves.kinds import BLEND, KINDS
from nmca_lightning.solvers.lagged import fit_lagged
from nmca_lightning.solvers.linear import Directions, Features, LinearFit, fit_linear
from nmca_lightning.solvers.sparse import NSelected, checked_sizes, fit_sparse
from nmca_lightning.solvers.subspace import principal_directions

LANDMARKS = 400
_FIXED_KINDS = ("linear", "blend")
# Curves are not learned again if they have seen this share of the rows that any fit would use.
_NEARLY_ALL = 0.8
# A user who asks for either model wants the better one, so a kernel need not win by much.
_KERNEL_MARGIN = 0.5


def adopt(model: Predictor, contest: Contest) -> tuple[Directions, Tensor] | None:
    """Make the winning curves the model's preparation.

    Returns:
        Any K heads that were fitted along with them, and their held-out correlations.
    """
    (linearizers, heads), best = contest.solve(), contest.best
    for step, linearizer in zip(model.preparation.curves, linearizers, strict=True):
        step.adopt(linearizer)
    model.record.curves = contest.choices
    if best.sample.is_guess:
        model.resize(best.sample.count)
    if heads is None or heads.weights[0].any(dim=0).sum() < model.n_components:
        return None
    return heads, component_correlations(
        best.components[:, ~best.sample.fitting & best.sample.exact]
    )


@dataclass(frozen=True)
class Solver(Learner):
    """Ridge CCA, or sparse CCA, of the features that ``learn`` makes. ``ClosedFormModel`` and its
    subclasses describe the settings."""

    module: ClassVar[str]

    def setting(self, name: str, default: Any = None) -> Any:
        return getattr(self, name, default)

    def preparation(self, shapes: Sequence[Any]) -> Preparation:
        scalings = per_view(self.setting("scaling", "auto"), len(shapes), "scalings")
        return Preparation.of_scalings(shapes, scalings)

    def build(self, shapes: Sequence[Any], n_components: int | None) -> Predictor:
        """An unfitted predictor."""
        widths = [math.prod(shape) for shape in shapes]
        count = checked_count(n_components, dict(enumerate(widths)), len(widths))
        model = Predictor(shapes, count, self.preparation(shapes))
        model.record.n_selected = checked_sizes(self.setting("n_selected"), widths)
        if min(self.ridges(model) or [0]) < 0:
            raise InputError(
                f"ridge must be 0 or more, for all views or for each; got {self.setting('ridge')}"
            )
        return model

    def ridges(self, model: Predictor) -> list[float] | None:
        ridge = self.setting("ridge")
        return None if ridge is None else per_view(ridge, len(model.shapes), "ridges")

    def learn(
        self, model: Predictor, rows: Rows, count: int | None, like: Predictor | None
    ) -> None:
        """Fit whatever lies between the scaling and the heads. If that gives heads too, it also
        sets ``record.held_out``."""

    def features(
        self, rows: Rows, count: int | None, like: Predictor | None = None, is_last: bool = False
    ) -> Predictor:
        model = self.build([view.shape[1:] for view in rows.data.views], count or 1)
        model.prepare(rows)
        self.learn(model, rows, count, like)
        return model

    def is_rough(self, model: Predictor) -> bool:
        """Whether the tested heads share a ridge. Unlike ones would hide which views take part."""
        return len(model.shapes) > 2

    def heads(
        self, model: Predictor, features: Features, rows: Rows, count: int
    ) -> tuple[Directions, Tensor]:
        count = max(1, min(count, rows.count // 2))
        if sizes := model.record.n_selected:
            return fit_sparse(features(rows.ample().take().views), [sizes] * count)
        fit = fit_linear(features, rows, count, self.ridges(model), alike=self.is_rough(model))
        return by_views(fit.directions, features, rows, fit.ridges)

    def solve(self, model: Predictor, rows: Rows) -> tuple[Directions, Tensor | None]:
        """The final heads and, if they were measured, their (K,) held-out correlations."""
        count, fit = model.n_components, None
        if model.record.n_selected:
            heads, strengths = self.heads(model, model.features, rows, count)
            if strengths.shape[1] < count:
                raise CollapseError(f"The views vary in too few directions for {count} components")
            return heads, None
        if model.record.held_out and not model.record.adjusts:
            return model.directions, torch.tensor(model.record.held_out, dtype=torch.float64)
        if not model.record.adjusts and not model.networks[0].mixes:
            fit = fit_lagged(
                [step.linearize for step in model.preparation], rows, count, self.ridges(model)
            )
        fit = fit or fit_linear(model.features, rows, count, self.ridges(model), fewest=count)
        return fit.directions, fit.held_out

    def finish(self, model: Predictor, rows: Rows, count: int) -> Predictor:
        if count != model.n_components:
            model.resize(count)
            model.record.held_out = []
        model.fit_adjustment(rows)
        model.adopt_heads(*self.solve(model, rows), rows)
        return model.eval()

    def of(self, model: Predictor) -> "Solver":
        """The solver whose LightningModule can hold a model that this one has fitted."""
        return self

    def saw_pairs(self, model: Predictor) -> bool:
        return any(choice["paired"] for choice in model.record.curves)


@dataclass(frozen=True)
class Linear(Solver):
    module = "CCA"
    ridge: float | list[float] | None = None
    n_selected: NSelected = None
    scaling: Scaling | Literal["auto"] | list[Any] = "auto"

    def is_straight(self, model: Predictor) -> bool:
        return self == Linear()


@dataclass(frozen=True)
class Principal(Solver):
    module = "PCA"
    scaling: Scaling | Literal["auto"] | list[Any] = "auto"

    def _aligned(self, features: Features, rows: Rows, count: int, fewest: int = 1) -> LinearFit:
        axes = [principal_directions(view, count) for view in features(rows.ample().take().views)]
        fit = fit_linear(
            lambda views: [*map(torch.matmul, features(views), axes)],
            rows,
            count,
            [0.0] * len(axes),
            fewest=fewest,
        )
        weights = [*map(torch.matmul, axes, fit.directions.weights)]
        return replace(fit, directions=replace(fit.directions, weights=weights))

    def heads(
        self, model: Predictor, features: Features, rows: Rows, count: int
    ) -> tuple[Directions, Tensor]:
        fit = self._aligned(features, rows, max(1, min(count, rows.count // 2)))
        return by_views(fit.directions, features, rows, fit.ridges)

    def solve(self, model: Predictor, rows: Rows) -> tuple[Directions, Tensor]:
        fit = self._aligned(model.features, rows, model.n_components, model.n_components)
        return fit.directions, fit.held_out


@dataclass(frozen=True)
class Spline(Solver):
    module = "SplineNMCA"
    n_selected: NSelected = None

    def preparation(self, shapes: Sequence[Any]) -> Preparation:
        for index in (index for index, shape in enumerate(shapes) if len(shape) > 2):
            raise InputError(f"view{index} holds images; flatten them, or use NMCA or DCCA")
        return Preparation.of_curves(shapes)

    def contest(
        self,
        model: Predictor,
        rows: Rows,
        count: int | None,
        like: Predictor | None,
        kinds: Iterable[str] = KINDS,
    ) -> Contest:
        rows, start = as_read(model.record, rows), None
        if self.n_selected is not None:
            # A few channels among many cannot sway the contest, and outliers would decide which
            # are selected. A forward model would read every channel.
            kinds, start = ["fine", "smooth", "windows"] * (rows.count > rows.row_values), BLEND
        with Progress("Choosing curves") as bar:
            if like is not None:
                return fit_again(rows, model.n_components, like.record.curves, progress=bar.update)
            return hold_contest(rows, count, kinds, bar.update, start)

    def learn(
        self, model: Predictor, rows: Rows, count: int | None, like: Predictor | None
    ) -> None:
        self._adopt(model, self.contest(model, rows, count, like))

    def _adopt(self, model: Predictor, contest: Contest) -> None:
        if found := adopt(model, contest):
            model.set_heads(found[0])
            model.record.held_out = found[1].tolist()

    def keeps(self, model: Predictor, train: Rows, rows: Rows, count: int) -> bool:
        kinds = [choice["kind"] for choice in model.record.curves]
        needs_heads = self.saw_pairs(model) and "smooth" not in kinds
        # Noise limits a sensor model, and not the number of rows.
        enough = min(_NEARLY_ALL * rows.quick().count, FEW_ROWS if "sensor" in kinds else math.inf)
        has_rows = train.count >= enough
        return not count or (has_rows and (count == model.n_components or not needs_heads))

    def is_straight(self, model: Predictor) -> bool:
        kinds = {choice["kind"] for choice in model.record.curves}
        return kinds == {"linear"} and not model.networks[0].mixes


@dataclass(frozen=True)
class Kernel(Solver):
    module = "KCCA"
    n_landmarks: int = LANDMARKS
    bandwidth: float | None = None
    ridge: float | list[float] | None = None
    scaling: Scaling | Literal["auto"] | list[Any] = "auto"

    def preparation(self, shapes: Sequence[Any]) -> Preparation:
        has_curves = self.scaling == "auto" and all(len(shape) <= 2 for shape in shapes)
        return Preparation.of_curves(shapes) if has_curves else super().preparation(shapes)

    def build(self, shapes: Sequence[Any], n_components: int | None) -> Predictor:
        # Its features may outnumber the channels.
        model = super().build(shapes, None if n_components is None else 1)
        model.resize(checked_count(n_components or model.n_components, {}, len(shapes)))
        if self.n_landmarks <= model.n_components or (
            self.bandwidth is not None and self.bandwidth <= 0
        ):
            raise InputError("KCCA needs more landmarks than components, and a positive bandwidth")
        model.networks = nn.ModuleList(KernelFeatures(math.prod(shape)) for shape in shapes)
        return model

    def fit_kernels(
        self, model: Predictor, rows: Rows, bandwidth: float | None
    ) -> LinearFit | None:
        """Returns the trial of the best bandwidth, if it had to be chosen."""
        model.preparation.hide_shared_gaps(as_read(model.record, rows))
        assert rows.design is not None
        in_turn = rows.at(rows.index[rows.design.units[rows.index].argsort(kind="stable")])
        views = model.readings(in_turn.sample(self.n_landmarks).take().views)
        landmarks = [
            step(v[present(v)]).flatten(1) for step, v in zip(model.preparation, views, strict=True)
        ]

        def use(bandwidth: float) -> None:
            model.record.bandwidth = bandwidth
            for kernel, sample in zip(model.networks, landmarks, strict=True):
                kernel.fit(sample, bandwidth)

        trials = {}
        for tried in (0.5, 1.0, 2.0) if bandwidth is None else ():
            use(tried)
            trials[tried] = fit_linear(
                model.unadjusted, rows.quick(), model.n_components, self.ridges(model), alike=True
            )
        use(best := bandwidth or max(trials, key=lambda tried: float(trials[tried].held_out.sum())))
        return trials.get(best)

    def learn(
        self, model: Predictor, rows: Rows, count: int | None, like: Predictor | None
    ) -> None:
        if model.preparation.curves:
            adopt(model, Spline().contest(model, rows, count, like, _FIXED_KINDS))
        self.fit_kernels(model, rows, like.record.bandwidth if like else self.bandwidth)


@dataclass(frozen=True)
class Either(Spline):
    """The curves alone, or a kernel on top of the fixed ones if held-out rows prefer that."""

    def of(self, model: Predictor) -> Solver:
        return Kernel() if model.networks[0].mixes else Spline()

    def learn(
        self, model: Predictor, rows: Rows, count: int | None, like: Predictor | None
    ) -> None:
        contest = self.contest(model, rows, count, like)
        self._adopt(model, contest)
        if like is not None and not like.networks[0].mixes:
            return
        rival = Kernel().build(model.shapes, model.n_components)
        rival.prepare(rows)
        adopt(
            rival,
            fit_again(
                as_read(model.record, rows), model.n_components, contest.choices, _FIXED_KINDS
            ),
        )
        trial = Kernel().fit_kernels(rival, rows, like.record.bandwidth if like else None)
        best = contest.best
        if trial is None or beats(
            best.sample.padded(trial.components), best.components, _KERNEL_MARGIN
        ):
            model.preparation, model.networks, model.record = (
                rival.preparation,
                rival.networks,
                rival.record,
            )


SOLVERS: dict[str, type[Solver]] = {
    "spline": Spline,
    "auto": Either,
    "cca": Linear,
    "kcca": Kernel,
    "pca": Principal,
}
