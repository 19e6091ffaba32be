"""Products that skip the half of a matrix that is zero or mirrored.

Torch exposes neither `trmm` nor `syrk`. General products over narrow bands come within a tenth of their
speed, on any device and in batches. Nothing here is differentiable.
"""

from torch import Tensor


def lower_product(lower: Tensor, matrix: Tensor) -> Tensor:
    """`lower @ matrix`, for a lower triangle `(*batch, u, u)` and `(*batch, u, c)`."""
    first, *others = _bands(matrix)
    result = lower[..., first] @ matrix[..., first, :]
    for band in others:
        _add_product(result[..., band.start :, :], lower[..., band.start :, band], matrix[..., band, :])
    return result


def upper_product(upper: Tensor, matrix: Tensor) -> Tensor:
    """`upper @ matrix`, for an upper triangle `(*batch, u, u)` and `(*batch, u, c)`."""
    *others, last = _bands(matrix)
    result = upper[..., last] @ matrix[..., last, :]
    for band in others:
        _add_product(result[..., : band.stop, :], upper[..., : band.stop, band], matrix[..., band, :])
    return result


def add_symmetric_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add `left @ right.mT`, which must be symmetric, to the lower triangle of `total`; see `mirrored`."""
    for band in _bands(left):
        _add_product(total[..., band, : band.stop], left[..., band, :], right[..., : band.stop, :].mT)


def mirrored(total: Tensor) -> Tensor:
    """The symmetric matrix that has the lower triangle of `total`."""
    return total.tril() + total.tril(-1).mT


def _bands(matrix: Tensor) -> list[slice]:
    size = matrix.shape[-2]
    width = max(64 if matrix.device.type == "cpu" else 256, size // 128 * 8)
    return [slice(start, start + width) for start in range(0, max(size, 1), width)]


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.dim() == 2:
        total.addmm_(left, right)
    else:
        total += left @ right
