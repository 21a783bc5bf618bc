"""The forward model: each channel is g(its mixture of factors + noise) + noise, with a rising g.

About a row's current mixtures the model is linear, with a precision for every cell: g's squared
slope over the noise. A saturated or clipped cell thus counts for little, and a missing one for
nothing. Values are laid out (channels, rows).
"""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from nmca_lightning._numerics.linalg import (
    conjugate_gradients,
    quadratic_forms,
    times,
    weighted_grams,
)
from nmca_lightning._numerics.moments import may_have_gaps
from nmca_lightning._numerics.splines import (
    Basis,
    Curves,
    EvenBasis,
    evenly,
    growth,
    log_slope_penalty,
)
from nmca_lightning.solvers.factors import Factors, Posterior
from nmca_lightning.solvers.marginals import Marginals

# Of the Student-t noise, which keeps a gross error in one cell from moving the factors.
_DEGREES = 8
# The knots of g span this many deviations of the mixture, either way.
_REACH = 3.75
_MAX_ROUNDS = 20
# The least variance of a mixture's noise, at which single precision still solves for the factors.
_LEAST_NOISE = 1e-5


@dataclass(frozen=True)
class Sensors:
    """A fitted forward model.

    Attributes:
        factors: The mixtures, with the noise that enters before g.
        response: g, from mixtures of about unit variance to the channels' own units.
        noise: (channels, 1) the variance of the noise that enters after g.
    """

    factors: Factors
    response: Curves
    noise: Tensor

    def select(self, channels: slice) -> "Sensors":
        factors = Factors(*[part[channels] for part in vars(self.factors).values()])
        return Sensors(factors, self.response.select(channels), self.noise[channels])

    def linearized(self, values: Tensor, mixtures: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """About ``mixtures``: each cell's precision and residual in their units, and g's slope."""
        heights, slopes = self.response.evaluate(mixtures)
        residuals = ((values - heights) / slopes).nan_to_num(0)
        variances = self.factors.noise + self.noise / slopes.square()
        robust = (_DEGREES + 1) / (_DEGREES * variances + residuals.square())
        return ~values.isnan() * robust if may_have_gaps(values) else robust, residuals, slopes

    def refine(self, values: Tensor, scores: Tensor, n_steps: int) -> Tensor:
        """Gauss-Newton steps from (rank, rows) ``scores`` to the posterior's mode."""
        loadings = self.factors.loadings
        for _ in range(n_steps):
            mixtures = loadings @ scores
            precision, residuals, _ = self.linearized(values, mixtures)
            step = Posterior(loadings, precision, mixtures + residuals).means - scores
            # The linearization holds only nearby, so no mixture moves by more than a deviation.
            scores = scores + step / (loadings @ step).abs().amax(dim=0).clamp_min(1)
        return scores

    def covariances(self, values: Tensor, mixtures: Tensor) -> Tensor:
        """(rows, rank, rank) of the factors, about the ``mixtures`` at their mode."""
        precision, residuals, _ = self.linearized(values, mixtures)
        return Posterior(self.factors.loadings, precision, residuals).covariances

    def rescaled(self, offsets: Tensor, scales: Tensor, dtype: torch.dtype) -> "Sensors":
        """The model of ``offsets + scales * values``, each (channels, 1), at another precision."""
        factors = Factors(*[part.to(dtype) for part in vars(self.factors).values()])
        heights = offsets + scales * self.response.coefficients
        response = Curves(EvenBasis(self.response.basis.knots.to(dtype)), heights.to(dtype))
        return Sensors(factors, response, (self.noise * scales.square()).to(dtype))

    @cached_property
    def _working(self) -> tuple["Sensors", Tensor, Tensor]:
        """The same model as it is quickest to use, and the offsets and scales of its values."""
        model, heights = self, self.response.coefficients
        width, rank = self.factors.loadings.shape
        is_eager = not torch.compiler.is_exporting()
        if rank > width and is_eager:
            # One view of a joint model sees only as many factors as it has channels.
            seen = torch.linalg.qr(self.factors.loadings.T).R.T
            model = replace(self, factors=replace(self.factors, loadings=seen))
        scales = 1 / (heights[:, -1:] - heights[:, :1])
        offsets = -scales * heights[:, heights.shape[1] // 2, None]
        is_noisy = is_eager and heights.is_cpu and self.factors.noise.min() > 0.99 * _LEAST_NOISE
        dtype = torch.float32 if is_noisy else torch.float64
        return model.rescaled(offsets, scales, dtype), offsets, scales

    def infer(self, values: Tensor, guesses: Tensor) -> Tensor:
        """(channels, rows) the likeliest mixtures, starting from a guess of each."""
        model, offsets, scales = self._working
        loadings = model.factors.loadings
        values = offsets.addcmul(values, scales).to(loadings).contiguous()
        guesses = guesses.to(loadings).nan_to_num(0).clamp(-2 * _REACH, 2 * _REACH)
        precision = model.linearized(values, guesses)[0]
        # A guess is the less sure the further out it lies.
        precision = precision / (1 + precision * (guesses / 10).square())
        # Spare channels average out the errors of the guesses, which leaves less to correct.
        n_steps = min(5, -(-8 * loadings.shape[1] // len(loadings)))
        scores = model.refine(values, Posterior(loadings, precision, guesses).means, n_steps)
        return (loadings @ scores).double()

    def errors(self, values: Tensor, mixtures: Tensor, weights: Tensor) -> Tensor:
        """(rows, K, K) the covariance of the inferred ``mixtures``, behind (channels, K) B."""
        model, offsets, scales = self._working
        loadings = model.factors.loadings
        values = offsets.addcmul(values, scales).to(loadings).contiguous()
        covariances = model.covariances(values, mixtures.to(loadings).contiguous()).double()
        carried = loadings.T.double() @ weights
        return torch.einsum("rab,ak->rkb", covariances, carried) @ carried


class _Scoring:
    """Fisher scoring of the likelihood, in Laplace's approximation, for standardised values.

    A channel's parameters are its loadings, the middle coefficient of g and g's log-slopes.
    """

    def __init__(self, values: Tensor, basis: Basis, rank: int) -> None:
        self.values, self.basis, self.rank = values, basis, rank
        # Rounding leaves at least this variance, even where a curve predicts a pile of ties.
        spacings = Marginals(values).quantiles[0].diff()
        self.least = spacings.where(spacings > 0, torch.inf).amin(dim=1, keepdim=True).square() / 12
        self.seen, self.middle = ~values.isnan(), basis.size // 2
        self.penalty = log_slope_penalty(basis.size - 1, 0, 0.3).to(values)

    def model(self, parameters: Tensor, before: Tensor, after: Tensor) -> Sensors:
        loadings, level, log_slopes = parameters.tensor_split([self.rank, self.rank + 1], dim=1)
        heights = pad((log_slopes.exp() * self.basis.gaps).cumsum(dim=1), (1, 0))
        response = Curves(self.basis, heights - heights[:, self.middle, None] + level)
        return Sensors(Factors(torch.zeros_like(before), loadings, before), response, after)

    def gradient(self, parameters: Tensor, at: "_Linearization") -> Tensor:
        """Of the negative log-likelihood, with the noise and the cells' robust weights fixed."""
        weights = at.precision / at.slopes.square()
        with torch.inference_mode(False), torch.enable_grad():
            parameters = parameters.clone().requires_grad_()
            model = self.model(parameters, at.model.factors.noise, at.model.noise)
            loadings, values = model.factors.loadings, self.values.nan_to_num(0)
            heights, slopes = model.response.evaluate(loadings @ at.scores)
            # The mode moves with the parameters, which a Newton step of zero length tells autograd.
            pull = (weights * slopes * (values - heights)).T @ loadings
            scores = at.scores + times(at.covariances, pull - pull.detach()).T
            heights, slopes = model.response.evaluate(loadings @ scores)
            # This trace has the gradient of the log-determinant of the factors' precision.
            trace = slopes.square() * quadratic_forms(loadings, at.covariances)
            log_slopes = parameters[:, self.rank + 1 :]
            cost = (
                scores.square().sum()
                + (weights * ((values - heights).square() + trace)).sum()
                + (log_slopes @ self.penalty * log_slopes).sum()
            )
            return torch.autograd.grad(cost / 2, parameters)[0]

    def step(self, gradient: Tensor, at: "_Linearization") -> Tensor:
        """The Newton step, with what the rows' factors would absorb taken out of the curvature."""
        loadings, rank, first = at.model.factors.loadings, self.rank, self.rank + 1
        mixtures = (loadings @ at.scores).clamp(-_REACH, _REACH)
        # How a mixture would have to move to match each of g's parameters. The loadings' are the
        # scores, which all channels have in common.
        effects = self.basis.isplines(mixtures, with_constant=True)
        effects[:, 1 : self.middle + 1] -= 1
        effects[:, 1:] *= at.model.response.steps[..., None]
        effects /= at.slopes[:, None]
        # A cell that decides its own mixture informs the fit through the density of that mixture.
        counts = torch.zeros_like(gradient[:, first:])
        counts.scatter_add_(1, self.basis.locate(mixtures)[0] + 1, 2 * at.leverages)
        counts = torch.cat([at.leverages.sum(dim=1, keepdim=True).expand(-1, first), counts], dim=1)
        own = (counts + 1).diag_embed() + pad(self.penalty, (first, 0, first, 0))

        def product(change: Tensor) -> Tensor:
            moved = change[:, :rank] @ at.scores + times(effects.mT, change[:, rank:])
            moved *= at.precision
            moved -= at.precision * (loadings @ times(at.covariances, moved.T @ loadings).T)
            return torch.cat([moved @ at.scores.T, times(effects, moved)], 1) + times(own, change)

        weights, blocks = at.precision * (1 - at.leverages), own.clone()
        blocks[:, :rank, :rank] += weighted_grams(at.scores.T, weights.T)
        for part, scale, block in zip(
            *(x.split(16) for x in (effects, weights, blocks)), strict=True
        ):
            weighted = part * scale[:, None]
            block[:, rank:, rank:] += weighted @ part.mT
            block[:, rank:, :rank] += weighted @ at.scores.T
        blocks[:, :rank, rank:] = blocks[:, rank:, :rank].mT
        return conjugate_gradients(product, blocks, -gradient).nan_to_num(0)

    def noises(self, at: "_Linearization") -> tuple[Tensor, Tensor]:
        """The variances before and after g, each scaled by its squared residuals over those that
        the model expects."""
        before, after = at.model.factors.noise, at.model.noise
        share = before / (before + after / at.slopes.square())
        found, expected = at.precision * at.residuals.square(), self.seen * (1 - at.leverages)

        def updated(noise: Tensor, share: Tensor) -> Tensor:
            # Few channels cannot tell whose noise it is, so each leans a little on the typical one.
            over = (share * found).sum(dim=1, keepdim=True) + 10 * noise.median() / noise
            under = (share * expected).sum(dim=1, keepdim=True) + 10
            return (noise * (over / under).clamp(0.1, 10)).clamp_min(1e-10)

        before = updated(before, share).clamp_min(_LEAST_NOISE)
        return before, updated(after, 1 - share).maximum(0.003 * before).maximum(self.least)


class _Linearization:
    """A model about the rows' (rank, rows) factor ``scores``."""

    def __init__(self, model: Sensors, values: Tensor, scores: Tensor) -> None:
        self.model, self.scores, loadings = model, scores, model.factors.loadings
        self.precision, self.residuals, self.slopes = model.linearized(values, loadings @ scores)
        self.covariances = Posterior(loadings, self.precision, self.residuals).covariances
        spread = quadratic_forms(loadings, self.covariances)
        self.leverages = (self.precision * spread).clamp(0, 1)
        variances = model.noise + model.factors.noise * self.slopes.square()
        errors = (self.residuals * self.slopes).square() / variances
        cells = ~values.isnan() * variances.log() + (_DEGREES + 1) * (errors / _DEGREES).log1p()
        volume = torch.linalg.slogdet(self.covariances).logabsdet.sum()
        self.cost = float(cells.sum() + scores.square().sum() - volume) / 2


def fit_sensors(values: Tensor, guesses: Tensor, factors: Factors, pieces: int) -> Sensors:
    """Fit the forward model to ``values``, in which missing cells are NaN.

    Args:
        guesses: Of each cell's mixture, standardised, and rising with its value.
        factors: A model of the guesses.
    """
    marginals, rank = Marginals(values), factors.loadings.shape[1]
    values = torch.where(marginals.varies[:, None], marginals.standardise(values), torch.nan)
    values, guesses = values.float(), guesses.float()
    factors = Factors(*[part.float() for part in vars(factors).values()])
    reach = torch.full_like(factors.noise, _REACH)
    scoring = _Scoring(values, EvenBasis(evenly(-reach, reach, pieces + 1)), rank)
    log_slopes = Marginals(guesses).slopes_to(Marginals(values), scoring.basis.sites).log()
    parameters = torch.cat([factors.loadings, 0 * reach, log_slopes], dim=1)
    heights, slopes = scoring.model(parameters, reach, reach).response.evaluate(guesses)
    parameters[:, rank] = (values - heights).nanmedian(dim=1).values.nan_to_num()
    # Noise before g is told from a further source only where channels are to spare.
    share = 0.5 if 3 * rank <= 2 * len(values) else 0.05
    magnified = slopes.pow(-2).nanmean(dim=1, keepdim=True).nan_to_num(1)
    after = scoring.least.maximum((1 - share) * factors.noise / magnified)
    noises = (share * factors.noise).clamp_min(_LEAST_NOISE), after
    scores, rate, best = factors.given(guesses).means, 1.0, None
    for _ in range(_MAX_ROUNDS):
        model = scoring.model(parameters, *noises)
        at = _Linearization(model, values, model.refine(values, scores, 2))
        gain = torch.inf if best is None else best.cost - at.cost
        best, rate = (at, rate) if best is None or gain > 0 else (best, rate / 2)
        if abs(gain) < 2e-3 * values.shape[1] * (len(values) - rank) or rate < 0.2:
            break
        step = rate * scoring.step(scoring.gradient(parameters, at), at)
        step = step / step.abs().amax(dim=1, keepdim=True).clamp_min(1)
        step[:, rank + 1 :] = growth(step[:, rank + 1 :]).log()
        parameters = parameters + step
        noises, scores = scoring.noises(at), at.scores
    assert best is not None
    return best.model.rescaled(marginals.means, marginals.deviations, torch.float64)
