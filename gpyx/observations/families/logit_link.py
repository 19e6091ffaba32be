"""Observations whose mean is a share sigmoid(f): classes, successes in trials, and proportions."""

from dataclasses import dataclass
from math import pi, sqrt
from typing import Self

import numpy as np
import scipy
import torch
from torch import Tensor, distributions
from torch.nn.functional import logsigmoid

from gpyx.observations.families.base import Expected, Family, by_scipy, hermite_rule

_QUADRATURE_NODES = 33
_LOGISTIC_RANGE = 16
"""A logistic variable lies within this of zero, except with a probability of 2e-7."""

_NARROW_LATENT = 1.5
"""Below this standard deviation, a normal variable is narrower than a logistic one."""

_SLOPE_STEP = 1e-4

_BETA_NODES = 12
"""A proportion says much about its own latent value, so that value's posterior is narrow."""

_MIXTURE = (
    (0.850091585, 0.02524221217),
    (1.137998158, 0.1796096297),
    (1.490810858, 0.329851168),
    (1.923919042, 0.2830339703),
    (2.442998744, 0.1392310935),
    (3.056024652, 0.03821231677),
    (3.791875235, 0.004677681078),
    (4.738782087, 0.0001419284584),
)
"""The standard deviations and the shares of normal variables whose mixture is logistic. They are a
least-squares fit: its distribution function is within 5e-7, and within 0.1% of either tail up to 19."""


def expected_logistic(ones: Tensor, zeros: Tensor, mean: Tensor, sd: Tensor) -> Expected:
    """For log p = ones log sigmoid(f) + zeros log sigmoid(-f). It is in closed form for any `sd`."""
    if not sd.any():
        # 1 - sigmoid(f) would round to zero for a confident row.
        one, zero = mean.sigmoid(), (-mean).sigmoid()
        value = ones * logsigmoid(mean) + zeros * logsigmoid(-mean)
        return Expected(value, ones * zero - zeros * one, (ones + zeros) * one * zero)
    spreads, shares = mean.new_tensor(_MIXTURE).T
    # The smaller of the two probabilities is worked out, and keeps its digits.
    is_positive = mean > 0
    distance = mean.where(is_positive, -mean)
    inverse = (sd.square().unsqueeze(-1) + spreads.square()).rsqrt()
    scaled = inverse * (distance / sqrt(2)).unsqueeze(-1)
    tail, bell = scaled.erfc() @ (shares / 2), scaled.square().neg().exp()
    slope, excess = ((bell * inverse) @ shares, (bell / inverse) @ shares)
    total, contrary = ones + zeros, zeros.where(is_positive, ones)
    value = -contrary * distance - total * (excess / sqrt(2 * pi) - distance * tail)
    outward = total * tail - contrary
    return Expected(value, outward.where(is_positive, -outward), total * slope / sqrt(2 * pi))


class _LogitLink(Family):
    def mean(self, latent: Tensor) -> Tensor:
        return latent.sigmoid()

    def link(self, mean: Tensor) -> Tensor:
        return mean.clamp(0, 1).logit()

    def predictive_mean(self, mean: Tensor, variance: Tensor) -> Tensor:
        return _probability(mean, variance)

    def variance_of_mean(self, mean: Tensor, variance: Tensor) -> Tensor:
        # For p = sigmoid(f) it is that of a label, less E p (1 - p), which is the slope of E p.
        centre, spread = mean.double(), variance.double()
        above, below = (_probability(centre + step, spread) for step in (_SLOPE_STEP, -_SLOPE_STEP))
        slope = (above - below) / (2 * _SLOPE_STEP)
        return (_variance_of_label(centre, spread) - slope).clamp_min(0).to(mean)


def _probability(mean: Tensor, variance: Tensor) -> Tensor:
    """The expectation of sigmoid(f), within 1e-6 at any variance."""
    # It is P(f > e) for a logistic e. Integrate over the narrower of the two variables, so that the
    # integrand is smooth on the scale of the nodes.
    mean, sd = mean.unsqueeze(-1), variance.clamp_min(torch.finfo(mean.dtype).tiny).sqrt().unsqueeze(-1)
    nodes, weights = hermite_rule(_QUADRATURE_NODES, mean)
    over_latent = (mean + sd * nodes).sigmoid() @ weights
    grid = torch.linspace(
        -_LOGISTIC_RANGE, _LOGISTIC_RANGE, _QUADRATURE_NODES, dtype=mean.dtype, device=mean.device
    )
    density = grid.sigmoid() * (-grid).sigmoid()
    over_logistic = torch.special.ndtr((mean - grid) / sd.clamp_min(1)) @ (density / density.sum())
    return torch.where(sd[..., 0] < _NARROW_LATENT, over_latent, over_logistic).clamp(0, 1)


def _variance_of_label(mean: Tensor, variance: Tensor) -> Tensor:
    return _probability(mean, variance) * _probability(-mean, variance)


