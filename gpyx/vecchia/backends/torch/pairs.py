"""Blocks of any kernel, gathered from its values on the distinct pairs."""

from typing import Any

import torch
from torch import Tensor

from gpyx.vecchia.backends.interface import Blocks, Cotangents
from gpyx.vecchia.backends.pattern import PairTable, Pattern, distinct
from gpyx.vecchia.backends.torch.blocks import (
    blocks_at_once,
    factorise,
    positions,
    pull_back,
    variables,
    write_weights,
)


def tables(pattern: Pattern) -> list[PairTable]:
    """Cost: at most one sort of each table's entries, which take four bytes each."""
    i, j = torch.tril_indices(pattern.width, pattern.width, device=pattern.indices.device)
    size, result = int(pattern.indices.max()) + 1, []
    for blocks in pattern.blocks.split(blocks_at_once(pattern, len(i))):
        listed = variables(pattern, blocks).long()
        first, second = (listed.gather(1, side.expand(len(blocks), -1)) for side in (i, j))
        keys, slots = distinct(first.minimum(second).mul_(size).add_(first.maximum(second)), size**2)
        result.append(
            PairTable(blocks, (keys // size).int(), (keys % size).int(), keys.new_zeros(len(blocks)), slots)
        )
    return result


def factor(blocks: Blocks, table: PairTable, values: Tensor, weights: Tensor) -> Any:
    """The factors are kept for the adjoint only if there is one table, since they take much memory."""
    _, lower, is_sound = factors = _factorise(blocks, table, values)
    write_weights(blocks.pattern, table.blocks, lower, is_sound, weights)
    return factors if len(table.blocks) == len(blocks.pattern.blocks) else None


def adjoint(blocks: Blocks, table: PairTable, values: Tensor, given: Cotangents, memo: Any) -> list[Tensor]:
    slots, lower, _ = memo or _factorise(blocks, table, values)
    by_values, by_diagonal = map(lower.new_zeros, (len(values), blocks.diagonal.numel()))
    by_matrices = pull_back(blocks, table.blocks, lower, given, by_diagonal)
    return [by_values.scatter_add_(0, slots, by_matrices.flatten()), by_diagonal]


def _factorise(blocks: Blocks, table: PairTable, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The pair of each entry of the square blocks, and the results of `factorise`."""
    k = positions(blocks.pattern)
    i, j = k.maximum(k.unsqueeze(-1)), k.minimum(k.unsqueeze(-1))
    entries = (i * (i + 1) // 2 + j).flatten()
    slots = table.slots.gather(1, entries.expand(len(table.slots), -1)).flatten().long()
    matrices = values.double().index_select(0, slots).view(-1, len(k), len(k))
    return slots, *factorise(blocks, table.blocks, matrices)
