"""Predictions that are not one normal distribution over rows."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from math import log, sqrt
from statistics import NormalDist
from typing import Any

import scipy
import torch
from torch import Tensor
from torch.special import ndtr

from gpyx.observations.families import Bernoulli, Family
from gpyx.results.prediction import Prediction, tail_probability

_QUANTILE_SAMPLES = 2000


class StudentPrediction(Prediction):
    """A joint Student-t prediction with the mean and the covariance of `normal`."""

    is_normal = False

    def __init__(self, normal: Prediction, degrees_of_freedom: float) -> None:
        self.mean, self.degrees_of_freedom, self._normal = normal.mean, degrees_of_freedom, normal

    @property
    def variance(self) -> Tensor:
        return self._normal.variance

    def interval(self, level: float = 0.95) -> tuple[Tensor, Tensor]:
        nu, (_, upper) = self.degrees_of_freedom, self._normal.interval(level)
        tail = tail_probability(level)
        widening = scipy.special.stdtrit(nu, tail) * sqrt(1 - 2 / nu) / scipy.special.ndtri(tail)
        half_width = float(widening) * (upper - self.mean)
        return self.mean - half_width, self.mean + half_width

    def _log_density(self, y: Tensor) -> Tensor:
        nu = self.degrees_of_freedom
        scale = (self.variance * (1 - 2 / nu)).sqrt()
        return torch.distributions.StudentT(nu, self.mean, scale, validate_args=False).log_prob(y)

    def sample(self, n: int = 1) -> Tensor:
        nu = self.mean.new_tensor(self.degrees_of_freedom)
        factors = ((nu - 2) / torch.distributions.Chi2(nu).sample((n, 1))).sqrt()
        return self.mean + factors * (self._normal.sample(n) - self.mean)


class MultiOutputPrediction(Prediction):
    """A joint prediction of q outputs at t places. Where a `Prediction` has an axis t, this has `(t, q)`."""

    def __init__(self, by_row: Prediction, num_outputs: int) -> None:
        self._by_row = by_row
        self.mean = by_row.mean.view(-1, num_outputs)

    @property
    def variance(self) -> Tensor:
        return self._by_row.variance.view_as(self.mean)

    def sample(self, n: int = 1) -> Tensor:
        return self._by_row.sample(n).reshape(n, *self.mean.shape)


@dataclass(frozen=True)
class ClassPrediction:
    """Class probabilities, averaged over the uncertainty of the weights.

    Attributes:
        mean: `(t,)`, the probability of the second class; or `(t, classes)` for `"categorical"`.
    """

    mean: Tensor

    @property
    def family(self) -> Bernoulli | None:
        return Bernoulli() if self.mean.dim() == 1 else None

    @property
    def variance(self) -> Tensor:
        """That of the indicator of each class."""
        return self.mean * (1 - self.mean)

    def sample(self, n: int = 1) -> Tensor:
        """Positions in `classes`, `(n, t)`, drawn independently for each row."""
        table = self.mean if self.mean.dim() == 2 else torch.stack([1 - self.mean, self.mean], -1)
        return torch.multinomial(table, n, replacement=True).mT


class MixturePrediction:
    """An equal mixture of predictions, with the interface and the shapes of each.

    Only their means and variances are kept, so `sample` computes those that it needs again.

    Args:
        visit: Calls its second argument with the number and the prediction of each listed component.
        size: The number of components.
        family: That of non-Gaussian observations, whose intervals are quantiles of samples.
    """

    def __init__(
        self,
        visit: Callable[[list[int], Callable[[int, Any], Tensor]], list[Tensor]],
        size: int,
        family: Family | None,
    ) -> None:
        self._visit, self.family = visit, family
        moments = visit(list(range(size)), lambda _, part: torch.stack([part.mean, part.variance]))
        self._means, self._variances = torch.stack(moments, 1)
        self.mean = self._means.mean(0)
        self.variance = (self._variances + (self._means - self.mean).square()).mean(0)

    def interval(self, level: float = 0.95) -> tuple[Tensor, Tensor]:
        """The lower and upper ends of the central interval with this probability."""
        tail = tail_probability(level)
        return self._quantile(tail), self._quantile(1 - tail)

    def log_density(self, y: Any) -> Tensor:
        """Of each row's own distribution at `y`. It computes every component again."""
        parts = self._visit(list(range(len(self._means))), lambda _, part: part.log_density(y))
        return torch.stack(parts).logsumexp(0) - log(len(parts))

    def sample(self, n: int = 1) -> Tensor:
        """Joint draws, `(n, t)`, each from a random component, by torch's global generator."""
        counts = torch.randint(len(self._means), (n,), device="cpu").bincount().tolist()
        parts = self._visit(
            [k for k, count in enumerate(counts) if count], lambda k, part: part.sample(counts[k])
        )
        samples = torch.cat([self._means[:0], *parts])
        return samples[torch.randperm(n, device=samples.device)]

    @cached_property
    def _sorted_samples(self) -> Tensor:
        return self.sample(_QUANTILE_SAMPLES).sort(0).values

    @torch.no_grad()
    def _quantile(self, probability: float) -> Tensor:
        if self.family is not None:
            return self._sorted_samples[int(probability * _QUANTILE_SAMPLES)]
        means, deviations = self._means.double(), self._variances.double().sqrt().clamp_min(1e-300)
        # The mixture's quantile lies between those of its components.
        low, high = (means + NormalDist().inv_cdf(probability) * deviations).aminmax(dim=0)
        for _ in range(30):
            middle = (low + high) / 2
            is_low = ndtr((middle - means) / deviations).mean(0) < probability
            low, high = middle.where(is_low, low), high.where(is_low, middle)
        return ((low + high) / 2).to(self.mean)
