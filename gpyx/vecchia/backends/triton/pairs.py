"""Blocks of any kernel, gathered from its values on the distinct pairs of the torch back end's tables."""

import triton
import triton.language as tl
from torch import Tensor

from gpyx.vecchia.backends.interface import Blocks, Cotangents
from gpyx.vecchia.backends.pattern import PairTable
from gpyx.vecchia.backends.torch.pairs import tables as tables
from gpyx.vecchia.backends.triton.blocks import (
    Rows,
    Tile,
    addressable,
    for_each_tile,
    invert,
    locate,
    pull_back,
    write_weights,
)
from gpyx.vecchia.backends.triton.launch import floats


def factor(blocks: Blocks, table: PairTable, values: Tensor, weights: Tensor) -> None:
    for_each_tile(_factor, weights, blocks, table.blocks, table.slots.contiguous(), floats(values))


def adjoint(blocks: Blocks, table: PairTable, values: Tensor, given: Cotangents, memo: None) -> list[Tensor]:
    by_values, by_diagonal = map(blocks.jitter.new_zeros, (len(values), blocks.diagonal.numel()))
    arguments = table.slots.contiguous(), floats(values), addressable(given), by_values
    for_each_tile(_adjoint, by_diagonal, blocks, table.blocks, *arguments)
    return [by_values, by_diagonal]


@triton.jit
def _pairs(rows: Rows, tile: Tile, slots: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The number of each entry's pair, and whether it has one. Only the upper triangle has."""
    down, across = tile.position[:, :, None], tile.position[:, None, :]
    is_pair = tile.is_entry[:, None, :] & (down <= across)
    first = slots + tile.block[:, :, None] * (rows.width * (rows.width + 1) // 2)
    return tl.load(first + (across * (across + 1) // 2 + down), is_pair, 0), is_pair


@triton.jit
def _covariances(rows: Rows, tile: Tile, slots: tl.tensor, values: tl.tensor) -> tl.tensor:
    pairs, is_pair = _pairs(rows, tile, slots)
    return tl.load(values + pairs, is_pair, 0)


@triton.jit
def _factor(
    weights: tl.tensor,
    rows: Rows,
    slots: tl.tensor,
    values: tl.tensor,
    COUNT: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    tile = locate(rows, COUNT, SIZE)
    write_weights(rows, tile, invert(rows, tile, _covariances(rows, tile, slots, values)), weights)


@triton.jit
def _adjoint(
    by_diagonal: tl.tensor,
    rows: Rows,
    slots: tl.tensor,
    values: tl.tensor,
    given: Cotangents,
    by_values: tl.tensor,
    COUNT: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    tile = locate(rows, COUNT, SIZE)
    inverse = invert(rows, tile, _covariances(rows, tile, slots, values))
    by_matrix = pull_back(rows, tile, inverse, given, by_diagonal)
    is_own = tile.position[:, :, None] == tile.position[:, None, :]
    pairs, is_pair = _pairs(rows, tile, slots)
    tl.atomic_add(by_values + pairs, tl.where(is_own, by_matrix, 2 * by_matrix), is_pair, sem="relaxed")
