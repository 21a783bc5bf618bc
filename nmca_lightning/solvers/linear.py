"""Ridge CCA of any per-view features, generalised to any number of views."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, reduce
from operator import add

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from nmca_lightning._data.rows import Rows
from nmca_lightning._numerics.budgets import AMPLE_VALUES, FEW_ROWS
from nmca_lightning._numerics.linalg import (
    component_correlations,
    leading_eigenvectors,
    mean_pairwise,
    principal_axes,
)
from nmca_lightning._numerics.moments import ViewMoments, is_complete, may_have_gaps, spans
from nmca_lightning._numerics.threads import in_parallel
from nmca_lightning.errors import CollapseError
from nmca_lightning.solvers.subspace import (
    FULL_RANK,
    in_bases,
    row_space,
    strong_axes,
    with_partners,
)

# From views to float64 (rows, width) features, roughly centred; NaN in rows that lack the view.
Features = Callable[[list[Tensor]], list[Tensor]]

# As shares of the mean of a view's ten largest variances, which suits narrow and wide views alike.
_RIDGES = torch.tensor([0, 1e-5, 1e-4, 1e-3, 0.01, 0.03, 0.1, 0.3, 1, 10], dtype=torch.float64)
# Among more views than this, one's ridge hardly moves the score.
_SEPARATE_VIEWS = 6
# Rows without a missing cell that are enough to fit and score on their own.
FEWEST_COMPLETE = 50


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

    def mixed(self, mixes: Iterable[Tensor]) -> "Directions":
        """With each view's components times its (K, n) matrix."""
        triples = list(zip(self.weights, self.offsets, mixes, strict=False))
        return Directions([w @ m for w, _, m in triples], [o @ m for _, o, m in triples])

    def __call__(self, features: Sequence[Tensor]) -> Tensor:
        """(views, rows, K) components."""
        parts = zip(features, self.weights, self.offsets, strict=True)
        return torch.stack([view @ weights - offset for view, weights, offset in parts])


@dataclass(frozen=True)
class LinearFit:
    """Ridge CCA with as many of the components asked for as there is room for.

    Attributes:
        ridges: What was added to each view's variances.
        held_out: (K,) correlations on the rows that chose them.
        components: (views, sampled rows, K) from fits without each row; NaN if there was none.
    """

    directions: Directions
    ridges: list[float]
    held_out: Tensor
    components: Tensor


class RidgePath:
    """The solutions for one set of moments, at any ridges.

    Attributes:
        room: The most components that two of the views vary in.
    """

    def __init__(self, moments: ViewMoments) -> None:
        covariance, self.means = moments.covariance(), moments.means()
        where = spans(moments.widths)
        self.variances, self.axes = zip(
            *[principal_axes(covariance[s, s]) for s in where], strict=True
        )
        half = torch.cat([axes.T @ covariance[s] for axes, s in zip(self.axes, where, strict=True)])
        self.cross = torch.cat(
            [half[:, s] @ a for a, s in zip(self.axes, where, strict=True)], dim=1
        )
        self.ranks = [len(variances) for variances in self.variances]
        self.room = sorted(self.ranks)[-2]
        for span in spans(self.ranks):
            self.cross[span, span] = 0

    def require(self, count: int, names: Sequence[str]) -> "RidgePath":
        """Two views are enough to share a component, so a third need only vary."""
        if self.room < count or not min(self.ranks):
            rank, name = min(zip(self.ranks, names, strict=True))
            raise CollapseError(
                f"{name} has collapsed: it varies in only {rank} independent directions on the "
                f"training rows, too few for {count} components"
            )
        return self

    def _vectors(self, gains: Tensor, count: int) -> list[Tensor]:
        """Each view's (settings, rank, count) unit vectors, given (settings, all ranks) gains."""
        # Single precision is enough to compare settings.
        gains = gains.float() if len(gains) > 1 else gains
        whole = self.cross.to(gains)
        if len(self.ranks) == 2:
            narrow, wide = spans(self.ranks)[:: (step := 1 if self.ranks[0] == self.room else -1)]
            cross = (whole[narrow, wide] * gains[:, narrow, None]).mul_(gains[:, None, wide])
            first = leading_eigenvectors(cross, count, squared=True)
            return [first, normalize(cross.mT @ first, dim=1)][::step]
        coupling = (whole * gains[..., None]).mul_(gains[:, None])
        parts = leading_eigenvectors(coupling, count).split(self.ranks, dim=1)
        vectors = torch.cat([normalize(part, dim=1) for part in parts], dim=1)
        order = (coupling @ vectors * vectors).sum(1, True).argsort(descending=True, stable=True)
        return list(vectors.take_along_dim(order, dim=2).split(self.ranks, dim=1))

    def weights(self, ridges: Tensor, count: int) -> list[Tensor]:
        """Each view's (settings, width, count) for (settings, views) ridges. The components have
        unit variance and fall in correlation net of the ridges; those without room are 0."""
        gains = [(v + r[:, None]).rsqrt() for v, r in zip(self.variances, ridges.T, strict=True)]
        found = []
        for vectors, gain, axes, variances in zip(
            self._vectors(torch.cat(gains, dim=1), min(count, self.room)),
            *(gains, self.axes, self.variances),
            strict=True,
        ):
            part = gain[..., None] * vectors
            part = part / (variances[None] @ part.square()).sqrt().clamp_min(1e-150)
            found.append(pad(axes @ part, (0, count - part.shape[2])))
        return found

    def solve(self, ridges: Sequence[float], count: int) -> Directions:
        weights = self.weights(self.cross.new_tensor([list(ridges)]), count)
        return Directions.centred([own[0] for own in weights], self.means)


