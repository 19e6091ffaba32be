"""Products and triangular solves with a sparse factor W. Each costs O(rows width k) for k columns."""

from collections.abc import Iterable

import numpy as np
import torch
from numba.cpython.unsafe.numbers import leading_zeros
from numpy import ndarray
from scipy.sparse import csr_array
from torch import Tensor

from gpyx.parallel.compiler import compiled, floats, inlined
from gpyx.parallel.memory import host_array
from gpyx.parallel.threads import share_chunks
from gpyx.vecchia.backends.numba.lanes import LANES, broadcast, load, scratch, store, total
from gpyx.vecchia.backends.numba.pieces import in_threads, in_turn
from gpyx.vecchia.backends.pattern import HOST, Pattern

# The variances of this many vectors of rows are found together, since nearby rows share their ancestors.
_VECTORS_PER_TILE = 4
_TILE = _VECTORS_PER_TILE * LANES

_STRIP = 8 * LANES
"""The columns that a thread takes at a time."""


def multiply(pattern: Pattern, weights: Tensor, columns: Tensor) -> Tensor:
    result = host_array(len(weights), columns.shape[1])
    in_threads(_multiply, *_arguments(pattern, columns), floats(weights), floats(columns), result.numpy())
    return result.to(columns)


def multiply_transposed(pattern: Pattern, weights: Tensor, columns: Tensor, size: int) -> Tensor:
    result = host_array(size, columns.shape[1], is_zero=True)
    count, _, *rows = _arguments(pattern, columns)
    arguments = *rows, floats(weights), floats(columns), result.numpy()

    def add_strips(strips: Iterable[slice]) -> None:
        for strip in strips:
            cost = pattern.width * (strip.stop - strip.start)
            in_turn(_multiply_transposed, count, cost, strip.start, strip.stop, *arguments)

    # Rows add to each other's results, so threads share out the columns.
    k = columns.shape[1]
    share_chunks(add_strips, [slice(first, min(first + _STRIP, k)) for first in range(0, k, _STRIP)])
    return result.to(columns)


def sampled_outer(pattern: Pattern, left: Tensor, right: Tensor) -> Tensor:
    result = np.zeros(pattern.indices.shape)
    in_threads(_sampled_outer, *_arguments(pattern, left), floats(left), floats(right), result)
    return torch.from_numpy(result)


def solve(pattern: Pattern, weights: Tensor, columns: Tensor, transposed: bool) -> Tensor:
    host, result = pattern.on(HOST), floats(columns).copy()
    count, _, *rows = _arguments(host, columns)
    arguments = *rows, host.order.numpy(), floats(weights), transposed

    def solve_columns(start: int, stop: int) -> None:
        # A thread's own copy keeps it off the others' cache lines.
        part = np.ascontiguousarray(result[:, start:stop])
        in_turn(_solve, count, host.width * (stop - start), *arguments, part)
        result[:, start:stop] = part

    in_threads(solve_columns, columns.shape[1], weights.numel())
    return torch.from_numpy(result).to(columns)


