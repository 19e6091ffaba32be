"""What `predict` returns. `Prediction` is the interface, and itself the normal case."""

from abc import ABC, abstractmethod
from functools import cached_property
from math import pi, sqrt
from statistics import NormalDist
from typing import Any

import numpy as np
import torch
from linear_operator import LinearOperator
from linear_operator.operators import DiagLinearOperator, PsdSumLinearOperator
from torch import Tensor

from gpyx.data import as_floats
from gpyx.guards.checks import require_small
from gpyx.observations.families import Bernoulli, Family

_CRPS_DRAWS = 200


class VariancesOnly(DiagLinearOperator):
    """The diagonal of a covariance whose other entries were not computed, and are not zero."""


class Prediction:
    """A joint prediction at t rows, in the data's units. Variances are computed on first use.

    This class is the normal one, and its subclasses have the same interface. Only `sample` uses torch's
    global generator; all else gives the same result on every call and in every thread.

    Attributes:
        family: The distribution of a non-Gaussian observation given its latent value, or None.
        latent: The normal prediction of that value, on the scale of the link, where there is one.

    Args:
        mean: `(t,)`; or `(t, q)` for several outputs, which is then the shape of every result.
        covariances: Of independent parts that add up, such as the process, the trend and the noise.
    """

    family: Family | None = None
    latent: Prediction | None = None

    def __init__(self, mean: Tensor, covariances: list[LinearOperator]) -> None:
        self.mean = mean
        self._covariances = covariances if len(mean) else []

    @property
    def is_binary(self) -> bool:
        """Whether `mean` is the probability of the second of two classes."""
        return isinstance(self.family, Bernoulli)

    @cached_property
    def variance(self) -> Tensor:
        """The marginal variances, `(t,)`."""
        parts = (part.diagonal().reshape_as(self.mean) for part in self._covariances)
        return sum(parts, torch.zeros_like(self.mean)).clamp_min(0)

    @property
    def covariance(self) -> LinearOperator:
        """`(t, t)`, never stored whole: `w @ covariance @ w` is the variance of the sum with weights `w`.

        For several outputs its rows are those of `mean.flatten()`.
        """
        if not self._covariances and len(self.mean):
            raise TypeError("This prediction is not normal. Use its samples, or any latent.covariance.")
        return PsdSumLinearOperator(*self._joint_parts() or [DiagLinearOperator(self.mean.flatten())])

    def interval(self, level: float = 0.95) -> tuple[Tensor, Tensor]:
        """The lower and upper ends, each `(t,)`, of the central interval with this probability."""
        return self._interval(tail_probability(level))

    def cdf(self, value: Any) -> Tensor:
        """Each row's probability of not exceeding `value`, which is a number or `(t,)`."""
        values = as_targets(value, self.mean) if np.ndim(value) else torch.full_like(self.mean, float(value))
        return self._cdf(values).where(~values.isnan(), values)

    @property
    def expectation(self) -> Prediction:
        """Of a non-Gaussian observation, the prediction of its mean: a prevalence, say, or a rate."""
        raise TypeError("This prediction has no link. For the mean of Gaussian data, pass noise=False.")

    def log_density(self, y: Any) -> Tensor:
        """Of each row's own distribution at `y`, `(t,)`."""
        return self._log_density(as_targets(y, self.mean))

    def crps(self, y: Any) -> Tensor:
        """Each row's continuous ranked probability score: from 200 draws, unless normal or binary."""
        return self._crps(as_targets(y, self.mean))

    def sample(self, n: int = 1) -> Tensor:
        """Joint draws, `(n, t)`, from torch's global generator."""
        require_small((n, self.mean.numel()), "This sample", "Draw fewer at a time.")
        return self._sample(n)

    def _interval(self, tail: float) -> tuple[Tensor, Tensor]:
        half_width = -NormalDist().inv_cdf(tail) * self.variance.sqrt()
        return self.mean - half_width, self.mean + half_width

    def _cdf(self, value: Tensor) -> Tensor:
        return normal_cdf(value - self.mean, self.variance)

    def _log_density(self, y: Tensor) -> Tensor:
        return torch.distributions.Normal(self.mean, self.variance.sqrt(), validate_args=False).log_prob(y)

    def _crps(self, y: Tensor) -> Tensor:
        return normal_crps(y - self.mean, self.variance.sqrt())

    def _sample(self, n: int) -> Tensor:
        centre = self.mean.expand(n, *self.mean.shape)
        return sum((part.zero_mean_mvn_samples(n).reshape_as(centre) for part in self._joint_parts()), centre)

    def _joint_parts(self) -> list[LinearOperator]:
        if any(isinstance(part, VariancesOnly) for part in self._covariances):
            raise ValueError(
                "These rows were predicted one by one, so how their errors go together is unknown, and sums "
                "over independent draws would spread far too little. Use predict, with joint=True."
            )
        return self._covariances

    def _marginal_draws(self, n: int, generator: np.random.Generator) -> Tensor:
        """Independent draws from each row's own distribution, `(n, t)`."""
        errors = self.mean.new_tensor(generator.standard_normal((n, *self.mean.shape)))
        return self.mean + self.variance.sqrt() * errors


