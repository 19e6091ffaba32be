"""The block algebra, on a tile of blocks that stays in registers. `numba/blocks.py` derives the adjoint.

A tile of matrices is `(COUNT, SIZE, SIZE)`, where SIZE is the width rounded up to a power of two, and a tile
of vectors is `(COUNT, SIZE)`. Triton cannot index a tile, so a row is picked by a masked sum. That makes a
triangular solve as dear as a factorisation, and so one elimination finds inv(L) itself, whose rows are the
weights.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from gpyx.vecchia.backends import pattern
from gpyx.vecchia.backends.interface import Blocks, Cotangents
from gpyx.vecchia.backends.triton.launch import floats, launch

MIN_TILE_ENTRIES = 32**2
"""A program takes as many blocks as make up this number."""

_ENTRIES_PER_WARP = 512
_MIN_SIZE = 16  # of the operands of `tl.dot`
_FEATURES_AT_ONCE = tl.constexpr(_MIN_SIZE)
_MIN_PIVOT = tl.constexpr(pattern.MIN_PIVOT)


class Rows(NamedTuple):
    """The arrays of a pattern, and what is added to its blocks."""

    indices: Tensor
    lengths: Tensor
    width: int
    blocks: Tensor
    num_blocks: int
    num_members: int
    diagonal: Tensor
    is_by_entry: tl.constexpr
    jitter: Tensor
    features: Tensor | None
    rank: int


class Tile(NamedTuple):
    """Where a program's blocks lie. Each lists its first member's row backwards."""

    block: tl.tensor  # (COUNT, 1)
    is_block: tl.tensor  # (COUNT, 1)
    position: tl.tensor  # (1, SIZE)
    is_entry: tl.tensor  # (COUNT, SIZE)
    variable: tl.tensor  # (COUNT, SIZE)
    diagonal_place: tl.tensor  # (COUNT, SIZE)
    inflation: tl.tensor  # (COUNT, 1)


def for_each_tile(
    kernel: Any, result: Tensor, blocks: Blocks, groups: Tensor, *arguments: Any, num_terms: int = 1
) -> None:
    """Launch `kernel(result, rows, *arguments, COUNT, SIZE)` on the blocks that `groups` lists."""
    layout, diagonal, jitter, features, _ = blocks
    rank = 0 if features is None else features.shape[1]
    rows = Rows(
        layout.indices.contiguous(),
        layout.lengths.contiguous(),
        layout.width,
        groups.contiguous(),
        groups.shape[0],
        groups.shape[1],
        floats(diagonal),
        tl.constexpr(diagonal.dim() == 2),
        floats(jitter),
        floats(features) if features is not None and rank else None,
        rank,
    )
    size = max(_MIN_SIZE, triton.next_power_of_2(layout.width))
    count = max(1, MIN_TILE_ENTRIES // size**2)
    # The compiler evaluates several terms side by side, so their tiles need the registers of more warps.
    warps = count * size**2 // _ENTRIES_PER_WARP * min(num_terms, 2)
    programs = triton.cdiv(len(groups), count)
    launch(kernel, programs, result, rows, *arguments, COUNT=count, SIZE=size, num_warps=warps)


def addressable(given: Cotangents) -> Cotangents:
    return Cotangents(floats(given.weights), floats(given.by_weights), given.pulls)


@triton.jit
def locate(rows: Rows, COUNT: tl.constexpr, SIZE: tl.constexpr) -> Tile:
    block = tl.program_id(0).to(tl.int64) * COUNT + tl.arange(0, COUNT)[:, None]
    is_block, position = block < rows.num_blocks, tl.arange(0, SIZE)[None, :]
    length, entry = _member(rows, block, position, 0)
    is_entry = position < length
    variable = tl.load(rows.indices + entry, is_entry, 0).to(tl.int64)
    inflation = 1 + tl.load(rows.jitter + block, is_block, 0)
    place = entry if rows.is_by_entry else variable
    return Tile(block, is_block, position, is_entry, variable, place, inflation)


@triton.jit
def _member(rows: Rows, block: tl.tensor, position: tl.tensor, member: int) -> tuple[tl.tensor, tl.tensor]:
    """The length of each block's row number `member`, zero if it has none, and where its entries are."""
    row = tl.load(rows.blocks + block * rows.num_members + member, block < rows.num_blocks, -1).to(tl.int64)
    length = tl.load(rows.lengths + row, row >= 0, 0)
    return length, row * rows.width + length - 1 - position


