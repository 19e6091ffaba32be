"""What `predict` returns."""

from functools import cached_property
from statistics import NormalDist

import torch
from linear_operator import LinearOperator
from torch import Tensor

from gpyx.core.families import Family

_INTERVAL_DRAWS = 4000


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
        half_width = NormalDist().inv_cdf(1 - tail_probability(level)) * self.variance.sqrt()
        return self.mean - half_width, self.mean + half_width

    def sample(self, n: int = 1) -> Tensor:
        """Joint draws, `(n, t)`, from torch's global generator."""
        return sum((part.zero_mean_mvn_samples(n) for part in self._covariances), self.mean.expand(n, -1))


class ResponsePrediction:
    """A prediction of non-Gaussian observations, with the attributes of `Prediction`.

    Attributes:
        latent: The normal prediction on the scale of the link.
    """

    def __init__(self, latent: Prediction, family: Family) -> None:
        self.latent, self._family = latent, family
        self.mean = family.predictive_mean(latent.mean, latent.variance)

    @cached_property
    def variance(self) -> Tensor:
        return self._family.predictive_variance(self.latent.mean, self.latent.variance)

    @torch.no_grad()
    def interval(self, level: float = 0.95) -> tuple[Tensor, Tensor]:
        """Quantiles of 4,000 seeded draws a row, so each tail's probability is right to about 0.003."""
        rank, mean = int(tail_probability(level) * _INTERVAL_DRAWS), self.latent.mean
        strata = torch.special.ndtri(
            (torch.arange(_INTERVAL_DRAWS, device=mean.device) + 0.5).to(mean) / _INTERVAL_DRAWS
        )
        ends = []
        with torch.random.fork_rng([] if mean.is_cpu else [mean.device]):
            generator = (
                torch.default_generator if mean.is_cpu else torch.cuda.default_generators[mean.device.index]
            )
            generator.manual_seed(0)
            for centre, sd in zip(mean.split(500), self.latent.variance.sqrt().split(500), strict=True):
                draws = self._family.distribution(centre.unsqueeze(-1) + sd.unsqueeze(-1) * strata).sample()
                ends.append(
                    torch.stack([draws.kthvalue(k).values for k in (rank + 1, _INTERVAL_DRAWS - rank)])
                )
        lower, upper = torch.cat(ends, 1)
        return lower, upper

    def sample(self, n: int = 1) -> Tensor:
        return self._family.distribution(self.latent.sample(n)).sample()


def tail_probability(level: float) -> float:
    """What a central interval with this probability leaves on each side."""
    if not 0 < level < 1:
        raise ValueError(f"level is a probability between 0 and 1, such as 0.95; got {level}.")
    return (1 - level) / 2
