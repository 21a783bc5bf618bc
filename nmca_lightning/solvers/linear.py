"""Ridge CCA of any per-view features, generalised to any number of views."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

import numpy as np
import scipy.linalg
import torch
from scipy.sparse.linalg import ArpackError, eigsh
from torch import Tensor

from nmca_lightning._data.rows import Rows
from nmca_lightning._data.splits import N_FOLDS
from nmca_lightning._numerics.linalg import component_correlations, principal_axes
from nmca_lightning._numerics.moments import ViewMoments, is_complete, may_have_gaps, spans
from nmca_lightning.errors import CollapseError
from nmca_lightning.solvers.subspace import row_space, strong_axes, with_partners

Features = Callable[[list[Tensor]], list[Tensor]]

# As shares of a view's mean variance.
RIDGES = (0.0, 1e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 300.0)
# Rows without a missing cell that are enough to fit and score on their own.
FEWEST_COMPLETE = 50
_SEPARATE_VIEWS = 6


@dataclass(frozen=True)
class Directions:
    """A view's components are ``features @ weights - offsets``: (width, K) and (K,) a view."""

    weights: list[Tensor]
    offsets: list[Tensor]

    @classmethod
    def identity(cls, n_views: int, n_components: int) -> "Directions":
        same = torch.eye(n_components, dtype=torch.float64)
        return cls([same] * n_views, [0 * same[0]] * n_views)

    @classmethod
    def centred(cls, weights: Sequence[Tensor], means: Sequence[Tensor]) -> "Directions":
        return cls(list(weights), [mean @ w for mean, w in zip(means, weights, strict=True)])

    def standardised(self, features: Sequence[Tensor]) -> "Directions":
        """Rescaled, so that the components of these features have unit variance."""
        found = self(features)
        scales = (found - found.nanmean(dim=1, keepdim=True)).square().nanmean(dim=1).rsqrt()
        weights = list(map(torch.mul, self.weights, scales))
        return self.centred(weights, [view.nanmean(dim=0) for view in features])

    def __call__(self, features: Sequence[Tensor]) -> Tensor:
        """(views, rows, K) components."""
        parts = zip(features, self.weights, self.offsets, strict=True)
        return torch.stack([view @ weights - offset for view, weights, offset in parts])


@dataclass(frozen=True)
class LinearFit:
    """Directions, each view's ridge, and each component's correlation (K,) on held-out rows."""

    directions: Directions
    ridges: tuple[float, ...]
    held_out: Tensor


class RidgePath:
    """The solutions for one set of moments, at any ridges."""

    def __init__(self, moments: ViewMoments, n_components: int, names: Sequence[str]) -> None:
        covariance, self.means = moments.covariance(), moments.means()
        self.n_components = n_components
        where = spans(moments.widths)
        self.variances, self.axes = zip(
            *[principal_axes(covariance[s, s]) for s in where], strict=True
        )
        # Two views are enough to share a component, so a third may be narrower.
        has_room = sum(len(variances) >= n_components for variances in self.variances) >= 2
        for name, variances in zip(names, self.variances, strict=True):
            if len(variances) < (1 if has_room else n_components):
                raise CollapseError(
                    f"{name} has collapsed: it varies in only {len(variances)} independent "
                    f"directions on the training rows, too few for {n_components} components"
                )
        half = torch.cat([axes.T @ covariance[s] for axes, s in zip(self.axes, where, strict=True)])
        self.cross = torch.cat(
            [half[:, s] @ axes for axes, s in zip(self.axes, where, strict=True)], dim=1
        )
        self.ranks = [len(variances) for variances in self.variances]
        for span in spans(self.ranks):
            self.cross[span, span] = 0

    def solve(self, ridges: Sequence[float]) -> Directions:
        """Unit-variance components, by falling correlation net of the (absolute) ridges."""
        gain = torch.cat([v + r for v, r in zip(self.variances, ridges, strict=True)]).rsqrt()
        coupling = (self.cross * gain).mul_(gain[:, None])
        vectors = _leading_vectors(coupling, self.ranks, self.n_components)
        vectors = torch.cat(
            [torch.nn.functional.normalize(v, dim=0) for v in vectors.split(self.ranks)]
        )
        order = ((coupling @ vectors) * vectors).sum(dim=0).argsort(descending=True, stable=True)
        parts = (gain[:, None] * vectors[:, order]).split(self.ranks)
        weights = [
            axes @ part / (variances @ part.square()).sqrt().clamp_min(1e-150)
            for part, axes, variances in zip(parts, self.axes, self.variances, strict=True)
        ]
        return Directions.centred(weights, self.means)