class RidgeChoice:
    """The ridges that do best when each of the first ``n_folds`` ``parts`` is held out.

    Args:
        ridges: By default they are chosen: first for all views, and then for each.
        alike: Stop after the first of those steps.
    """

    def __init__(
        self,
        parts: Sequence[ViewMoments],
        n_folds: int,
        count: int,
        ridges: Sequence[float] | None = None,
        alike: bool = False,
    ) -> None:
        rests = (reduce(add, [*parts[:n], *parts[n + 1 :]]) for n in range(n_folds))
        self._size = sum(parts[0].widths) ** 2
        self.paths = in_parallel(RidgePath, rests, size=self._size)
        self._scatters = [part.covariance() * part.count for part in parts[:n_folds]]
        self._count, like = count, self._scatters[0]
        if ridges is None:
            scales = torch.stack([v[:10].mean().nan_to_num(1) for v in self.paths[0].variances])
            grid = _RIDGES.to(like)[:, None] * scales
            best = self._best(grid)
            is_large = len(best) > 2 and sum(self.paths[0].ranks) > FULL_RANK
            is_alike = alike or is_large or len(best) > _SEPARATE_VIEWS
            for view in range(0 if is_alike else len(best)):
                best = self._best(grid.where(torch.arange(len(best)).to(like) == view, best))
            ridges = best.tolist()
        self.ridges = list(ridges)
        self.held_out = self._correlations(like.new_tensor([self.ridges]))[0]

    def _correlations(self, ridges: Tensor) -> Tensor:
        """(settings, K) pooled over the folds, for (settings, views) ridges."""

        def products(path: RidgePath, scatter: Tensor) -> Tensor:
            weights = path.weights(ridges, self._count)
            where = spans(widths := [view.shape[1] for view in weights])
            joined = torch.cat(weights, dim=1)
            terms = torch.stack([scatter[:, s] @ joined[:, s] * joined for s in where], dim=3)
            return torch.stack([view.sum(dim=1) for view in terms.split(widths, 1)], dim=3)

        found = in_parallel(products, self.paths, self._scatters, size=self._size)
        return mean_pairwise(torch.stack(found).sum(dim=0))

    def _best(self, ridges: Tensor) -> Tensor:
        batches = ridges.split(max(1, AMPLE_VALUES // self._scatters[0].numel()))
        found = torch.cat([self._correlations(batch) for batch in batches])
        # By their plain mean, one source that is smeared over many components would win.
        return ridges[(found * found.abs()).sum(dim=1).argmax()]


def _mean_variance(view: Tensor) -> float:
    known = view[~view[:, 0].isnan()] if may_have_gaps(view[:, 0]) else view
    return float(known.norm().square() / known.numel() - known.mean(dim=0).square().mean())


def _moments(blocks: Iterable[Sequence[Tensor]], widths: list[int]) -> ViewMoments:
    return reduce(ViewMoments.add, blocks, ViewMoments(widths))


def _fit(
    features: Features,
    rows: Rows,
    count: int,
    shares: Sequence[float] | None,
    alike: bool,
    fewest: int,
) -> LinearFit:
    """A large view is solved for in its strong directions, and a wide one in its rows' space."""
    sample = rows.ample()
    full, folds = features(sample.take().views), sample.folds()
    cut = partial(strong_axes, n_components=count, is_rough=alike)
    strong = in_parallel(cut, full, size=full[0].numel())
    spaces = [row_space(v) if axes is None else None for v, axes in zip(full, strong, strict=True)]

    def every_block() -> Iterator[list[Tensor]]:
        yield full
        rest = rows.at(np.setdiff1d(rows.index, sample.index, assume_unique=True))
        yield from (features(block.views) for block in rest)

    def bases(blocks: Iterable[Sequence[Tensor]]) -> list[Tensor | None]:
        found = with_partners(strong, full, blocks)
        return [space if axes is None else axes for space, axes in zip(spaces, found, strict=True)]

    trains = (folds > 0).nonzero()[:, 0].split(4 * rows.block_rows)
    views = in_bases(full, used := bases([view[block] for view in full] for block in trains))
    widths = [view.shape[1] for view in views]
    # A further fold settles little once many rows are held out. Strong directions have seen the
    # pairing of all folds but the first.
    is_cut, enough = any(axes is not None for axes in strong), FEW_ROWS / (2 + sum(widths) / 100)
    n_folds = 1 if is_cut else 1 + int((folds.bincount().cumsum(0)[:-1] < enough).sum())
    masks = [folds.clamp_max(n_folds) == fold for fold in range(n_folds + 1)]
    parts = [_moments([[view[mask] for view in views]], widths) for mask in masks]
    ridges = shares and [s * _mean_variance(view) for s, view in zip(shares, full, strict=True)]
    choice = RidgeChoice(parts, n_folds, count, ridges, alike)

    components = full[0].new_full((len(full), len(folds), count), torch.nan)
    fits = [path.solve(choice.ridges, count) for path in choice.paths]
    for fit, mask in zip(fits, masks, strict=False):
        is_turned = (torch.cat(fit.weights) * torch.cat(fits[0].weights)).sum(dim=0) < 0
        components[:, mask] = fit([view[mask] for view in views]) * torch.where(is_turned, -1, 1)

    if is_cut or sample is not rows:
        used = bases(every_block())
        parts = [_moments((in_bases(block, used) for block in every_block()), widths)]
    path = RidgePath(reduce(add, parts)).require(fewest, rows.data.names)
    found = path.solve(choice.ridges, count := min(count, path.room))
    weights = [w if b is None else b.double() @ w for w, b in zip(found.weights, used, strict=True)]
    directions = Directions(weights, found.offsets)
    return LinearFit(directions, choice.ridges, choice.held_out[:count], components[..., :count])


def fit_linear(
    features: Features,
    rows: Rows,
    n_components: int,
    ridges: Sequence[float] | None = None,
    alike: bool = False,
    fewest: int = 1,
) -> LinearFit:
    """Ridge CCA on all ``rows``.

    Where views agree closely, the error of a filled cell outweighs what its row adds. Such rows
    are then left out.

    Args:
        ridges: One a view, as shares of its mean variance; by default cross-validated.
        alike: Choose one ridge for all views, and solve each large view in its strong directions.
            That takes far less time.
        fewest: With room for fewer components than this, the views have collapsed.
    """
    fit = _fit(features, rows, n_components, ridges, alike, fewest)
    complete = is_complete(rows.ample().take().views)
    if complete.all() or complete.sum() < max(FEWEST_COMPLETE, rows.row_values):
        return fit

    def of_complete_rows(views: list[Tensor]) -> list[Tensor]:
        kept = is_complete(views)[:, None]
        return [view.where(kept, torch.nan) for view in features(views)]

    with suppress(CollapseError):
        rival = _fit(of_complete_rows, rows, n_components, ridges, alike, len(fit.held_out))
        return max(
            fit, rival, key=lambda f: float(component_correlations(f.components[:, complete]).sum())
        )
    return fit
