"""The rows of a sparse inverse Cholesky factor, differentiable by whatever the kernel depends on."""

import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from linear_operator.utils.errors import NotPSDError
from linear_operator.utils.warnings import NumericalWarning
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from gpyx.guards.adjoints import first_order
from gpyx.vecchia.backends.choice import compiled, has_compiled_blocks
from gpyx.vecchia.backends.pattern import PairTable, Pattern
from gpyx.vecchia.backends.torch import pairs as portable_pairs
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
    prefers_compiled: bool = False,
) -> Tensor:
    """Regress each row's variable on the rest of its row, under the covariance `kernel(x) + diag(diagonal)`.

    With coefficients b and residual variance v, the row is (1, -b) / sqrt(v). Cost: O(width^3) a block.

    Args:
        x: `(variables, d)`.
        diagonal: `(variables,)`.
        may_fail: Give a singular block's rows zero as their first weight, instead of adding jitter.
        prefers_compiled: For a small pattern that is one of many, which together repay the compiler.

    Returns:
        `(rows, width)`, in float64, with zeros at the padding.
    """
    is_compiled = has_compiled_blocks(pattern, is_one_of_many=prefers_compiled)
    if is_compiled and (terms := kernel.terms(x)):
        profiles, coordinates, variances = zip(*terms, strict=True)
        layout = (list(profiles), [part.shape[-1] for part in coordinates])
        return _FromTerms.apply(
            pattern, may_fail, layout, torch.stack(variances), torch.cat(coordinates, -1), diagonal
        )

    backend = compiled("pairs") if is_compiled else portable_pairs
    tables = _tables(backend, pattern)
    on_pairs = kernel.on_pairs(x)
    if torch.is_grad_enabled() and sum(len(table.left) for table in tables) > MAX_RECORDED_PAIRS:
        values = [checkpoint(on_pairs, table.left, table.right, use_reentrant=False) for table in tables]
    else:
        values = [on_pairs(table.left, table.right) for table in tables]
    return _FromPairs.apply(backend, pattern, may_fail, tables, diagonal, *values)


def rescaled(weights: Tensor, scale: Tensor) -> Tensor:
    """The weights for `scale` times the covariance. They are the largest array, and such a scale is rare."""
    return weights * scale.rsqrt() if scale.requires_grad or scale != 1 else weights


def _tables(backend: ModuleType, pattern: Pattern) -> list[PairTable]:
    if backend.__name__ not in pattern.cache:
        entries = len(pattern.blocks) * pattern.width * (pattern.width + 1) // 2
        if entries > MAX_TABLE_ENTRIES:
            raise ValueError(
                f"These conditioning sets have {entries:,} covariances in all, above the limit of "
                f"{MAX_TABLE_ENTRIES:,}. Use fewer neighbours, or fewer rows at a time."
            )
        pattern.cache[backend.__name__] = backend.tables(pattern)
    return pattern.cache[backend.__name__]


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
        ctx: Any,
        pattern: Pattern,
        may_fail: bool,
        layout: Any,
        variances: Tensor,
        coordinates: Tensor,
        diagonal: Tensor,
    ) -> Tensor:
        backend = compiled("terms")
        terms = backend.pack(*layout, variances, coordinates)
        weights, jitter = _with_jitter(
            pattern, may_fail, lambda jitter: backend.factor(pattern, terms, diagonal, jitter)
        )
        ctx.pattern, ctx.terms = pattern, terms
        ctx.save_for_backward(diagonal, jitter, weights)
        return weights

    @staticmethod
    @first_order
    def backward(ctx: Any, by_weights: Tensor) -> tuple[Tensor | None, ...]:
        return (
            None,
            None,
            None,
            *compiled("terms").adjoint(ctx.pattern, ctx.terms, *ctx.saved_tensors, by_weights),
        )


class _FromPairs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        backend: Any,
        pattern: Pattern,
        may_fail: bool,
        tables: list[PairTable],
        diagonal: Tensor,
        *values: Tensor,
    ) -> Tensor:
        ctx.backend, ctx.pattern, ctx.tables = backend, pattern, tables
        ctx.sizes = [len(table.blocks) for table in tables]
        diagonal = diagonal.double().contiguous()

        def factor(jitter: Tensor) -> Tensor:
            weights = jitter.new_zeros(pattern.indices.shape)
            parts = zip(tables, values, jitter.split(ctx.sizes), strict=True)
            ctx.memos = [
                backend.factor(pattern, table, own, diagonal, added, weights) for table, own, added in parts
            ]
            return weights

        weights, jitter = _with_jitter(pattern, may_fail, factor)
        ctx.save_for_backward(diagonal, jitter, weights, *values)
        return weights

    @staticmethod
    @first_order
    def backward(ctx: Any, by_weights: Tensor) -> tuple[Tensor | None, ...]:
        diagonal, jitter, weights, *values = ctx.saved_tensors
        by_weights, by_diagonal, by_values = by_weights.contiguous(), torch.zeros_like(diagonal), []
        parts = zip(ctx.tables, values, jitter.split(ctx.sizes), ctx.memos, strict=True)
        for table, table_values, table_jitter, memo in parts:
            by_table_values, by_table_diagonal = ctx.backend.adjoint(
                ctx.pattern, table, table_values, diagonal, table_jitter, weights, by_weights, memo
            )
            by_values.append(by_table_values)
            by_diagonal += by_table_diagonal
        return None, None, None, None, by_diagonal, *by_values
