"""Predictions of non-Gaussian observations: counts, positive values, proportions and classes."""

from functools import cached_property
from statistics import NormalDist
from typing import Self

import numpy as np
import torch
from gpytorch.distributions import MultivariateNormal
from linear_operator.operators import DiagLinearOperator
from torch import Tensor

from gpyx.observations.families import Bernoulli, Categorical, Family
from gpyx.observations.marginal import LatentMarginal
from gpyx.results.prediction import NonNormalPrediction, Prediction

_RANGE, _NODES = 8, 96
"""The quadrature covers so many standard deviations of the latent value on each side, with so many nodes."""

_ROWS_AT_ONCE = 5000

_QUANTILE_TOLERANCE = 1e-5
"""Of the probability below a quantile, in standard normal deviations."""

_LARGEST = 1e100
"""Stands for any larger quantile, at which special functions would fail."""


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

    @property
    def expectation(self) -> Prediction:
        return ExpectationPrediction(self.latent, self.family)

    def _log_density(self, y: Tensor) -> Tensor:
        parts = []
        for rows in self._chunks():
            family, nodes, log_weights = self._quadrature(y[rows], rows)
            parts.append((family.log_density(y[rows], nodes) + log_weights).logsumexp(0))
        return torch.cat(parts).to(y)

    @torch.no_grad()
    def _cdf(self, value: Tensor) -> Tensor:
        value = value.floor() if self.family.is_discrete else value
        return torch.cat([self._smooth_cdf(value[rows], rows) for rows in self._chunks()]).to(value)

    def _smooth_cdf(self, value: Tensor, rows: Tensor) -> Tensor:
        family, nodes, log_weights = self._quadrature(value, rows)
        return (family.cdf(value.double(), nodes) * log_weights.exp()).sum(0).clamp(0, 1)

    @torch.no_grad()
    def _interval(self, tail: float) -> tuple[Tensor, Tensor]:
        if self.is_binary:
            return _binary_interval(self.mean, tail)
        lower, upper = (
            torch.cat([self._quantile(probability, rows) for rows in self._chunks()]).to(self.mean)
            for probability in (tail, 1 - tail)
        )
        return lower, upper

    def _quantile(self, probability: float, rows: Tensor) -> Tensor:
        """By a search along the link's scale, on which the normal score of the `cdf` is nearly straight."""
        from scipy.optimize import elementwise

        family, score = self.family.at(rows), NormalDist().inv_cdf(probability)
        mean, variance = self.latent.mean[rows].double(), self.latent.variance[rows].double()
        spread = (variance + _width(family, family.mean(mean))[1] ** 2).sqrt()

        def value_at(deviations: np.ndarray, numbers: Tensor) -> Tensor:
            position = mean[numbers] + spread[numbers] * mean.new_tensor(deviations)
            return family.at(numbers).from_line(position).clamp_max(_LARGEST)

        def excess(deviations: np.ndarray, numbers: np.ndarray) -> np.ndarray:
            own = torch.as_tensor(numbers, device=mean.device).flatten()
            value = value_at(deviations.ravel(), own)
            below = self._smooth_cdf(value, rows[own]).where(value < _LARGEST, 1.0)
            return (
                (torch.special.ndtri(below).clamp(-_RANGE, _RANGE) - score)
                .numpy(force=True)
                .reshape(numbers.shape)
            )

        numbers = np.arange(len(rows))
        found = elementwise.bracket_root(excess, score - 0.5, score + 0.5, args=(numbers,))
        root = elementwise.find_root(
            excess, found.bracket, args=(numbers,), tolerances={"fatol": _QUANTILE_TOLERANCE, "xatol": 1e-9}
        )
        value = value_at(root.x, torch.as_tensor(numbers, device=mean.device))
        return value.ceil().clamp_min(0).abs() if family.is_discrete else value

    def _quadrature(self, y: Tensor, rows: Tensor) -> tuple[Family, Tensor, Tensor]:
        """The family of these rows; and nodes and log weights, `(nodes, rows)`, for averaging over f.

        The nodes are even in arcsinh, so they crowd where y is likely, however narrow that part is.
        """
        family = self.family.at(rows)
        mean, sd = (
            self.latent.mean[rows].double(),
            self.latent.variance[rows].double().clamp_min(1e-200).sqrt(),
        )
        centre, width = _width(family, y.double())
        # In standard deviations. A likelihood that is far off or wide needs no more than even nodes.
        centre = ((centre - mean) / sd).detach().nan_to_num().clamp(-_RANGE, _RANGE)
        width = (width / sd).detach().clamp(1e-9, _RANGE)
        first, last = (((end - centre) / width).asinh() for end in (-_RANGE, _RANGE))
        places = first + (last - first) * torch.linspace(0, 1, _NODES).to(first).unsqueeze(-1)
        scores = centre + width * places.sinh()
        return family, mean + sd * scores, (places.cosh().log() - scores.square() / 2).log_softmax(0)

    def _chunks(self) -> tuple[Tensor, ...]:
        return torch.arange(len(self.mean), device=self.mean.device).split(_ROWS_AT_ONCE)

    def _sample(self, n: int) -> Tensor:
        return self.family.distribution(self.latent.sample(n)).sample()

    def _marginal_draws(self, n: int, generator: np.random.Generator) -> Tensor:
        return self.family.draw(self.latent._marginal_draws(n, generator), generator)


