"""The rows of a sparse inverse Cholesky factor, differentiable by whatever the kernel depends on."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from linear_operator.utils.errors import NotPSDError
from linear_operator.utils.warnings import NumericalWarning
from torch import Tensor

from gpyx.guards.adjoints import Adjoint, Plain, recomputed
from gpyx.vecchia.backends import choice
from gpyx.vecchia.backends.interface import Backend, Blocks, Cotangents, Terms
from gpyx.vecchia.backends.pattern import PairTable, Pattern
from gpyx.vecchia.factor import plain
from gpyx.vecchia.factor.covariance import MemberKernel

MAX_JITTER = 1e-4

MAX_TABLE_ENTRIES = 2**31
"""The most block entries that pair tables index, at two or four bytes each."""

MAX_RECORDED_PAIRS = 2**23
"""Above this many pairs, the kernel is evaluated again in the backward pass instead of being recorded."""


def latent_nugget(variances: Tensor, *, for_precision: bool = False) -> Tensor:
    """Additions to the prior `variances` that keep blocks of coincident or very smooth latent values regular.

    A precision matrix squares the weights, and so needs larger ones.
    """
    share = 1e-5 if variances.dtype == torch.float32 else 1e-8 if for_precision else 1e-10
    return share * variances.where(variances > 0, 1e-3 * variances.mean()).double() + 1e-300


def conditional_weights(
    kernel: MemberKernel,
    x: Tensor,
    diagonal: Tensor,
    pattern: Pattern,
    features: Tensor | None = None,
    *,
    may_fail: bool = False,
    num_rows_in_all: int = 0,
) -> Tensor:
    """Regress each row's variable on the rest of its row, under `kernel(x) + diag(diagonal) - F F'`.

    With coefficients b and residual variance v, the row is (1, -b) / sqrt(v). Cost: O(width^3) a block.

    Args:
        x: `(variables, d)`.
        diagonal: `(variables,)`; or `(rows, width)`, if each row has its own.
        features: F, `(variables, u)`, in float64. They add O(width^2 u) a block.
        may_fail: Give a singular block's rows zero as their first weight, instead of adding jitter.
        num_rows_in_all: Of a model that `pattern` is a small part of. It may repay a compiler.

    Returns:
        `(rows, width)`, in float64, with zeros at the padding.
    """
    if split := kernel.demodulated(x):
        # Variables divided by their amplitudes have the inner kernel, which may be a compiled one.
        amplitudes, inner, inputs = split
        by_entry = amplitudes[pattern.indices.long()]
        diagonal = diagonal / (amplitudes if diagonal.dim() == 1 else by_entry).square()
        features = None if features is None else features / amplitudes.unsqueeze(-1).to(features)
        options: dict[str, Any] = {"may_fail": may_fail, "num_rows_in_all": num_rows_in_all}
        return conditional_weights(inner, inputs, diagonal, pattern, features, **options) / by_entry
    backend = choice.for_blocks(pattern, num_rows_in_all)
    job = _Job(backend, pattern, may_fail)
    tensors = diagonal.double().contiguous(), features
    if backend.terms is not None and (terms := joined_terms(kernel, x)):
        return _FromTerms.apply(job, terms[:2], *tensors, *terms[2:])

    tables = _tables(backend, pattern)
    on_pairs = kernel.on_pairs(x)
    if sum(len(table.left) for table in tables) > MAX_RECORDED_PAIRS:
        values = [recomputed(on_pairs, table.left, table.right) for table in tables]
    else:
        values = [on_pairs(table.left, table.right) for table in tables]
    return _FromPairs.apply(job, tables, *tensors, *values)


def weights_from_terms(pattern: Pattern, terms: Terms, diagonal: Tensor) -> Tensor:
    """`conditional_weights` for a pattern whose back end evaluates such terms."""
    job = _Job(choice.for_blocks(pattern), pattern, may_fail=False)
    return _FromTerms.apply(job, terms[:2], diagonal, None, *terms[2:])


def joined_terms(kernel: MemberKernel, x: Tensor) -> Terms | None:
    """The kernel's stationary terms as the back ends take them, if it is a sum of such."""
    if not (terms := kernel.terms(x)):
        return None
    profiles, coordinates, variances = zip(*terms, strict=True)
    widths = [part.shape[-1] for part in coordinates]
    return Terms(list(profiles), widths, torch.stack(variances), torch.cat(coordinates, -1))


def rescaled(weights: Tensor, scale: Tensor) -> Tensor:
    """The weights for `scale` times the covariance. They are the largest array, and such a scale is rare."""
    # On a GPU the product takes less time than waiting for the comparison.
    return weights * scale.rsqrt() if scale.requires_grad or not scale.is_cpu or scale != 1 else weights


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


class _Job(NamedTuple):
    backend: Any
    pattern: Pattern
    may_fail: bool


def _with_jitter(job: _Job, factor: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    """Call `factor(jitter)` until every block succeeds, inflating the diagonals of those that fail."""
    leaders = job.pattern.blocks[:, 0]
    jitter = leaders.new_zeros(len(leaders), dtype=torch.float64)
    weights, is_inflated = factor(jitter), False
    while not job.may_fail and (has_failed := ~(weights[:, 0] > 0)[leaders]).any():
        if jitter.max() > MAX_JITTER / 2:
            raise NotPSDError("The kernel is not positive definite, or gives NaN. Check its parameters.")
        jitter = jitter.where(~has_failed, (100 * jitter).clamp_min(1e-12))
        weights, is_inflated = factor(jitter), True
    if is_inflated:
        message = "Some conditioning sets are singular to rounding, so jitter was added to their variances."
        warnings.warn(message, NumericalWarning, stacklevel=1)
    return weights, jitter


class _FromTerms(Adjoint):
    @staticmethod
    def forward(
        ctx: Any, job: _Job, layout: Any, diagonal: Tensor, features: Tensor | None, *parts: Tensor
    ) -> Tensor:
        def factor(jitter: Tensor) -> Tensor:
            return job.backend.terms.factor(Blocks(job.pattern, diagonal, jitter, features, memo), terms)

        memo = list[Tensor]() if any(ctx.needs_input_grad) else None
        terms = Terms._make((*layout, *parts))
        weights, jitter = _with_jitter(job, factor)
        ctx.job, ctx.layout = job, layout
        # As a saved tensor, the memo is dropped with the others by `checkpoint`.
        ctx.save_for_backward(weights, memo[0] if memo else None, diagonal, jitter, features, *parts)
        return weights

    @staticmethod
    def backward(ctx: Any, by_weights: Tensor) -> tuple[Tensor | None, ...]:
        blocks, given, parts = _unpack(ctx, by_weights)
        *by_terms, by_diagonal = ctx.job.backend.terms.adjoint(blocks, Terms(*ctx.layout, *parts), given)
        return None, None, by_diagonal.view_as(blocks.diagonal), _by_features(blocks, given), *by_terms

    @staticmethod
    def plain(ctx: Any) -> Plain:
        layout = ctx.layout
        return _plain(ctx, lambda blocks, parts: plain.from_terms(blocks, Terms(*layout, *parts)))


class _FromPairs(Adjoint):
    @staticmethod
    def forward(
        ctx: Any, job: _Job, tables: Any, diagonal: Tensor, features: Tensor | None, *values: Tensor
    ) -> Tensor:
        def factor(jitter: Tensor) -> Tensor:
            weights = jitter.new_zeros(job.pattern.indices.shape)
            parts = _by_table(Blocks(job.pattern, diagonal, jitter, features), tables, values)
            ctx.memos = [job.backend.pairs.factor(*part, weights) for part in parts]
            return weights

        weights, jitter = _with_jitter(job, factor)
        ctx.job, ctx.tables = job, tables
        ctx.save_for_backward(weights, None, diagonal, jitter, features, *values)
        return weights

    @staticmethod
    def backward(ctx: Any, by_weights: Tensor) -> tuple[Tensor | None, ...]:
        blocks, given, values = _unpack(ctx, by_weights)
        by_diagonal, by_values = torch.zeros_like(blocks.diagonal), []
        for part, memo in zip(_by_table(blocks, ctx.tables, values), ctx.memos, strict=True):
            by_table_values, by_table_diagonal = ctx.job.backend.pairs.adjoint(*part, given, memo)
            by_values.append(by_table_values)
            by_diagonal += by_table_diagonal.view_as(by_diagonal)
        return None, None, by_diagonal, _by_features(blocks, given), *by_values

    @staticmethod
    def plain(ctx: Any) -> Plain:
        tables = ctx.tables
        return _plain(ctx, lambda blocks, values: plain.from_pairs(blocks, tables, values))


def _plain(ctx: Any, weights: Callable[[Blocks, Sequence[Tensor]], Tensor]) -> Plain:
    (_, _, diagonal, jitter, features, *rest), pattern = ctx.saved_tensors, ctx.job.pattern

    def function(diagonal: Tensor, features: Tensor | None, *rest: Tensor) -> tuple[Tensor]:
        return (weights(Blocks(pattern, diagonal, jitter, features), rest),)

    return function, (diagonal, features, *rest)


def _by_table(blocks: Blocks, tables: list[PairTable], values: Sequence[Tensor]) -> Iterator[Any]:
    jitters = blocks.jitter.split([len(table.blocks) for table in tables])
    return zip((blocks._replace(jitter=part) for part in jitters), tables, values, strict=True)


def _unpack(ctx: Any, by_weights: Tensor) -> tuple[Blocks, Cotangents, list[Tensor]]:
    weights, memo, diagonal, jitter, features, *rest = ctx.saved_tensors
    given = Cotangents(
        weights, by_weights.contiguous(), torch.zeros_like(weights[: 0 if features is None else None])
    )
    return Blocks(ctx.job.pattern, diagonal, jitter, features, None if memo is None else [memo]), given, rest


def _by_features(blocks: Blocks, given: Cotangents) -> Tensor | None:
    """(A'W + W'A) F, for the sparse matrices of the weights and the pulls."""
    pattern, features = blocks.pattern, blocks.features
    if features is None or not features.requires_grad:
        return None
    sparse = choice.for_products(pattern).sparse
    first, second = (
        sparse.multiply_transposed(pattern, left, sparse.multiply(pattern, right, features), len(features))
        for left, right in ((given.pulls, given.weights), (given.weights, given.pulls))
    )
    return first.add_(second)
