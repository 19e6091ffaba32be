"""Observations whose mean is exp(f): counts and positive numbers."""

from abc import abstractmethod
from dataclasses import dataclass

import numpy as np
import scipy
import torch
from torch import Tensor, distributions

from gpyx.observations.families.base import Expected, Family, by_scipy
from gpyx.observations.families.logit_link import expected_logistic

_MAX_RATE = 1e18
"""NumPy draws counts as 64-bit integers, and refuses rates that could overflow them."""


class _LogLink(Family):
    """y has the mean exp(f), and a variance that is a quadratic in that mean."""

    values = "whole numbers from 0 up"
    is_discrete = True

    @abstractmethod
    def _variance(self, mean: Tensor, mean_square: Tensor) -> Tensor:
        """The expected variance given f, from the expectations of exp(f) and of its square."""

    def strides(self, sd: Tensor) -> Tensor:
        # The weights are exponential in the mean and in the variance.
        return torch.stack([torch.ones_like(sd), 1 / sd.clamp_min(1)])

    def mean(self, latent: Tensor) -> Tensor:
        return latent.exp()

    def link(self, mean: Tensor) -> Tensor:
        return mean.clamp_min(0).log()

    def predictive_mean(self, mean: Tensor, variance: Tensor) -> Tensor:
        return (mean + variance / 2).exp()

    def variance_of_mean(self, mean: Tensor, variance: Tensor) -> Tensor:
        return variance.expm1() * self.predictive_mean(mean, variance) ** 2

    def predictive_variance(self, mean: Tensor, variance: Tensor) -> Tensor:
        expected, between = self.predictive_mean(mean, variance), self.variance_of_mean(mean, variance)
        return between + self._variance(expected, expected**2 + between)

    def is_possible(self, y: Tensor) -> Tensor:
        return (y >= 0) & (y % 1 == 0)

    def rough_latent(self, y: Tensor) -> Tensor:
        return (y + 0.5).log()


class Poisson(_LogLink):
    """y is a count with the rate exp(f)."""

    def distribution(self, latent: Tensor) -> distributions.Distribution:
        return distributions.Poisson(latent.exp(), validate_args=False)

    def _draw(self, latent: Tensor, generator: np.random.Generator) -> np.ndarray:
        return generator.poisson(latent.exp().clamp_max(_MAX_RATE))

    def expected(self, y: Tensor, mean: Tensor, sd: Tensor) -> Expected:
        rate = self.predictive_mean(mean, sd.square())
        return Expected(y * mean - rate - (y + 1).lgamma(), y - rate, rate)

    def cdf(self, y: Tensor, latent: Tensor) -> Tensor:
        return by_scipy(scipy.special.gammaincc, y + 1, latent.exp()).where(y > -1, 0.0)

    def _variance(self, mean: Tensor, mean_square: Tensor) -> Tensor:
        return mean


@dataclass(frozen=True)
class NegativeBinomial(_LogLink):
    """y is a count with mean m = exp(f) and variance m + m^2 / shape."""

    shape: Tensor

    def distribution(self, latent: Tensor) -> distributions.Distribution:
        return distributions.NegativeBinomial(
            self.shape, logits=latent - self.shape.log(), validate_args=False
        )

    def _draw(self, latent: Tensor, generator: np.random.Generator) -> np.ndarray:
        return generator.poisson(Gamma(self.shape)._draw(latent, generator).clip(max=_MAX_RATE))

    def expected(self, y: Tensor, mean: Tensor, sd: Tensor) -> Expected:
        shape = self.shape.to(y)
        result = expected_logistic(y, shape, mean - shape.log(), sd)
        orders = (y + shape).lgamma() - shape.lgamma() - (y + 1).lgamma()
        return result._replace(log_density=result.log_density + orders)

    def cdf(self, y: Tensor, latent: Tensor) -> Tensor:
        failure = (self.shape.log() - latent).sigmoid()
        return by_scipy(scipy.special.betainc, self.shape, y + 1, failure).where(y > -1, 0.0)

    def _variance(self, mean: Tensor, mean_square: Tensor) -> Tensor:
        return mean + mean_square / self.shape


@dataclass(frozen=True)
class Gamma(_LogLink):
    """y is gamma with mean m = exp(f) and variance m^2 / shape."""

    shape: Tensor
    values = "above 0"
    is_discrete = False

    def distribution(self, latent: Tensor) -> distributions.Distribution:
        return distributions.Gamma(self.shape, self.shape * (-latent).exp(), validate_args=False)

    def _draw(self, latent: Tensor, generator: np.random.Generator) -> np.ndarray:
        return generator.gamma(self.shape.item(), latent.exp() / self.shape.item())

    def expected(self, y: Tensor, mean: Tensor, sd: Tensor) -> Expected:
        shape = self.shape.to(y)
        weight = shape * y * (sd.square() / 2 - mean).exp()
        value = shape * ((shape * y).log() - mean) - weight - y.log() - shape.lgamma()
        return Expected(value, weight - shape, weight)

    def cdf(self, y: Tensor, latent: Tensor) -> Tensor:
        return by_scipy(scipy.special.gammainc, self.shape, self.shape * (self.link(y) - latent).exp())

    def _variance(self, mean: Tensor, mean_square: Tensor) -> Tensor:
        return mean_square / self.shape

    def is_possible(self, y: Tensor) -> Tensor:
        return (y > 0) & y.isfinite()

    def rough_latent(self, y: Tensor) -> Tensor:
        return y.log()