class MultiOutputPrediction(Prediction):
    """A normal prediction whose rows are the q outputs at each of t places, in the shape `(t, q)`."""

    def __init__(self, by_row: Prediction, num_outputs: int) -> None:
        super().__init__(by_row.mean.view(-1, num_outputs), by_row._covariances)


class NonNormalPrediction(Prediction, ABC):
    """Lists what another distribution must define, so that none inherits a normal formula by oversight.

    One that is not built from covariances defines `variance` too.
    """

    @abstractmethod
    def _interval(self, tail: float) -> tuple[Tensor, Tensor]: ...

    @abstractmethod
    def _cdf(self, value: Tensor) -> Tensor: ...

    @abstractmethod
    def _log_density(self, y: Tensor) -> Tensor: ...

    @abstractmethod
    def _sample(self, n: int) -> Tensor: ...

    @abstractmethod
    def _marginal_draws(self, n: int, generator: np.random.Generator) -> Tensor: ...

    @torch.no_grad()
    def _crps(self, y: Tensor) -> Tensor:
        if self.is_binary:
            return (self.mean - y).square()
        # The score is E|X - y| - E|X - X'| / 2, for independent draws X and X'.
        draws = self._marginal_draws(_CRPS_DRAWS, np.random.default_rng(0))
        return (draws - y).abs().mean(0) - (draws - draws.roll(1, 0)).abs().mean(0) / 2


def as_targets(y: Any, mean: Tensor) -> Tensor:
    """`y` in the shape and the dtype of a prediction's mean."""
    targets = as_floats(y, "y")
    if targets.shape not in (mean.shape, (*mean.shape, 1)):
        raise ValueError(f"y has shape {tuple(targets.shape)}, but the prediction has {tuple(mean.shape)}.")
    return targets.to(mean).view_as(mean)


def normal_cdf(errors: Tensor, variances: Tensor) -> Tensor:
    """The probability of not exceeding the mean by more than `errors`. A variance may be zero."""
    # `ndtr` rounds the far lower tail to zero.
    below = torch.erfc(-errors / (2 * variances.where(variances > 0, 1.0)).sqrt()) / 2
    return below.where(variances > 0, (errors >= 0).to(below))


def normal_crps(errors: Tensor, deviations: Tensor) -> Tensor:
    """The continuous ranked probability score of normal forecasts."""
    z = errors / deviations.clamp_min(torch.finfo(errors.dtype).tiny)
    return errors * torch.erf(z / sqrt(2)) + deviations * (sqrt(2) * (-z.square() / 2).exp() - 1) / sqrt(pi)


def central_draws(draws: Tensor, tail: float, dim: int) -> Tensor:
    """The two draws along `dim` that leave this share of them below and above, stacked in front."""
    size = draws.shape[dim]
    outside = int(tail * size)
    return torch.stack([draws.kthvalue(rank, dim).values for rank in (outside + 1, size - outside)])


def tail_probability(level: float) -> float:
    """What a central interval with this probability leaves on each side."""
    if not 0 < level < 1:
        raise ValueError(f"level is a probability between 0 and 1, such as 0.95; got {level}.")
    return (1 - level) / 2