@dataclass(frozen=True)
class Binomial(_LogitLink):
    """y counts the successes in `trials`, a scalar or one for each row, with the probability sigmoid(f)."""

    trials: Tensor
    values = "whole numbers from 0 to the trials"
    is_discrete = True

    def distribution(self, latent: Tensor) -> distributions.Distribution:
        return distributions.Binomial(self.trials.to(latent), logits=latent, validate_args=False)

    def _draw(self, latent: Tensor, generator: np.random.Generator) -> np.ndarray:
        return generator.binomial(self.trials.long().numpy(force=True), latent.sigmoid())

    def log_density(self, y: Tensor, latent: Tensor) -> Tensor:
        return self.expected(y, latent, latent.new_zeros(())).log_density

    def expected(self, y: Tensor, mean: Tensor, sd: Tensor) -> Expected:
        trials = self.trials.to(y)
        result = expected_logistic(y, trials - y, mean, sd)
        orders = (trials + 1).lgamma() - (y + 1).lgamma() - (trials - y + 1).lgamma()
        return result._replace(log_density=result.log_density + orders)

    def cdf(self, y: Tensor, latent: Tensor) -> Tensor:
        inside = by_scipy(scipy.special.betainc, self.trials - y, y + 1, (-latent).sigmoid())
        return inside.where(y > -1, 0.0).where(y < self.trials, 1.0)

    def mean(self, latent: Tensor) -> Tensor:
        return self.trials * latent.sigmoid()

    def link(self, mean: Tensor) -> Tensor:
        return super().link(mean / self.trials)

    def from_line(self, position: Tensor) -> Tensor:
        return (self.trials + 1) * position.sigmoid() - 1

    def predictive_mean(self, mean: Tensor, variance: Tensor) -> Tensor:
        return self.trials * _probability(mean, variance)

    def predictive_variance(self, mean: Tensor, variance: Tensor) -> Tensor:
        shared = (self.trials - 1) * super().variance_of_mean(mean, variance)
        return self.trials * (_variance_of_label(mean, variance) + shared)

    def variance_of_mean(self, mean: Tensor, variance: Tensor) -> Tensor:
        return self.trials**2 * super().variance_of_mean(mean, variance)

    def is_possible(self, y: Tensor) -> Tensor:
        return (y >= 0) & (y <= self.trials) & (y % 1 == 0)

    def rough_latent(self, y: Tensor) -> Tensor:
        return ((y + 0.5) / (self.trials - y + 0.5)).log()

    def at(self, rows: Tensor) -> Self:
        return type(self)(self.trials[rows]) if self.trials.dim() else self


class Bernoulli(Binomial):
    """y is 1 with probability sigmoid(f), and 0 otherwise."""

    values = "0 or 1"

    def __init__(self) -> None:
        # A scalar on the host combines with tensors of any dtype and device.
        super().__init__(torch.ones((), device="cpu"))

    def distribution(self, latent: Tensor) -> distributions.Distribution:
        return distributions.Bernoulli(logits=latent, validate_args=False)

    def expected(self, y: Tensor, mean: Tensor, sd: Tensor) -> Expected:
        return expected_logistic(y, 1 - y, mean, sd)

    def predictive_variance(self, mean: Tensor, variance: Tensor) -> Tensor:
        return _variance_of_label(mean, variance)

    def rough_latent(self, y: Tensor) -> Tensor:
        return y - 0.5


@dataclass(frozen=True)
class Beta(_LogitLink):
    """y is beta with mean sigmoid(f), and its two parameters sum to `shape`.

    Its weight is Fisher's information, because the observed one can be negative.
    """

    shape: Tensor
    values = "strictly between 0 and 1"

    def _parameters(self, latent: Tensor) -> Tensor:
        return (self.shape * torch.stack([latent, -latent]).sigmoid()).clamp_min(
            torch.finfo(latent.dtype).tiny
        )

    def distribution(self, latent: Tensor) -> distributions.Distribution:
        a, b = self._parameters(latent)
        return distributions.Beta(a, b, validate_args=False)

    def _draw(self, latent: Tensor, generator: np.random.Generator) -> np.ndarray:
        a, b = Beta(self.shape.cpu())._parameters(latent).numpy(force=True)
        return generator.beta(a, b, size=latent.shape)

    def expected(self, y: Tensor, mean: Tensor, sd: Tensor) -> Expected:
        nodes, weights = hermite_rule(_BETA_NODES if sd.any() else 1, mean)
        y, latent = y.unsqueeze(-1), mean.unsqueeze(-1) + sd.unsqueeze(-1) * nodes
        a, b = self._parameters(latent)
        slope = a * b / self.shape
        gradient = slope * (y.logit() - a.digamma() + b.digamma())
        information = slope**2 * (a.polygamma(1) + b.polygamma(1))
        return Expected(self.log_density(y, latent) @ weights, gradient @ weights, information @ weights)

    def cdf(self, y: Tensor, latent: Tensor) -> Tensor:
        return by_scipy(scipy.special.betainc, *self._parameters(latent), y.clamp(0, 1))

    def predictive_variance(self, mean: Tensor, variance: Tensor) -> Tensor:
        shared = self.shape * self.variance_of_mean(mean, variance)
        return (_variance_of_label(mean, variance) + shared) / (1 + self.shape)

    def is_possible(self, y: Tensor) -> Tensor:
        return (y > 0) & (y < 1)

    def rough_latent(self, y: Tensor) -> Tensor:
        return y.logit(1e-3)
