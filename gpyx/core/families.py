"""Non-Gaussian observation models, as functions of the latent value f."""

from abc import ABC, abstractmethod
from math import pi, sqrt

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid


class Family(ABC):
    """The distribution of an observation y given f. Every method works elementwise, with broadcasting."""

    @abstractmethod
    def log_density(self, y: Tensor, latent: Tensor) -> Tensor:
        """Return log p(y | f)."""

    @abstractmethod
    def gradient_and_weight(self, y: Tensor, latent: Tensor) -> tuple[Tensor, Tensor]:
        """Return the first derivative of the log density by f, and minus the second."""

    @abstractmethod
    def predictive_mean(self, mean: Tensor, variance: Tensor) -> Tensor:
        """Return the expectation of y when f is normal with this mean and variance."""


class Bernoulli(Family):
    """y is 1 with probability sigmoid(f), and 0 otherwise."""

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
        nodes, weights = map(mean.new_tensor, np.polynomial.hermite_e.hermegauss(33))
        over_latent = (mean + sd * nodes).sigmoid() @ (weights / sqrt(2 * pi))
        grid = torch.linspace(-16, 16, 33, dtype=mean.dtype, device=mean.device)
        density = grid.sigmoid() * (-grid).sigmoid()
        over_logistic = torch.special.ndtr((mean - grid) / sd.clamp_min(1)) @ (density / density.sum())
        return torch.where(sd[..., 0] < 1.5, over_latent, over_logistic).clamp(0, 1)
