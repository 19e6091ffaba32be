"""The forms in which a posterior's covariance is handed over."""

from linear_operator import LinearOperator
from linear_operator.operators import CholLinearOperator, DenseLinearOperator, TriangularLinearOperator
from torch import Tensor

from gpyx.linalg.low_rank import jittered_cholesky
from gpyx.linalg.sharded_operator import ShardedLinearOperator


class DenseCovariance(DenseLinearOperator):
    """A small covariance whose root is its Cholesky factor, with jitter that follows its units."""

    def _cholesky(self, upper: bool = False) -> LinearOperator:
        lower = jittered_cholesky(self.tensor.double())[0].to(self.dtype)
        return TriangularLinearOperator(lower.mT if upper else lower, upper=upper)

    def root_decomposition(self, method: str | None = None) -> LinearOperator:
        return CholLinearOperator(self.cholesky()) if method is None else super().root_decomposition(method)


class LazyCovariance(ShardedLinearOperator):
    """Holds the variances, `(*batch, t, 1)`, and builds the whole when more than those is wanted."""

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
