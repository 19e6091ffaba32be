"""The variances of random intercepts, and the levels that rows belong to."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gpytorch import Module
from gpytorch.constraints import Positive
from linear_operator import LinearOperator
from linear_operator.operators import DiagLinearOperator, InterpolatedLinearOperator
from torch import Tensor
from torch.nn import Parameter

from gpyx.linalg.entries import Entries


class Levels(NamedTuple):
    """The distinct values of g columns, numbered through all of them: q effects in all."""

    values: list[Tensor]  # sorted, for each column

    @classmethod
    def of(cls, labels: Tensor) -> Levels:
        """From `(*batch, n, g)`."""
        return cls([column.detach().unique() for column in labels.unbind(-1)])

    def find(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The numbers of the effects of `(*batch, t, g)`, and which of them are among these levels."""
        numbers, are_known, first = [], [], 0
        for values, column in zip(self.values, labels.detach().unbind(-1), strict=True):
            places = torch.searchsorted(values, column.contiguous()).clamp_max(len(values) - 1)
            numbers.append(first + places)
            are_known.append(values[places] == column)
            first += len(values)
        return torch.stack(numbers, -1), torch.stack(are_known, -1)

    def for_each(self, by_column: Tensor) -> Tensor:
        """From `(g,)` to `(q,)`."""
        return torch.cat([one.expand(len(each)) for one, each in zip(by_column, self.values, strict=True)])

    def design(self, labels: Tensor, variances: Tensor) -> Entries:
        """Z, `(n, q)`, for which the intercepts of the rows `(n, g)` have the covariance Z Z'."""
        return Entries.by_row(self.find(labels)[0], variances.double().sqrt(), sum(map(len, self.values)))


class RandomIntercepts(Module):
    """Rows that agree in one of the `columns` of `x` share a normal effect, with that column's variance."""

    defining_options = ("columns",)

    def __init__(self, columns: Sequence[int]) -> None:
        super().__init__()
        self.columns = list(columns)
        self.register_parameter("raw_variance", Parameter(torch.zeros(len(columns))))
        self.register_constraint("raw_variance", Positive(torch.exp, torch.log))

    @property
    def variance(self) -> Tensor:
        """One for each column, `(g,)`."""
        return self.raw_variance_constraint.transform(self.raw_variance)

    @variance.setter
    def variance(self, value: Any) -> None:
        value = torch.as_tensor(value).to(self.raw_variance)
        self.initialize(raw_variance=self.raw_variance_constraint.inverse_transform(value))

    def entry_names(self, columns: Sequence[object]) -> list[object]:
        """What `summary` calls the entries of the parameter, given the names of the columns of `x`."""
        return [columns[column] for column in self.columns]


def prior_covariance(labels: Tensor, variances: Tensor, counts: Tensor | float = 1.0) -> LinearOperator:
    """Of the intercepts of rows `(*batch, t, g)`, with those left out where `counts` is zero."""
    levels = Levels.of(labels)
    numbers, weights = levels.find(labels)[0], torch.ones_like(labels) * counts
    if labels.shape[-2] == 1:
        return DiagLinearOperator(weights @ variances.to(labels))
    effects = DiagLinearOperator(levels.for_each(variances.to(labels)))
    return InterpolatedLinearOperator(effects, numbers, weights, numbers, weights)


def signed_sets(size: int, count: int, like: Tensor) -> Tensor:
    """S, `(size, count)`, with one seeded sign in each row and sets of equal sizes. S S' averages to I."""
    generator = np.random.default_rng(0)
    sets = torch.from_numpy(generator.permutation(size) % count).to(like.device).unsqueeze(-1)
    return like.new_zeros(size, count).scatter_(
        1, sets, like.new_tensor(generator.choice([-1, 1], (size, 1)))
    )
