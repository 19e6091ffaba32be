"""What the iteration and the predictions ask of a family."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache
from math import pi, sqrt
from typing import ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, distributions

_hermegauss = cache(np.polynomial.hermite_e.hermegauss)


class Expected(NamedTuple):
    """Averages over a normal f of what a Newton step needs of log p(y | f)."""

    log_density: Tensor
    gradient: Tensor  # by f
    weight: Tensor  # minus the second derivative, or a positive stand-in where that can be negative


class Observable(ABC):
    """What fitting needs of the distribution of an observation y given f. Methods work elementwise."""

    values: ClassVar[str]
    """The possible observations, in words."""

    @abstractmethod
    def distribution(self, latent: Tensor) -> distributions.Distribution:
        """Return p(y | f)."""

    @abstractmethod
    def expected(self, y: Tensor, mean: Tensor, sd: Tensor) -> Expected:
        """Average over a normal f with this mean and standard deviation, which may be zero."""

    @abstractmethod
    def is_possible(self, y: Tensor) -> Tensor:
        """Return whether y is one of `values`."""

    @abstractmethod
    def rough_latent(self, y: Tensor) -> Tensor:
        """Return a finite f near the one that makes y most likely."""

    def unit(self, y: Tensor) -> float:
        """Return a sizeable change of f. On the scale of a link it does not depend on the data."""
        return 1.0

    def strides(self, sd: Tensor) -> Tensor:
        """Return how many `unit`s the mean, and the deviation, of f can move until the weights are stale."""
        return sd.clamp_min(1).expand(2, *sd.shape)

    def first_guess(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return means and standard deviations of f from which to iterate."""
        return self.rough_latent(y), torch.full_like(y, 0.5)


class Family(Observable):
    """An observation that is a number, and grows with one latent value."""

    is_discrete: ClassVar[bool] = False

    def draw(self, latent: Tensor, generator: np.random.Generator) -> Tensor:
        """Return one y for each f. Torch's distributions cannot do this: they use the global generator."""
        return latent.new_tensor(self._draw(latent.detach().cpu().double(), generator))

    @abstractmethod
    def _draw(self, latent: Tensor, generator: np.random.Generator) -> np.ndarray: ...

    def log_density(self, y: Tensor, latent: Tensor) -> Tensor:
        """Return log p(y | f)."""
        return self.distribution(latent).log_prob(y)

    @abstractmethod
    def cdf(self, y: Tensor, latent: Tensor) -> Tensor:
        """Return P(Y <= y | f), for any y. Between whole numbers, that of a count rises smoothly."""

    @abstractmethod
    def mean(self, latent: Tensor) -> Tensor:
        """Return E(y | f), the inverse of the link."""

    @abstractmethod
    def link(self, mean: Tensor) -> Tensor:
        """Return the f with this E(y | f); an infinite one for a mean that is out of reach."""

    def from_line(self, position: Tensor) -> Tensor:
        """Map the real line onto the y at which `cdf` is strictly between 0 and 1, roughly as `mean` does."""
        return self.mean(position) - float(self.is_discrete)

    @abstractmethod
    def predictive_mean(self, mean: Tensor, variance: Tensor) -> Tensor:
        """Return the expectation of y when f is normal with this mean and variance."""

    @abstractmethod
    def predictive_variance(self, mean: Tensor, variance: Tensor) -> Tensor:
        """Return the variance of y when f is normal with this mean and variance."""

    @abstractmethod
    def variance_of_mean(self, mean: Tensor, variance: Tensor) -> Tensor:
        """Return the variance of E(y | f) when f is normal with this mean and variance."""

    def at(self, rows: Tensor) -> Self:
        """Return the family of these rows, if each has its own."""
        return self


def hermite_rule(size: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """Nodes and weights, each `(size,)`, for the average over a standard normal variable."""
    nodes, weights = _hermegauss(size)
    return like.new_tensor(nodes), like.new_tensor(weights / sqrt(2 * pi))


def by_scipy(function: Callable[..., np.ndarray], *arguments: Tensor) -> Tensor:
    """A special function that torch lacks, on the device of the last argument. It has no gradient."""
    return arguments[-1].new_tensor(function(*(part.double().numpy(force=True) for part in arguments)))
