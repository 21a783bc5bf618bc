"""The rows on which curves are learned and compared, and what a kind of curve makes of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from nmca_lightning._data.rows import Rows
from nmca_lightning._numerics.linalg import component_correlations
from nmca_lightning._numerics.moments import ViewMoments, is_complete, present, spans
from nmca_lightning._numerics.splines import DEGREE, Curves, interpolate
from nmca_lightning.solvers.curves.linearizer import FINE_PIECES, Linearizer, compress, linearize
from nmca_lightning.solvers.factors import Factors
from nmca_lightning.solvers.linear import (
    FEWEST_COMPLETE,
    Directions,
    LinearFit,
    RidgePath,
    fit_linear,
)
from nmca_lightning.solvers.marginals import Marginals
from nmca_lightning.solvers.robust import robust_residuals

# The covariance of this many spline coefficients takes half a gigabyte.
MAX_COEFFICIENTS = 8000
# More components than this slow a fit greatly, and hardly change its curves.
MOST_COMPONENTS = 10


class Solution(NamedTuple):
    """Each view's curves, and the heads if they were fitted along with them."""

    linearizers: list[Linearizer]
    directions: Directions | None = None


@dataclass
class Candidate:
    """What a kind proposes. Nothing is solved or scored until it is needed.

    Attributes:
        kinds: The name of each view's curves.
        solve: Fits them to the sample's rows in a (rows,) mask.
        paired: Whether it fits a view's curves to the other views. If not, it may ignore the mask.
    """

    sample: "Sample"
    kinds: list[str]
    solve: Callable[[Tensor], Solution]
    paired: bool = False

    @cached_property
    def tested(self) -> Solution:
        return self.solve(self.sample.fitting)

    @cached_property
    def linear(self) -> LinearFit:
        """Cross-validated ridge CCA behind the curves."""
        features = partial(linearize, self.tested.linearizers)
        return fit_linear(features, self.sample.rows, self.sample.count, alike=True)

    @cached_property
    def components(self) -> Tensor:
        """(views, rows, K) from fits that never saw each row's pairing; NaN where there is none."""
        linearizers, directions = self.tested
        if directions is None:
            return self.sample.padded(self.linear.components)
        held = ~self.sample.fitting
        found = directions(linearize(linearizers, [view[held] for view in self.sample.views]))
        every = found.new_full((len(found), len(held), found.shape[2]), torch.nan)
        every[:, held] = found
        return every

    @cached_property
    def residuals(self) -> Tensor:
        """(K,) about one minus the correlations, on the rows that every kind holds out."""
        return robust_residuals(self.components[:, ~self.sample.fitting & self.sample.exact])


def count_real(components: Tensor) -> int:
    """How many of the held-out (views, rows, K) components agree by three standard errors."""
    n_rows = int((~components[..., 0].isnan()).any(dim=0).sum())
    return max(1, int((component_correlations(components) > 3 / max(1, n_rows) ** 0.5).sum()))


class Sample:
    """A bounded sample of the training rows, whose first fold is held out of every paired fit.

    Attributes:
        whole: All the training rows.
        count: The components that curves are learned from.
        is_guess: Whether that number is not the user's.
        widths: Each view's channels. In a window of time, a channel has one curve at all its lags.
        view_size: The mean number of values in a view.
        fitting, everything: (rows,) masks without and with the held-out rows.
        fine, sources: Work that more than one step of the contest needs, once it is done.
    """

    def __init__(self, rows: Rows, count: int | None, progress: Callable[[], object]) -> None:
        self.whole, self.rows, self.progress = rows, rows.quick(), progress
        self.views: list[Tensor] = self.rows.take().views
        self.widths = [view.shape[1] for view in self.views]
        self.view_size = self.rows.count * self.rows.row_values // len(self.views)
        self.has_windows = any(view.ndim > 2 for view in self.views)
        # Curves are learned from components that every view can hold.
        self.count = min(count or MOST_COMPONENTS, *(view[0].numel() for view in self.views))
        self.is_guess = count is None
        self.fitting = self.rows.folds() > 0
        self.everything = torch.ones_like(self.fitting)
        self.fine: tuple[Candidate, Curves] | None = None
        self.sources: list[tuple[Tensor, Tensor, Factors] | None] | None = None

    def padded(self, components: Tensor) -> Tensor:
        """With zeros for the components that there was no room for."""
        blank = 0 * components[..., :1].expand(-1, -1, self.count)
        return torch.cat([components, blank], dim=2)[..., : self.count]

    def too_large(self, rows_per_channel: int) -> str | None:
        """Why curves cannot be learned from all channels, if that is so."""
        if self.has_windows:
            return "the rows are windows of time"
        if (width := sum(self.widths)) > (most := MAX_COEFFICIENTS // (FINE_PIECES + DEGREE - 1)):
            return f"they take at most {most:,} channels in all, and there are {width:,}"
        # Fewer held-out rows than this could not tell kinds apart.
        needed = max(FEWEST_COMPLETE, rows_per_channel * width * 5 // 4)
        return f"{width:,} channels need {needed:,} rows" if self.rows.count < needed else None

    @cached_property
    def exact(self) -> Tensor:
        """(rows,) the complete ones, if they are enough: a filled cell hides how closely curves
        can agree."""
        return self.if_enough(is_complete(self.views), self.everything)

    def if_enough(self, rows: Tensor, otherwise: Tensor) -> Tensor:
        """The (rows,) mask, if it leaves enough to learn fine curves from and to score them."""
        counts = [int(rows[part].sum()) for part in (self.fitting, ~self.fitting)]
        enough = min(counts[0], 4 * counts[1]) >= max(FEWEST_COMPLETE, 4 * sum(self.widths))
        return rows if enough else otherwise

    def heads(
        self, features: Sequence[Tensor], weights: Tensor, ridges: Sequence[float], count: int = 0
    ) -> Directions:
        """Ridge CCA of (rows, channels) features a view, with (rows,) weights."""
        moments = ViewMoments([view.shape[1] for view in features]).add(features, weights.double())
        return RidgePath(moments).solve(ridges, count or self.count)

    def by_view(self, values: Tensor) -> list[Tensor]:
        return list(values.T.split(self.widths, dim=1))

    def filled(self, starts: Sequence[Linearizer], rates: Sequence[Tensor]) -> Tensor:
        """(channels, rows) compressed values, with each missing cell where its start expects it."""
        parts = list(map(compress, self.views, rates))
        for index, (start, view) in enumerate(zip(starts, self.views, strict=True)):
            if not is_complete([view]).all():
                known, heights = Marginals(parts[index]), Marginals(start.heights(view))
                guesses = interpolate(start(view).T, heights.quantiles[0], known.quantiles[0])
                guesses = guesses.clamp(*known.range.split(1, dim=1))
                guesses = guesses.where(known.varies[:, None], known.means)
                parts[index] = guesses.where(known.values.isnan() & present(view), known.values)
        return torch.cat(parts)

    def linearizers(self, curves: Curves, rates: Sequence[Tensor]) -> list[Linearizer]:
        """From all views' curves."""
        parts = zip(self.views, rates, spans(self.widths), strict=True)
        return [
            Linearizer.of(
                view, rate, curves.select(span).only(Marginals(compress(view, rate)).varies)
            )
            for view, rate, span in parts
        ]
