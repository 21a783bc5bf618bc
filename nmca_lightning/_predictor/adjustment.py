"""Removing what covariates, depth of sequencing and the offsets of groups explain of a view."""

import math
from collections.abc import Sequence
from itertools import combinations
from typing import Any, cast

import torch
from torch import Tensor, nn

from nmca_lightning._data.rows import Rows
from nmca_lightning._data.viewset import value_codes
from nmca_lightning._numerics.linalg import leading_axes, principal_axes
from nmca_lightning._predictor.fitted import Fitted, filled
from nmca_lightning._predictor.readings import seen_sizes, size_factors
from nmca_lightning._predictor.record import Record
from nmca_lightning.errors import InputError

_MOST_KNOTS, _LINK_DEGREE, _MOST_AXES = 12, 4, 64
# Whole numbers that repeat this often may be codes, so each value also gets a term of its own.
_ROWS_PER_CODE = 5
# Covariates interact only as far as each product of their terms has this many rows.
_ROWS_PER_PRODUCT = 15


def describe_covariate(name: str, values: Tensor, is_categorical: bool) -> dict[str, Any]:
    """The knots and levels of a covariate's terms, from its (rows,) codes."""
    known = values[~values.isnan()]
    levels, knots = known.unique(), known[:0]
    if is_categorical and 2 * len(levels) > len(known):
        raise InputError(
            f"The covariate {name!r} has {len(levels)} levels in {len(known)} rows, so removing it "
            "would remove most of the data. Give it as groups, or as numbers"
        )
    if not is_categorical and len(levels) > 2:
        count = min(_MOST_KNOTS, round(len(known) ** (1 / 3)))
        knots = levels.quantile(torch.linspace(0, 1, max(3, count), dtype=levels.dtype))
        are_codes = (levels == levels.round()).all() and _ROWS_PER_CODE * len(levels) <= len(known)
        levels = levels if are_codes else levels[:0]
    return {"name": name, "knots": knots.tolist(), "levels": levels.tolist()}


def describe_covariates(rows: Rows) -> list[dict[str, Any]]:
    """``Record.covariates``. Each has a slope for each level of another, if the rows allow."""
    found = [
        describe_covariate(
            name, torch.as_tensor(value_codes(values[rows.index])), values.dtype.kind not in "biuf"
        )
        for name, values in sorted(rows.data.covariates.items())
    ]
    simple = [
        covariate for covariate in found if covariate["knots"] or len(covariate["levels"]) == 2
    ]
    room = rows.count / _ROWS_PER_PRODUCT - math.comb(len(simple), 2)
    for covariate in simple if room >= 0 else ():
        ends = covariate["knots"] or covariate["levels"]
        covariate["span"] = [ends[0], ends[-1]]
    for covariate in sorted(found, key=lambda covariate: len(covariate["levels"])):
        if (count := len(covariate["levels"])) > 2 and (room := room - count * len(simple)) >= 0:
            covariate["crossed"] = True
    return found


def covariate_terms(covariates: Sequence[dict[str, Any]], codes: Tensor) -> Tensor:
    """(rows, terms) a constant, a natural cubic spline of each number, an indicator of each level,
    the products of pairs that have a span, and of those with the levels that are crossed. A missing
    number counts as the middle of its range.
    """
    terms, factors, crossed = [torch.ones_like(codes[:, :1])], {}, {}
    for covariate, values in zip(covariates, codes.split(1, dim=1), strict=False):
        knots, levels = (values.new_tensor(covariate[key]) for key in ("knots", "levels"))
        terms.append(values == levels)
        if covariate.get("crossed"):
            crossed[covariate["name"]] = values == levels
        if span := covariate.get("span"):
            centred = 2 * (values - span[0]) / (span[1] - span[0]) - 1
            factors[covariate["name"]] = centred.nan_to_num(0).clamp(-1, 1)
        if len(knots):
            x, knots = ((own - knots[0]) / (knots[-1] - knots[0]) for own in (values, knots))
            x = x.nan_to_num(0.5)
            cubes = ((x - knots[:-1]).relu() ** 3 - (x - 1).relu() ** 3) / (1 - knots[:-1])
            # Large terms escape the ridge, which is there for the levels.
            terms.append(100 * torch.cat([x, cubes[:, :-1] - cubes[:, -1:]], dim=1))
    terms += [10 * first * second for first, second in combinations(factors.values(), 2)]
    terms += [crossed[a] * factors[b] for a in crossed for b in factors if a != b]
    return torch.cat(terms, dim=1).double()


