"""Blocks of any kernel, gathered from its values on the distinct pairs."""

import numpy as np
import torch
from torch import Tensor

from gpyx.parallel.compiler import compiled, floats, inlined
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
from gpyx.vecchia.backends.numba.threads import in_threads
from gpyx.vecchia.backends.pattern import PairTable, Pattern

ENTRIES_PER_TABLE = 2**21

# Pairs are shared within tiles of neighbouring blocks, small enough for 16-bit slots.
_PAIRS_PER_TILE = 2**16
_HASH_BITS = 17


def tables(pattern: Pattern) -> list[PairTable]:
    """Cost: O(width^2) a block, with two bytes an entry and eight a distinct pair."""
    entries = pattern.width * (pattern.width + 1) // 2
    chunks = pattern.blocks.split(max(1, ENTRIES_PER_TABLE // entries))

    def build(blocks: Tensor) -> PairTable:
        offsets, slots = np.empty(len(blocks), np.int64), np.zeros((len(blocks), entries), np.uint16)
        pairs = np.empty((2, slots.size), np.int32)
        count = _number_pairs(
            pattern.indices.numpy(), pattern.lengths.numpy(), blocks.numpy(), offsets, slots, pairs
        )
        return PairTable(blocks, *map(torch.from_numpy, (*pairs[:, :count].copy(), offsets, slots)))

    parts = in_threads(
        lambda start, stop: list(map(build, chunks[start:stop])), len(chunks), ENTRIES_PER_TABLE
    )
    return [table for part in parts for table in part]


def factor(
    pattern: Pattern, table: PairTable, values: Tensor, diagonal: Tensor, jitter: Tensor, weights: Tensor
) -> None:
    """Write the rows of the table's blocks into the float64 `weights`. Cost: O(width^3) a block."""
    arguments = (*_arrays(pattern, table, values, diagonal, jitter), weights.numpy())
    in_threads(lambda start, stop: _factor(start, stop, *arguments), len(jitter), pattern.width**2 * 4)


def adjoint(
    pattern: Pattern,
    table: PairTable,
    values: Tensor,
    diagonal: Tensor,
    jitter: Tensor,
    weights: Tensor,
    by_weights: Tensor,
    memo: None,
) -> tuple[Tensor, Tensor]:
    """The cotangents of `values` and `diagonal` that come from the table's rows."""
    arguments = (*_arrays(pattern, table, values, diagonal, jitter), floats(weights), floats(by_weights))

    def work(start: int, stop: int) -> list[np.ndarray]:
        sums = [np.zeros(len(values)), np.zeros(len(diagonal))]
        _adjoint(start, stop, *arguments, *sums)
        return sums

    parts = in_threads(work, len(jitter), pattern.width**2 * 4)
    by_values, by_diagonal = (
        torch.from_numpy(sum(others, first)) for first, *others in zip(*parts, strict=True)
    )
    return by_values, by_diagonal


def _arrays(
    pattern: Pattern, table: PairTable, values: Tensor, diagonal: Tensor, jitter: Tensor
) -> tuple[Rows, np.ndarray, np.ndarray, np.ndarray]:
    rows = Rows(
        pattern.indices.numpy(),
        pattern.lengths.numpy(),
        table.blocks.numpy(),
        floats(diagonal),
        floats(jitter),
    )
    return rows, table.offsets.numpy(), table.slots.numpy(), floats(values)


@compiled
def _number_pairs(
    indices: np.ndarray,
    lengths: np.ndarray,
    blocks: np.ndarray,
    offsets: np.ndarray,
    slots: np.ndarray,
    pairs: np.ndarray,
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
    first: int,
    count: int,
    size: int,
    offsets: np.ndarray,
    slots: np.ndarray,
    values: np.ndarray,
    triangle: np.ndarray,
) -> None:
    for lane in range(LANES):
        block = first + min(lane, count - 1)
        offset = np.uint64(offsets[block])
        for entry in range(row_start(size)):
            triangle[entry, lane] = values[offset + slots[block, entry]]


@compiled
def _factor(
    start: int,
    stop: int,
    rows: Rows,
    offsets: np.ndarray,
    slots: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
) -> None:
    variables, sizes, triangle, vectors = workspace(weights.shape[1])
    for first in range(start, stop, LANES):
        count = min(LANES, stop - first)
        size = list_variables(rows, first, count, variables, sizes)
        _gather(first, count, size, offsets, slots, values, triangle)
        factorise(rows, first, size, variables, sizes, triangle, vectors)
        write_weights(rows, first, count, triangle, vectors, sizes, weights)


@compiled
def _adjoint(
    start: int,
    stop: int,
    rows: Rows,
    offsets: np.ndarray,
    slots: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
    by_weights: np.ndarray,
    by_values: np.ndarray,
    by_diagonal: np.ndarray,
) -> None:
    variables, sizes, triangle, vectors = workspace(weights.shape[1])
    by_entries = scratch(len(triangle))
    for first in range(start, stop, LANES):
        count = min(LANES, stop - first)
        size = list_variables(rows, first, count, variables, sizes)
        _gather(first, count, size, offsets, slots, values, triangle)
        factorise(rows, first, size, variables, sizes, triangle, vectors)
        pull_back(
            rows,
            first,
            count,
            size,
            variables,
            triangle,
            vectors,
            sizes,
            weights,
            by_weights,
            by_entries,
            by_diagonal,
        )
        for lane in range(count):
            block, offset = first + lane, np.uint64(offsets[first + lane])
            for entry in range(row_start(size)):
                by_values[offset + slots[block, entry]] += by_entries[entry, lane]
