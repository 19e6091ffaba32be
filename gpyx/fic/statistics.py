"""The sums over rows that the likelihood and the posterior need, and their adjoint, in bounded memory.

With L L' = k(Z, Z), row i has the features v = inv(L) k(Z, x), the unexplained variance
w = k(x, x) - v'v, and the independent variance d = noise + w under FIC, or d = noise otherwise.
The forward pass takes one matrix product of n u^2 multiplications, and the backward pass two and a half.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from gpyx.core.cross import Block, CrossKernel
from gpyx.core.triangular import add_symmetric_product, lower_product, mirrored, upper_product

MAX_KEPT_ENTRIES = 2**25
"""The most features that wait for the backward pass (256 MiB). The others are computed again."""


class Statistics(NamedTuple):
    """Sums over rows, so those of two sets of rows add up. y holds a row's k targets."""

    features: Tensor  # v v' / d, (*batch, u, u)
    mixed: Tensor  # v y' / d, (*batch, u, k)
    targets: Tensor  # y y' / d, (*batch, k, k)
    penalty: Tensor  # log d, plus w / d for the variational bound, (*batch,)


def row_statistics(
    cross: CrossKernel, factor: Tensor, whitener: Tensor, noise: Tensor, columns: Tensor, approximation: str
) -> Statistics:
    """Sum over the rows of `cross`. All tensors are float64, and batch shapes broadcast.

    Args:
        cross: k(Z, x).
        factor: L, `(*batch, u, u)`.
        whitener: inv(L). The gradient goes to `factor` instead.
        noise: `(*batch, n)`, positive.
        columns: The targets, `(*batch, n, k)`. Their own batch axes cost O(n u k) each, not O(n u^2).
        approximation: `"fic"`, `"sr"` or `"variational"`.
    """
    noise = noise.expand(*torch.broadcast_shapes(noise.shape[:-1], cross.shape[:-2]), -1)
    columns = columns.expand(*torch.broadcast_shapes(noise.shape[:-1], columns.shape[:-2]), -1, -1)
    tensors = (factor, noise, columns, *cross.inputs)
    will_differentiate = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    budget = MAX_KEPT_ENTRIES if will_differentiate else 0
    return Statistics(*_RowStatistics.apply(cross, whitener.detach(), approximation, budget, *tensors))


class _Rows(NamedTuple):
    features: Tensor  # (*batch, u, c)
    unexplained: Tensor  # (*batch, c)
    precision: Tensor  # 1 / d, (*batch, c)


def _rows(block: Block, whitener: Tensor, noise: Tensor, approximation: str) -> _Rows:
    features = lower_product(whitener, block.values)
    explained = torch.mul(features, features, out=block.values).sum(-2)
    unexplained = (block.diagonal - explained).clamp_min_(0)
    return _Rows(
        features, unexplained, (noise + unexplained if approximation == "fic" else noise).reciprocal()
    )


class _RowStatistics(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        cross: CrossKernel,
        whitener: Tensor,
        approximation: str,
        budget: int,
        factor: Tensor,
        noise: Tensor,
        columns: Tensor,
        *inputs: Tensor,
    ) -> tuple[Tensor, ...]:
        u, k = cross.shape[-2], columns.shape[-1]
        lower, penalty = noise.new_zeros(*noise.shape[:-1], u, u), noise.new_zeros(noise.shape[:-1])
        mixed, targets = (columns.new_zeros(*columns.shape[:-2], size, k) for size in (u, k))
        kept = {}
        for chunk in cross.chunks():
            rows = _rows(cross.block(chunk), whitener, noise[..., chunk], approximation)
            add_symmetric_product(lower, rows.features * rows.precision.unsqueeze(-2), rows.features)
            weighted = columns[..., chunk, :] * rows.precision.unsqueeze(-1)
            mixed += torch.einsum("...uc,...ck->...uk", rows.features, weighted)
            targets += weighted.mT @ columns[..., chunk, :]
            penalty -= rows.precision.log().sum(-1)
            if approximation == "variational":
                penalty += (rows.unexplained * rows.precision).sum(-1)
            budget -= rows.features.numel()
            if budget > 0:
                kept[chunk.start] = rows
        features = mirrored(lower)
        ctx.cross, ctx.approximation, ctx.kept = cross, approximation, kept
        ctx.save_for_backward(whitener, noise, columns, features, mixed)
        return features, mixed, targets, penalty

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, by_features: Tensor, by_mixed: Tensor, by_targets: Tensor, by_penalty: Tensor
    ) -> tuple[Tensor | None, ...]:
        whitener, noise, columns, features, mixed = ctx.saved_tensors
        cross, approximation = ctx.cross, ctx.approximation
        by_features, by_targets = by_features + by_features.mT, by_targets + by_targets.mT
        by_penalty = by_penalty.unsqueeze(-1)
        by_noise, by_columns = noise.new_empty(noise.shape), columns.new_empty(columns.shape)
        totals = cross.zero_gradients()
        # Sums v v' times the derivative by w, the one part of the gradient by L that needs the rows.
        lower = noise.new_zeros(*cross.shape[:-1], cross.shape[-2])
        for chunk in cross.chunks():
            block = cross.block(chunk, differentiable=True)
            rows = ctx.kept.pop(chunk.start, None) or _rows(block, whitener, noise[..., chunk], approximation)
            v, y, precision = rows.features, columns[..., chunk, :], rows.precision

            # The derivatives by v and by y, each still times d.
            by_v = by_features @ v
            if by_v.dim() == y.dim() == 2:
                by_v.addmm_(by_mixed, y.mT)
            else:
                by_v += (by_mixed @ y.mT).sum_to_size(by_v.shape)
            by_y = (by_mixed.mT @ v).mT + y @ by_targets
            by_columns[..., chunk, :] = by_y * precision.unsqueeze(-1)

            # The sums are quadratic in (v, y), so Euler's identity gives their derivative by 1 / d.
            by_precision = ((v * by_v).sum(-2) + (y * by_y).sum(-1).sum_to_size(precision.shape)) / 2
            if approximation == "variational":
                by_precision += by_penalty * rows.unexplained
            by_noise[..., chunk] = by_variance = precision * (by_penalty - precision * by_precision)

            by_v = by_v.mul_(precision.unsqueeze(-2)).sum_to_size(v.shape)
            by_unexplained = None
            if approximation != "sr":
                by_unexplained = by_variance if approximation == "fic" else by_penalty * precision
                by_unexplained = by_unexplained.sum_to_size(rows.unexplained.shape)
                weighted = torch.mul(v, by_unexplained.unsqueeze(-2), out=block.values)
                add_symmetric_product(lower, weighted, v)
                by_v.sub_(weighted, alpha=2)
            block.pull_back(upper_product(whitener.mT, by_v), by_unexplained, totals)

        outer = (by_features @ features).sum_to_size(lower.shape) - 2 * mirrored(lower)
        outer += (by_mixed @ mixed.mT).sum_to_size(lower.shape)
        by_factor = upper_product(whitener.mT, outer).neg_().tril_().sum_to_size(whitener.shape)
        return None, None, None, None, by_factor, by_noise, by_columns, *totals
