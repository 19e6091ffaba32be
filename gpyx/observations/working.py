"""Non-Gaussian data as a Gaussian working model, over any `Prior`.

Given a normal distribution of each row's linear predictor, with mean e, average the gradient g and the weight
w of its log-likelihood. The data then act like Gaussian ones e + g / w with noise 1 / w, the sites, and the
posterior under those gives the next distributions. The fixed point maximises the evidence lower bound (Opper
and Archambeau 2009). With the variances held at zero it is the mode, and the result is Laplace's
approximation (as in Zilber and Katzfuss 2021). The coefficients of a trend are found along the way.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gpyx.bridge.means import orthonormalizer
from gpyx.linalg.low_rank import TINY, Sums
from gpyx.observations.families import Observable
from gpyx.observations.newton import TOLERANCE, Step, settle
from gpyx.observations.smoothers import AtLocations, Locations, Prior

# The next three are in the family's `unit`.

TREND_SPREAD = 10.0
"""The standard deviation of a weak prior that holds each direction of the trend near a least-squares fit.
Without it, separable classes or all-zero counts would send beta to infinity."""

MAX_MOVE = 2.0
"""The most that one step changes a row's predictor. A full step can overshoot by orders of magnitude."""

MIN_WEIGHT = 1e-8
"""A row that is all but certain would otherwise get an infinite noise."""

TRAINING_TOLERANCE, FINAL_TOLERANCE = 0.05, 1e-5
"""The length of the last step, in standard deviations of the sites. The bound is off by less than its square.
Laplace's approximation is not stationary at the mode, which is therefore found to rounding."""

LEAST_PROGRESS = 0.03
"""A first step that is short already must shrink to this share, or a small change of the parameters would
have no effect, and differences of the gradient no meaning."""

ADJOINT_SLACK = 6.0
"""The gradient's share from the movement of the fixed point may be this many times less exact."""

_NUDGE = 1e-4


class Problem(NamedTuple):
    """The linear predictor is `mean + columns @ beta + f`, for each of K functions. Tensors are float64.

    K is one, except for several classes. Those share a kernel, and only their differences matter.
    """

    priors: Sequence[Prior]
    family: Observable
    y: Tensor  # (K, n)
    mean: Tensor  # (K, n)
    columns: Tensor  # (K, n, p)
    is_variational: bool
    counts: Tensor | float = 1.0  # (n,), the factor on each row's log-likelihood
    repeats: Tensor | None = None  # (n,), how many equal rows each stands for

    @property
    def num_rows(self) -> float:
        return self.y.shape[-1] if self.repeats is None else float(self.repeats.sum())


class Working(NamedTuple):
    """The Gaussian model at some moments: the predictors' means above their standard deviations."""

    targets: Tensor  # (K, n)
    weights: Tensor  # (K, n)
    moments: Tensor  # (2, K, n), the next ones
    beta: Tensor  # (K, p)
    beta_covariance: Tensor  # (K, p, p)
    log_likelihood: Tensor  # the bound or Laplace's approximation, if the moments are the fixed point


def solve(problem: Problem, start: Tensor | None = None, *, is_training: bool = False) -> Working:
    """Iterate from the moments `start`. The log-likelihood's gradient includes the fixed point's movement."""
    if start is None:
        mean, sd = problem.family.first_guess(problem.y)
        start = torch.stack([mean, sd * problem.is_variational]).detach()
    to_orthonormal = orthonormalizer(problem.columns.detach())
    problem = problem._replace(columns=problem.columns @ to_orthonormal)
    equal = _equal_rows(problem)
    working = (
        _iterate(problem, start, is_training)
        if equal is None
        else _iterate_merged(problem, start, is_training, equal)
    )
    return working._replace(
        beta=(to_orthonormal @ working.beta.unsqueeze(-1)).squeeze(-1),
        beta_covariance=to_orthonormal @ working.beta_covariance @ to_orthonormal.mT,
    )


def _equal_rows(problem: Problem) -> Locations | None:
    """The rows that agree in everything, as 0/1 answers at one place do, if there are any."""
    prior, y, mean, columns = problem.priors[0], problem.y, problem.mean, problem.columns
    # Rows with equal values could still differ in their gradients, or in the family's trials or shape.
    is_by_row = any(isinstance(part, Tensor) and part.numel() > 1 for part in vars(problem.family).values())
    if mean.requires_grad or columns.requires_grad or is_by_row or not isinstance(prior, AtLocations):
        return None
    keys = torch.cat([prior.locations.of_rows.to(y).unsqueeze(0), y, mean, columns.mT.flatten(0, 1)])
    equal = Locations.of(keys.T)
    return equal if equal.size < y.shape[-1] else None


def _iterate_merged(problem: Problem, start: Tensor, is_training: bool, equal: Locations) -> Working:
    """One row stands for all that equal it, and its site is shared out among them."""
    priors, family, y, mean, columns, is_variational, counts, _ = problem
    rows, ones = equal.of_rows, torch.ones_like(y[0])
    kept = rows.new_empty(equal.size).scatter_(0, rows, torch.arange(len(rows), device=rows.device))
    totals, repeats = equal.total(torch.stack([counts * ones, ones], -1)).unbind(-1)
    priors = [prior.on_rows(kept) for prior in priors if isinstance(prior, AtLocations)]
    merged = Problem(
        priors, family, y[:, kept], mean[:, kept], columns[:, kept], is_variational, totals, repeats
    )
    working = _iterate(merged, start[..., kept], is_training)
    return working._replace(
        targets=working.targets[:, rows],
        weights=(working.weights / totals)[:, rows] * counts,
        moments=working.moments[..., rows],
    )


