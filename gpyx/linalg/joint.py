"""The forms in which a posterior's covariance is handed over."""

from collections.abc import Callable
from functools import cache
from typing import Any, Self

import torch
from linear_operator import LinearOperator
from linear_operator.operators import (
    CholLinearOperator,
    DenseLinearOperator,
    DiagLinearOperator,
    TriangularLinearOperator,
)
from torch import Tensor

from gpyx.linalg.low_rank import jittered_cholesky
from gpyx.linalg.operator import inv_gram_logdet
from gpyx.linalg.sharded_operator import Recipe, ShardedLinearOperator

MAX_DENSE_ROWS = 2048
"""The most test rows whose joint covariance is a plain matrix."""


class DenseCovariance(DenseLinearOperator):
    """A small covariance whose algebra is by its Cholesky factor, with jitter that follows its units."""

    def _cholesky(self, upper: bool = False) -> LinearOperator:
        lower = jittered_cholesky(self.tensor.double())[0].to(self.dtype)
        return TriangularLinearOperator(lower.mT if upper else lower, upper=upper)

    def root_decomposition(self, method: str | None = None) -> LinearOperator:
        return CholLinearOperator(self.cholesky()) if method is None else super().root_decomposition(method)

    def inv_quad_logdet(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return self.root_decomposition().inv_quad_logdet(*args, **kwargs)

    def solve(self, right_tensor: Tensor, left_tensor: Tensor | None = None) -> Tensor:
        return self.root_decomposition().solve(right_tensor, left_tensor)

    def __add__(self, other: Tensor | LinearOperator | float) -> LinearOperator:
        if isinstance(other, DiagLinearOperator):
            return DenseCovariance(self.tensor + other.to_dense())
        return super().__add__(other)


class LazyCovariance(ShardedLinearOperator):
    """Holds the variances, `(*batch, t, 1)`, and builds the whole when more than those is wanted."""

    @classmethod
    def of(cls, variances: Tensor, build: Callable[[], LinearOperator]) -> Self:
        """For variances `(*batch, t)`. The whole has a graph if they have one."""

        @cache
        def whole() -> LinearOperator:
            with torch.set_grad_enabled(variances.requires_grad):
                return build()

        recipe = Recipe(lambda columns: inv_gram_logdet(whole(), columns), whole)
        return cls(variances.unsqueeze(-1), recipe=recipe)

    def __add__(self, other: Tensor | LinearOperator | float) -> LinearOperator:
        if isinstance(other, DiagLinearOperator):
            return self.of(self._diagonal() + other.diagonal(), lambda: self._whole + other)
        return super().__add__(other)

    def to_dense(self) -> Tensor:
        return self._whole.to_dense()

    def root_decomposition(self, method: str | None = None) -> LinearOperator:
        return self._whole.root_decomposition(method)

    def zero_mean_mvn_samples(self, num_samples: int) -> Tensor:
        return self._whole.zero_mean_mvn_samples(num_samples)

    def _cholesky(self, upper: bool = False) -> LinearOperator:
        return self._whole._cholesky(upper=upper)

    def _diagonal(self) -> Tensor:
        return self._like[..., 0]
