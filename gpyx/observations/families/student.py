"""Observations with heavy-tailed errors."""

from dataclasses import dataclass

import numpy as np
import scipy
import torch
from torch import Tensor, distributions

from gpyx.observations.families.base import Expected, Family, by_scipy, hermite_rule

_NUM_NODES = 12
"""Few serve, since a row's own observation keeps its deviation below the scale, unless it is far out."""


@dataclass(frozen=True)
class StudentT(Family):
    """y is f plus `scale` times a Student-t error, with more than two degrees of freedom."""

    scale: Tensor
    degrees_of_freedom: Tensor
    values = "finite"

    def distribution(self, latent: Tensor) -> distributions.Distribution:
        return distributions.StudentT(self.degrees_of_freedom, latent, self.scale, validate_args=False)

    def _draw(self, latent: Tensor, generator: np.random.Generator) -> np.ndarray:
        errors = generator.standard_t(self.degrees_of_freedom.item(), latent.shape)
        return latent.numpy() + self.scale.item() * errors

    def expected(self, y: Tensor, mean: Tensor, sd: Tensor) -> Expected:
        """By quadrature, but for the weight, which could be negative.

        That comes from a bound in which the error is normal with an unknown precision.
        """
        scale, nu = self.scale.to(y), self.degrees_of_freedom.to(y)
        nodes, shares = hermite_rule(_NUM_NODES, y)
        errors = (y - mean).unsqueeze(-1) + sd.unsqueeze(-1) * nodes
        peak = ((nu + 1) / 2).lgamma() - (nu / 2).lgamma() - (nu * torch.pi).log() / 2 - scale.log()
        spread = (nu * scale**2).unsqueeze(-1)
        fall, pull = (
            (errors.square() / spread).log1p() @ shares,
            (errors / (spread + errors.square())) @ shares,
        )
        weight = (nu + 1) / (nu * scale**2 + (y - mean).square() + sd.square())
        return Expected(peak - (nu + 1) / 2 * fall, (nu + 1) * pull, weight)

    def cdf(self, y: Tensor, latent: Tensor) -> Tensor:
        return by_scipy(scipy.special.stdtr, self.degrees_of_freedom, (y - latent) / self.scale)

    def mean(self, latent: Tensor) -> Tensor:
        return latent

    def link(self, mean: Tensor) -> Tensor:
        return mean

    def predictive_mean(self, mean: Tensor, variance: Tensor) -> Tensor:
        return mean

    def variance_of_mean(self, mean: Tensor, variance: Tensor) -> Tensor:
        return variance

    def predictive_variance(self, mean: Tensor, variance: Tensor) -> Tensor:
        return variance + self.scale**2 / (1 - 2 / self.degrees_of_freedom)

    def is_possible(self, y: Tensor) -> Tensor:
        return y.isfinite()

    def rough_latent(self, y: Tensor) -> Tensor:
        return y

    def unit(self, y: Tensor) -> float:
        return (y.std(correction=0) + self.scale).item()

    def strides(self, sd: Tensor) -> Tensor:
        return sd.new_ones(2, *sd.shape)

    def first_guess(self, y: Tensor) -> tuple[Tensor, Tensor]:
        # From f = y, an outlier would keep its full weight and drag its neighbours along.
        centre = y.median()
        return centre.expand_as(y), (y - centre).abs().median().expand_as(y)
