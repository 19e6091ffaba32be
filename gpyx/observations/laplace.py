"""The Vecchia-Laplace approximation (Zilber and Katzfuss 2021), for one model, in the order of slots.

At a linear predictor e, with gradient g and weight w, the data act like Gaussian ones e + g / w with noise
1 / w. The posterior mean of that working model is the next e: Newton's method, if the prior does not
depend on the noise. The coefficients of a trend are found along with the latent values.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from linear_operator.utils.errors import NotPSDError
from torch import Tensor

from gpyx.bridge.means import orthonormalizer
from gpyx.linalg.low_rank import identity_like
from gpyx.observations.families import Family

TOLERANCE = 1e-7
"""The iteration ends when no row moves by this many of its working standard deviations."""

TREND_SPREAD = 10.0
"""The standard deviation, on the scale of the link, of a weak prior that holds each direction of the trend
near a least-squares fit. Without it, separable classes or all-zero counts would send beta to infinity."""

MAX_ITERATIONS = 300
_MAX_MOVE = 2.0
_MIN_WEIGHT = 1e-8


class Problem(NamedTuple):
    """The linear predictor is `mean + columns @ beta + f`. All tensors are float64."""

    prior: Any
    family: Family
    y: Tensor  # (n,)
    mean: Tensor  # (n,)
    columns: Tensor  # (n, p)


class Working(NamedTuple):
    """The Gaussian model at one linear predictor."""

    targets: Tensor
    weights: Tensor
    predictor: Tensor  # the next one
    beta: Tensor
    beta_covariance: Tensor
    log_likelihood: Tensor  # Laplace's approximation, if the predictor is the mode


def solve(problem: Problem, start: Tensor) -> Working:
    """Iterate from `start` to the mode. The log-likelihood's gradient includes the mode's movement."""
    to_orthonormal = orthonormalizer(problem.columns.detach())
    problem = problem._replace(columns=problem.columns @ to_orthonormal)
    if not problem.prior.plan.has_observations:
        # Such conditionals are computed once and kept, so they must be recorded for the gradient.
        problem.prior.given_noise(torch.ones_like(start))

    @torch.no_grad()
    def newton_step(predictor: Tensor) -> tuple[Tensor, float]:
        step = next_predictor(problem, predictor) - predictor
        _, weights = problem.family.gradient_and_weight(problem.y, predictor)
        return step.clamp(-_MAX_MOVE, _MAX_MOVE), float((step * weights.clamp_max(1).sqrt()).abs().max())

    mode = _iterate(newton_step, start).requires_grad_(torch.is_grad_enabled())
    working = _working(problem, mode)
    value = working.log_likelihood
    if value.requires_grad:
        # The mode is a fixed point, so its adjoint is one too: a = d value / d mode + (d next / d mode).T a.
        (direct,) = torch.autograd.grad(value, mode, retain_graph=True)

        def adjoint_step(adjoint: Tensor) -> tuple[Tensor, float]:
            step = (
                direct + torch.autograd.grad(working.predictor, mode, adjoint, retain_graph=True)[0] - adjoint
            )
            return step, float(0.1 * step.norm() / (direct.norm() + 1e-3))

        value = value + _iterate(adjoint_step, direct) @ (working.predictor - working.predictor.detach())
    covariance = to_orthonormal @ working.beta_covariance @ to_orthonormal.T
    return working._replace(
        beta=to_orthonormal @ working.beta, beta_covariance=covariance, log_likelihood=value
    )


def next_predictor(problem: Problem, predictor: Tensor) -> Tensor:
    """One full step, for orthonormal columns."""
    return _working(problem, predictor).predictor


def _working(problem: Problem, predictor: Tensor) -> Working:
    prior, family, y, mean, columns = problem
    gradient, weights = family.gradient_and_weight(y, predictor)
    weights = weights.clamp_min(_MIN_WEIGHT)
    targets = predictor + gradient / weights
    system = prior.given_noise(1 / weights)
    rough = columns.T @ (family.rough_latent(y) - mean)
    stacked = torch.cat([columns, (targets - mean - columns @ rough).unsqueeze(-1)], 1)
    smoothed = system.means(stacked)
    whitened, logdet = system.whiten(stacked, smoothed)
    gram = whitened.T @ whitened
    covariance = torch.linalg.inv(gram[:-1, :-1] + identity_like(columns) / (len(y) * TREND_SPREAD**2))
    step = covariance @ gram[:-1, -1]
    following = mean + columns @ (rough + step) + smoothed[:, -1] - smoothed[:, :-1] @ step
    swap = family.log_density(y, predictor) + (gradient**2 / weights - weights.log()) / 2
    quadratic = (whitened[:, -1] - whitened[:, :-1] @ step).square().sum()
    value = swap.sum() - (quadratic + logdet) / 2
    return Working(targets, weights, following, rough + step, covariance, value)


def _iterate(propose: Callable[[Tensor], tuple[Tensor, float]], point: Tensor) -> Tensor:
    """Add the steps from `propose`, shortened if they swing, until the size that it gives is small."""
    length, last_step, smallest, since_smallest = 1.0, torch.zeros_like(point), torch.inf, 0
    for _ in range(MAX_ITERATIONS):
        step, size = propose(point)
        smallest, since_smallest = (size, 0) if size < smallest else (smallest, since_smallest + 1)
        # The second case is the floor that rounding sets.
        if size < TOLERANCE or (size < 1e-4 and since_smallest > 2):
            return point + length * step
        if size != size:
            break
        is_swinging = step @ last_step < -0.5 * (last_step @ last_step)
        length = length / 2 if is_swinging else min(1.0, 1.2 * length)
        point, last_step = point + length * step, step
    raise NotPSDError("The mode of the latent values was not found. Start from a smaller output scale.")
