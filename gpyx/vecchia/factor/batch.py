"""A kernel, inputs, noise and outer scale, whose batch shapes broadcast, taken one member at a time."""

from collections.abc import Iterator
from itertools import starmap
from typing import NamedTuple

import torch
from gpytorch.kernels import Kernel
from linear_operator import LinearOperator
from torch import Tensor

from gpyx.linalg.members import Members, compact
from gpyx.vecchia.backends.pattern import Pattern
from gpyx.vecchia.factor.conditionals import conditional_weights, rescaled
from gpyx.vecchia.factor.covariance import MemberKernel
from gpyx.vecchia.factor.sparse import InverseFactor


class Problem(NamedTuple):
    """The model and the rows of one member of a batch."""

    kernel: MemberKernel
    x: Tensor  # (n, d)
    noise: Tensor  # (n,)
    scale: Tensor  # ()

    def take(self, rows: Tensor) -> Problem:
        return self._replace(x=self.x.index_select(0, rows), noise=self.noise.index_select(0, rows))

    def factor(
        self, pattern: Pattern, features: Tensor | None = None, num_rows_in_all: int = 0
    ) -> InverseFactor:
        """The response variant: each row of `pattern` regressed on its neighbours' observations.

        The products of `features`, `(n, u)`, are taken off the base kernel first.
        """
        kernel, x, noise, scale = self
        weights = conditional_weights(
            kernel, x, noise / scale, pattern, features, num_rows_in_all=num_rows_in_all
        )
        return InverseFactor(pattern, rescaled(weights, scale))


class Batch:
    """Axes that were made by expanding count in `shape`, but add no `members`."""

    def __init__(self, kernel: Kernel, x: Tensor, noise: Tensor, scale: Tensor) -> None:
        self.shape = torch.broadcast_shapes(kernel.batch_shape, x.shape[:-2], noise.shape[:-1], scale.shape)
        self.kernel, self.x, self.noise, self.scale = (
            kernel,
            compact(x, 2),
            compact(noise, 1),
            compact(scale, 0),
        )
        self.members = members = Members(
            kernel.batch_shape, self.x.shape[:-2], self.noise.shape[:-1], self.scale.shape
        )
        self.kernels = [MemberKernel(kernel, members.shape, index) for index in members.indices]
        self.inputs = members.unbind(self.x, 2)

    def expanded(self, covariance: LinearOperator) -> LinearOperator:
        """The members' covariance with the whole batch shape."""
        return covariance if covariance.batch_shape == self.shape else covariance.expand(*self.shape, -1, -1)

    def __iter__(self) -> Iterator[Problem]:
        noise, scale = self.members.unbind(self.noise, 1), self.members.unbind(self.scale, 0)
        return starmap(Problem, zip(self.kernels, self.inputs, noise, scale, strict=True))
