"""Gaussian noise, described by its precision."""

from typing import Any

import torch
from gpytorch.constraints import GreaterThan, Interval
from gpytorch.likelihoods import GaussianLikelihood
from torch import Tensor


class RVMLikelihood(GaussianLikelihood):
    """A `GaussianLikelihood` with the noise precision beta as a property.

    Its raw parameter is a logarithm, like the prior's, and its floor is 1e-12, because the closed-form
    updates often pass the stock floor of 1e-4. The arguments are those of the base class.
    """

    def __init__(
        self, noise_prior: Any = None, noise_constraint: Interval | None = None, **kwargs: Any
    ) -> None:
        super().__init__(noise_prior, noise_constraint or GreaterThan(1e-12, torch.exp, torch.log), **kwargs)

    @property
    def precision(self) -> Tensor:
        """beta, `(*batch, 1)`."""
        return self.noise.reciprocal()

    @precision.setter
    def precision(self, value: Tensor | float) -> None:
        self.noise = torch.as_tensor(value, dtype=torch.float64).reciprocal().to(self.raw_noise)
