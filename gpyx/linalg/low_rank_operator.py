"""The linear operator for a low-rank matrix plus a diagonal."""

from typing import Any

import torch
from linear_operator import LinearOperator, settings
from linear_operator.operators import (
    ConstantMulLinearOperator,
    DenseLinearOperator,
    DiagLinearOperator,
    MatmulLinearOperator,
)
from torch import Tensor

from gpyx.guards.checks import require_small
from gpyx.linalg.low_rank import jittered_cholesky, plus_diagonal, precision_factor_by_qr
from gpyx.linalg.operator import StructuredLinearOperator
from gpyx.linalg.triangular import identity_like


class FICLinearOperator(StructuredLinearOperator):
    """The covariance `factor @ factor.mT + diag(diagonal)`.

    Solves, log-determinants and roots are exact and cost O(n u^2); products and samples cost O(n u).
    Scaling it, slicing a principal block or adding a diagonal gives another `FICLinearOperator`.

    Args:
        factor: `(*batch, n, u)`. The rank u may be zero.
        diagonal: `(*batch, n)`, not negative. The two batch shapes broadcast.
    """

    def __init__(self, factor: Tensor, diagonal: Tensor) -> None:
        if factor.dim() < 2 or diagonal.shape[-1:] != factor.shape[-2:-1]:
            raise ValueError(
                "Expected a factor of shape (*batch, n, u) and a diagonal of shape (*batch, n); "
                f"got {tuple(factor.shape)} and {tuple(diagonal.shape)}."
            )
        # linear_operator indexes and permutes every argument by the operator's batch axes.
        if factor.shape[:-1] != diagonal.shape:
            diagonal = diagonal.expand(torch.broadcast_shapes(factor.shape[:-1], diagonal.shape))
            factor = factor.expand(*diagonal.shape, -1)
        super().__init__(factor, diagonal)

    @property
    def parts(self) -> tuple[Tensor, Tensor]:
        """The factor and the diagonal."""
        return self._args

    def inv_gram_logdet(self, columns: Tensor) -> tuple[Tensor, Tensor]:
        gram, logdet = plus_diagonal(*self.parts).inv_gram_logdet(columns.double())
        return gram.to(self.dtype), logdet.to(self.dtype)

    def to_dense(self) -> Tensor:
        require_small(self.shape, "A dense covariance", "Use its matmul, solve, diagonal or samples.")
        factor, diagonal = self.parts
        return factor @ factor.mT + torch.diag_embed(diagonal)

    def zero_mean_mvn_samples(self, num_samples: int) -> Tensor:
        factor, diagonal = self.parts
        weights = factor.new_empty(*self.batch_shape, factor.shape[-1], num_samples).normal_()
        independent = diagonal.new_empty(num_samples, *diagonal.shape).normal_()
        # The floor keeps the derivative of the square root finite.
        deviations = diagonal.clamp_min(torch.finfo(diagonal.dtype).tiny).sqrt()
        return ((factor @ weights).movedim(-1, 0) + deviations * independent).contiguous()

    def __add__(self, other: Tensor | LinearOperator | float) -> LinearOperator:
        if isinstance(other, DiagLinearOperator):
            factor, diagonal = self.parts
            return FICLinearOperator(factor, diagonal + other.diagonal())
        return super().__add__(other)

    def mul(self, other: Tensor | LinearOperator | float) -> LinearOperator:
        # The stock method goes dense when the constants have more batch axes than the operator.
        if isinstance(other, Tensor) and other.shape[-2:] == (1, 1):
            return self._mul_constant(other[..., 0, 0])
        return super().mul(other)

    def _mul_constant(self, other: Tensor) -> LinearOperator:
        if (other <= 0).any():
            expanded = self._expand_batch(torch.broadcast_shapes(self.batch_shape, other.shape))
            return ConstantMulLinearOperator(expanded, other)
        factor, diagonal = self.parts
        return FICLinearOperator(factor * other.sqrt()[..., None, None], diagonal * other[..., None])

    def _inv_matmul(self, columns: Tensor) -> Tensor:
        covariance = plus_diagonal(*self.parts)
        residuals = covariance.whiten(columns.double())[0][..., : self.shape[-1], :]
        return covariance.structure.whiten(residuals)[0].to(self.dtype)

    def _root(self) -> LinearOperator:
        factor, diagonal = self.parts
        # BoTorch switches fast roots off, and then takes any root for a Cholesky factor.
        wants_cholesky = settings.fast_computations.covar_root_decomposition.off()
        if wants_cholesky or 0 < factor.shape[-2] <= factor.shape[-1]:
            dense = FICLinearOperator(factor.double(), diagonal.double()).to_dense()
            return DenseLinearOperator(jittered_cholesky(dense)[0].to(factor.dtype))
        return self._square_root(inverse=False)

    def _inv_root(self) -> LinearOperator:
        return self._square_root(inverse=True)

    def _square_root(self, *, inverse: bool) -> LinearOperator:
        """A root of the covariance, or of its inverse, that maps n standard normal numbers to a sample.

        With the whitened factor U and L L' = I + U'U, the matrix I + U inv(I + L) U' is a root of I + U U'.
        """
        covariance = plus_diagonal(*self.parts)
        left = right = covariance.whitened
        scales, _ = covariance.structure.whiten(right.new_ones(self.shape[-1], 1))
        lower = precision_factor_by_qr(right)
        if inverse:
            left = -torch.linalg.solve_triangular(lower.mT, left, upper=True, left=False)
        else:
            scales = scales.reciprocal()
        left = scales * torch.linalg.solve_triangular(
            lower + identity_like(lower), left, upper=False, left=False
        )
        scales, left, right = (part.to(self.dtype) for part in (scales, left, right))
        diagonal = DiagLinearOperator(scales[..., 0])
        return MatmulLinearOperator(left, right.mT) + diagonal if left.shape[-1] else diagonal

    def _matmul(self, rhs: Tensor) -> Tensor:
        factor, diagonal = self.parts
        if rhs.dim() == 1:
            return self._matmul(rhs.unsqueeze(-1)).squeeze(-1)
        return factor @ (factor.mT @ rhs) + diagonal.unsqueeze(-1) * rhs

    def _diagonal(self) -> Tensor:
        factor, diagonal = self.parts
        return factor.square().sum(-1) + diagonal

    def _size(self) -> torch.Size:
        shape = self.parts[1].shape
        return torch.Size((*shape, shape[-1]))

    def _expand_batch(self, batch_shape: torch.Size) -> LinearOperator:
        factor, diagonal = self.parts
        return FICLinearOperator(factor, diagonal.expand(*batch_shape, -1))

    def _permute_batch(self, *dims: int) -> LinearOperator:
        factor, diagonal = self.parts
        return FICLinearOperator(factor.permute(*dims, -2, -1), diagonal.permute(*dims, -1))

    def _unsqueeze_batch(self, dim: int) -> LinearOperator:
        return FICLinearOperator(*(part.unsqueeze(dim) for part in self.parts))

    def _getitem(self, row_index: Any, col_index: Any, *batch_indices: Any) -> LinearOperator:
        factor, diagonal = (part[batch_indices] for part in self.parts)
        if isinstance(row_index, slice) and isinstance(col_index, slice):
            if row_index == col_index:
                return FICLinearOperator(factor[..., row_index, :], diagonal[..., row_index])
            positions = torch.arange(self.shape[-1], device=factor.device)
            rows, columns = positions[row_index], positions[col_index]
            # A block no larger than the factor, such as the rows that BoTorch adds to a cached root.
            if len(rows) * len(columns) <= factor.shape[-2] * factor.shape[-1]:
                on_diagonal = diagonal[..., row_index, None] * (rows.unsqueeze(-1) == columns)
                return DenseLinearOperator(
                    factor[..., row_index, :] @ factor[..., col_index, :].mT + on_diagonal
                )
        whole_batch = [slice(None)] * (diagonal.dim() - 1)
        whole = FICLinearOperator(factor, diagonal)
        return super(FICLinearOperator, whole)._getitem(row_index, col_index, *whole_batch)

    def _get_indices(self, row_index: Tensor, col_index: Tensor, *batch_indices: Tensor) -> Tensor:
        factor, diagonal = self.parts
        products = (factor[(*batch_indices, row_index)] * factor[(*batch_indices, col_index)]).sum(-1)
        return products + diagonal[(*batch_indices, row_index)] * (row_index == col_index)
