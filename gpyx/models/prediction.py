"""What `predict` returns."""

from functools import cached_property
from statistics import NormalDist

import torch
from linear_operator import LinearOperator
from torch import Tensor


class Prediction:
    """A joint normal prediction at t rows, in the data's units. Variances are computed on first use.

    Args:
        mean: `(t,)`.
        covariances: Of independent parts that add up, such as the process, the trend and the noise.
    """

    def __init__(self, mean: Tensor, covariances: list[LinearOperator]) -> None:
        self.mean = mean
        self._covariances = covariances if len(mean) else []

    @cached_property
    def variance(self) -> Tensor:
        """The marginal variances, `(t,)`."""
        return sum((part.diagonal() for part in self._covariances), torch.zeros_like(self.mean)).clamp_min(0)

    def interval(self, level: float = 0.95) -> tuple[Tensor, Tensor]:
        """The lower and upper ends, each `(t,)`, of the central interval with this probability."""
        if not 0 < level < 1:
            raise ValueError(f"level is a probability between 0 and 1, such as 0.95; got {level}.")
        half_width = NormalDist().inv_cdf((1 + level) / 2) * self.variance.sqrt()
        return self.mean - half_width, self.mean + half_width

    def sample(self, n: int = 1) -> Tensor:
        """Joint draws, `(n, t)`, from torch's global generator."""
        return sum((part.zero_mean_mvn_samples(n) for part in self._covariances), self.mean.expand(n, -1))
