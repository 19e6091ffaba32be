"""Products and triangular solves with a sparse factor W. Each costs O(rows width k) for k columns."""

import numpy as np
import torch
from numba.cpython.unsafe.numbers import leading_zeros
from scipy.sparse import csr_array
from torch import Tensor

from gpyx.parallel.compiler import compiled, floats
from gpyx.vecchia.backends.numba.lanes import LANES, broadcast, load, scratch, store
from gpyx.vecchia.backends.numba.threads import in_threads
from gpyx.vecchia.backends.pattern import Pattern

# The variances of this many vectors of rows are found together, since nearby rows share their ancestors.
_VECTORS_PER_TILE = 4


def multiply(pattern: Pattern, weights: Tensor, columns: Tensor) -> Tensor:
    """W @ columns."""
    arguments, result = (
        (*_arrays(pattern), floats(weights), floats(columns)),
        np.empty((len(weights), columns.shape[1])),
    )
    in_threads(
        lambda start, stop: _multiply(start, stop, *arguments, result),
        len(result),
        pattern.width * columns.shape[1],
    )
    return torch.from_numpy(result).to(columns)


def multiply_transposed(pattern: Pattern, weights: Tensor, columns: Tensor, num_variables: int) -> Tensor:
    """W.T @ columns."""
    result = np.zeros((num_variables, columns.shape[1]))
    _multiply_transposed(*_arrays(pattern), floats(weights), floats(columns), result)
    return torch.from_numpy(result).to(columns)


def sampled_outer(pattern: Pattern, left: Tensor, right: Tensor) -> Tensor:
    """The entries of `left @ right.T` that lie in the pattern, `(rows, width)`, in float64."""
    arguments, result = (*_arrays(pattern), floats(left), floats(right)), np.zeros(pattern.indices.shape)
    in_threads(
        lambda start, stop: _sampled_outer(start, stop, *arguments, result),
        len(result),
        pattern.width * left.shape[1],
    )
    return torch.from_numpy(result)


def solve(pattern: Pattern, weights: Tensor, columns: Tensor, transposed: bool) -> Tensor:
    """inv(W) @ columns, or inv(W.T) @ columns."""
    arguments = (*_arrays(pattern), pattern.order.numpy(), floats(weights))

    def work(start: int, stop: int) -> np.ndarray:
        part = floats(columns[:, start:stop]).copy()
        _solve(*arguments, part, transposed)
        return part

    return torch.from_numpy(np.concatenate(in_threads(work, columns.shape[1], weights.numel()), 1)).to(
        columns
    )


def inverse_diagonal(lower: csr_array, targets: np.ndarray) -> np.ndarray:
    """Some of the diagonal of inv(lower.T @ lower), exactly. Each row of `lower` ends on its diagonal.

    Cost: O(width) for each target and each of its ancestors, of which a maximin ordering at low dimension
    leaves O(width log(rows)). Targets that are near in space should be near in the list.
    """
    arguments = (lower.indptr.astype(np.int64), lower.indices.astype(np.int32, copy=False), lower.data)
    result, targets = np.empty(len(targets)), targets.astype(np.int64)
    in_threads(
        lambda start, stop: _inverse_diagonal(start, stop, *arguments, targets, result), len(result), 3000
    )
    return result


def _arrays(pattern: Pattern) -> tuple[np.ndarray, np.ndarray]:
    # Unsigned indices spare Numba its check for negative ones.
    return pattern.indices.numpy().view(np.uint32), pattern.lengths.numpy()


@compiled
def _multiply(
    start: int,
    stop: int,
    indices: np.ndarray,
    lengths: np.ndarray,
    weights: np.ndarray,
    columns: np.ndarray,
    result: np.ndarray,
) -> None:
    for row in range(np.uint64(start), np.uint64(stop)):
        for column in range(columns.shape[1]):
            total = 0.0
            for k in range(lengths[row]):
                total += weights[row, k] * columns[indices[row, k], column]
            result[row, column] = total


@compiled
def _multiply_transposed(
    indices: np.ndarray, lengths: np.ndarray, weights: np.ndarray, columns: np.ndarray, result: np.ndarray
) -> None:
    for row in range(len(weights)):
        for column in range(columns.shape[1]):
            value = columns[row, column]
            for k in range(lengths[row]):
                result[indices[row, k], column] += weights[row, k] * value


@compiled
def _sampled_outer(
    start: int,
    stop: int,
    indices: np.ndarray,
    lengths: np.ndarray,
    left: np.ndarray,
    right: np.ndarray,
    result: np.ndarray,
) -> None:
    for row in range(np.uint64(start), np.uint64(stop)):
        for column in range(left.shape[1]):
            value = left[row, column]
            for k in range(lengths[row]):
                result[row, k] += value * right[indices[row, k], column]


@compiled
def _solve(
    indices: np.ndarray,
    lengths: np.ndarray,
    sequence: np.ndarray,
    weights: np.ndarray,
    columns: np.ndarray,
    transposed: bool,
) -> None:
    for step in range(len(sequence)):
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
    starts: np.ndarray,
    earlier: np.ndarray,
    weights: np.ndarray,
    positions: np.ndarray,
    result: np.ndarray,
) -> None:
    """Solve lower.T r = e_i for a tile of rows i, over their ancestors alone, and sum the squares of r."""
    pending, totals = scratch(len(starts) * _VECTORS_PER_TILE), scratch(_VECTORS_PER_TILE)
    solved, flags = scratch(_VECTORS_PER_TILE), np.zeros(len(starts) // 64 + 1, np.int64)
    for first in range(start, stop, _VECTORS_PER_TILE * LANES):
        count = min(_VECTORS_PER_TILE * LANES, stop - first)
        for target in range(count):
            position = positions[first + target]
            pending[position * _VECTORS_PER_TILE + target // LANES, target % LANES] = 1.0
            flags[position >> 6] |= 1 << (position & 63)
        for word in range(len(flags) - 1, -1, -1):
            while flags[word]:
                bit = 63 - leading_zeros(flags[word])
                flags[word] ^= 1 << bit
                position = word * 64 + bit
                inverse = 1 / weights[starts[position + 1] - 1]
                for vector in range(_VECTORS_PER_TILE):
                    value = load(pending, position * _VECTORS_PER_TILE + vector) * inverse
                    store(pending, position * _VECTORS_PER_TILE + vector, broadcast(0.0))
                    store(solved, vector, value)
                    store(totals, vector, load(totals, vector) + value * value)
                for k in range(np.uint64(starts[position]), np.uint64(starts[position + 1] - 1)):
                    parent, weight = earlier[k], weights[k]
                    flags[np.uint32(parent >> 6)] |= 1 << (parent & 63)
                    for vector in range(_VECTORS_PER_TILE):
                        entry = parent * _VECTORS_PER_TILE + vector
                        store(pending, entry, load(pending, entry) - load(solved, vector) * weight)
        for target in range(count):
            result[first + target] = totals[target // LANES, target % LANES]
            totals[target // LANES, target % LANES] = 0.0
