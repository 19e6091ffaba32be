"""The base of covariance operators whose algebra is exact and direct.

linear_operator chooses between a dense Cholesky factor and conjugate gradients inside its public
methods, so those, and not only the private ones, are overridden here.
"""

from abc import abstractmethod
from typing import Any, Self

import torch
from linear_operator import LinearOperator
from linear_operator.operators import AddedDiagLinearOperator, DiagLinearOperator, RootLinearOperator
from torch import Tensor

from gpyx.guards.checks import require_finite, require_small


class StructuredLinearOperator(LinearOperator):
    """A positive definite matrix C of shape `(*batch, n, n)` with direct solves and exact roots.

    A subclass defines the abstract methods below, `_size`, `_matmul`, `_diagonal` and `_expand_batch`,
    all differentiable. Columns have shape `(*batch, n, k)` and broadcast against the batch shape.
    """

    @abstractmethod
    def inv_gram_logdet(self, columns: Tensor) -> tuple[Tensor, Tensor]:
        """Return `columns.mT @ inv(C) @ columns`, `(*batch, k, k)`, and `log|C|`, `(*batch,)`."""

    @abstractmethod
    def _inv_matmul(self, columns: Tensor) -> Tensor:
        """Return `inv(C) @ columns`."""

    @abstractmethod
    def _root(self) -> LinearOperator:
        """Return R with `R @ R.mT == C`."""

    @abstractmethod
    def _inv_root(self) -> LinearOperator:
        """Return R with `R @ R.mT == inv(C)`."""

    def _inv_quads_logdet(self, columns: Tensor) -> tuple[Tensor, Tensor]:
        """Return the diagonal of the inverse Gram matrix, `(*batch, k)`, and `log|C|`."""
        gram, logdet = self.inv_gram_logdet(columns)
        return gram.diagonal(dim1=-2, dim2=-1), logdet

    def inv_quad_logdet(
        self, inv_quad_rhs: Tensor | None = None, logdet: bool = False, reduce_inv_quad: bool = True
    ) -> tuple[Tensor, Tensor]:
        if inv_quad_rhs is None:
            inv_quad_rhs = torch.empty(self.shape[-1], 0, dtype=self.dtype, device=self.device)
        columns = self._as_columns(inv_quad_rhs)
        require_finite(columns, "the targets (less the mean)", "Drop that row.")
        quads, log_determinant = self._inv_quads_logdet(columns)
        return quads.sum(-1) if reduce_inv_quad else quads, log_determinant

    def inv_quad(self, inv_quad_rhs: Tensor, reduce_inv_quad: bool = True) -> Tensor:
        return self.inv_quad_logdet(inv_quad_rhs, reduce_inv_quad=reduce_inv_quad)[0]

    def solve(self, right_tensor: Tensor, left_tensor: Tensor | None = None) -> Tensor:
        solution = self._inv_matmul(self._as_columns(right_tensor))
        if left_tensor is not None:
            solution = left_tensor @ solution
        return solution.squeeze(-1) if right_tensor.dim() == 1 else solution

    def matmul(self, other: Tensor | LinearOperator) -> Tensor | LinearOperator:
        if isinstance(other, LinearOperator):
            return super().matmul(other)
        product = self._matmul(self._as_columns(other))
        return product.squeeze(-1) if other.dim() == 1 else product

    def root_decomposition(self, method: str | None = None) -> LinearOperator:
        return RootLinearOperator(self._root()) if method is None else super().root_decomposition(method)

    def root_inv_decomposition(self, *args: Any, method: str | None = None, **kwargs: Any) -> LinearOperator:
        if method is None:
            return RootLinearOperator(self._inv_root())
        return super().root_inv_decomposition(*args, method=method, **kwargs)

    def to_dense(self) -> Tensor:
        require_small(self.shape, "A dense covariance", "Use its matmul, solve, diagonal or samples.")
        return super().to_dense()

    def repeat(self, *sizes: int) -> LinearOperator:
        """Keep the type when `log_prob` repeats the operator over a batch of targets."""
        *repeats, rows, columns = sizes
        batch_shape = (1,) * (len(repeats) - self.batch_dim) + tuple(self.batch_shape)
        pairs = list(zip(repeats, batch_shape, strict=False))
        if (rows, columns) == (1, 1) and all(1 in pair for pair in pairs):
            return self._expand_batch(torch.Size(count * size for count, size in pairs))
        return super().repeat(*sizes)

    def add_diagonal(self, diag: Tensor) -> LinearOperator:
        return self + DiagLinearOperator(diag.expand(self.shape[:-1]))

    def __add__(self, other: Tensor | LinearOperator | float) -> LinearOperator:
        if isinstance(other, DiagLinearOperator):
            return NoisyLinearOperator(self, other)
        return super().__add__(other)

    def _transpose_nonbatch(self) -> Self:
        return self

    def _as_columns(self, values: Tensor) -> Tensor:
        columns = values.unsqueeze(-1) if values.dim() == 1 else values
        if columns.shape[-2] != self.shape[-1]:
            raise ValueError(f"Expected {self.shape[-1]} rows; got shape {tuple(values.shape)}.")
        return columns


class NoisyLinearOperator(AddedDiagLinearOperator):
    """A structured covariance plus independent noise. Sampled exactly, where the stock sum uses Lanczos."""

    def zero_mean_mvn_samples(self, num_samples: int) -> Tensor:
        signal, noise = self.linear_ops
        return signal.zero_mean_mvn_samples(num_samples) + noise.zero_mean_mvn_samples(num_samples)


def inv_gram_logdet(covariance: LinearOperator, columns: Tensor) -> tuple[Tensor, Tensor]:
    """`StructuredLinearOperator.inv_gram_logdet` for any positive definite operator."""
    covariance = covariance.evaluate_kernel()
    if isinstance(covariance, StructuredLinearOperator):
        return covariance.inv_gram_logdet(columns)
    return columns.mT @ covariance.solve(columns), covariance.logdet()