def _width(family: Family, y: Tensor) -> tuple[Tensor, Tensor]:
    """Where the likelihood of y peaks as a function of f, and how far from there it changes."""
    centre = family.rough_latent(y)
    weight = family.expected(y, centre, torch.zeros_like(y)).weight
    unit = family.unit(y.new_zeros(1))
    return centre, weight.rsqrt().nan_to_num(unit).clamp_max(unit)


class ExpectationPrediction(NonNormalPrediction):
    """The mean of an observation given its latent value, such as a prevalence or a rate."""

    latent: Prediction

    def __init__(self, latent: Prediction, family: Family) -> None:
        super().__init__(family.predictive_mean(latent.mean, latent.variance), [])
        self.latent, self._of = latent, family

    @cached_property
    def variance(self) -> Tensor:
        return self._of.variance_of_mean(self.latent.mean, self.latent.variance)

    def _interval(self, tail: float) -> tuple[Tensor, Tensor]:
        lower, upper = map(self._of.mean, self.latent._interval(tail))
        return lower, upper

    def _cdf(self, value: Tensor) -> Tensor:
        return self.latent._cdf(self._of.link(value))

    def _log_density(self, y: Tensor) -> Tensor:
        latent = self._of.link(y)
        slope = torch.func.grad(lambda values: self._of.mean(values).sum())(latent)
        return (self.latent._log_density(latent) - slope.log()).where(~latent.isinf(), -torch.inf)

    def _sample(self, n: int) -> Tensor:
        return self._of.mean(self.latent.sample(n))

    def _marginal_draws(self, n: int, generator: np.random.Generator) -> Tensor:
        return self._of.mean(self.latent._marginal_draws(n, generator))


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
    def expectation(self) -> Prediction:
        if self.latent is None or self.family is None:
            raise TypeError("Of several classes, only the probabilities are predicted: see mean.")
        return ExpectationPrediction(self.latent, self.family)

    @property
    def _second(self) -> Tensor:
        if not self.is_binary:
            raise TypeError(
                "Several classes have no intervals or scores. Pass prediction.mean to sklearn.metrics."
            )
        return self.mean

    def _interval(self, tail: float) -> tuple[Tensor, Tensor]:
        return _binary_interval(self._second, tail)

    def _cdf(self, value: Tensor) -> Tensor:
        return (value >= 0) * (1 - self._second * (value < 1))

    def _log_density(self, y: Tensor) -> Tensor:
        return torch.distributions.Bernoulli(self._second, validate_args=False).log_prob(y)

    def _sample(self, n: int) -> Tensor:
        table = torch.stack([1 - self.mean, self.mean], -1) if self.is_binary else self.mean
        return torch.multinomial(table, n, replacement=True).mT

    def _marginal_draws(self, n: int, generator: np.random.Generator) -> Tensor:
        return Bernoulli().draw(self._second.logit().expand(n, -1), generator)


def _binary_interval(probability: Tensor, tail: float) -> tuple[Tensor, Tensor]:
    return (probability > 1 - tail).to(probability), (probability > tail).to(probability)


def observed(latent: Prediction, family: Family | Categorical) -> Prediction:
    """The prediction of an observation of `family`. For several classes `latent` is `(classes, t)`."""
    if isinstance(family, Categorical):
        return ClassPrediction(family.predictive_mean(latent.mean, latent.variance).T, latent)
    return ResponsePrediction(latent, family)


def as_prediction(source: Prediction | MultivariateNormal | LatentMarginal) -> Prediction:
    """What a likelihood or a model of GPyTorch returns, as a prediction. A prediction stays as it is."""
    match source:
        case Prediction():
            return source
        case LatentMarginal():
            latent = Prediction(source.moments()[0], [source.latent.lazy_covariance_matrix])
            return observed(latent, source.family)
        case MultivariateNormal() if len(source.event_shape) > 1:
            raise TypeError("The distribution has several tasks. Select one, as in distribution[..., 0].")
        case MultivariateNormal():
            return Prediction(source.mean, [source.lazy_covariance_matrix])
    raise TypeError(f"Pass the result of predict or of likelihood(model(x)); got a {type(source).__name__}.")