def _iterate(problem: Problem, start: Tensor, is_training: bool) -> Working:
    tolerance = (
        (TRAINING_TOLERANCE if is_training else FINAL_TOLERANCE) if problem.is_variational else TOLERANCE
    )

    @torch.no_grad()
    def step_from(moments: Tensor) -> Step:
        working = working_model(problem, moments)
        limits = MAX_MOVE * problem.family.unit(problem.y) * problem.family.strides(moments[1].abs())
        return Step(working.moments - moments, working.weights.sqrt(), limits)

    moments = settle(step_from, start, tolerance, LEAST_PROGRESS)
    working = working_model(problem, moments.requires_grad_(torch.is_grad_enabled()))
    value = working.log_likelihood
    if value.requires_grad:
        value = value + _movement(working, moments, ADJOINT_SLACK * tolerance)
    return working._replace(log_likelihood=value)


def _movement(working: Working, moments: Tensor, tolerance: float) -> Tensor | float:
    """What the value gains as the moments go to the fixed point: next to nothing, but for its gradient."""
    (direct,) = torch.autograd.grad(working.log_likelihood, moments, retain_graph=True)
    scales = working.weights.detach().rsqrt()
    # A true bound is stationary there. A prior that depends on the noise, or inexact weights, spoil that.
    if (direct * scales).norm() < tolerance:
        return 0.0

    def step_from(adjoint: Tensor) -> Step:
        # The adjoint of a fixed point is one too: a = d value / d moments + (d next / d moments).T a.
        (pulled,) = torch.autograd.grad(working.moments, moments, adjoint, retain_graph=True)
        return Step(direct + pulled - adjoint, scales, scales.new_tensor(torch.inf))

    return (settle(step_from, direct, tolerance) * (working.moments - moments.detach())).sum()


def working_model(problem: Problem, moments: Tensor) -> Working:
    """One full step, for orthonormal columns."""
    priors, family, y, mean, columns, is_variational, counts, repeats = problem
    repeats = torch.ones_like(y[0]) if repeats is None else repeats
    centre, sd, unit = moments[0], moments[1] * is_variational, family.unit(y)
    log_density, gradient, weights = (counts * part for part in family.expected(y, centre, sd))
    weights = weights.clamp_min(MIN_WEIGHT / unit**2)
    targets = centre + gradient / weights
    rough = columns.mT @ (repeats * (family.rough_latent(y) - mean)).unsqueeze(-1)
    mean = mean + (columns @ rough).squeeze(-1)
    parts = zip(priors, 1 / weights, targets - mean, columns, strict=True)
    precision = 1 / (problem.num_rows * (TREND_SPREAD * unit) ** 2)
    fits = [_regress(*part, precision, is_variational) for part in parts]
    fitted, next_sd, step, covariance, evidence = map(torch.stack, zip(*fits, strict=True))
    if len(priors) > 1:
        # The classes' common part is zero in the end, but their separate sites would let it get there slowly.
        fitted = fitted - fitted.mean(0)
    elif is_variational:
        # A wider distribution changes the gradient too. Unless the mean makes way at once, both swing.
        with torch.no_grad():
            wider = counts * family.expected(y, centre, sd * (1 + _NUDGE)).gradient
            shift = (wider - gradient) / (_NUDGE * sd * weights)
        limit = MAX_MOVE * unit * family.strides(sd.detach().abs())[1]
        fitted = fitted + shift.nan_to_num(0.0) * (next_sd - sd).clamp(-limit, limit)
    # This exchanges the working model's density of each row for the true one.
    swap = log_density + (gradient**2 / weights + weights * sd**2 - weights.log()) / 2
    following = torch.stack([mean + fitted, next_sd])
    return Working(targets, weights, following, rough[..., 0] + step, covariance, swap.sum() + evidence.sum())


def _regress(
    prior: Prior, noise: Tensor, targets: Tensor, columns: Tensor, precision: float, has_variances: bool
) -> tuple[Tensor, ...]:
    """Gaussian regression: the fit, its deviations, beta, its covariance, and the log density."""
    system, stacked = prior.given_noise(noise), torch.cat([columns, targets.unsqueeze(-1)], 1)
    smoothed = system.means(stacked)
    whitened, logdet = system.whiten(stacked, smoothed)
    trend = Sums.from_gram(whitened.T @ whitened, logdet).weights(prior=precision)
    beta = trend.mean[:, 0]
    reach = columns - smoothed[:, :-1]
    fitted = smoothed[:, -1] + reach @ beta
    quadratic = (whitened[:, -1] - whitened[:, :-1] @ beta).square().sum() + precision * beta @ beta
    sd = torch.zeros_like(fitted)
    if has_variances:
        # Predictions add the error of beta, so the sites allow for it. It is vast for a level with no count.
        sd = (system.variances() + (reach @ trend.inverse_factor.T).square().sum(1)).clamp_min(TINY).sqrt()
    return fitted, sd, beta, trend.covariance, -(quadratic + logdet) / 2
