"""The stored reliability of each view, and the shared estimate that follows from it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nmca_lightning.networks.fitted import Fitted
from nmca_lightning.networks.preparation import ChannelCurves
from nmca_lightning.solvers.reliability import Errors, error_terms, fit_errors, fuse, view_variances


def _terms(curves: Sequence[ChannelCurves], views: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    parts = [
        error_terms(c.linearizer.curves, v.T.double()) for c, v in zip(curves, views, strict=True)
    ]
    return torch.cat([terms for terms, _ in parts], dim=1), torch.cat([known for _, known in parts])


class Fusion(Fitted):
    """Weighs views by one variance a component, or row by row where there are channel curves."""

    def __init__(self, n_views: int, n_components: int) -> None:
        empty = torch.zeros(0, dtype=torch.float64)
        unshared = torch.ones(n_views, n_components, dtype=torch.float64)
        super().__init__(unshared=unshared, levels=empty, weights=empty)

    def fit(self, components: Tensor) -> None:
        """From (views, rows, K) components alone."""
        empty = components.new_zeros(0)
        self.set(unshared=view_variances(components), levels=empty, weights=empty)

    def fit_channels(
        self,
        components: Tensor,
        views: Sequence[Tensor],
        curves: Sequence[ChannelCurves],
        weights: Sequence[Tensor],
    ) -> None:
        """From the errors of channels, which (channels, K) ``weights`` carry forward."""
        terms, known = _terms(curves, views)
        if curves[0]["knots"].shape[1] == 2:
            # Straight lines have no slopes to tell the channels apart; only gaps differ by row.
            errors = Errors(torch.zeros_like(terms[..., :1]), view_variances(components))
        else:
            values = torch.cat(list(views), dim=1).double()
            power = (values - values.nanmean(dim=0)).square().nanmean(dim=0)[:, None].nan_to_num()
            errors = fit_errors(terms, known, power, weights, components)
        self.set(unshared=errors.unshared, levels=errors.levels, weights=torch.cat(list(weights)))

    def forward(
        self, components: Tensor, views: Sequence[Any], curves: Sequence[ChannelCurves]
    ) -> Tensor:
        """(rows, K) from (views, rows, K) components, NaN for each view that a row lacks."""
        if not self["levels"].numel():
            return fuse(components, self["unshared"].diag_embed()[:, None])
        absent = components[0, :, :1] * torch.nan
        views = [
            absent.expand(-1, len(own["knots"])) if view is None else view
            for view, own in zip(views, curves, strict=True)
        ]
        weights = self["weights"].split([view.shape[1] for view in views])
        errors = Errors(self["levels"], self["unshared"])
        return fuse(components, errors.covariances(*_terms(curves, views), weights))