@triton.jit
def invert(rows: Rows, tile: Tile, matrix: tl.tensor) -> tl.tensor:
    """Complete the kernel's values to the blocks L L', and return inv(L), or zero where a pivot fails.

    Only the upper triangle of `matrix` is read.
    """
    position = tile.position
    down, across = position[:, :, None], position[:, None, :]
    added = tl.load(rows.diagonal + tile.diagonal_place, tile.is_entry, 0)
    totals = (tl.sum(tl.where(down == across, matrix, 0), 1) + added) * tile.inflation
    totals = tl.where(tile.is_entry, totals, 1)
    matrix = tl.where(tile.is_entry[:, :, None] & tile.is_entry[:, None, :], matrix, 0)
    matrix = tl.where(down == across, totals[:, None, :], matrix)
    if rows.features is not None:
        for first in range(0, rows.rank, _FEATURES_AT_ONCE):
            column = first + tl.arange(0, _FEATURES_AT_ONCE)[None, None, :]
            places = tile.variable[:, :, None] * rows.rank + column
            local = tl.load(rows.features + places, tile.is_entry[:, :, None] & (column < rows.rank), 0)
            matrix -= tl.dot(local, tl.permute(local, 0, 2, 1), input_precision="ieee", out_dtype=tl.float64)

    # Gaussian elimination. Each column that it clears then records what is done to that of an identity.
    floors, pivots = totals * _MIN_PIVOT, totals
    for j in range(rows.width):
        row = tl.sum(tl.where(down == j, matrix, 0), 1)
        # A failed pivot becomes infinite, and so changes no later row.
        pivots = tl.where(position == j, tl.where(row > floors, row, float("inf")), pivots)
        pivot = tl.sum(tl.where(position == j, pivots, 0), 1, keep_dims=True)
        multipliers = tl.where(position > j, row / pivot, 0)
        row = tl.where(position == j, 1, row)
        matrix = tl.where(across == j, 0, matrix) - multipliers[:, :, None] * row[:, None, :]
    inverse = tl.where(down == across, 1, matrix) * (1 / pivots.sqrt())[:, :, None]
    is_sound = tl.max(pivots, 1) < float("inf")
    return tl.where(is_sound[:, None, None] & (down >= across), inverse, 0)


@triton.jit
def write_weights(rows: Rows, tile: Tile, inverse: tl.tensor, weights: tl.tensor) -> None:
    for member in range(rows.num_members):
        length, entry = _member(rows, tile.block, tile.position, member)
        row = tl.sum(tl.where((tile.position == length - 1)[:, :, None], inverse, 0), 1)
        tl.store(weights + entry, row, tile.position < length)


@triton.jit
def pull_back(
    rows: Rows, tile: Tile, inverse: tl.tensor, given: Cotangents, by_diagonal: tl.tensor
) -> tl.tensor:
    """Return the symmetric cotangent of the kernel's values, and add to that of the diagonal."""
    position = tile.position
    by_matrix, by_totals = tl.zeros_like(inverse), tl.zeros(tile.variable.shape, tl.float64)
    for member in range(rows.num_members):
        length, entry = _member(rows, tile.block, position, member)
        u = tl.load(given.weights + entry, position < length, 0)
        v = tl.sum(inverse * tl.load(given.by_weights + entry, position < length, 0)[:, None, :], 2)
        v = tl.where(position < length - 1, v, tl.where(position < length, v / 2, 0))
        a = tl.sum(inverse * v[:, :, None], 1)
        if rows.features is not None:
            tl.store(given.pulls + entry, a, position < length)
        by_matrix -= (a[:, :, None] * u[:, None, :] + u[:, :, None] * a[:, None, :]) / 2
        by_totals -= a * u
    by_totals *= tile.inflation
    tl.atomic_add(by_diagonal + tile.diagonal_place, by_totals, tile.is_entry, sem="relaxed")
    return tl.where(position[:, :, None] == position[:, None, :], by_totals[:, None, :], by_matrix)
