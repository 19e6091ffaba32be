"""Non-Gaussian observation models, as functions of the latent value f."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from math import pi, sqrt
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, distributions
from torch.nn.functional import logsigmoid

_QUADRATURE_NODES = 33
_LOGISTIC_RANGE = 16
"""A logistic variable lies within this of zero, except with a probability of 2e-7."""

_NARROW_LATENT = 1.5
"""Below this standard deviation, a normal variable is narrower than a logistic one."""

_SLOPE_STEP = 1e-4
_MAX_RATE = 1e18
"""NumPy draws counts as 64-bit integers, and refuses rates that could overflow them."""


class Family(ABC):
    """The distribution of an observation y given f. Every method works elementwise, with broadcasting."""

    values: ClassVar[str]
    """The possible observations, in words."""

    @abstractmethod
    def distribution(self, latent: Tensor) -> distributions.Distribution:
        """Return p(y | f)."""

    def draw(self, latent: Tensor, generator: np.random.Generator) -> Tensor:
        """Return one y for each f. Torch's distributions cannot do this: they use the global generator."""
        return latent.new_tensor(self._draw(latent.detach().cpu().double(), generator))

    @abstractmethod
    def _draw(self, latent: Tensor, generator: np.random.Generator) -> np.ndarray: ...

    def log_density(self, y: Tensor, latent: Tensor) -> Tensor:
        """Return log p(y | f)."""
        return self.distribution(latent).log_prob(y)

    @abstractmethod
    def gradient_and_weight(self, y: Tensor, latent: Tensor) -> tuple[Tensor, Tensor]:
        """Return the first derivative of the log density by f, and minus the second."""

    @abstractmethod
    def predictive_mean(self, mean: Tensor, variance: Tensor) -> Tensor:
        """Return the expectation of y when f is normal with this mean and variance."""

    @abstractmethod
    def predictive_variance(self, mean: Tensor, variance: Tensor) -> Tensor:
        """Return the variance of y when f is normal with this mean and variance."""

    @abstractmethod
    def is_possible(self, y: Tensor) -> Tensor:
        """Return whether y is one of `values`."""

    @abstractmethod
    def rough_latent(self, y: Tensor) -> Tensor:
        """Return a finite f near the one that makes y most likely."""


class Bernoulli(Family):
    """y is 1 with probability sigmoid(f), and 0 otherwise."""

    values = "0 or 1"

    def distribution(self, latent: Tensor) -> distributions.Distribution:
        return distributions.Bernoulli(logits=latent, validate_args=False)

    def _draw(self, latent: Tensor, generator: np.random.Generator) -> np.ndarray:
        return generator.binomial(1, latent.sigmoid())

    def log_density(self, y: Tensor, latent: Tensor) -> Tensor:
        return logsigmoid((2 * y - 1) * latent)

    def gradient_and_weight(self, y: Tensor, latent: Tensor) -> tuple[Tensor, Tensor]:
        # 1 - sigmoid(f) would round to zero for a confident row.
        one, zero = latent.sigmoid(), (-latent).sigmoid()
        return y * zero - (1 - y) * one, one * zero

    def predictive_mean(self, mean: Tensor, variance: Tensor) -> Tensor:
        """The probability of a 1, within 1e-6 at any variance."""
        # The probability is P(f > e) for a logistic e. Integrate over the narrower of the two variables,
        # so that the integrand is smooth on the scale of the nodes.
        mean, sd = mean.unsqueeze(-1), variance.clamp_min(torch.finfo(mean.dtype).tiny).sqrt().unsqueeze(-1)
        nodes, weights = map(mean.new_tensor, np.polynomial.hermite_e.hermegauss(_QUADRATURE_NODES))
        over_latent = (mean + sd * nodes).sigmoid() @ (weights / sqrt(2 * pi))
        grid = torch.linspace(
            -_LOGISTIC_RANGE, _LOGISTIC_RANGE, _QUADRATURE_NODES, dtype=mean.dtype, device=mean.device
        )
        density = grid.sigmoid() * (-grid).sigmoid()
        over_logistic = torch.special.ndtr((mean - grid) / sd.clamp_min(1)) @ (density / density.sum())
        return torch.where(sd[..., 0] < _NARROW_LATENT, over_latent, over_logistic).clamp(0, 1)

    def predictive_variance(self, mean: Tensor, variance: Tensor) -> Tensor:
        return self.predictive_mean(mean, variance) * self.predictive_mean(-mean, variance)

    def probability_variance(self, mean: Tensor, variance: Tensor) -> Tensor:
        """Return the variance of p = sigmoid(f): that of y, less the expectation of p (1 - p)."""
        centre, spread = mean.double(), variance.double()
        # That expectation is the slope of the expectation of p.
        above, below = (self.predictive_mean(centre + step, spread) for step in (_SLOPE_STEP, -_SLOPE_STEP))
        slope = (above - below) / (2 * _SLOPE_STEP)
        return (self.predictive_variance(centre, spread) - slope).clamp_min(0).to(mean)

    def is_possible(self, y: Tensor) -> Tensor:
        return (y == 0) | (y == 1)

    def rough_latent(self, y: Tensor) -> Tensor:
        return y - 0.5


