"""Laplace's approximation for one model, over any `Prior` (as in Zilber and Katzfuss 2021).

At a linear predictor e, with gradient g and weight w, the data act like Gaussian ones e + g / w with noise
1 / w. The posterior mean of that working model is the next e: Newton's method, if the prior does not
depend on the noise. The coefficients of a trend are found along with the latent values.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from gpyx.bridge.means import orthonormalizer
from gpyx.linalg.low_rank import Sums
from gpyx.observations.families import Family
from gpyx.observations.newton import iterate

TREND_SPREAD = 10.0
"""The standard deviation, on the scale of the link, of a weak prior that holds each direction of the trend
near a least-squares fit. Without it, separable classes or all-zero counts would send beta to infinity."""

MAX_MOVE = 2.0
"""The most that one step changes a row's predictor. A full step can overshoot by orders of magnitude."""

MIN_WEIGHT = 1e-8
"""A row that is all but certain would otherwise get an infinite noise."""

ADJOINT_SLACK, ADJOINT_FLOOR = 10.0, 1e-3
"""The gradient may be this many times less exact than the mode, relative to its length plus this floor."""


class Smoother(Protocol):
    """A `Structure` for the covariance of latent values f plus noise. Columns are `(n, k)`."""

    def means(self, columns: Tensor, /) -> Tensor:
        """The posterior mean of f, given each column as the noisy values."""

    def whiten(self, columns: Tensor, means: Tensor | None = None, /) -> tuple[Tensor, Tensor]:
        """As for any `Structure`. `means` is passed along in case it saves a solve."""


class Prior(Protocol):
    """A normal distribution of f with mean zero, in float64."""

    @property
    def depends_on_noise(self) -> bool:
        """Whether its approximation changes with the noise. If not, it may keep its first call's work."""

    def given_noise(self, noise: Tensor) -> Smoother:
        """For independent noise with these variances, `(n,)`; differentiable by them."""


class Problem(NamedTuple):
    """The linear predictor is `mean + columns @ beta + f`. All tensors are float64."""

    prior: Prior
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
    if not problem.prior.depends_on_noise:
        # What it keeps must be recorded for the gradient, which the steps are not.
        problem.prior.given_noise(torch.ones_like(start))

    @torch.no_grad()
    def newton_step(predictor: Tensor) -> tuple[Tensor, float]:
        step = next_predictor(problem, predictor) - predictor
        _, weights = problem.family.gradient_and_weight(problem.y, predictor)
        # A move is measured in working standard deviations, where those exceed one.
        return step.clamp(-MAX_MOVE, MAX_MOVE), float((step * weights.clamp_max(1).sqrt()).abs().max())

    mode = iterate(newton_step, start).requires_grad_(torch.is_grad_enabled())
    working = _working(problem, mode)
    value = working.log_likelihood
    if value.requires_grad:
        # The mode is a fixed point, so its adjoint is one too: a = d value / d mode + (d next / d mode).T a.
        (direct,) = torch.autograd.grad(value, mode, retain_graph=True)

        def adjoint_step(adjoint: Tensor) -> tuple[Tensor, float]:
            step = (
                direct + torch.autograd.grad(working.predictor, mode, adjoint, retain_graph=True)[0] - adjoint
            )
            return step, float(step.norm() / (direct.norm() + ADJOINT_FLOOR) / ADJOINT_SLACK)

        value = value + iterate(adjoint_step, direct) @ (working.predictor - working.predictor.detach())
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
    weights = weights.clamp_min(MIN_WEIGHT)
    targets = predictor + gradient / weights
    system = prior.given_noise(1 / weights)
    rough = columns.T @ (family.rough_latent(y) - mean)
    stacked = torch.cat([columns, (targets - mean - columns @ rough).unsqueeze(-1)], 1)
    smoothed = system.means(stacked)
    whitened, logdet = system.whiten(stacked, smoothed)
    trend = Sums.from_gram(whitened.T @ whitened, logdet).weights(prior=1 / (len(y) * TREND_SPREAD**2))
    step = trend.mean[:, 0]
    following = mean + columns @ (rough + step) + smoothed[:, -1] - smoothed[:, :-1] @ step
    # This exchanges the working model's density of each row for the true one.
    swap = family.log_density(y, predictor) + (gradient**2 / weights - weights.log()) / 2
    quadratic = (whitened[:, -1] - whitened[:, :-1] @ step).square().sum()
    value = swap.sum() - (quadratic + logdet) / 2
    return Working(targets, weights, following, rough + step, trend.covariance, value)
