"""The rows of a sparse inverse Cholesky factor, differentiable by whatever the kernel depends on."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from linear_operator.utils.errors import NotPSDError
from linear_operator.utils.warnings import NumericalWarning
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from gpyx.guards.adjoints import first_order
from gpyx.vecchia.backends import choice
from gpyx.vecchia.backends.interface import Backend, Blocks, PairAlgebra, TermAlgebra, Terms
from gpyx.vecchia.backends.pattern import PairTable, Pattern
from gpyx.vecchia.factor.covariance import MemberKernel

MAX_JITTER = 1e-4

MAX_TABLE_ENTRIES = 2**31
"""The most block entries that pair tables index, at two or four bytes each."""

MAX_RECORDED_PAIRS = 2**23
"""Above this many pairs, the kernel is evaluated again in the backward pass instead of being recorded."""


def latent_nugget(kernel: MemberKernel, x: Tensor, *, for_precision: bool = False) -> Tensor:
    """Variances, one for each row, that keep blocks of coincident or very smooth latent values regular.

    A precision matrix squares the weights, and so needs larger ones.
    """
    variances = kernel.variances(x)
    share = 1e-5 if variances.dtype == torch.float32 else 1e-8 if for_precision else 1e-10
    return share * variances.where(variances > 0, 1e-3 * variances.mean()).double() + 1e-300


def conditional_weights(
    kernel: MemberKernel,
    x: Tensor,
    diagonal: Tensor,
    pattern: Pattern,
    *,
    may_fail: bool = False,
    num_rows_in_all: int = 0,
) -> Tensor:
    """Regress each row's variable on the rest of its row, under the covariance `kernel(x) + diag(diagonal)`.

    With coefficients b and residual variance v, the row is (1, -b) / sqrt(v). Cost: O(width^3) a block.

    Args:
        x: `(variables, d)`.
        diagonal: `(variables,)`.
        may_fail: Give a singular block's rows zero as their first weight, instead of adding jitter.
        num_rows_in_all: Of a model that `pattern` is a small part of. It may repay a compiler.

    Returns:
        `(rows, width)`, in float64, with zeros at the padding.
    """
    backend, diagonal = choice.for_blocks(pattern, num_rows_in_all), diagonal.double().contiguous()
    if backend.terms is not None and (terms := kernel.terms(x)):
        profiles, coordinates, variances = zip(*terms, strict=True)
        layout = (list(profiles), [part.shape[-1] for part in coordinates])
        tensors = diagonal, torch.stack(variances), torch.cat(coordinates, -1)
        return _FromTerms.apply(backend.terms, pattern, may_fail, layout, *tensors)

    tables = _tables(backend, pattern)
    on_pairs = kernel.on_pairs(x)
    if torch.is_grad_enabled() and sum(len(table.left) for table in tables) > MAX_RECORDED_PAIRS:
        values = [checkpoint(on_pairs, table.left, table.right, use_reentrant=False) for table in tables]
    else:
        values = [on_pairs(table.left, table.right) for table in tables]
    return _FromPairs.apply(backend.pairs, pattern, may_fail, tables, diagonal, *values)


def rescaled(weights: Tensor, scale: Tensor) -> Tensor:
    """The weights for `scale` times the covariance. They are the largest array, and such a scale is rare."""
    return weights * scale.rsqrt() if scale.requires_grad or scale != 1 else weights


def _tables(backend: Backend, pattern: Pattern) -> list[PairTable]:
    if backend.name not in pattern.cache:
        entries = len(pattern.blocks) * pattern.width * (pattern.width + 1) // 2
        if entries > MAX_TABLE_ENTRIES:
            raise ValueError(
                f"These conditioning sets have {entries:,} covariances in all, above the limit of "
                f"{MAX_TABLE_ENTRIES:,}. Use fewer neighbours, or fewer rows at a time."
            )
        pattern.cache[backend.name] = backend.pairs.tables(pattern)
    return pattern.cache[backend.name]


def _with_jitter(
    pattern: Pattern, may_fail: bool, factor: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """Call `factor(jitter)` until every block succeeds, inflating the diagonals of those that fail."""
    leaders = pattern.blocks[:, 0]
    jitter = leaders.new_zeros(len(leaders), dtype=torch.float64)
    weights = factor(jitter)
    while not may_fail and (has_failed := ~(weights[:, 0] > 0)[leaders]).any():
        if jitter.max() > MAX_JITTER / 2:
            raise NotPSDError("The kernel is not positive definite, or gives NaN. Check its parameters.")
        jitter = jitter.where(~has_failed, (100 * jitter).clamp_min(1e-12))
        weights = factor(jitter)
    if jitter.any():
        message = "Some conditioning sets are singular to rounding, so jitter was added to their variances."
        warnings.warn(message, NumericalWarning, stacklevel=1)
    return weights, jitter


class _FromTerms(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, algebra: TermAlgebra, pattern: Pattern, may_fail: bool, layout: Any, *tensors: Tensor
    ) -> Tensor:
        diagonal, variances, coordinates = tensors
        terms = Terms(layout[0], layout[1], variances, coordinates)
        weights, jitter = _with_jitter(
            pattern, may_fail, lambda jitter: algebra.factor(Blocks(pattern, diagonal, jitter), terms)
        )
        ctx.algebra, ctx.pattern, ctx.layout = algebra, pattern, layout
        ctx.save_for_backward(jitter, weights, *tensors)
        return weights

    @staticmethod
    @first_order
    def backward(ctx: Any, by_weights: Tensor) -> tuple[Tensor | None, ...]:
        jitter, weights, diagonal, *parts = ctx.saved_tensors
        blocks, terms = Blocks(ctx.pattern, diagonal, jitter), Terms(*ctx.layout, *parts)
        *by_terms, by_diagonal = ctx.algebra.adjoint(blocks, terms, weights, by_weights)
        return None, None, None, None, by_diagonal, *by_terms


class _FromPairs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, algebra: PairAlgebra, pattern: Pattern, may_fail: bool, tables: Any, *tensors: Tensor
    ) -> Tensor:
        ctx.algebra, ctx.pattern, ctx.tables = algebra, pattern, tables

        def factor(jitter: Tensor) -> Tensor:
            weights = jitter.new_zeros(pattern.indices.shape)
            ctx.memos = [algebra.factor(*part, weights) for part in _by_table(ctx, jitter, *tensors)]
            return weights

        weights, jitter = _with_jitter(pattern, may_fail, factor)
        ctx.save_for_backward(weights, jitter, *tensors)
        return weights

    @staticmethod
    @first_order
    def backward(ctx: Any, by_weights: Tensor) -> tuple[Tensor | None, ...]:
        weights, *tensors = ctx.saved_tensors
        by_weights, by_diagonal, by_values = by_weights.contiguous(), torch.zeros_like(tensors[1]), []
        for part, memo in zip(_by_table(ctx, *tensors), ctx.memos, strict=True):
            by_table_values, by_table_diagonal = ctx.algebra.adjoint(*part, weights, by_weights, memo)
            by_values.append(by_table_values)
            by_diagonal += by_table_diagonal
        return None, None, None, None, by_diagonal, *by_values


def _by_table(
    ctx: Any, jitter: Tensor, diagonal: Tensor, *values: Tensor
) -> Iterator[tuple[Blocks, PairTable, Tensor]]:
    jitters = jitter.split([len(table.blocks) for table in ctx.tables])
    return zip((Blocks(ctx.pattern, diagonal, part) for part in jitters), ctx.tables, values, strict=True)
