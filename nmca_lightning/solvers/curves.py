"""The path from ridge CCA to fine monotone splines, stopped by held-out rows."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice, takewhile
from math import inf
from typing import Any

import torch
from torch import Tensor

from nmca_lightning.data.rows import Rows
from nmca_lightning.numerics.linalg import component_correlations
from nmca_lightning.numerics.moments import ViewMoments, present
from nmca_lightning.numerics.splines import DEGREE, Basis, Curves, Linearizer, by_view, side_by_side
from nmca_lightning.solvers.gauss_newton import (
    DIRECT_LIMIT,
    Disagreement,
    Objective,
    Point,
    Prior,
    free_start,
    minimise,
)
from nmca_lightning.solvers.ispline import as_ramps, channel_moments
from nmca_lightning.solvers.knots import Marginals, refine
from nmca_lightning.solvers.linear import Directions, RidgePath, fit_linear, pilot_rows
from nmca_lightning.solvers.robust import (
    disagreement,
    gain_over,
    largest_share,
    robust_residuals,
    suspect_rows,
)

# Real views agree in part: few pieces, and less stiffness at each stop.
SMOOTH_PIECES = 4
SMOOTH_PRIORS = [Prior(5, 0.3, 0.003), Prior(1, 0.1, 0.003)]
# Curves can make noisy channels cancel in ways that do not outlast a drift.
SMOOTH_RIDGE = 0.03
SMOOTH_TOLERANCE = 3e-4
# Of a component's variance, that one row may carry.
LARGEST_SHARE = 0.2
# Views that follow the model can agree exactly: no ridge, and more pieces at each stop.
FINE_START = Prior(0, 0.3, 30)
FINE_STOPS = [
    (16, Prior(0, 0.3, 1)),
    (24, Prior(0, 0.3, 1)),
    (40, Prior(0, 0.1, 1)),
    *[(64, Prior(0, 0.1, 1))] * 5,
]
# Of the free starts at each stop. A nearly singular mixture shows its last component only to
# curves that are both fine and hardly penalised.
FREE_STIFFNESSES = {0: (1e-4,), 1: (1e-4, 1e-6), 2: (1e-4, 1e-6, 1e-9), 3: (1e-9,)}
# Other ways through the first stops, for a fit that is stuck. Each gives the spare components that
# shape the first curves, so that a weak true one is among them, and a factor on the anchor.
DETOURS = [(2, 1), (1, 10)]
OPENING_STOPS = 2
POOR = 0.03
# Standard errors by which smooth and fine curves must beat the simpler fit on held-out rows.
SMOOTH_MARGIN, FINE_MARGIN = 0.5, 4
# A burst of outliers inflates that error, so a gain this large needs no test.
SURE_GAIN = 1.0
# The fall in the mean log residual that earns one more fine stop.
FINE_GAIN = 0.1
# A stop may take a training residual this far below the last held-out one.
FLOOR = 0.03
EXACT = 1e-8
# The covariance of this many ramps takes half a gigabyte. More only fit the training rows better.
MAX_RAMPS = 8000
MIN_ROWS = 100
# Rows times channels on which the stops are compared.
PATH_VALUES = 2_000_000
# Fine curves fitted to this many rows a ramp add only 1% to the residual's variance.
ROWS_PER_RAMP = 100


@dataclass(frozen=True)
class SplineFit:
    """A stop on the path.

    Attributes:
        held_out: (K,) correlations on rows that chose this stop but did not fit it.
        varies: (channels,) False for a channel that was constant.
        prior: None for the linear fit.
        typical: (K,) the median disagreement, where rows far beyond it are to count less.
    """

    linearizer: Linearizer
    directions: Directions
    ridges: tuple[float, ...]
    held_out: Tensor
    varies: Tensor
    prior: Prior | None = None
    typical: Tensor | None = None

    def __call__(self, views: Sequence[Tensor]) -> Tensor:
        """(views, rows, K) components."""
        return self.directions(self.linearizer(views))

    def row_weights(self, views: Sequence[Tensor], components: Tensor | None = None) -> Tensor:
        """(rows,); ``components`` are those of ``views``, if the caller has them already."""
        if self.typical is None:
            return torch.ones(len(views[0]), dtype=torch.float64)
        components = self(views) if components is None else components
        # In wide views every tail row disagrees at first, and the curves need those rows.
        tolerance = max(10, len(self.linearizer.fill) ** 2 / 10)
        return 1 / (1 + (disagreement(components) / self.typical).mean(dim=1) / tolerance)


def _is_lopsided(residuals: Tensor) -> bool:
    """One component near exact beside a poor one is the mark of a local minimum."""
    return bool(residuals.max() > 30 * residuals.min())


def _path_rows(rows: Rows) -> Rows:
    """The pilot rows, or fewer where channels are many: a stop's cost is their square a row."""
    return pilot_rows(rows).sample(max(2000, PATH_VALUES // rows.row_values))


class _Path:
    """The pilot rows, split into those that fit each stop and those that judge it."""

    def __init__(self, rows: Rows, n_components: int) -> None:
        self.rows, self.n_components = rows, n_components
        pilot = _path_rows(rows)
        self.views = pilot.take().views
        self.marginals = Marginals(side_by_side(self.views))
        self.straight = Linearizer(self.marginals.straight(), self.marginals.medians)
        self.held = pilot.folds() == 0
        self.fitting = [view[~self.held] for view in self.views]
        # A filled gap hides how closely curves can agree, so its row counts only if it must.
        gaps = torch.stack([view.isnan().any(dim=1) & present(view) for view in self.views])
        self.whole = ~gaps.any(dim=0)
        if min(self.whole[part].double().mean() for part in (self.held, ~self.held)) < 0.5:
            self.whole[:] = True
        self._known: list[tuple[Directions, Tensor]] = []
        self.most_pieces = MAX_RAMPS // len(self.marginals.varies) - DEGREE + 1

    @cached_property
    def values(self) -> Tensor:
        return self.straight.values(self.views)

    @cached_property
    def scores(self) -> Tensor:
        return self.marginals.normal_scores(self.values)

    @cached_property
    def trusted(self) -> tuple[Marginals, Tensor, Tensor]:
        """The marginals, normal scores and (rows,) weights without gaps and suspected outliers."""
        kept = self.whole & ~suspect_rows(self.scores)
        if kept.all():
            return self.marginals, self.scores, kept.double()
        marginals = Marginals(self.marginals.values[:, kept])
        return marginals, marginals.normal_scores(self.values), kept.double()

    def components(self, fit: SplineFit) -> Tensor:
        """(views, pilot rows, K), which every stop is asked for several times."""
        if all(directions is not fit.directions for directions, _ in self._known):
            self._known.append((fit.directions, fit(self.views)))
        return next(found for directions, found in self._known if directions is fit.directions)

    def judged(self, fit: SplineFit) -> Tensor:
        return self.components(fit)[:, self.held & self.whole]

    def row_weights(self, fit: SplineFit) -> Tensor:
        return fit.row_weights(self.views, self.components(fit))

    def residuals(self, fit: SplineFit) -> Tensor:
        return robust_residuals(self.judged(fit))

    def score(self, fit: SplineFit) -> float:
        return float(self.residuals(fit).log().mean())

    def beats(self, fit: SplineFit, rival: SplineFit, margin: float) -> bool:
        gain, error = gain_over(judged := self.judged(fit), self.judged(rival))
        # Even a sure gain is not worth curves if it is below what new rows would vary by.
        return gain > SURE_GAIN or gain > max(margin * error, judged[0].numel() ** -0.5)

    def floors(self, fit: SplineFit) -> Tensor:
        return FLOOR * self.residuals(fit)

    def without_judging_rows(self, linear: SplineFit) -> SplineFit:
        moments = ViewMoments([view.shape[1] for view in self.views]).add(
            self.straight(self.fitting)
        )
        path = RidgePath(moments, self.n_components, self.rows.data.names)
        return replace(linear, directions=path.solve(linear.ridges))

    def gather(self, basis: Basis, blocks: Iterable[tuple[list[Tensor], Tensor]]) -> ViewMoments:
        """The ramps' moments over blocks of views and row weights."""
        moments = ViewMoments([view.shape[1] * (basis.size - 1) for view in self.views])
        for block, block_weights in blocks:
            for *views, weights in zip(
                *[part.split(1024) for part in (*block, block_weights)], strict=True
            ):
                values = self.straight.values(views)
                inside = (values >= basis.knots[:, :1]) & (values <= basis.knots[:, -1:])
                inside = (inside | ~self.marginals.varies[:, None]).all(dim=0)
                moments.add(by_view(as_ramps(basis.design(values)), views), inside * weights)
        return moments

    def problem(
        self, basis: Basis, scores: Tensor, weights: Tensor, ridges: Sequence[float]
    ) -> Disagreement:
        """On the fitting rows, given the pilot rows' normal scores and weights."""
        moments = self.gather(basis, [(self.fitting, weights[~self.held])])
        channels = channel_moments(basis, self.values, scores, weights)
        return Disagreement(basis, moments, channels, ridges)

    def settle(self, stop: SplineFit, data: Disagreement, point: Point) -> SplineFit:
        """``stop`` with the curves at ``point``, centred, and their unit-variance directions."""
        curves = Curves.from_steps(data.basis, point.steps)
        means = (data.means * point.steps).sum(dim=1, keepdim=True)
        linearizer = Linearizer(Curves(data.basis, curves.coefficients - means), self.straight.fill)
        covariance = (point.mixed * point.steps).sum(dim=2) * data.same_view - data.ridge.diag()
        leading = point.directions[:, : self.n_components] * self.marginals.varies[:, None]
        variances = (covariance @ leading * leading).split(data.widths)
        weights = [
            part / variance.sum(dim=0).clamp_min(1e-30).sqrt()
            for part, variance in zip(leading.split(data.widths), variances, strict=True)
        ]
        directions = Directions(weights, [torch.zeros_like(part[0]) for part in weights])
        return replace(stop, linearizer=linearizer, directions=directions)

    def smooth_stops(self, linear: SplineFit) -> Iterator[SplineFit]:
        basis = self.marginals.gaussian(SMOOTH_PIECES).basis
        ridges = tuple(max(ridge, SMOOTH_RIDGE) for ridge in linear.ridges)
        data = self.problem(basis, self.scores, self.row_weights(linear), ridges)
        steps = basis.gaps
        for prior in SMOOTH_PRIORS:
            point = minimise(Objective(data, prior, self.floors(linear)), steps, SMOOTH_TOLERANCE)
            steps = point.steps
            yield self.settle(replace(linear, ridges=ridges, prior=prior), data, point)

    def fine_stops(
        self, linear: SplineFit, spare: int = 0, caution: float = 1
    ) -> Iterator[SplineFit]:
        marginals, scores, weights = self.trusted
        fit = replace(linear, ridges=(0.0,) * len(self.views))
        count = min(self.n_components + spare, *[view.shape[1] for view in self.views])
        floors = torch.full((count,), FLOOR, dtype=torch.float64)
        for index, (pieces, prior) in enumerate(FINE_STOPS):
            if index < OPENING_STOPS:
                prior = replace(prior, anchor=caution * prior.anchor)
            pieces = min(pieces, self.most_pieces)
            if index == 0:
                curves = marginals.gaussian(pieces)
            else:
                curves = refine(fit.linearizer.curves, pieces, self.marginals.range)
            data = self.problem(curves.basis, scores, weights, fit.ridges)
            starts = [curves.steps]
            if index == 0:
                starts = [minimise(Objective(data, FINE_START, floors), curves.steps).steps]
            stuck = _is_lopsided(floors) and (index < 3 or floors.max() > FLOOR * POOR)
            if curves.steps.numel() <= DIRECT_LIMIT and (index == 0 or stuck):
                stiffnesses = FREE_STIFFNESSES.get(index, ())
                starts += [free_start(data, starts[0], self.n_components, s) for s in stiffnesses]
            points = [minimise(Objective(data, prior, floors), steps) for steps in starts]
            fit = self.settle(replace(fit, prior=prior), data, min(points, key=lambda p: p.cost))
            typical = disagreement(self.components(fit)[:, ~self.held]).median(dim=0).values
            fit = replace(fit, typical=typical.clamp_min(1e-14))
            weights, floors = self.whole * self.row_weights(fit), self.floors(fit)
            del data, points
            yield fit

    def is_spiked(self, fit: SplineFit) -> bool:
        """Whether one row on which the views agree, so no outlier, is most of a component."""
        return largest_share(self.components(fit) * self.row_weights(fit).sqrt()[:, None]) > 0.5

    def sound_stops(self, linear: SplineFit, *detour: Any) -> Iterator[SplineFit]:
        return takewhile(lambda stop: not self.is_spiked(stop), self.fine_stops(linear, *detour))

    def best_route(self, linear: SplineFit) -> Iterator[SplineFit]:
        """The fine stops, by a detour if the direct way is stuck and that does better."""
        direct = self.sound_stops(linear)
        if len(self.marginals.varies) * (FINE_STOPS[0][0] + DEGREE - 1) > DIRECT_LIMIT:
            return direct
        routes: list[tuple[float, Iterator[SplineFit]]] = []
        for stops in (direct, *[self.sound_stops(linear, *detour) for detour in DETOURS]):
            opening = list(islice(stops, OPENING_STOPS))
            route = chain(opening, stops)
            if len(opening) < OPENING_STOPS:
                routes.append((inf, route))
                continue
            residuals = self.residuals(opening[-1])
            # Further digits of a good component say nothing about the way out.
            routes.append((float(residuals.clamp_min(POOR / 30).log().sum()), route))
            if residuals.max() < POOR or not _is_lopsided(residuals):
                break
        return min(routes, key=lambda route: route[0])[1]

    def best_fine_stop(
        self, linear: SplineFit, rival: SplineFit, progress: Callable[[], object]
    ) -> SplineFit:
        """Follow the fine stops while they pay; ``rival`` if none is sound."""
        stops, last_score, needed = [], self.score(rival), -FINE_GAIN
        for stop in self.best_route(linear):
            progress()
            stops.append(stop)
            gain, last_score = last_score - self.score(stop), self.score(stop)
            if gain < needed or self.residuals(stop).max() < EXACT:
                break
            # Near the largest size a further stop only moves the knots, and takes many seconds.
            needed = 1.0 if stop.linearizer.curves.steps.numel() > 0.9 * MAX_RAMPS else FINE_GAIN
        return min(stops, key=self.score, default=rival)

    def on_all_rows(self, stop: SplineFit, prior: Prior) -> SplineFit:
        curves = stop.linearizer.curves
        enough = max(len(self.held), ROWS_PER_RAMP * curves.steps.numel())
        rows = self.rows if prior.stiffness else self.rows.sample(enough)
        blocks = ((block.views, stop.row_weights(block.views)) for block in rows)
        channels = channel_moments(curves.basis, self.values, self.scores, self.row_weights(stop))
        data = Disagreement(curves.basis, self.gather(curves.basis, blocks), channels, stop.ridges)
        objective = Objective(data, prior, self.floors(stop))
        point = minimise(objective, curves.steps, SMOOTH_TOLERANCE if prior.stiffness else 0.005)
        held_out = component_correlations(self.judged(stop))
        return self.settle(replace(stop, held_out=held_out), data, point)


def fit_spline(
    rows: Rows, n_components: int, progress: Callable[[], object] = lambda: None, bend: bool = True
) -> SplineFit:
    """Fit monotone curves and B to all ``rows``, as flexibly as held-out rows allow.

    Args:
        progress: Called after each stop.
        bend: False stops at straight lines.
    """
    path = _Path(rows, n_components)
    ridge_cca = fit_linear(path.straight, rows, n_components)
    linear = SplineFit(path.straight, **vars(ridge_cca), varies=path.marginals.varies)
    progress()
    n_rows, n_channels = len(path.fitting[0]), len(path.marginals.varies)
    if not bend or n_rows < max(MIN_ROWS, n_channels) or path.most_pieces < SMOOTH_PIECES:
        return linear

    start = path.without_judging_rows(linear)
    smooth = min(path.smooth_stops(start), key=path.score)
    progress()
    best = smooth if path.beats(smooth, start, SMOOTH_MARGIN) else start

    if n_rows >= 4 * n_channels and path.most_pieces >= 12:
        fine = path.best_fine_stop(start, best, progress)
        best = fine if path.beats(fine, best, FINE_MARGIN) else best

    if best.prior is None:
        return linear
    final = path.on_all_rows(best, best.prior)
    # Trimmed scores do not see it when curves hand a component to one extreme row.
    if best is not smooth:
        return replace(best, held_out=final.held_out) if path.is_spiked(final) else final
    limit = max(LARGEST_SHARE, 2 * largest_share(linear(path.views)))
    return linear if largest_share(final(path.views)) > limit else final