def _leading_vectors(coupling: Tensor, ranks: list[int], count: int) -> Tensor:
    if len(ranks) == 2:
        cross = coupling[: ranks[0], ranks[0] :]
        if ranks[0] <= ranks[1]:
            first = _top_eigenvectors(cross @ cross.T, count)
            return torch.cat([first, cross.T @ first])
        second = _top_eigenvectors(cross.T @ cross, count)
        return torch.cat([cross @ second, second])
    if len(coupling) > 1600 and count < 50:
        # Lanczos is several times as quick, unless small ridges bunch the leading eigenvalues.
        start = np.random.default_rng(0).normal(size=len(coupling))
        with suppress(ArpackError):
            found = eigsh(coupling.numpy(), count, which="LA", v0=start, maxiter=12, tol=1e-10)
            return torch.from_numpy(found[1]).flip(1)
    return _top_eigenvectors(coupling, count)


def _top_eigenvectors(matrix: Tensor, count: int) -> Tensor:
    top = (len(matrix) - count, len(matrix) - 1)
    vectors = scipy.linalg.eigh(matrix.numpy(), subset_by_index=top)[1]
    # LAPACK's partial solver can come back short when many eigenvalues are equal.
    found = torch.from_numpy(vectors) if vectors.shape[1] == count else torch.linalg.eigh(matrix)[1]
    return found[:, -count:].flip(1)


