"""The sums over rows that the likelihood and the posterior need, and their adjoint, in bounded memory.

With L L' = k(Z, Z), row i has the features v = inv(L) k(Z, x), the unexplained variance
w = k(x, x) - v'v, and the independent variance d = noise + w under FIC, or d = noise otherwise.
The forward pass takes one matrix product of n u^2 multiplications, the backward pass up to two and a half.
"""

from collections.abc import Callable, Iterable, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpyx.guards.adjoints import Adjoint
from gpyx.kernels.cross import Block, CrossKernel, Totals
from gpyx.linalg.low_rank import Sums
from gpyx.linalg.single import single_product
from gpyx.linalg.triangular import add_symmetric_product, full_product, lower_product, mirrored, upper_product
from gpyx.parallel.ranks import current_ranks

MAX_KEPT_FEATURES = 3 * 2**23
"""192 MiB. If v has no more entries over all ranks, the backward pass does not compute it again."""


class Products(NamedTuple):
    """The large products, as in `triangular`."""

    full: Callable[[Tensor, Tensor], Tensor]
    lower: Callable[[Tensor, Tensor], Tensor]
    upper: Callable[[Tensor, Tensor], Tensor]
    add_symmetric: Callable[[Tensor, Tensor, Tensor], object]


DOUBLE = Products(full_product, lower_product, upper_product, add_symmetric_product)
SINGLE = Products(
    single_product,
    single_product,
    single_product,
    lambda total, left, right: total.add_(single_product(left, right.mT)),
)


def row_statistics(
    cross: CrossKernel,
    factor: Tensor,
    whitener: Tensor,
    noise: Tensor,
    columns: Tensor,
    approximation: str,
    large: Products,
) -> Sums:
    """Sum over the rows of `cross`. All tensors are float64, and batch shapes broadcast.

    For the variational bound, `logdet` includes the trace term, which is the sum of w / d.

    Args:
        cross: k(Z, x).
        factor: L, `(*batch, u, u)`.
        whitener: inv(L). The gradient goes to `factor` instead.
        noise: `(*batch, n)`, positive.
        columns: The targets, `(*batch, n, k)`. Their own batch axes cost O(n u k) each, not O(n u^2).
        approximation: `"fic"`, `"sr"` or `"variational"`.
        large: `DOUBLE` or `SINGLE`.
    """
    noise = noise.expand(*np.broadcast_shapes(noise.shape[:-1], cross.shape[:-2]), -1)
    columns = columns.expand(*np.broadcast_shapes(noise.shape[:-1], columns.shape[:-2]), -1, -1)
    tensors = (factor, noise, columns, *cross.inputs)
    return Sums(*_RowStatistics.apply(cross, whitener.detach().contiguous(), approximation, large, *tensors))


def _rows(
    block: Block, whitener: Tensor, noise: Tensor, approximation: str, large: Products
) -> tuple[Tensor, Tensor, Tensor]:
    """v, `(*batch, u, c)`, and w and 1 / d, `(*batch, c)`. The block's values are used up."""
    features = large.lower(whitener, block.values)
    explained = torch.mul(features, features, out=block.values).sum(-2)
    unexplained = (block.diagonal - explained).clamp_min_(0)
    return features, unexplained, (noise + unexplained if approximation == "fic" else noise).reciprocal()


def _total(shares: Sequence[Tensor]) -> Tensor:
    return sum(shares[1:], shares[0])


