"""The block algebra as batched Cholesky factorisations. `numba/blocks.py` derives the adjoint."""

from typing import Any

import torch
from torch import Tensor

from gpyx.vecchia.backends.interface import Blocks, Cotangents
from gpyx.vecchia.backends.pattern import MIN_PIVOT, PairTable, Pattern, distinct

ENTRIES_PER_TABLE = {"cpu": 2**19, "cuda": 2**25}


def tables(pattern: Pattern) -> list[PairTable]:
    """Cost: at most one sort of each table's entries, which take four bytes each."""
    device = pattern.indices.device
    i, j = torch.tril_indices(pattern.width, pattern.width, device=device)
    size, result = int(pattern.indices.max()) + 1, []
    for blocks in pattern.blocks.split(max(1, ENTRIES_PER_TABLE.get(device.type, 2**23) // len(i))):
        variables = _reversed_rows(pattern, pattern.indices, blocks[:, 0]).long()
        first, second = (variables.gather(1, side.expand(len(blocks), -1)) for side in (i, j))
        keys, slots = distinct(first.minimum(second).mul_(size).add_(first.maximum(second)), size**2)
        result.append(
            PairTable(blocks, (keys // size).int(), (keys % size).int(), keys.new_zeros(len(blocks)), slots)
        )
    return result


def factor(blocks: Blocks, table: PairTable, values: Tensor, weights: Tensor) -> Any:
    """The factors are kept for the adjoint only if there is one table, since they take much memory."""
    pattern = blocks.pattern
    slots = _square_slots(pattern, table)
    lower, is_sound = _cholesky(blocks, table, slots, values)
    rows = _members(table)
    units = (_positions(pattern) == pattern.lengths[rows].unsqueeze(-1) - 1).to(lower)
    solved = torch.linalg.solve_triangular(lower.mT, units.mT, upper=True).mT
    weights[rows] = _reverse(pattern, solved, rows).where(is_sound[:, None, None], 0.0)
    return (slots, lower) if len(table.blocks) == len(pattern.blocks) else None


def adjoint(blocks: Blocks, table: PairTable, values: Tensor, given: Cotangents, memo: Any) -> list[Tensor]:
    pattern, diagonal, jitter, features = blocks
    slots = memo[0] if memo else _square_slots(pattern, table)
    lower = memo[1] if memo else _cholesky(blocks, table, slots, values)[0]
    rows = _members(table)
    u, cotangent = (_reversed_rows(pattern, part, rows).double() for part in given[:2])
    # One before the row's own position, a half at it, and zero after it and for padding members.
    taper = (pattern.lengths[rows].unsqueeze(-1) - 0.5 - _positions(pattern)).clamp(0, 1)
    taper = taper * (table.blocks >= 0).unsqueeze(-1)
    v = torch.linalg.solve_triangular(lower, cotangent.mT, upper=False) * taper.mT
    a = torch.linalg.solve_triangular(lower.mT, v, upper=True)
    if features is not None:
        given.pulls.index_add_(0, rows.flatten(), _reverse(pattern, a.mT, rows).flatten(0, 1))
    by_block = a @ -u
    by_own = by_block.diagonal(dim1=-2, dim2=-1).mul_(1 + jitter.unsqueeze(-1))

    places = _diagonal_places(blocks, rows[:, 0])
    by_diagonal = lower.new_zeros(diagonal.numel()).index_add_(0, places.flatten(), by_own.flatten())
    by_values = lower.new_zeros(len(values)).scatter_add_(0, slots, by_block.flatten())
    return [by_values, by_diagonal]


def _cholesky(given: Blocks, table: PairTable, slots: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    pattern, diagonal, jitter, features = given
    leaders = table.blocks[:, 0]
    blocks = values.double().index_select(0, slots).view(-1, pattern.width, pattern.width)
    is_entry = _positions(pattern) < pattern.lengths[leaders].unsqueeze(-1)
    own = blocks.diagonal(dim1=-2, dim2=-1)
    totals = (own + diagonal.flatten()[_diagonal_places(given, leaders)]) * (1 + jitter.unsqueeze(-1))
    own.copy_(totals)
    if features is not None:
        local = features[_reversed_rows(pattern, pattern.indices, leaders)]
        blocks.baddbmm_(local, local.mT, alpha=-1)
    # The padding becomes an identity; the factorisation reads only the lower triangle.
    blocks.mul_(is_entry.unsqueeze(-1))
    own.masked_fill_(~is_entry, 1.0)
    lower, failures = torch.linalg.cholesky_ex(blocks)
    return lower, (failures == 0) & (
        lower.diagonal(dim1=-2, dim2=-1) ** 2 > MIN_PIVOT * totals * is_entry
    ).all(-1)


def _diagonal_places(blocks: Blocks, leaders: Tensor) -> Tensor:
    """Where in the flattened diagonal each of these blocks' variables has its entry."""
    pattern = blocks.pattern
    if blocks.diagonal.dim() == 1:
        return _reversed_rows(pattern, pattern.indices, leaders)
    return _reverse(pattern, leaders.long().unsqueeze(-1) * pattern.width + _positions(pattern), leaders)


def _members(table: PairTable) -> Tensor:
    """Each block's rows, with the first standing in for the padding."""
    return table.blocks.where(table.blocks >= 0, table.blocks[:, :1])


def _positions(pattern: Pattern) -> Tensor:
    return torch.arange(pattern.width, device=pattern.indices.device)


def _square_slots(pattern: Pattern, table: PairTable) -> Tensor:
    positions = _positions(pattern)
    i, j = positions.maximum(positions.unsqueeze(-1)), positions.minimum(positions.unsqueeze(-1))
    entries = (i * (i + 1) // 2 + j).flatten()
    return table.slots.gather(1, entries.expand(len(table.slots), -1)).flatten().long()


def _reversed_rows(pattern: Pattern, array: Tensor, rows: Tensor) -> Tensor:
    return _reverse(pattern, array[rows], rows)


def _reverse(pattern: Pattern, entries: Tensor, rows: Tensor) -> Tensor:
    """Switch between a row's order, with its own variable first, and its block's. Padding becomes zero."""
    source = pattern.lengths[rows].unsqueeze(-1) - 1 - _positions(pattern)
    return entries.gather(-1, source.clamp_min(0)).where(source >= 0, 0)
