"""Predictions of non-Gaussian observations: counts, positive values, proportions and classes."""

from functools import cached_property
from typing import Self

import numpy as np
import torch
from gpytorch.distributions import MultivariateNormal
from linear_operator.operators import DiagLinearOperator
from torch import Tensor

from gpyx.observations.families import Bernoulli, Family
from gpyx.observations.likelihood import LaplaceMarginal
from gpyx.results.prediction import NonNormalPrediction, Prediction, central_draws

_INTERVAL_DRAWS = 4000
"""For each row. Each tail's probability is then right to about 0.003."""

_GRID_DEVIATIONS, _GRID_POINTS = 8, 801
"""Of the trapezoidal rule for densities. It resolves a likelihood up to 50 times narrower than the latent."""

_ROWS_AT_ONCE = 500


class ResponsePrediction(NonNormalPrediction):
    """Observations of a family, given a normal prediction on the scale of its link."""

    family: Family
    latent: Prediction

    def __init__(self, latent: Prediction, family: Family) -> None:
        super().__init__(family.predictive_mean(latent.mean, latent.variance), [])
        self.latent, self.family = latent, family

    @cached_property
    def variance(self) -> Tensor:
        return self.family.predictive_variance(self.latent.mean, self.latent.variance)

    @torch.no_grad()
    def _interval(self, tail: float) -> tuple[Tensor, Tensor]:
        mean, generator, ends = self.latent.mean, np.random.default_rng(0), []
        # Evenly spaced quantiles of the latent value leave only the observation to chance.
        ranks = torch.arange(_INTERVAL_DRAWS, device=mean.device).to(mean)
        strata = torch.special.ndtri((ranks + 0.5) / _INTERVAL_DRAWS)
        for chunk in torch.stack([mean, self.latent.variance.sqrt()]).split(_ROWS_AT_ONCE, 1):
            centre, sd = chunk.unsqueeze(-1)
            ends.append(central_draws(self.family.draw(centre + sd * strata, generator), tail, -1))
        lower, upper = torch.cat(ends, 1)
        return lower, upper

    def _log_density(self, y: Tensor) -> Tensor:
        grid = torch.linspace(
            -_GRID_DEVIATIONS, _GRID_DEVIATIONS, _GRID_POINTS, dtype=y.dtype, device=y.device
        )
        log_weights, parts = (-grid.square() / 2).log_softmax(0), []
        for chunk in torch.stack([y, self.latent.mean, self.latent.variance.sqrt()]).split(_ROWS_AT_ONCE, 1):
            value, centre, sd = chunk.unsqueeze(-1)
            parts.append((self.family.log_density(value, centre + sd * grid) + log_weights).logsumexp(-1))
        return torch.cat(parts)

    def _sample(self, n: int) -> Tensor:
        return self.family.distribution(self.latent.sample(n)).sample()

    def _marginal_draws(self, n: int, generator: np.random.Generator) -> Tensor:
        return self.family.draw(self.latent._marginal_draws(n, generator), generator)


class ClassPrediction(NonNormalPrediction):
    """Class probabilities. Samples are positions in `classes`, drawn independently for each row.

    Args:
        mean: `(t,)`, the probability of the second class; or `(t, classes)` for `"categorical"`, which has
            only `mean`, `variance` and `sample`.
        latent: The prediction of the log odds, for two classes.
    """

    def __init__(self, mean: Tensor, latent: Prediction | None = None) -> None:
        super().__init__(mean, [])
        self.latent, self.family = latent, Bernoulli() if mean.dim() == 1 else None

    @classmethod
    def from_logits(cls, mean: Tensor, variance: Tensor) -> Self:
        """For two classes, from the moments of normal log odds, each `(t,)`."""
        return cls(
            Bernoulli().predictive_mean(mean, variance), Prediction(mean, [DiagLinearOperator(variance)])
        )

    @cached_property
    def variance(self) -> Tensor:
        """That of the indicator of each class."""
        return self.mean * (1 - self.mean)

    @property
    def _second(self) -> Tensor:
        if not self.is_binary:
            raise TypeError(
                "Several classes have no intervals or scores. Pass prediction.mean to sklearn.metrics."
            )
        return self.mean

    def _interval(self, tail: float) -> tuple[Tensor, Tensor]:
        return (self._second > 1 - tail).to(self.mean), (self._second > tail).to(self.mean)

    def _log_density(self, y: Tensor) -> Tensor:
        return torch.distributions.Bernoulli(self._second, validate_args=False).log_prob(y)

    def _sample(self, n: int) -> Tensor:
        table = torch.stack([1 - self.mean, self.mean], -1) if self.is_binary else self.mean
        return torch.multinomial(table, n, replacement=True).mT

    def _marginal_draws(self, n: int, generator: np.random.Generator) -> Tensor:
        return Bernoulli().draw(self._second.logit().expand(n, -1), generator)


def as_prediction(source: Prediction | MultivariateNormal | LaplaceMarginal) -> Prediction:
    """What a likelihood or a model of GPyTorch returns, as a prediction. A prediction stays as it is."""
    match source:
        case Prediction():
            return source
        case LaplaceMarginal():
            latent = Prediction(source.moments()[0], [source.latent.lazy_covariance_matrix])
            return ResponsePrediction(latent, source.family)
        case MultivariateNormal() if len(source.event_shape) > 1:
            raise TypeError("The distribution has several tasks. Select one, as in distribution[..., 0].")
        case MultivariateNormal():
            return Prediction(source.mean, [source.lazy_covariance_matrix])
    raise TypeError(f"Pass the result of predict or of likelihood(model(x)); got a {type(source).__name__}.")