def tuning_rows(rows: Rows) -> Rows:
    """The sample on which settings are chosen: every row, unless there are very many."""
    return rows.sample(max(2000, min(20_000, 40_000_000 // rows.row_values)))


def _mean_variance(view: Tensor) -> float:
    known = view[~view[:, 0].isnan()] if may_have_gaps(view[:, 0]) else view
    return float(known.norm().square() / known.numel() - known.mean(dim=0).square().mean())


class CrossValidation:
    """Ridge CCA of (rows, width) views without each fold in turn, until ``enough`` are held out.

    Attributes:
        rows: The held-out rows, fold by fold.
    """

    def __init__(
        self,
        views: list[Tensor],
        folds: Tensor,
        n_components: int,
        names: Sequence[str],
        enough: int,
    ) -> None:
        self.folds, self.rows = [], torch.zeros(0, dtype=torch.long)
        for fold in range(N_FOLDS):
            held = folds == fold
            moments = ViewMoments([view.shape[1] for view in views]).add([v[~held] for v in views])
            try:
                self.folds.append(
                    (RidgePath(moments, n_components, names), [v[held] for v in views])
                )
                self.rows = torch.cat([self.rows, held.nonzero()[:, 0]])
            except CollapseError:
                # A rare category can lie wholly within one fold.
                if fold == N_FOLDS - 1 and not self.folds:
                    raise
            if len(self.rows) >= enough:
                break

    def components(self, ridges: Sequence[float]) -> Tensor:
        """(views, held-out rows, K), in the rows' order, and signed alike in all folds."""
        fits = [path.solve(ridges) for path, _ in self.folds]
        weights = [torch.cat(fit.weights) for fit in fits]
        signs = [torch.where((own * weights[0]).sum(dim=0) < 0, -1, 1) for own in weights]
        parts = zip(fits, self.folds, signs, strict=True)
        pooled = torch.cat([fit(views) * sign for fit, (_, views), sign in parts], dim=1)
        return pooled[:, self.rows.argsort()]

    def correlations(self, ridges: Sequence[float], rows: Tensor | None = None) -> Tensor:
        """(K,) pooled over folds; ``rows`` is a mask of those to count."""
        pooled = self.components(ridges)[
            :, slice(None) if rows is None else rows[self.rows.sort().values]
        ]
        if len(self.folds) == 1:
            return component_correlations(pooled)
        # With their mirror image, rows keep the centre of the fold that they were held out from.
        return component_correlations(torch.cat([pooled, -pooled], dim=1))


def best_ridges(
    score: Callable[[tuple[int, ...]], float], n_views: int, n_rows: int, alike: bool
) -> tuple[int, ...]:
    """Places in ``RIDGES``: the best for all views, then each view's moved while that pays, unless
    they are to stay ``alike`` or are many."""
    best = max(((place,) * n_views for place in range(0, len(RIDGES), 2)), key=score)
    # Among many views one's ridge hardly moves the score, and each trial is a large solve.
    moved = not alike and n_views <= _SEPARATE_VIEWS
    while moved:
        moved = False
        for view in range(n_views):
            for step in (1, -1, 3, -3):
                trial = (*best[:view], best[view] + step, *best[view + 1 :])
                # On few rows, smaller gains are mostly chance.
                needed = max(1e-3, 10 * (1 - score(best)) / n_rows)
                if 0 <= trial[view] < len(RIDGES) and score(trial) > score(best) + needed:
                    best, moved = trial, True
                    break
    return best


def _in_bases(views: Sequence[Tensor], bases: Sequence[Tensor | None]) -> list[Tensor]:
    pairs = zip(views, bases, strict=True)
    return [v if basis is None else (v.to(basis) @ basis).double() for v, basis in pairs]


class _Reduction:
    """Features in fewer coordinates: those of a large view's strong directions, or of the tuning
    rows' space for a view that is wider than it is long.

    Attributes:
        sample: The tuning rows in coordinates that owe nothing to the first fold's pairing.
        is_cut: Whether that does not hold for the other folds.
    """

    def __init__(self, features: Features, rows: Rows, n_components: int) -> None:
        self.features, self.rows, self.n_components = features, rows, n_components
        self.tuning = tuning_rows(rows)
        views, self.folds = self.tuning.take().views, self.tuning.folds()
        self._full, self.complete = features(views), is_complete(views)
        self.units = [_mean_variance(view) for view in self._full]
        self._axes = [strong_axes(v, n_components, self.tuning is not rows) for v in self._full]
        self.is_cut = any(axes is not None for axes in self._axes)
        self._spaces = [
            row_space(view) if axes is None else None
            for view, axes in zip(self._full, self._axes, strict=True)
        ]
        trains = (self.folds > 0).nonzero()[:, 0].split(4 * rows.block_rows)
        blocks = ([view[own] for view in self._full] for own in trains)
        self.sample = _in_bases(self._full, self._bases(blocks))

    def _bases(self, blocks: Iterable[Sequence[Tensor]]) -> list[Tensor | None]:
        if not self.is_cut:
            return self._spaces
        found = with_partners(self._axes, self._full, blocks)
        return [a if b is None else b for a, b in zip(self._spaces, found, strict=True)]

    def _blocks(self) -> Iterator[list[Tensor]]:
        """The features of all the rows."""
        yield self._full
        rest = np.setdiff1d(self.rows.index, self.tuning.index, assume_unique=True)
        yield from (self.features(block.views) for block in Rows(self.rows.data, rest))

    def solve(self, solver: Callable[[RidgePath], Sequence[Tensor]]) -> Directions:
        """The ``solver``'s weights for all the rows, in the features' own coordinates."""
        bases = self._bases(self._blocks())
        moments = ViewMoments([view.shape[1] for view in self.sample])
        for block in self._blocks():
            moments.add(_in_bases(block, bases))
        path = RidgePath(moments, self.n_components, self.rows.data.names)
        found = Directions.centred(solver(path), path.means)
        weights = [
            w if b is None else b.double() @ w for w, b in zip(found.weights, bases, strict=True)
        ]
        return Directions(weights, found.offsets)


def fit_principal_axes(features: Features, rows: Rows, n_components: int) -> list[Tensor]:
    """Each view's (width, K) directions of most variance."""
    reduction = _Reduction(features, rows, n_components)
    return reduction.solve(lambda path: [axes[:, :n_components] for axes in path.axes]).weights


class RidgeChoice:
    """Each view's ridge and the (K,) ``held_out`` correlations with it, from the tuning rows.

    Args:
        features: Maps views to float64 (rows, width) features, roughly centred; NaN rows mark a
            missing view.
        ridges: One a view, as shares of its mean variance; by default chosen by cross-validation.
        alike: Choose one ridge for all views, which takes far fewer solves.
    """

    def __init__(
        self,
        features: Features,
        rows: Rows,
        n_components: int,
        ridges: Sequence[float] | None = None,
        alike: bool = False,
    ) -> None:
        self._reduction = _Reduction(features, rows, n_components)
        sample, folds = self._reduction.sample, self._reduction.folds
        # Each further fold of a large problem costs seconds and settles little.
        enough = 300 if sum(view.shape[1] for view in sample) > 500 else 1000
        enough = 1 if self._reduction.is_cut else enough
        self._validation = CrossValidation(sample, folds, n_components, rows.data.names, enough)

        @cache
        def held_out(shares: tuple[float, ...]) -> Tensor:
            return self._validation.correlations(self._absolute(shares))

        def score(places: tuple[int, ...]) -> float:
            return float(held_out(tuple(RIDGES[place] for place in places)).mean())

        if ridges is None:
            ridges = [RIDGES[place] for place in best_ridges(score, len(sample), len(folds), alike)]
        self.ridges = tuple(ridges)
        self.held_out = held_out(self.ridges)

    def _absolute(self, shares: Sequence[float]) -> list[float]:
        return [share * unit for share, unit in zip(shares, self._reduction.units, strict=True)]

    @property
    def complete(self) -> Tensor:
        """(tuning rows,) True for those without a missing cell."""
        return self._reduction.complete

    def on_complete_rows(self) -> float:
        """The mean held-out correlation of those rows."""
        return float(
            self._validation.correlations(self._absolute(self.ridges), self.complete).mean()
        )

    def solve(self) -> LinearFit:
        """On all the rows."""
        ridges = self._absolute(self.ridges)
        directions = self._reduction.solve(lambda path: path.solve(ridges).weights)
        return LinearFit(directions, self.ridges, self.held_out)


def fit_linear(
    features: Features, rows: Rows, n_components: int, ridges: Sequence[float] | None = None
) -> LinearFit:
    """Ridge CCA on all ``rows``, with the arguments of ``RidgeChoice``.

    Where views agree closely, the error of a filled cell outweighs what its row adds. Such rows
    are then left out.
    """
    choice = RidgeChoice(features, rows, n_components, ridges)
    if choice.complete.all() or choice.complete.sum() < max(FEWEST_COMPLETE, rows.row_values):
        return choice.solve()

    def of_complete_rows(views: list[Tensor]) -> list[Tensor]:
        complete = is_complete(views)[:, None]
        return [own.where(complete, torch.nan) for own in features(views)]

    with suppress(CollapseError):
        rival = RidgeChoice(of_complete_rows, rows, n_components, ridges)
        choice = max(choice, rival, key=RidgeChoice.on_complete_rows)
    return choice.solve()