class _RowStatistics(Adjoint):
    @staticmethod
    def forward(
        ctx: Any,
        cross: CrossKernel,
        whitener: Tensor,
        approximation: str,
        large: Products,
        factor: Tensor,
        noise: Tensor,
        columns: Tensor,
        *inputs: Tensor,
    ) -> tuple[Tensor, ...]:
        u, k = cross.shape[-2], columns.shape[-1]
        budget = MAX_KEPT_FEATURES // (ranks.size if (ranks := current_ranks()) else 1)
        is_kept = prod(cross.shape) <= budget and any(ctx.needs_input_grad)
        ctx.kept = {}

        def add_up(chunks: Iterable[slice]) -> tuple[Tensor, ...]:
            lower, penalty = noise.new_zeros(*noise.shape[:-1], u, u), noise.new_zeros(noise.shape[:-1])
            mixed, targets = (columns.new_zeros(*columns.shape[:-2], size, k) for size in (u, k))
            for chunk in chunks:
                v, unexplained, precision = rows = _rows(
                    cross.block(chunk), whitener, noise[..., chunk], approximation, large
                )
                if is_kept:
                    ctx.kept[chunk.start] = rows
                large.add_symmetric(lower, v * precision.unsqueeze(-2), v)
                weighted = columns[..., chunk, :] * precision.unsqueeze(-1)
                mixed += (
                    v @ weighted if weighted.dim() == 2 else torch.einsum("...uc,...ck->...uk", v, weighted)
                )
                targets += weighted.mT @ columns[..., chunk, :]
                penalty -= precision.log().sum(-1)
                if approximation == "variational":
                    penalty += (unexplained * precision).sum(-1)
            return lower, mixed, targets, penalty

        lower, mixed, targets, penalty = map(_total, zip(*cross.map_chunks(add_up), strict=True))
        features = mirrored(lower)
        ctx.cross, ctx.approximation, ctx.large = cross, approximation, large
        ctx.save_for_backward(whitener, noise, columns, features, mixed)
        return features, mixed, targets, penalty

    @staticmethod
    def backward(
        ctx: Any, by_features: Tensor, by_mixed: Tensor, by_targets: Tensor, by_penalty: Tensor
    ) -> tuple[Tensor | None, ...]:
        whitener, noise, columns, features, mixed = ctx.saved_tensors
        cross, approximation, large = ctx.cross, ctx.approximation, ctx.large
        by_features, by_targets = (by_features + by_features.mT).contiguous(), by_targets + by_targets.mT
        by_penalty = by_penalty.unsqueeze(-1)
        by_noise, by_columns = noise.new_empty(noise.shape), columns.new_empty(columns.shape)
        transposed = whitener.mT.contiguous()

        def pull_back(chunks: Iterable[slice], totals: Totals) -> Tensor:
            """Returns the sum of v v' times the derivative by w, which the gradient by L needs."""
            lower = noise.new_zeros(*cross.shape[:-1], cross.shape[-2])
            for chunk in chunks:
                block = cross.block(chunk, differentiable=True)
                kept = ctx.kept.pop(chunk.start, None)
                v, unexplained, precision = kept or _rows(
                    block, whitener, noise[..., chunk], approximation, large
                )
                y = columns[..., chunk, :]

                # The derivatives by v and by y, but for a factor 1 / d that is applied below.
                by_v = large.full(by_features, v)
                if by_v.dim() == y.dim() == 2:
                    by_v.addmm_(by_mixed, y.mT)
                else:
                    by_v += (by_mixed @ y.mT).sum_to_size(by_v.shape)
                by_y = (by_mixed.mT @ v).mT + y @ by_targets
                by_columns[..., chunk, :] = by_y * precision.unsqueeze(-1)

                # A row adds q(v, y) / d for a quadratic form q, and q is half of (v, y) times its gradient.
                products = torch.mul(v, by_v, out=block.values) if by_v.shape == v.shape else v * by_v
                by_precision = (products.sum(-2) + (y * by_y).sum(-1).sum_to_size(precision.shape)) / 2
                if approximation == "variational":
                    by_precision += by_penalty * unexplained
                by_noise[..., chunk] = by_variance = precision * (by_penalty - precision * by_precision)

                by_v = by_v.mul_(precision.unsqueeze(-2)).sum_to_size(v.shape)
                by_unexplained = None
                if approximation != "sr":
                    by_unexplained = by_variance if approximation == "fic" else by_penalty * precision
                    by_unexplained = by_unexplained.sum_to_size(unexplained.shape)
                    weighted = torch.mul(v, by_unexplained.unsqueeze(-2), out=block.values)
                    large.add_symmetric(lower, weighted, v)
                    by_v.sub_(weighted, alpha=2)
                block.pull_back(large.upper(transposed, by_v), by_unexplained, totals)
            return lower

        shares, totals = cross.map_chunks_backward(pull_back)
        lower = _total(shares)
        outer = full_product(by_features, features).sum_to_size(lower.shape) - 2 * mirrored(lower)
        outer += (by_mixed @ mixed.mT).sum_to_size(lower.shape)
        by_factor = upper_product(transposed, outer).neg_().tril_().sum_to_size(whitener.shape)
        return None, None, None, None, by_factor, by_noise, by_columns, *totals