def view_terms(record: Record, index: int, views: Any) -> Tensor:
    """(rows, terms) those of the covariates, and of the depth of view ``index`` of ``Views``."""
    view, context = views[index], getattr(views, "context", None)
    if context is None and record.covariates:
        names = ", ".join(repr(covariate["name"]) for covariate in record.covariates)
        raise InputError(f"This model removes the covariates {names}; pass them too")
    codes = view.flatten(1)[:, :1] if context is None else context.to(view.device)
    terms = covariate_terms(record.covariates, codes)
    if not record.depths or (depth := record.depths[index]) is None:
        return terms
    # Scaling leaves depth in the pattern of zeros.
    totals = seen_sizes(size_factors(view, depth["means"]), depth).log()
    return torch.cat([terms, covariate_terms([depth], totals)[:, 2:]], dim=1)


def _powers(index: Tensor) -> Tensor:
    """(channels, rows, powers) of a (rows, channels) index within [-1, 1]."""
    return torch.linalg.vander(index.T, N=_LINK_DEGREE + 1)


def _gains(guess: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """The leading axes of (rows, channels) values, and how far a guess of them holds along each
    and, last, in all other directions.

    A guess that is made channel by channel also points where the values do not vary. Taking it
    away would leave a pure function of the covariates there, which all views would share.
    """
    axes = leading_axes(values, min(_MOST_AXES, *values.shape))[1]
    along, wanted = guess @ axes, values @ axes
    rest = guess - along @ axes.T
    products = torch.cat([(along * wanted).sum(dim=0), (rest * values).sum()[None]])
    squares = torch.cat([along.square().sum(dim=0), rest.square().sum()[None]])
    return axes, (products / squares.clamp_min(1e-12)).clamp(0, 1)


def _damped(guess: Tensor, axes: Tensor, gains: Tensor) -> Tensor:
    return guess * gains[-1] + (guess @ axes * (gains[:-1] - gains[-1])) @ axes.T


class ViewAdjustment(Fitted):
    """What a view's (rows, features) are expected to be, given each row's covariates and group.

    A channel's expectation is a polynomial in an additive function of the covariates. The
    polynomial takes up what is left of the channel's distortion, which would otherwise look like
    an interaction that the views share.
    """

    def __init__(self) -> None:
        names = ["slopes", "limits", "link", "axes", "gains"]
        names += ["groups", "offsets", "classifier", "prior"]
        super().__init__(**{name: filled(0, 0) for name in names})

    def _from_covariates(self, terms: Tensor) -> Tensor:
        additive = terms @ self["slopes"]
        low, high = self["limits"]
        within = additive.clamp(low, high)
        index = (2 * within - low - high) / (high - low).clamp_min(1e-12)
        # Horner's rule spares an array of all the powers.
        link = torch.zeros_like(index)
        for coefficients in self["link"][..., 0].T.flip(0):
            link = torch.addcmul(coefficients, link, index)
        return additive + _damped(link, self["axes"], self["gains"])

    def fit(self, values: Tensor, terms: Tensor, groups: Tensor | None) -> None:
        gram = terms.T @ terms + 0.05 * torch.eye(terms.shape[1])
        slopes = torch.linalg.solve(gram, terms.T @ values)
        additive = terms @ slopes
        low, high = additive.aminmax(dim=0)
        powers = _powers((2 * additive - low - high) / (high - low).clamp_min(1e-12))
        gram = powers.mT @ powers + 1e-3 * torch.eye(_LINK_DEGREE + 1)
        link = torch.linalg.solve(gram, powers.mT @ (values - additive).T[..., None])
        axes, gains = _gains((powers @ link)[..., 0].T, values - additive)
        self.set(slopes=slopes, limits=torch.stack([low, high]), link=link, axes=axes, gains=gains)
        if groups is not None:
            self._fit_offsets(values - self._from_covariates(terms), groups)

    def _fit_offsets(self, values: Tensor, groups: Tensor) -> None:
        levels, own, sizes = groups.unique(return_inverse=True, return_counts=True)
        means = values.new_zeros(len(levels), values.shape[1]).index_add_(0, own, values)
        means, sizes = means / sizes[:, None], sizes[:, None].double()
        within = values - means[own]
        variances = within.square().sum(dim=0) / max(1, len(values) - len(levels)) + 1e-12
        # A small group's mean is mostly its rows' own signal, so it is shrunk as a random effect.
        between = (means.square() - variances / sizes).mean(dim=0).relu()
        offsets = means * between / (between + variances / sizes)
        offsets = _damped(offsets, *_gains(offsets[own], values))
        # Linear discriminant analysis, on the axes along which the offsets differ.
        axes = torch.linalg.svd(offsets / variances.sqrt(), False).Vh[:_MOST_AXES].T
        axes = axes / variances.sqrt()[:, None]
        spreads, turn = principal_axes((within @ axes).T.cov().reshape(axes.shape[1], -1))
        white = axes @ turn / (spreads + 1e-3).sqrt()
        centres = means @ white
        prior = sizes[:, 0].log() - centres.square().sum(dim=1) / 2
        self.set(groups=levels, offsets=offsets, classifier=white @ centres.T, prior=prior)

    def forward(self, values: Tensor, terms: Tensor, groups: Tensor) -> Tensor:
        """``values`` less their expectation. A row whose group is NaN is given the likeliest ones,
        and a group that the fit never saw has no offset."""
        values = values - self._from_covariates(terms)
        if not self["groups"].numel():
            return values
        guessed = (values.nan_to_num() @ self["classifier"] + self["prior"]).softmax(dim=1)
        weights = torch.where(groups.isnan(), guessed, groups == self["groups"])
        return values - weights @ self["offsets"]


class Adjustment(nn.ModuleList):
    """A ``ViewAdjustment`` for each view; empty in a model without covariates."""

    def resize(self, n_views: int) -> None:
        if len(self) != n_views:
            del self[:]
            self.extend(ViewAdjustment() for _ in range(n_views))

    def fit(self, function: Any, rows: Rows, record: Record) -> None:
        """Fit to what ``function`` makes of the views: a list of (rows, ...), NaN where absent."""
        self.resize(0)
        if not record.adjusts:
            return
        batch = rows.ample().take()
        found = [view.flatten(1).to(batch.views[0].device) for view in function(batch.views)]
        groups = batch.context[:, -1] if record.centres_groups else None
        self.resize(len(found))
        for index, own in enumerate(cast(list[ViewAdjustment], self)):
            values, terms = found[index], view_terms(record, index, batch.views)
            has = ~values[:, 0].isnan() & (True if groups is None else ~groups.isnan())
            own.fit(values[has], terms[has], None if groups is None else groups[has])

    def forward(self, index: int, values: Tensor, views: Any, record: Record) -> Tensor:
        """View ``index``'s adjusted values, given the ``Views`` that they come from."""
        if not len(self):
            return values
        terms = view_terms(record, index, views).to(values.device)
        context = getattr(views, "context", None)
        groups = terms[:, :1] * torch.nan if context is None else context[:, -1:].to(values.device)
        return self[index](values.flatten(1), terms, groups).view_as(values)
