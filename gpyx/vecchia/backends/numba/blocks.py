"""The block algebra, on eight blocks at a time.

A block's covariance K = L L^T is a packed lower triangle whose entries are lanes. The row of the inverse
Cholesky factor for the block's variable k is u = L^-T e_k. Given its cotangent c, let v = L^-1 c with entry k
halved and later entries zeroed, and a = L^-T v; the cotangent of K is then -(a u^T + u a^T) / 2.
The backward pass factors each block again, which is faster than storing L.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray
from torch import Tensor

from gpyx.parallel.compiler import floats, inlined
from gpyx.parallel.memory import host_array
from gpyx.vecchia.backends.interface import Blocks
from gpyx.vecchia.backends.numba.features import whole_lanes
from gpyx.vecchia.backends.numba.lanes import LANES, broadcast, load, scratch, store, zero_unless_greater
from gpyx.vecchia.backends.numba.products import Products, move_to_block, no_products
from gpyx.vecchia.backends.pattern import MIN_PIVOT

MAX_PRODUCTS_PER_FEATURE = 4
"""The features' products are kept for the backward pass if they take at most this many times their memory."""

type Workspace = tuple[ndarray, ndarray, ndarray, ndarray, Products]
"""One thread's variables, sizes, packed triangle, two vectors and latest products."""


