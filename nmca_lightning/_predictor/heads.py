"""New linear heads for a predictor whose features stay as they are."""

from collections.abc import Sequence
from copy import deepcopy

import torch
from torch import Tensor

from nmca_lightning._data.rows import Rows
from nmca_lightning._predictor.predictor import CALIBRATION_ROWS, Predictor
from nmca_lightning.solvers.lagged import fit_lagged
from nmca_lightning.solvers.linear import Directions, LinearFit, RidgeChoice, fit_linear
from nmca_lightning.solvers.sharing import separate
from nmca_lightning.solvers.sparse import fit_sparse


def fit_heads(predictor: Predictor, rows: Rows, ridges: Sequence[float] | None = None) -> LinearFit:
    """Ridge CCA of the prepared channels of a predictor that has no networks."""
    count, steps = predictor.n_components, [step.linearize for step in predictor.preparation]
    fit = None if predictor.record.adjusts else fit_lagged(steps, rows, count, ridges)
    return fit or fit_linear(predictor.features, rows, count, ridges)


@torch.no_grad()
def with_new_heads(
    predictor: Predictor,
    rows: Rows,
    n_components: int | None,
    ridges: Sequence[float] | None = None,
) -> tuple[Predictor, Tensor]:
    """A copy whose heads are fitted to ``rows`` alone, as is its adjustment for covariates.

    Args:
        n_components: How many ridge CCA, or sparse CCA, is to find. None keeps the present heads.
        ridges: By default chosen by cross-validation.

    Returns:
        The copy, and (views, K) how strongly each view takes part in each component. Components of
        three or more views are rotated so that each belongs to as few as it can.
    """
    copy, n_views = deepcopy(predictor), len(predictor.shapes)
    shares: Sequence[float] = [0.0] * n_views
    if n_components is not None:
        copy.fit_adjustment(rows)
        copy.n_components = n_components
        if sizes := copy.record.n_selected:
            directions, strengths = fit_sparse(copy.features, rows, n_components, sizes)
            copy.set_heads(directions)
            return copy, strengths
        if n_views == 2:
            fit = fit_linear(copy.features, rows, n_components, ridges)
        else:
            # Unlike ridges would hide which views take part.
            fit = RidgeChoice(copy.features, rows, n_components, ridges, alike=True).solve()
        copy.set_heads(fit.directions)
        shares = fit.ridges
    if n_views == 2:
        return copy, torch.ones(2, copy.n_components, dtype=torch.float64)
    features = copy.features(rows.sample(CALIBRATION_ROWS).take().views)
    units = [float((x - x.nanmean(dim=0)).square().nanmean()) for x in features]
    heads = Directions(*([head[name] for head in copy.heads] for name in ("weights", "offsets")))
    rotated, strengths = separate(
        heads, heads(features), [s * u for s, u in zip(shares, units, strict=True)]
    )
    copy.set_heads(rotated)
    return copy, strengths
