"""Matrix products that skip the half of a matrix that is zero or mirrored.

Torch exposes neither `trmm` nor `syrk`. General products over narrow bands come within a quarter of their
speed, on any device and in batches. A single thread with AVX2 or AVX-512 takes `tiled_product` instead.
The functions named `..._product` are not differentiable.
"""

import torch
from torch import Tensor

MIN_COMPILED_MULTIPLICATIONS = 2**24
"""Smaller products would not repay the time it takes to load the compiled code."""

MIN_HALF = 64
"""The fewest rows in the half of a triangle at which skipping its zeros repays the further calls."""

CPU_BAND, GPU_BAND, MAX_BANDS = 64, 256, 16
"""The least width of a band at which a product runs at full speed, and about how many bands are enough."""


def identity_like(matrix: Tensor) -> Tensor:
    """The identity with as many rows as `matrix` has columns."""
    return torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)


def lower_inverse(lower: Tensor) -> Tensor:
    """The inverse of lower triangles, `(*batch, u, u)`."""
    return torch.linalg.solve_triangular(lower, identity_like(lower), upper=False)


def inverse_by_halves(lower: Tensor) -> Tensor:
    """`lower_inverse` without the work on zeros. It multiplies inverses, so they must not be huge."""
    half = lower.shape[-1] // 2
    if half < MIN_HALF or lower.dim() > 2:
        return lower_inverse(lower)
    first, last = inverse_by_halves(lower[:half, :half]), inverse_by_halves(lower[half:, half:])
    result = torch.block_diag(first, last)
    result[half:, :half] = (last @ lower[half:, :half] @ first).neg_()
    return result


def square_by_halves(lower: Tensor) -> Tensor:
    """`lower.mT @ lower` without the work on zeros."""
    half = lower.shape[-1] // 2
    if half < MIN_HALF or lower.dim() > 2:
        return lower.mT @ lower
    result = torch.block_diag(square_by_halves(lower[:half, :half]), square_by_halves(lower[half:, half:]))
    bottom = lower[half:].mT @ lower[half:, :half]
    result[:, :half] += bottom
    result[:half, half:] = bottom[half:].mT
    return result


def full_product(left: Tensor, matrix: Tensor) -> Tensor:
    """`left @ matrix`, for `(*batch, u, u)` and `(*batch, u, c)`."""
    return tiled(left, matrix, "FULL") if _suits_compiled(left, matrix) else left @ matrix


def lower_product(lower: Tensor, matrix: Tensor) -> Tensor:
    """`full_product` for a lower triangle."""
    if _suits_compiled(lower, matrix):
        return tiled(lower, matrix, "LOWER_LEFT")
    first, *others = _bands(matrix)
    result = lower[..., first] @ matrix[..., first, :]
    for band in others:
        _add_product(result[..., band.start :, :], lower[..., band.start :, band], matrix[..., band, :])
    return result


def upper_product(upper: Tensor, matrix: Tensor) -> Tensor:
    """`full_product` for an upper triangle."""
    if _suits_compiled(upper, matrix):
        return tiled(upper, matrix, "UPPER_LEFT")
    *others, last = _bands(matrix)
    result = upper[..., last] @ matrix[..., last, :]
    for band in others:
        _add_product(result[..., : band.stop, :], upper[..., : band.stop, band], matrix[..., band, :])
    return result


def add_symmetric_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add `left @ right.mT`, which must be symmetric, to the lower triangle of `total`; see `mirrored`."""
    if _suits_compiled(total, left) and left.shape == right.shape and total.is_contiguous():
        tiled(left, right, "LOWER_RESULT", total)
        return
    for band in _bands(left):
        _add_product(total[..., band, : band.stop], left[..., band, :], right[..., : band.stop, :].mT)


def mirrored(total: Tensor) -> Tensor:
    """Copy the lower triangle of `total` over the upper one, in place."""
    # By bands this is several times faster than transposing the whole.
    for band in _bands(total):
        block = total[..., band, band]
        total[..., band, band] = block.tril() + block.tril(-1).mT
        total[..., : band.start, band] = total[..., band, : band.start].mT
    return total


def _suits_compiled(square: Tensor, matrix: Tensor) -> bool:
    return (
        matrix.dim() == 2
        and square.shape == (len(matrix), len(matrix))
        and len(matrix) * matrix.numel() >= MIN_COMPILED_MULTIPLICATIONS
        and torch.get_num_threads() == 1
        and can_tile(square, matrix)
    )


def can_tile(left: Tensor, right: Tensor) -> bool:
    """Whether `tiled_product` takes such tensors."""
    has_registers = torch.backends.cpu.get_cpu_capability() in ("AVX512", "AVX2")
    return right.is_cpu and left.dtype == right.dtype == torch.float64 and has_registers


def tiled(left: Tensor, right: Tensor, shape: str, result: Tensor | None = None) -> Tensor:
    """`tiled_product.multiply` for tensors. `result` must be contiguous."""
    # Importing Numba takes longer than a small fit.
    from gpyx.linalg import tiled_product

    result = right.new_empty(len(left), right.shape[1]) if result is None else result
    arrays = (part.detach().contiguous().numpy() for part in (left, right, result))
    tiled_product.multiply(*arrays, getattr(tiled_product, shape))
    return result


def _bands(matrix: Tensor) -> list[slice]:
    size = matrix.shape[-2]
    width = max(CPU_BAND if matrix.is_cpu else GPU_BAND, size // MAX_BANDS // 8 * 8)  # whole vectors of 8
    return [slice(start, start + width) for start in range(0, max(size, 1), width)]


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.dim() == 2:
        total.addmm_(left, right)
    else:
        total += left @ right