class Rows(NamedTuple):
    """The arrays of a pattern, and what is added to the blocks' diagonals."""

    indices: ndarray
    lengths: ndarray
    blocks: ndarray
    diagonal: ndarray  # flat
    is_by_entry: bool  # whether `diagonal` follows the entries, and not the variables
    jitter: ndarray
    features: ndarray
    products: ndarray  # `(blocks, entries)` of F F', or empty if they are not kept
    has_products: bool

    @classmethod
    def of(cls, blocks: Blocks, groups: Tensor) -> Rows:
        """If `blocks.memo` is an empty list, this puts the array for the products into it."""
        pattern, diagonal, jitter, features, memo = blocks
        indices, lengths, lanes = pattern.indices.numpy(), pattern.lengths.numpy(), whole_lanes(features)
        has_products, entries = bool(memo), pattern.width * (pattern.width + 1) // 2
        if memo is not None and not memo and entries <= MAX_PRODUCTS_PER_FEATURE * lanes.shape[1]:
            memo.append(host_array(len(groups), entries))
        products = floats(memo[0]) if memo else np.empty((0, 0))
        added = floats(diagonal).ravel(), diagonal.dim() == 2, floats(jitter)
        return cls(indices, lengths, groups.numpy(), *added, lanes, products, has_products)

    @property
    def cost(self) -> int:
        """The operations for a block, roughly."""
        width = self.indices.shape[1]
        return width**2 * (4 + (width + self.features.shape[1]) // (4 * LANES))


@inlined
def row_start(i: int) -> int:
    """Where row i of a packed lower triangle begins."""
    return i * (i + 1) >> 1


@inlined
def list_variables(rows: Rows, first: int, count: int, variables: ndarray, sizes: ndarray) -> int:
    """List the variables of `count` blocks, one a lane, and return the largest block's size."""
    size = 0
    for lane in range(LANES):
        sizes[lane] = 0
        if lane < count:
            leader = rows.blocks[first + lane, 0]
            length = rows.lengths[leader]
            for k in range(length):
                variables[k, lane] = rows.indices[leader, length - 1 - k]
            sizes[lane] = length
            size = max(size, length)
    return size


@inlined
def _diagonal_place(rows: Rows, block: int, k: int, variable: int) -> int:
    row = rows.blocks[block, 0]
    return row * rows.indices.shape[1] + rows.lengths[row] - 1 - k if rows.is_by_entry else variable


@inlined
def _subtract_products(rows: Rows, first: int, work: Workspace) -> None:
    """A lane at a time, since it is a variable's features that lie side by side in memory."""
    variables, sizes, triangle, _, known = work
    for lane in range(LANES):
        if not sizes[lane]:
            break
        if rows.has_products:
            for entry in range(row_start(sizes[lane])):
                triangle[entry, lane] -= rows.products[first + lane, entry]
            continue
        move_to_block(known, rows.features, variables[: sizes[lane], lane])
        for i in range(sizes[lane]):
            start, products = np.uint64(row_start(i)), known.square[known.slots[i]]
            for j in range(np.uint64(i + 1)):
                product = products[np.uint32(known.slots[j])]
                triangle[start + j, lane] -= product
                if len(rows.products):
                    rows.products[first + lane, start + j] = product


@inlined
def factorise(rows: Rows, first: int, size: int, work: Workspace) -> None:
    """Complete the kernel's values to the blocks, then overwrite `triangle` with L, its diagonal inverted.

    An inverse pivot of zero marks a failure, or a row past the lane's size, and blanks that column.
    """
    variables, sizes, triangle, floors, _ = work
    for k in range(size):
        entry = row_start(k) + k
        for lane in range(LANES):
            floors[k, lane] = np.inf
            if k < sizes[lane]:
                place = _diagonal_place(rows, first + lane, k, variables[k, lane])
                total = triangle[entry, lane] + rows.diagonal[np.uint64(place)]
                triangle[entry, lane] = total * (1 + rows.jitter[first + lane])
                floors[k, lane] = total * MIN_PIVOT
    if rows.features.shape[1]:
        _subtract_products(rows, first, work)
    for j in range(size):
        own = row_start(j)
        pivot = load(triangle, own + j)
        inverse = zero_unless_greater(pivot, load(floors, j), 1.0 / pivot.sqrt())
        store(triangle, own + j, inverse)
        # Four rows share each load of row j. Past the end they repeat the last row, to the same effect.
        for i in range(j + 1, size, 4):
            i1, i2, i3 = min(i + 1, size - 1), min(i + 2, size - 1), min(i + 3, size - 1)
            r0, r1, r2, r3 = row_start(i), row_start(i1), row_start(i2), row_start(i3)
            s0, s1 = load(triangle, r0 + j), load(triangle, r1 + j)
            s2, s3 = load(triangle, r2 + j), load(triangle, r3 + j)
            for p in range(j):
                shared = load(triangle, own + p)
                s0 -= load(triangle, r0 + p) * shared
                s1 -= load(triangle, r1 + p) * shared
                s2 -= load(triangle, r2 + p) * shared
                s3 -= load(triangle, r3 + p) * shared
            d0, d1 = load(triangle, r0 + i), load(triangle, r1 + i1)
            d2, d3 = load(triangle, r2 + i2), load(triangle, r3 + i3)
            _finish_entry(triangle, r0, i, j, s0 * inverse, d0)
            _finish_entry(triangle, r1, i1, j, s1 * inverse, d1)
            _finish_entry(triangle, r2, i2, j, s2 * inverse, d2)
            _finish_entry(triangle, r3, i3, j, s3 * inverse, d3)


@inlined
def _finish_entry(triangle: ndarray, start: int, i: int, j: int, entry: float, pivot: float) -> None:
    store(triangle, start + j, entry)
    store(triangle, start + i, pivot - entry * entry)


@inlined
def _solve_forward(triangle: ndarray, size: int, vector: ndarray) -> None:
    for i in range(size):
        start, total = row_start(i), load(vector, i)
        for p in range(i):
            total -= load(triangle, start + p) * load(vector, p)
        store(vector, i, total * load(triangle, start + i))


@inlined
def _solve_backward(triangle: ndarray, size: int, vector: ndarray) -> None:
    for i in range(size - 1, -1, -1):
        start = row_start(i)
        solved = load(vector, i) * load(triangle, start + i)
        store(vector, i, solved)
        for p in range(i):
            store(vector, p, load(vector, p) - load(triangle, start + p) * solved)


@inlined
def _find_members(rows: Rows, first: int, count: int, member: int, lengths: ndarray) -> int:
    """The length of each block's row number `member`, zero if it has none. Returns the longest."""
    longest = 0
    for lane in range(LANES):
        row = rows.blocks[first + lane, member] if lane < count else -1
        lengths[lane] = rows.lengths[row] if row >= 0 else 0
        longest = max(longest, lengths[lane])
    return longest


@inlined
def write_weights(
    rows: Rows, first: int, count: int, triangle: ndarray, vector: ndarray, lengths: ndarray, weights: ndarray
) -> None:
    """Write the factor's rows for these blocks. A failed row gets zero as its first weight."""
    for member in range(rows.blocks.shape[1]):
        size = _find_members(rows, first, count, member, lengths)
        for k in range(size):
            store(vector, k, broadcast(0.0))
        for lane in range(count):
            if lengths[lane]:
                vector[lengths[lane] - 1, lane] = 1.0
        _solve_backward(triangle, size, vector)
        for lane in range(count):
            row, length = rows.blocks[first + lane, member], lengths[lane]
            is_sound = True
            for k in range(length):
                weights[row, length - 1 - k] = vector[k, lane]
                is_sound &= triangle[row_start(k) + k, lane] > 0
            if not is_sound:
                weights[row, 0] = 0.0


@inlined
def pull_back(
    rows: Rows,
    first: int,
    count: int,
    work: Workspace,
    given: tuple[ndarray, ...],
    by_entries: ndarray,
    by_diagonal: ndarray,
) -> None:
    """Set `by_entries` to the cotangent of the packed covariances, and add to that of the diagonal."""
    (variables, lengths, triangle, vectors, _), (weights, by_weights, pulls) = work, given
    width = weights.shape[1]
    u, a = vectors[:width], vectors[width:]
    for member in range(rows.blocks.shape[1]):
        longest = _find_members(rows, first, count, member, lengths)
        for k in range(longest):
            store(u, k, broadcast(0.0))
            store(a, k, broadcast(0.0))
        for lane in range(count):
            row, length = rows.blocks[first + lane, member], lengths[lane]
            for k in range(length):
                u[k, lane] = weights[row, length - 1 - k]
                a[k, lane] = by_weights[row, length - 1 - k]
        _solve_forward(triangle, longest, a)
        for lane in range(LANES):
            if lengths[lane]:
                a[lengths[lane] - 1, lane] *= 0.5
            for k in range(lengths[lane], longest):
                a[k, lane] = 0.0
        _solve_backward(triangle, longest, a)
        for lane in range(count if len(pulls) else 0):
            for k in range(lengths[lane]):
                pulls[rows.blocks[first + lane, member], lengths[lane] - 1 - k] = a[k, lane]
        # The first member spans the whole block.
        _subtract_outer(a, u, longest, by_entries, member == 0)
    _pull_back_diagonal(rows, first, count, variables, by_entries, by_diagonal)


@inlined
def pull_back_deviance(
    rows: Rows, first: int, count: int, size: int, work: Workspace, sides: tuple[ndarray, ...]
) -> None:
    """`write_weights` and `pull_back` in one, for ungrouped rows and the loss z^2 - 2 log u_k, with z = u'y.

    Its cotangent of u is c = 2 z y - 2 e_k / u_k, so that L^-1 c = 2 z L^-1 y - 2 e_k.
    """
    variables, sizes, triangle, vectors, _ = work
    targets, results, by_entries, by_diagonal, by_targets = sides
    u, a, z = vectors[: len(variables)], vectors[len(variables) :], broadcast(0.0)
    for k in range(size):
        store(u, k, broadcast(0.0))
        for lane in range(LANES):
            a[k, lane] = targets[np.uint32(variables[k, lane])]
    for lane in range(count):
        u[sizes[lane] - 1, lane] = 1.0
    _solve_forward(triangle, size, a)
    for k in range(size):
        z += load(u, k) * load(a, k)
    for lane in range(count):
        results[first + lane, 1] = a[sizes[lane] - 1, lane]
    for k in range(size):
        store(a, k, 2.0 * z * load(a, k) - (z * z + 1.0) * load(u, k))
    _solve_backward(triangle, size, u)
    _solve_backward(triangle, size, a)
    for lane in range(count):
        is_sound, by_whitened = True, 2 * results[first + lane, 1]
        for k in range(sizes[lane]):
            by_targets[np.uint32(variables[k, lane])] += by_whitened * u[k, lane]
            is_sound &= triangle[row_start(k) + k, lane] > 0
        results[first + lane, 0] = u[sizes[lane] - 1, lane] if is_sound else 0.0
    _subtract_outer(a, u, size, by_entries, True)
    _pull_back_diagonal(rows, first, count, variables, by_entries, by_diagonal)


@inlined
def _subtract_outer(a: ndarray, u: ndarray, size: int, by_entries: ndarray, is_first: bool) -> None:
    """Take (a u' + u a') / 2 off a packed triangle, whose entries below the diagonal count twice."""
    for i in range(size):
        start, a_i, u_i = row_start(i), load(a, i), load(u, i)
        for j in range(i):
            earlier = broadcast(0.0) if is_first else load(by_entries, start + j)
            store(by_entries, start + j, earlier - a_i * load(u, j) - u_i * load(a, j))
        store(
            by_entries, start + i, (broadcast(0.0) if is_first else load(by_entries, start + i)) - a_i * u_i
        )


@inlined
def _pull_back_diagonal(
    rows: Rows, first: int, count: int, variables: ndarray, by_entries: ndarray, by_diagonal: ndarray
) -> None:
    for lane in range(count):
        inflation = 1 + rows.jitter[first + lane]
        for k in range(rows.lengths[rows.blocks[first + lane, 0]]):
            by_entries[row_start(k) + k, lane] *= inflation
            place = _diagonal_place(rows, first + lane, k, variables[k, lane])
            by_diagonal[np.uint64(place)] += by_entries[row_start(k) + k, lane]


@inlined
def workspace(rows: Rows) -> Workspace:
    width = rows.indices.shape[1]
    variables, sizes = np.zeros((width, LANES), np.int32), np.zeros(LANES, np.int64)
    known = no_products(width if rows.features.shape[1] else 0)
    return variables, sizes, scratch(row_start(width)), scratch(2 * width), known
