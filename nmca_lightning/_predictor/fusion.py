"""The stored reliability of each view, and the shared estimate that follows from it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nmca_lightning._numerics.splines import side_by_side
from nmca_lightning._predictor.fitted import Fitted, filled
from nmca_lightning._predictor.preparation import Preparation, Unscaled
from nmca_lightning.solvers import reliability
from nmca_lightning.solvers.reliability import Errors, fuse, view_variances


def _row_errors(
    views: Sequence[Any],
    prepared: Sequence[Any],
    preparation: Preparation,
    maps: Sequence[Tensor],
    with_terms: bool,
) -> tuple[Tensor, Tensor]:
    """The ``known`` covariances and the ``terms`` that ``Errors.covariances`` takes."""
    parts = [
        weights.new_zeros(1, 1, 1) if view is None else step.errors(view, estimate, weights)
        for view, estimate, step, weights in zip(views, prepared, preparation, maps, strict=True)
    ]
    known = torch.stack(torch.broadcast_tensors(*parts))
    if not with_terms:
        return known, known.new_zeros(0)
    absent = next(view for view in views if view is not None)[:, :1] * torch.nan
    found = [
        reliability.error_terms(
            step.linearizer.curves, (absent.expand(-1, len(own)) if v is None else v).T.double()
        )
        for v, step, own in zip(views, preparation.curves, maps, strict=True)
    ]
    terms, tails = (torch.cat(part, dim=-2) for part in zip(*found, strict=True))
    return known + reliability.carry(tails, maps), terms


class Fusion(Fitted):
    """Weighs each view by the inverse covariance of its components' error.

    That is one variance a component. Where the components are linear in the prepared channels, the
    errors of those channels add to it, row by row.

    Tensors:
        unshared, levels: Those of ``Errors``; ``levels`` is empty unless the curves are fine.
        weights: (channels, K) the views' linear maps; empty if some view has none.
        scales: (views, K) bring the posterior means of forward models to one scale.
    """

    def __init__(self, n_views: int, n_components: int) -> None:
        ones = filled(1, n_views, n_components)
        super().__init__(unshared=ones, scales=ones, levels=filled(0, 0), weights=filled(0, 0))

    def fit(
        self, components: Tensor, views: Sequence[Tensor], preparation: Preparation, maps: Any
    ) -> None:
        """From (views, rows, K) components, and each view's (channels, K) linear map or None."""
        self.set(**Fusion(len(views), components.shape[2]).tensors)
        if any(own is None for own in maps) or any(isinstance(s, Unscaled) for s in preparation):
            self.set(unshared=view_variances(components))
            return
        linearizers, scales = (
            [step.linearizer for step in preparation.curves],
            self["scales"].clone(),
        )
        for index, own in enumerate(linearizers):
            if own.sensors is not None:
                scales[index] = 1 / (own.factors.loadings.T @ maps[index]).norm(dim=0)
        components, maps = components * scales[:, None], list(map(torch.mul, maps, scales))
        self.set(weights=torch.cat(maps), scales=scales, unshared=view_variances(components))
        are_fine = bool(linearizers) and all(own.is_fine for own in linearizers)
        prepared = [step(view) for step, view in zip(preparation, views, strict=True)]
        known, terms = _row_errors(views, prepared, preparation, maps, are_fine)
        if known.masked_fill(components[..., :1, None].isnan(), 0).any() or are_fine:
            values = side_by_side([view.flatten(1) for view in views])
            power = (values - values.nanmean(dim=1, keepdim=True)).square().nanmean(1, keepdim=True)
            self.set(
                **vars(reliability.fit_errors(known, terms, power.nan_to_num(), maps, components))
            )

    def forward(
        self,
        components: Tensor,
        views: Sequence[Any],
        prepared: Sequence[Any],
        preparation: Preparation,
    ) -> Tensor:
        """(rows, K) from (views, rows, K) components, NaN for each view that a row lacks."""
        if not self["weights"].numel():
            return fuse(components, self["unshared"].diag_embed()[:, None])
        maps = self["weights"].split([len(step["means"]) for step in preparation])
        known, terms = _row_errors(views, prepared, preparation, maps, bool(self["levels"].numel()))
        covariances = Errors(self["levels"], self["unshared"]).covariances(known, terms, maps)
        return fuse(components * self["scales"][:, None], covariances)
