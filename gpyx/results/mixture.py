"""The prediction that averages over posterior draws of the parameters."""

from collections.abc import Callable
from functools import cached_property
from math import log
from statistics import NormalDist

import numpy as np
import torch
from torch import Tensor

from gpyx.results.prediction import NonNormalPrediction, Prediction, central_draws, normal_cdf

type Reader = Callable[[int, Prediction], Tensor]

_INTERVAL_DRAWS = 2000
_BISECTIONS = 30


class MixturePrediction(NonNormalPrediction):
    """An equal mixture of predictions. It keeps only their moments, and computes them again for all else.

    Args:
        visit: Calls its second argument with the number and the prediction of each listed component.
        size: The number of components.
    """

    def __init__(self, visit: Callable[[list[int], Reader], list[Tensor]], size: int) -> None:
        def moments(_: int, part: Prediction) -> Tensor:
            self.family, self._is_normal = part.family, not isinstance(part, NonNormalPrediction)
            return torch.stack([part.mean, part.variance])

        self._visit, self._size = visit, size
        self._means, self._variances = torch.stack(visit(list(range(size)), moments), 1)
        super().__init__(self._means.mean(0), [])
        self.variance = (self._variances + (self._means - self.mean).square()).mean(0)

    @property
    def expectation(self) -> Prediction:
        def visit(numbers: list[int], read: Reader) -> list[Tensor]:
            return self._visit(numbers, lambda number, part: read(number, part.expectation))

        return MixturePrediction(visit, self._size)

    @torch.no_grad()
    def _interval(self, tail: float) -> tuple[Tensor, Tensor]:
        if self._is_normal:
            return self._quantile(tail), self._quantile(1 - tail)
        lower, upper = central_draws(self._interval_draws, tail, 0)
        return lower, upper

    def _cdf(self, value: Tensor) -> Tensor:
        if self._is_normal:
            return normal_cdf(value - self._means, self._variances).mean(0)
        return torch.stack(self._visit(list(range(self._size)), lambda _, part: part.cdf(value))).mean(0)

    def _log_density(self, y: Tensor) -> Tensor:
        parts = self._visit(list(range(self._size)), lambda _, part: part.log_density(y))
        return torch.stack(parts).logsumexp(0) - log(self._size)

    def _sample(self, n: int) -> Tensor:
        return self._drawn(torch.randint(self._size, (n,), device="cpu"), Prediction.sample)

    def _marginal_draws(self, n: int, generator: np.random.Generator) -> Tensor:
        components = torch.from_numpy(generator.permutation(np.resize(generator.permutation(self._size), n)))
        return self._drawn(components, lambda part, count: part._marginal_draws(count, generator))

    def _drawn(self, components: Tensor, draw: Callable[[Prediction, int], Tensor]) -> Tensor:
        """One draw for each entry of `components`, in its order, with one visit to each component."""
        counts = components.bincount().tolist()
        parts = self._visit(components.unique().tolist(), lambda k, part: draw(part, counts[k]))
        return torch.cat([self._means[:0], *parts])[components.argsort().argsort().to(self.mean.device)]

    @cached_property
    def _interval_draws(self) -> Tensor:
        return self._marginal_draws(_INTERVAL_DRAWS, np.random.default_rng(0))

    def _quantile(self, probability: float) -> Tensor:
        """Of normal components, by bisection: it lies between their own quantiles."""
        means, deviations = self._means.double(), self._variances.double().sqrt()
        low, high = (means + NormalDist().inv_cdf(probability) * deviations).aminmax(dim=0)
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            is_low = self._cdf(middle) < probability
            low, high = middle.where(is_low, low), high.where(is_low, middle)
        return ((low + high) / 2).to(self.mean)
