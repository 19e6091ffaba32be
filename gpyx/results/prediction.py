"""What `predict` returns."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from math import pi, sqrt
from statistics import NormalDist
from typing import Any

import torch
from gpytorch.distributions import MultivariateNormal
from linear_operator import LinearOperator
from torch import Tensor

from gpyx.data import as_floats
from gpyx.guards.checks import require_small
from gpyx.observations.families import Family
from gpyx.observations.likelihood import LaplaceMarginal

_INTERVAL_DRAWS = 4000


class Prediction:
    """A joint normal prediction at t rows, in the data's units. Variances are computed on first use.

    Args:
        mean: `(t,)`.
        covariances: Of independent parts that add up, such as the process, the trend and the noise.
    """

    is_normal = True

    def __init__(self, mean: Tensor, covariances: list[LinearOperator]) -> None:
        self.mean = mean
        self._covariances = covariances if len(mean) else []

    @cached_property
    def variance(self) -> Tensor:
        """The marginal variances, `(t,)`."""
        return sum((part.diagonal() for part in self._covariances), torch.zeros_like(self.mean)).clamp_min(0)

    def interval(self, level: float = 0.95) -> tuple[Tensor, Tensor]:
        """The lower and upper ends, each `(t,)`, of the central interval with this probability."""
        half_width = NormalDist().inv_cdf(1 - tail_probability(level)) * self.variance.sqrt()
        return self.mean - half_width, self.mean + half_width

    def log_density(self, y: Any) -> Tensor:
        """Of each row's own distribution at `y`, `(t,)`."""
        return self._log_density(as_targets(y, self.mean))

    def _log_density(self, y: Tensor) -> Tensor:
        return torch.distributions.Normal(self.mean, self.variance.sqrt(), validate_args=False).log_prob(y)

    def sample(self, n: int = 1) -> Tensor:
        """Joint draws, `(n, t)`, from torch's global generator."""
        require_small((n, self.mean.numel()), "This sample", "Draw fewer at a time.")
        return sum(
            (part.zero_mean_mvn_samples(n) for part in self._covariances),
            self.mean.expand(n, *self.mean.shape),
        )


class ResponsePrediction:
    """A prediction of non-Gaussian observations, with the attributes of `Prediction`.

    Attributes:
        latent: The normal prediction on the scale of the link.
        family: The distribution of an observation, given that.
    """

    def __init__(self, latent: Prediction, family: Family) -> None:
        self.latent, self.family = latent, family
        self.mean = family.predictive_mean(latent.mean, latent.variance)

    @cached_property
    def variance(self) -> Tensor:
        return self.family.predictive_variance(self.latent.mean, self.latent.variance)

    @torch.no_grad()
    def interval(self, level: float = 0.95) -> tuple[Tensor, Tensor]:
        """Quantiles of 4,000 seeded draws a row, so each tail's probability is right to about 0.003."""
        rank, mean = int(tail_probability(level) * _INTERVAL_DRAWS), self.latent.mean
        strata = torch.special.ndtri(
            (torch.arange(_INTERVAL_DRAWS, device=mean.device) + 0.5).to(mean) / _INTERVAL_DRAWS
        )
        ends = []
        with seeded(mean.device):
            for centre, sd in zip(mean.split(500), self.latent.variance.sqrt().split(500), strict=True):
                draws = self.family.distribution(centre.unsqueeze(-1) + sd.unsqueeze(-1) * strata).sample()
                ends.append(
                    torch.stack([draws.kthvalue(k).values for k in (rank + 1, _INTERVAL_DRAWS - rank)])
                )
        lower, upper = torch.cat(ends, 1)
        return lower, upper

    def log_density(self, y: Any) -> Tensor:
        """By the trapezoidal rule, which resolves a likelihood up to 50 times narrower than the latent."""
        y = as_targets(y, self.mean)
        grid = torch.linspace(-8, 8, 801, dtype=y.dtype, device=y.device)
        log_weights, parts = (-grid.square() / 2).log_softmax(0), []
        for chunk in torch.stack([y, self.latent.mean, self.latent.variance.sqrt()]).split(2000, 1):
            value, centre, sd = chunk.unsqueeze(-1)
            parts.append((self.family.log_density(value, centre + sd * grid) + log_weights).logsumexp(-1))
        return torch.cat(parts)

    def sample(self, n: int = 1) -> Tensor:
        return self.family.distribution(self.latent.sample(n)).sample()


def as_prediction(source: Any) -> Any:
    """What a likelihood or a model of GPyTorch returns, as a prediction. A prediction stays as it is."""
    if isinstance(source, LaplaceMarginal):
        latent = Prediction(source.moments()[0], [source.latent.lazy_covariance_matrix])
        return ResponsePrediction(latent, source.family)
    if isinstance(source, MultivariateNormal):
        if len(source.event_shape) > 1:
            raise TypeError("The distribution has several tasks. Select one, as in distribution[..., 0].")
        return Prediction(source.mean, [source.lazy_covariance_matrix])
    return source


def as_targets(y: Any, mean: Tensor) -> Tensor:
    """`y` in the shape and the dtype of a prediction's mean."""
    targets = as_floats(y, "y")
    if targets.shape not in (mean.shape, (*mean.shape, 1)):
        raise ValueError(f"y has shape {tuple(targets.shape)}, but the prediction has {tuple(mean.shape)}.")
    return targets.to(mean).view_as(mean)


def normal_crps(errors: Tensor, deviations: Tensor) -> Tensor:
    """The continuous ranked probability score of normal forecasts."""
    z = errors / deviations.clamp_min(torch.finfo(errors.dtype).tiny)
    return errors * torch.erf(z / sqrt(2)) + deviations * (sqrt(2) * (-z.square() / 2).exp() - 1) / sqrt(pi)


@contextmanager
def seeded(device: torch.device) -> Iterator[None]:
    """Draw the same numbers on every call, and leave the user's stream as it was."""
    is_cpu = device.type == "cpu"
    with torch.random.fork_rng([] if is_cpu else [device]):
        (torch.default_generator if is_cpu else torch.cuda.default_generators[device.index]).manual_seed(0)
        yield


def tail_probability(level: float) -> float:
    """What a central interval with this probability leaves on each side."""
    if not 0 < level < 1:
        raise ValueError(f"level is a probability between 0 and 1, such as 0.95; got {level}.")
    return (1 - level) / 2
