"""Blocks of any kernel, gathered from its values on the distinct pairs."""

from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from gpyx.parallel.compiler import compiled, floats, inlined
from gpyx.vecchia.backends.interface import Blocks, Cotangents
from gpyx.vecchia.backends.numba.blocks import (
    Rows,
    factorise,
    list_variables,
    pull_back,
    row_start,
    workspace,
    write_weights,
)
from gpyx.vecchia.backends.numba.lanes import LANES, scratch
from gpyx.vecchia.backends.numba.pieces import in_threads
from gpyx.vecchia.backends.pattern import PairTable, Pattern

ENTRIES_PER_TABLE = 2**20

# Pairs are shared within tiles of neighbouring blocks, small enough for 16-bit slots.
_PAIRS_PER_TILE = 2**16
_HASH_BITS = 17


def tables(pattern: Pattern) -> list[PairTable]:
    """Cost: O(width^2) a block, with two bytes an entry and eight a distinct pair."""
    entries = pattern.width * (pattern.width + 1) // 2
    chunks = pattern.blocks.split(max(1, ENTRIES_PER_TABLE // entries))
    result: list[Any] = [None] * len(chunks)

    def build(blocks: Tensor) -> PairTable:
        offsets, slots = np.empty(len(blocks), np.int64), np.zeros((len(blocks), entries), np.uint16)
        pairs = np.empty((2, slots.size), np.int32)
        rows = pattern.indices.numpy(), pattern.lengths.numpy(), blocks.numpy()
        count = _number_pairs(*rows, offsets, slots, pairs)
        return PairTable(blocks, *map(torch.from_numpy, (*pairs[:, :count].copy(), offsets, slots)))

    def build_some(start: int, stop: int) -> None:
        result[start:stop] = map(build, chunks[start:stop])

    in_threads(build_some, len(chunks), ENTRIES_PER_TABLE)
    return result


def factor(blocks: Blocks, table: PairTable, values: Tensor, weights: Tensor) -> None:
    in_threads(_factor, *_arguments(blocks, table, values), weights.numpy())


def adjoint(blocks: Blocks, table: PairTable, values: Tensor, given: Cotangents, memo: None) -> list[Tensor]:
    sums = [values.shape, blocks.diagonal.numel()]
    return in_threads(_adjoint, *_arguments(blocks, table, values), tuple(map(floats, given)), sums=sums)


def _arguments(blocks: Blocks, table: PairTable, values: Tensor) -> tuple[int, int, *tuple[Any, ...]]:
    """The number of blocks, the cost of one, and what both loops begin with."""
    rows = Rows.of(blocks, table.blocks)
    return len(table.blocks), rows.cost, rows, table.offsets.numpy(), table.slots.numpy(), floats(values)


@compiled
def _number_pairs(
    indices: ndarray, lengths: ndarray, blocks: ndarray, offsets: ndarray, slots: ndarray, pairs: ndarray
) -> int:
    # Each cell of the open-addressed hash table holds a pair's number. Those of earlier tiles count as empty.
    numbers = np.full(1 << _HASH_BITS, -1, np.int32)
    count = offset = 0
    for block in range(len(blocks)):
        if count - offset + slots.shape[1] > _PAIRS_PER_TILE:
            offset = count
        offsets[block] = offset
        row = blocks[block, 0]
        last = lengths[row] - 1
        for i in range(last + 1):
            for j in range(i + 1):
                low = min(indices[row, last - i], indices[row, last - j])
                high = max(indices[row, last - i], indices[row, last - j])
                key = np.uint64(low) << np.uint64(32) | np.uint64(high)
                cell = np.int64(key * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(64 - _HASH_BITS))
                while numbers[cell] >= offset and (
                    pairs[0, numbers[cell]] != low or pairs[1, numbers[cell]] != high
                ):
                    cell = (cell + 1) & ((1 << _HASH_BITS) - 1)
                if numbers[cell] < offset:
                    numbers[cell], pairs[0, count], pairs[1, count] = count, low, high
                    count += 1
                slots[block, row_start(i) + j] = numbers[cell] - offset
    return count


@inlined
def _gather(
    first: int, count: int, size: int, offsets: ndarray, slots: ndarray, values: ndarray, triangle: ndarray
) -> None:
    for lane in range(LANES):
        block = first + min(lane, count - 1)
        offset = np.uint64(offsets[block])
        for entry in range(row_start(size)):
            triangle[entry, lane] = values[offset + slots[block, entry]]


@compiled
def _factor(
    start: int, stop: int, rows: Rows, offsets: ndarray, slots: ndarray, values: ndarray, weights: ndarray
) -> None:
    variables, sizes, triangle, vectors, _ = work = workspace(rows)
    for first in range(start, stop, LANES):
        count = min(LANES, stop - first)
        size = list_variables(rows, first, count, variables, sizes)
        _gather(first, count, size, offsets, slots, values, triangle)
        factorise(rows, first, size, work)
        write_weights(rows, first, count, triangle, vectors, sizes, weights)


@compiled
def _adjoint(
    start: int,
    stop: int,
    rows: Rows,
    offsets: ndarray,
    slots: ndarray,
    values: ndarray,
    given: tuple[ndarray, ...],
    by_values: ndarray,
    by_diagonal: ndarray,
) -> None:
    variables, sizes, triangle, _, _ = work = workspace(rows)
    by_entries = scratch(len(triangle))
    for first in range(start, stop, LANES):
        count = min(LANES, stop - first)
        size = list_variables(rows, first, count, variables, sizes)
        _gather(first, count, size, offsets, slots, values, triangle)
        factorise(rows, first, size, work)
        pull_back(rows, first, count, work, given, by_entries, by_diagonal)
        for lane in range(count):
            block, offset = first + lane, np.uint64(offsets[first + lane])
            for entry in range(row_start(size)):
                by_values[offset + slots[block, entry]] += by_entries[entry, lane]
