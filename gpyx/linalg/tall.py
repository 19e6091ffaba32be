"""Differentiable products with a matrix of many rows, which the threads share out in chunks.

Each skips the half of its work that is zero or mirrored. Small matrices, and those on a GPU, take torch's.
"""

from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from gpyx.guards.adjoints import Adjoint, Plain
from gpyx.linalg.triangular import MIN_COMPILED_MULTIPLICATIONS, can_tile, mirrored, tiled
from gpyx.parallel.memory import host_array
from gpyx.parallel.threads import share_chunks

_ROWS_PER_CHUNK = 384


def whitened_rows(lower: Tensor, wide: Tensor, width: int) -> Tensor:
    """`(lower @ wide).T` for a triangle `(u, u)` and `(u, n)`, with zero columns added up to `width`."""
    return _WhitenedRows.apply(width, lower, wide) if _is_large(wide.mT) else _plain_rows(width, lower, wide)


def gram(tall: Tensor) -> Tensor:
    """`tall.T @ tall`, for `(n, u)`."""
    return _Gram.apply(tall) if _is_large(tall) else tall.mT @ tall


def _is_large(tall: Tensor) -> bool:
    return tall.numel() * tall.shape[1] > 8 * MIN_COMPILED_MULTIPLICATIONS and can_tile(tall, tall)


def _plain_rows(width: int, lower: Tensor, wide: Tensor) -> Tensor:
    return wide.mT @ pad(lower.tril().mT, (0, width - len(lower)))


def _chunks(num_rows: int) -> list[slice]:
    return [slice(start, start + _ROWS_PER_CHUNK) for start in range(0, num_rows, _ROWS_PER_CHUNK)]


def _for_chunks(num_rows: int, work: Callable[[slice], object]) -> None:
    share_chunks(lambda share: [work(rows) for rows in share], _chunks(num_rows))


def _sum_over_chunks(num_rows: int, size: int, work: Callable[[slice, Tensor], object]) -> Tensor:
    """Call `work` on each chunk of rows, with a square of this size to add to. Returns the squares' sum."""

    def run(share: Iterable[slice]) -> Tensor:
        total = host_array(size, size, is_zero=True)
        for rows in share:
            work(rows, total)
        return total

    return reduce(Tensor.add_, share_chunks(run, _chunks(num_rows)))


class _WhitenedRows(Adjoint):
    @staticmethod
    def forward(ctx: Any, width: int, lower: Tensor, wide: Tensor) -> Tensor:
        ctx.width = width
        ctx.save_for_backward(lower, wide)
        result, triangle = host_array(wide.shape[1], width, is_zero=True), lower.tril().contiguous()

        def fill(rows: slice) -> None:
            result[rows, : len(lower)] = tiled(triangle, wide[:, rows], "LOWER_LEFT").mT

        _for_chunks(len(result), fill)
        return result

    @staticmethod
    def backward(ctx: Any, by_result: Tensor) -> tuple[Tensor | None, ...]:
        lower, wide = ctx.saved_tensors
        by_wide, upper = host_array(*wide.shape), lower.tril().mT.contiguous()

        def pull_back(rows: slice, by_lower: Tensor) -> None:
            cotangent = by_result[rows, : len(lower)].mT.contiguous()
            by_wide[:, rows] = tiled(upper, cotangent, "UPPER_LEFT")
            if ctx.needs_input_grad[1]:
                tiled(cotangent, wide[:, rows], "LOWER_RESULT", by_lower)

        return None, _sum_over_chunks(len(by_result), len(lower), pull_back).tril(), by_wide

    @staticmethod
    def plain(ctx: Any) -> Plain:
        width = ctx.width
        return lambda lower, wide: (_plain_rows(width, lower, wide),), ctx.saved_tensors


class _Gram(Adjoint):
    @staticmethod
    def forward(ctx: Any, tall: Tensor) -> Tensor:
        ctx.save_for_backward(tall)

        def add(rows: slice, total: Tensor) -> None:
            chunk = tall[rows].mT.contiguous()
            tiled(chunk, chunk, "LOWER_RESULT", total)

        return mirrored(_sum_over_chunks(len(tall), tall.shape[1], add))

    @staticmethod
    def backward(ctx: Any, by_gram: Tensor) -> Tensor:
        (tall,), both = ctx.saved_tensors, (by_gram + by_gram.mT).contiguous()
        result = host_array(*tall.shape)
        _for_chunks(len(tall), lambda rows: tiled(tall[rows], both, "FULL", result[rows]))
        return result

    @staticmethod
    def plain(ctx: Any) -> Plain:
        return lambda tall: (tall.mT @ tall,), ctx.saved_tensors
