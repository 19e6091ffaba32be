"""The block algebra as batched Cholesky factorisations. `numba/blocks.py` derives the adjoint.

`groups` is a slice of `Pattern.blocks`, and `blocks.jitter` is that of these blocks alone.
"""

import torch
from torch import Tensor

from gpyx.vecchia.backends.interface import Blocks, Cotangents
from gpyx.vecchia.backends.pattern import MIN_PIVOT, Pattern

ENTRIES_AT_ONCE = {"cpu": 2**19, "cuda": 2**25}


def blocks_at_once(pattern: Pattern, entries_per_block: int) -> int:
    return max(1, ENTRIES_AT_ONCE.get(pattern.indices.device.type, 2**23) // entries_per_block)


def variables(pattern: Pattern, groups: Tensor) -> Tensor:
    """Those of each block, `(blocks, width)`: its first member's row backwards."""
    return _reversed_rows(pattern, pattern.indices, groups[:, 0])


def factorise(blocks: Blocks, groups: Tensor, matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Complete the kernel's `matrices` in place. Returns their lower factors, and which have not failed."""
    pattern, diagonal, jitter, features, _ = blocks
    is_entry = positions(pattern) < pattern.lengths[groups[:, :1]]
    own = matrices.diagonal(dim1=-2, dim2=-1)
    totals = (own + diagonal.flatten()[_diagonal_places(blocks, groups)]) * (1 + jitter.unsqueeze(-1))
    own.copy_(totals)
    if features is not None:
        local = features[variables(pattern, groups)]
        matrices.baddbmm_(local, local.mT, alpha=-1)
    # The padding becomes an identity; the factorisation reads only the lower triangle.
    matrices.mul_(is_entry.unsqueeze(-1))
    own.masked_fill_(~is_entry, 1.0)
    lower, failures = torch.linalg.cholesky_ex(matrices)
    has_pivot = lower.diagonal(dim1=-2, dim2=-1) ** 2 > MIN_PIVOT * totals * is_entry
    return lower, (failures == 0) & has_pivot.all(-1)


def write_weights(pattern: Pattern, groups: Tensor, lower: Tensor, is_sound: Tensor, weights: Tensor) -> None:
    rows = _members(groups)
    units = (positions(pattern) == pattern.lengths[rows].unsqueeze(-1) - 1).to(lower)
    solved = torch.linalg.solve_triangular(lower.mT, units.mT, upper=True).mT
    weights[rows] = _reverse(pattern, solved, rows).where(is_sound[:, None, None], 0.0)


def pull_back(
    blocks: Blocks, groups: Tensor, lower: Tensor, given: Cotangents, by_diagonal: Tensor
) -> Tensor:
    """Return a cotangent of the kernel's matrices, not made symmetric, and add to that of the diagonal."""
    pattern, rows = blocks.pattern, _members(groups)
    u, cotangent = (_reversed_rows(pattern, part, rows).double() for part in given[:2])
    # One before the row's own position, a half at it, and zero after it and for padding members.
    taper = (pattern.lengths[rows].unsqueeze(-1) - 0.5 - positions(pattern)).clamp(0, 1)
    taper = taper * (groups >= 0).unsqueeze(-1)
    v = torch.linalg.solve_triangular(lower, cotangent.mT, upper=False) * taper.mT
    a = torch.linalg.solve_triangular(lower.mT, v, upper=True)
    if blocks.features is not None:
        given.pulls.index_add_(0, rows.flatten(), _reverse(pattern, a.mT, rows).flatten(0, 1))
    by_matrices = a * -u if groups.shape[1] == 1 else a @ -u
    by_own = by_matrices.diagonal(dim1=-2, dim2=-1).mul_(1 + blocks.jitter.unsqueeze(-1))
    by_diagonal.index_add_(0, _diagonal_places(blocks, groups).flatten(), by_own.flatten())
    return by_matrices


def positions(pattern: Pattern) -> Tensor:
    return torch.arange(pattern.width, device=pattern.indices.device)


def _diagonal_places(blocks: Blocks, groups: Tensor) -> Tensor:
    """Where in the flattened diagonal each of these blocks' variables has its entry."""
    pattern = blocks.pattern
    if blocks.diagonal.dim() == 1:
        return variables(pattern, groups)
    return _reverse(pattern, groups[:, :1].long() * pattern.width + positions(pattern), groups[:, 0])


def _members(groups: Tensor) -> Tensor:
    """Each block's rows, with the first standing in for the padding."""
    return groups.where(groups >= 0, groups[:, :1])


def _reversed_rows(pattern: Pattern, array: Tensor, rows: Tensor) -> Tensor:
    return _reverse(pattern, array[rows], rows)


def _reverse(pattern: Pattern, entries: Tensor, rows: Tensor) -> Tensor:
    """Switch between a row's order, with its own variable first, and its block's. Padding becomes zero."""
    source = pattern.lengths[rows].unsqueeze(-1) - 1 - positions(pattern)
    return entries.gather(-1, source.clamp_min(0)).where(source >= 0, 0)
