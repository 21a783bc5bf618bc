"""The moments of ramps: the sums of each B-spline and all that follow it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nmca_lightning.numerics.splines import DEGREE, Basis


@dataclass(frozen=True)
class ChannelMoments:
    """Each channel's ramps on their own.

    Attributes:
        covariance: (channels, ramps, ramps).
        with_scores: (channels, ramps) covariance with the channel's normal scores.
    """

    covariance: Tensor
    with_scores: Tensor


def as_ramps(splines: Tensor) -> Tensor:
    """(channels, ramps, ...) from (channels, splines, ...), which is overwritten."""
    for index in range(splines.shape[1] - 2, 0, -1):
        splines[:, index] += splines[:, index + 1]
    return splines[:, 1:]


def _power_sums(basis: Basis, piece: Tensor, fraction: Tensor, term: Tensor, count: int) -> Tensor:
    """(channels, pieces, count) each piece's sums of ``term`` times the powers of ``fraction``."""
    sums, term = fraction.new_zeros(count, *basis.knots[:, 1:].shape), term.expand_as(fraction)
    for total in sums:
        total.scatter_add_(1, piece, term)
        term = term * fraction
    return sums.permute(1, 2, 0)


def channel_moments(
    basis: Basis, values: Tensor, scores: Tensor, weights: Tensor
) -> ChannelMoments:
    """From (channels, rows) values and their normal scores, and (rows,) weights.

    On each piece a ramp is a cubic, so the rows enter only through a few sums a piece.
    """
    (piece, fraction, _), shares, terms = basis.locate(values), weights / weights.sum(), DEGREE + 1
    powers = _power_sums(basis, piece, fraction, shares, 2 * terms - 1)
    with_powers = _power_sums(basis, piece, fraction, scores * shares, terms)
    splines = values.new_zeros(len(values), basis.size, powers.shape[1], terms)
    for offset, polynomial in enumerate(basis.polynomials.unbind(1)):
        splines.diagonal(-offset, 1, 2)[:] = polynomial.transpose(0, 1)
    ramps = as_ramps(splines)
    ramps[..., 0] -= torch.einsum("crpa,cpa->cr", ramps, powers[..., :terms])[..., None]
    weighted = torch.einsum("crpa,cpab->crpb", ramps, powers.unfold(2, terms, 1))
    covariance = weighted.flatten(2) @ ramps.flatten(2).mT
    with_scores = torch.einsum("crpa,cpa->cr", ramps, with_powers)
    # Any values do for a channel that is constant on these rows: only its prior moves it.
    varies = (with_scores.sum(dim=1) > 1e-9)[:, None]
    return ChannelMoments(
        torch.where(varies[..., None], covariance, torch.eye(basis.size - 1).double()),
        torch.where(varies, with_scores, 1),
    )
