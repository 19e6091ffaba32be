"""The likelihood under a small covariance matrix that is held whole."""

from typing import Any

import torch
from torch import Tensor

from gpyx.guards.adjoints import Adjoint, Plain


def dense_inv_gram_logdet(matrix: Tensor, factor: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    """For C, `(n, n)`, its detached Cholesky factor, and `(*batch, n, k)`. Cost: O(n^3)."""
    return _GramLogdet.apply(factor, matrix, columns)


def _from_factor(factor: Tensor, columns: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    whitened = torch.linalg.solve_triangular(factor, columns, upper=False)
    return whitened.mT @ whitened, 2 * factor.diagonal().log().sum(), whitened


class _GramLogdet(Adjoint):
    """One inverse, where autograd would take a product and two solves of that size."""

    @staticmethod
    def forward(ctx: Any, factor: Tensor, matrix: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
        gram, logdet, whitened = _from_factor(factor, columns)
        ctx.save_for_backward(factor, whitened, matrix, columns)
        return gram, logdet

    @staticmethod
    def backward(ctx: Any, by_gram: Tensor, by_logdet: Tensor) -> tuple[None, Tensor, Tensor]:
        factor, whitened, *_ = ctx.saved_tensors
        solved = torch.linalg.solve_triangular(factor.mT, whitened, upper=True)
        by_columns = solved @ (by_gram + by_gram.mT)
        outer = (by_columns @ solved.mT).sum_to_size(factor.shape)
        return None, torch.cholesky_inverse(factor).mul_(by_logdet).sub_(outer, alpha=0.5), by_columns

    @staticmethod
    def plain(ctx: Any) -> Plain:
        def function(matrix: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
            return _from_factor(torch.linalg.cholesky(matrix), columns)[:2]

        return function, ctx.saved_tensors[2:]
