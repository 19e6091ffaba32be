"""Differentiable algebra with a sparse factor W, given as a pattern and weights `(rows, width)`.

Columns are `(n, k)`. Sums are taken in float64, and results have the dtype of the columns.
Products and solves cost O(rows width k).
"""

from typing import Any, NamedTuple

import numpy as np
import scipy
import torch
from torch import Tensor

from gpyx.guards.adjoints import Adjoint, Plain
from gpyx.vecchia.backends import choice
from gpyx.vecchia.backends.pattern import Pattern
from gpyx.vecchia.backends.torch import sparse as torch_sparse

_MAX_CHUNK_ENTRIES = 2**23


class InverseFactor(NamedTuple):
    """The covariance structure inv(W.T @ W). Some of W's rows give their own terms of the log density."""

    pattern: Pattern
    weights: Tensor

    def whiten(self, columns: Tensor) -> tuple[Tensor, Tensor]:
        """W @ columns, and the log-determinant of the covariance."""
        # From one function, the two cotangents fill one array and not two.
        product, first = _Whiten.apply(*self, columns)
        return product, -2 * first.double().log().sum()


def multiply(pattern: Pattern, weights: Tensor, columns: Tensor) -> Tensor:
    """W @ columns."""
    return _Whiten.apply(pattern, weights, columns)[0]


def multiply_transposed(
    pattern: Pattern, weights: Tensor, columns: Tensor, size: int | None = None
) -> Tensor:
    """W.T @ columns, where W has `size` columns. By default it is square."""
    return _MultiplyTransposed.apply(pattern, weights, columns, size or len(weights))


def solve(pattern: Pattern, weights: Tensor, columns: Tensor) -> Tensor:
    """inv(W) @ columns."""
    return _Solve.apply(pattern, weights, columns, False)


def solve_transposed(pattern: Pattern, weights: Tensor, columns: Tensor) -> Tensor:
    """inv(W.T) @ columns."""
    return _Solve.apply(pattern, weights, columns, True)


def variances(pattern: Pattern, weights: Tensor, least: float = 0.0) -> Tensor:
    """The diagonal of inv(W.T @ W). Near-linear for a map in maximin order; its gradient is quadratic.

    It is exact, but for ancestors that add less than `least` to a variance, which a large factor may skip.
    """
    return _Variances.apply(pattern, weights, least)


def triangle_variances(
    factor: scipy.sparse.csr_array, sequence: np.ndarray, first: int = 0, least: float = 0.0
) -> Tensor:
    """The diagonal of inv(factor.T @ factor) from row `first` on; `sequence` makes the factor triangular."""
    lower = scipy.sparse.csr_array(factor[sequence][:, sequence].sorted_indices())
    targets = sequence.argsort()[first:]
    # The triangle of a latent model has two rows for each of the data.
    if not choice.is_worth_compiling(len(sequence) // 2):
        return torch.from_numpy(torch_sparse.inverse_diagonal(lower, targets))
    from gpyx.vecchia.backends.numba.sparse import inverse_diagonal

    return torch.from_numpy(inverse_diagonal(lower, targets, least))


def sampled_outer(pattern: Pattern, left: Tensor, right: Tensor) -> Tensor:
    """The entries of `left @ right.T` that lie in the pattern, in float64. Not differentiable."""
    return choice.for_products(pattern).sparse.sampled_outer(pattern, left, right)


class _Whiten(Adjoint):
    @staticmethod
    def forward(ctx: Any, pattern: Pattern, weights: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
        ctx.pattern = pattern
        ctx.save_for_backward(weights, columns)
        return choice.for_products(pattern).sparse.multiply(pattern, weights, columns), weights[:, 0].clone()

    @staticmethod
    def backward(ctx: Any, by_product: Tensor, by_first: Tensor) -> tuple[Tensor | None, ...]:
        (weights, columns), backend = ctx.saved_tensors, choice.for_products(ctx.pattern).sparse
        by_weights = by_columns = None
        if ctx.needs_input_grad[1]:
            by_weights = sampled_outer(ctx.pattern, by_product, columns)
            by_weights[:, 0] += by_first
        if ctx.needs_input_grad[2]:
            by_columns = backend.multiply_transposed(ctx.pattern, weights, by_product, len(columns))
        return None, by_weights, by_columns

    @staticmethod
    def plain(ctx: Any) -> Plain:
        indices, is_entry = ctx.pattern.indices, ctx.pattern.is_entry

        def product(weights: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
            return ((weights * is_entry).unsqueeze(-1) * columns[indices]).sum(1), weights[:, 0]

        return product, ctx.saved_tensors


class _MultiplyTransposed(Adjoint):
    @staticmethod
    def forward(ctx: Any, pattern: Pattern, weights: Tensor, columns: Tensor, size: int) -> Tensor:
        ctx.pattern = pattern
        ctx.save_for_backward(weights, columns)
        return choice.for_products(pattern).sparse.multiply_transposed(pattern, weights, columns, size)

    @staticmethod
    def backward(ctx: Any, by_product: Tensor) -> tuple[Tensor | None, ...]:
        (weights, columns), backend = ctx.saved_tensors, choice.for_products(ctx.pattern).sparse
        by_weights = sampled_outer(ctx.pattern, columns, by_product)
        return None, by_weights, backend.multiply(ctx.pattern, weights, by_product), None


class _Solve(Adjoint):
    @staticmethod
    def forward(ctx: Any, pattern: Pattern, weights: Tensor, columns: Tensor, transposed: bool) -> Tensor:
        solution = choice.for_solves(pattern).sparse.solve(pattern, weights, columns, transposed)
        ctx.pattern, ctx.transposed = pattern, transposed
        ctx.save_for_backward(weights, solution)
        return solution

    @staticmethod
    def backward(ctx: Any, by_solution: Tensor) -> tuple[Tensor | None, ...]:
        weights, solution = ctx.saved_tensors
        by_columns = choice.for_solves(ctx.pattern).sparse.solve(
            ctx.pattern, weights, by_solution, not ctx.transposed
        )
        sides = (solution, -by_columns) if ctx.transposed else (-by_columns, solution)
        return None, sampled_outer(ctx.pattern, *sides), by_columns, None


class _Variances(Adjoint):
    @staticmethod
    def forward(ctx: Any, pattern: Pattern, weights: Tensor, least: float) -> Tensor:
        ctx.pattern = pattern
        ctx.save_for_backward(weights)
        factor = torch_sparse.to_scipy(pattern, weights, len(weights))
        return triangle_variances(factor, pattern.order.cpu().numpy(), 0, least).to(weights)

    @staticmethod
    def backward(ctx: Any, by_variances: Tensor) -> tuple[None, Tensor, None]:
        (weights,), pattern = ctx.saved_tensors, ctx.pattern
        total, n = torch.zeros_like(weights), len(weights)
        for rows in by_variances.nonzero()[:, 0].split(max(1, _MAX_CHUNK_ENTRIES // n)):
            units = (torch.arange(n, device=rows.device).unsqueeze(-1) == rows).double()
            roots = solve_transposed(pattern, weights, units)
            covariances = solve(pattern, weights, roots)
            total -= 2 * sampled_outer(pattern, roots * by_variances[rows], covariances)
        return None, total, None
