"""Differentiable products with a matrix of many rows, which the threads share out for `tiled_product`."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from gpyx.guards.adjoints import Adjoint, Plain
from gpyx.linalg.triangular import MIN_COMPILED_MULTIPLICATIONS, can_tile, tiled
from gpyx.parallel.memory import host_array
from gpyx.parallel.threads import share_chunks

_ROWS_PER_CHUNK = 384


def tall_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` for matrices. It is fastest if `left` is much longer one way than the other."""
    is_large = left.numel() * right.shape[1] >= 8 * MIN_COMPILED_MULTIPLICATIONS
    return _Product.apply(left, right) if is_large and can_tile(left, right) else left @ right


class _Product(Adjoint):
    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor) -> Tensor:
        ctx.save_for_backward(left, right)
        return _multiply(left, right)

    @staticmethod
    def backward(ctx: Any, by_product: Tensor) -> tuple[Tensor | None, ...]:
        left, right = ctx.saved_tensors
        pairs = zip([(by_product, right.mT), (left.mT, by_product)], ctx.needs_input_grad, strict=True)
        return tuple(_multiply(*pair) if is_needed else None for pair, is_needed in pairs)

    @staticmethod
    def plain(ctx: Any) -> Plain:
        return lambda left, right: (left @ right,), ctx.saved_tensors


def _multiply(left: Tensor, right: Tensor) -> Tensor:
    chunks = [slice(start, start + _ROWS_PER_CHUNK) for start in range(0, max(left.shape), _ROWS_PER_CHUNK)]
    if len(left) < len(right):
        parts: list[Any] = share_chunks(
            lambda share: sum(tiled(left[:, k], right[k], "FULL") for k in share), chunks
        )
        return torch.stack(parts).sum(0)
    result, right = host_array(len(left), right.shape[1]), right.contiguous()

    def fill(share: Iterable[slice]) -> None:
        for rows in share:
            tiled(left[rows], right, "FULL", result[rows])

    share_chunks(fill, chunks)
    return result
