"""Predictions of a process plus random intercepts.

Given the effects, the process is conditioned on the targets less them. An error of the effects moves a
prediction by the part which the process does not restore, as an error of the trend does.
"""

from typing import NamedTuple

import torch
from linear_operator import LinearOperator
from linear_operator.operators import PsdSumLinearOperator, RootLinearOperator
from torch import Tensor

from gpyx.bridge.strategy import Posterior
from gpyx.groups.intercepts import Levels, prior_covariance, signed_sets

MAX_RANK = 128
"""The most directions of the effects' error that the process is conditioned on."""


class Effects(NamedTuple):
    """The posterior of q effects, for k sets of targets, in float64."""

    means: Tensor  # (*batch, q, k)
    variances: Tensor  # (*batch, q)
    root: Tensor  # (*batch, q, r), of their covariance

    @classmethod
    def of(cls, means: Tensor, root: Tensor) -> Effects:
        """A wider root than `MAX_RANK` has its columns added up in that many sets, with random signs.

        The covariance is then right on average, and exact between effects that are independent and in
        different sets. A variance that comes from it is off by a tenth or less, as a rule.
        """
        variances, q = root.square().sum(-1), root.shape[-1]
        return cls(means, variances, root @ signed_sets(q, MAX_RANK, root) if q > MAX_RANK else root)

    def at(self, numbers: Tensor, counts: Tensor) -> Tensor:
        """For each row of `numbers`, `(*batch, t, g)`, the sum of its effects' `[means, root]`."""
        table = torch.cat([self.means, self.root], -1)
        shape = torch.broadcast_shapes(table.shape[:-2], numbers.shape[:-2])
        table, numbers = table.expand(*shape, -1, -1), numbers.expand(*shape, -1, -1)
        pairs = zip(numbers.split(1, -1), counts.split(1, -1), strict=True)
        return sum(
            count * table.gather(-2, rows.expand(*shape, -1, table.shape[-1])) for rows, count in pairs
        )  # type: ignore[return-value]


class GroupedPosterior(NamedTuple):
    """A `Posterior` on rows that have the kernel's `inputs` and the groups' `columns`.

    `process` is conditioned on `[targets, 0]` less `effects.at` the training rows.
    """

    process: Posterior
    inputs: Tensor
    columns: list[int]
    levels: Levels
    variances: Tensor
    effects: Effects

    def predict(self, x: Tensor) -> tuple[Tensor, LinearOperator]:
        labels, k = x[..., self.columns], self.effects.means.shape[-1]
        numbers, is_known = self.levels.find(labels)
        smoothed, covariance = self.process.predict(x.index_select(-1, self.inputs))
        total = smoothed + self.effects.at(numbers, is_known).to(x)
        parts = [covariance, RootLinearOperator(total[..., k:])]
        if not is_known.all():
            parts.append(prior_covariance(labels, self.variances, ~is_known))
        return total[..., :k], PsdSumLinearOperator(*parts)