def inverse_diagonal(lower: csr_array, targets: ndarray, least: float = 0.0) -> ndarray:
    """Some of the diagonal of inv(lower.T @ lower), exactly. Each row of `lower` ends on its diagonal.

    Cost: O(width) for each target and each of its ancestors, of which a maximin ordering at low dimension
    leaves O(width log(rows)). Targets that are near in space should be near in the list. The walk
    does not go on from an ancestor that adds less than `least` to the variance of each target.
    """
    arguments = (lower.indptr.astype(np.int64), lower.indices.astype(np.int32, copy=False), lower.data)
    result, targets = np.empty(len(targets)), targets.astype(np.int64)
    # The cost is that of a tile whose ancestors are all the rows.
    num_tiles, pending = -(-len(targets) // _TILE), (len(lower.indptr) * _VECTORS_PER_TILE, LANES)
    in_threads(_inverse_diagonal, num_tiles, lower.nnz, *arguments, targets, least, result, sums=[pending])
    return result


def _arguments(pattern: Pattern, columns: Tensor) -> tuple[int, int, ndarray, ndarray]:
    """The number of rows, the cost of one, and the pattern. Unsigned indices spare a test of their sign."""
    indices = pattern.indices.numpy().view(np.uint32)
    return len(indices), pattern.width * columns.shape[1], indices, pattern.lengths.numpy()


@inlined
def _fills_lanes(columns: ndarray) -> bool:
    """As the knots' features do. Other columns are few, and are taken one by one."""
    return columns.shape[1] % LANES == 0


@compiled
def _multiply(
    start: int,
    stop: int,
    indices: ndarray,
    lengths: ndarray,
    weights: ndarray,
    columns: ndarray,
    result: ndarray,
) -> None:
    for row in range(np.uint64(start), np.uint64(stop)):
        if _fills_lanes(columns):
            size = columns.shape[1] // LANES
            # Four sums at a time keep the pipelines full. Past the end they repeat the last vector.
            for i0 in range(0, size, 4):
                i1, i2, i3 = min(i0 + 1, size - 1), min(i0 + 2, size - 1), min(i0 + 3, size - 1)
                s0 = s1 = s2 = s3 = broadcast(0.0)
                for k in range(lengths[row]):
                    other, weight = indices[row, k] * size, weights[row, k]
                    s0, s1 = s0 + load(columns, other + i0) * weight, s1 + load(columns, other + i1) * weight
                    s2, s3 = s2 + load(columns, other + i2) * weight, s3 + load(columns, other + i3) * weight
                own = np.int64(row) * size
                store(result, own + i0, s0)
                store(result, own + i1, s1)
                store(result, own + i2, s2)
                store(result, own + i3, s3)
            continue
        for column in range(columns.shape[1]):
            value = 0.0
            for k in range(lengths[row]):
                value += weights[row, k] * columns[indices[row, k], column]
            result[row, column] = value


@compiled
def _multiply_transposed(
    start: int,
    stop: int,
    first_column: int,
    last_column: int,
    indices: ndarray,
    lengths: ndarray,
    weights: ndarray,
    columns: ndarray,
    result: ndarray,
) -> None:
    for row in range(np.uint64(start), np.uint64(stop)):
        if _fills_lanes(columns):
            size = columns.shape[1] // LANES
            for k in range(lengths[row]):
                own, other, weight = np.int64(row) * size, indices[row, k] * size, weights[row, k]
                for vector in range(first_column // LANES, last_column // LANES):
                    store(
                        result,
                        other + vector,
                        load(result, other + vector) + load(columns, own + vector) * weight,
                    )
            continue
        for column in range(np.uint64(first_column), np.uint64(last_column)):
            value = columns[row, column]
            for k in range(lengths[row]):
                result[indices[row, k], column] += weights[row, k] * value


@compiled
def _sampled_outer(
    start: int, stop: int, indices: ndarray, lengths: ndarray, left: ndarray, right: ndarray, result: ndarray
) -> None:
    for row in range(np.uint64(start), np.uint64(stop)):
        if _fills_lanes(left):
            size = left.shape[1] // LANES
            for k in range(lengths[row]):
                own, other, lanes = np.int64(row) * size, indices[row, k] * size, broadcast(0.0)
                for vector in range(size):
                    lanes += load(left, own + vector) * load(right, other + vector)
                result[row, k] = total(lanes)
            continue
        for column in range(left.shape[1]):
            value = left[row, column]
            for k in range(lengths[row]):
                result[row, k] += value * right[indices[row, k], column]


@compiled
def _solve(
    start: int,
    stop: int,
    indices: ndarray,
    lengths: ndarray,
    sequence: ndarray,
    weights: ndarray,
    transposed: bool,
    columns: ndarray,
) -> None:
    for step in range(start, stop):
        row = np.uint32(sequence[len(sequence) - 1 - step if transposed else step])
        for column in range(columns.shape[1]):
            value = columns[row, column]
            if transposed:
                value /= weights[row, 0]
                for k in range(1, lengths[row]):
                    columns[indices[row, k], column] -= weights[row, k] * value
            else:
                for k in range(1, lengths[row]):
                    value -= weights[row, k] * columns[indices[row, k], column]
                value /= weights[row, 0]
            columns[row, column] = value


@compiled
def _inverse_diagonal(
    start: int,
    stop: int,
    starts: ndarray,
    earlier: ndarray,
    weights: ndarray,
    positions: ndarray,
    least: float,
    result: ndarray,
    pending: ndarray,
) -> None:
    """Solve lower.T r = e_i for a tile of rows i, over their ancestors alone, and sum the squares of r."""
    totals = scratch(_VECTORS_PER_TILE)
    solved, flags = scratch(_VECTORS_PER_TILE), np.zeros(len(starts) // 64 + 1, np.int64)
    for first in range(start * _TILE, stop * _TILE, _TILE):
        count = min(_TILE, len(positions) - first)
        for target in range(count):
            position = positions[first + target]
            pending[position * _VECTORS_PER_TILE + target // LANES, target % LANES] = 1.0
            flags[position >> 6] |= 1 << (position & 63)
        for word in range(len(flags) - 1, -1, -1):
            while flags[word]:
                bit = 63 - leading_zeros(flags[word])
                flags[word] ^= 1 << bit
                position = word * 64 + bit
                added, inverse = broadcast(0.0), 1 / weights[starts[position + 1] - 1]
                for vector in range(_VECTORS_PER_TILE):
                    value = load(pending, position * _VECTORS_PER_TILE + vector) * inverse
                    store(pending, position * _VECTORS_PER_TILE + vector, broadcast(0.0))
                    store(solved, vector, value)
                    store(totals, vector, load(totals, vector) + value * value)
                    added += value * value
                if total(added) < least:
                    continue
                for k in range(np.uint64(starts[position]), np.uint64(starts[position + 1] - 1)):
                    parent, weight = earlier[k], weights[k]
                    flags[np.uint32(parent >> 6)] |= 1 << (parent & 63)
                    for vector in range(_VECTORS_PER_TILE):
                        entry = parent * _VECTORS_PER_TILE + vector
                        store(pending, entry, load(pending, entry) - load(solved, vector) * weight)
        for target in range(count):
            result[first + target] = totals[target // LANES, target % LANES]
            totals[target // LANES, target % LANES] = 0.0