@dataclass(frozen=True)
class Beta(Family):
    """y is beta with mean sigmoid(f), and its two parameters sum to `shape`.

    Its weight is the expected one, because the observed one can be negative.
    """

    shape: Tensor
    values = "strictly between 0 and 1"

    def distribution(self, latent: Tensor) -> distributions.Distribution:
        return distributions.Beta(self.shape * latent.sigmoid(), self.shape * (-latent).sigmoid(), False)

    def _draw(self, latent: Tensor, generator: np.random.Generator) -> np.ndarray:
        parameters = self.shape.item() * torch.stack([latent, -latent]).sigmoid()
        a, b = parameters.clamp_min(torch.finfo(latent.dtype).tiny).numpy()
        return generator.beta(a, b, size=latent.shape)

    def gradient_and_weight(self, y: Tensor, latent: Tensor) -> tuple[Tensor, Tensor]:
        a, b = self.shape * latent.sigmoid(), self.shape * (-latent).sigmoid()
        slope = a * b / self.shape
        return slope * (y.logit() - a.digamma() + b.digamma()), slope**2 * (a.polygamma(1) + b.polygamma(1))

    def predictive_mean(self, mean: Tensor, variance: Tensor) -> Tensor:
        return Bernoulli().predictive_mean(mean, variance)

    def predictive_variance(self, mean: Tensor, variance: Tensor) -> Tensor:
        of_label = Bernoulli().predictive_variance(mean, variance)
        return (of_label + self.shape * Bernoulli().probability_variance(mean, variance)) / (1 + self.shape)

    def is_possible(self, y: Tensor) -> Tensor:
        return (y > 0) & (y < 1)

    def rough_latent(self, y: Tensor) -> Tensor:
        return y.logit(1e-3)


class _LogLink(Family):
    """y has the mean exp(f), and a variance that is a quadratic in that mean."""

    values = "whole numbers from 0 up"

    @abstractmethod
    def _variance(self, mean: Tensor, mean_square: Tensor) -> Tensor:
        """The expected variance given f, from the expectations of exp(f) and of its square."""

    def predictive_mean(self, mean: Tensor, variance: Tensor) -> Tensor:
        return (mean + variance / 2).exp()

    def predictive_variance(self, mean: Tensor, variance: Tensor) -> Tensor:
        expected = self.predictive_mean(mean, variance)
        between = variance.expm1() * expected**2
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

    def gradient_and_weight(self, y: Tensor, latent: Tensor) -> tuple[Tensor, Tensor]:
        return y - latent.exp(), latent.exp()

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

    def gradient_and_weight(self, y: Tensor, latent: Tensor) -> tuple[Tensor, Tensor]:
        logits = latent - self.shape.log()
        success, failure = logits.sigmoid(), (-logits).sigmoid()
        return y * failure - self.shape * success, (y + self.shape) * success * failure

    def _variance(self, mean: Tensor, mean_square: Tensor) -> Tensor:
        return mean + mean_square / self.shape


@dataclass(frozen=True)
class Gamma(_LogLink):
    """y is gamma with mean m = exp(f) and variance m^2 / shape."""

    shape: Tensor
    values = "above 0"

    def distribution(self, latent: Tensor) -> distributions.Distribution:
        return distributions.Gamma(self.shape, self.shape * (-latent).exp(), validate_args=False)

    def _draw(self, latent: Tensor, generator: np.random.Generator) -> np.ndarray:
        return generator.gamma(self.shape.item(), latent.exp() / self.shape.item())

    def gradient_and_weight(self, y: Tensor, latent: Tensor) -> tuple[Tensor, Tensor]:
        weight = self.shape * y * (-latent).exp()
        return weight - self.shape, weight

    def _variance(self, mean: Tensor, mean_square: Tensor) -> Tensor:
        return mean_square / self.shape

    def is_possible(self, y: Tensor) -> Tensor:
        return (y > 0) & y.isfinite()

    def rough_latent(self, y: Tensor) -> Tensor:
        return y.log()


PLAIN_FAMILIES: dict[str, Callable[[], Family]] = {"bernoulli": Bernoulli, "poisson": Poisson}
SHAPED_FAMILIES: dict[str, Callable[[Tensor], Family]] = {
    "gamma": Gamma,
    "negative_binomial": NegativeBinomial,
    "beta": Beta,
}
