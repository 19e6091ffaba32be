"""Exact maximin ordering and nearest neighbours in many dimensions, by scanning cells of points.

Many queries visit a cell while it is in the cache, and each skips it if its box is too far away. Where
no box is, this is blocked brute force at O(n^2 d). The distances are those of the tree search, bit for bit.
"""

from functools import partial
from math import isqrt
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic
from torch import Tensor

from gpyx.vecchia.compiled.lanes import LANES, broadcast, load, scratch, store, zero_unless_greater
from gpyx.vecchia.compiled.search import NEVER, insert, precedes, rounded
from gpyx.vecchia.compiled.threads import floats, in_threads, inner, kernel
from gpyx.vecchia.tree import CELL_SIZE, Cells

_STRIP = 4 * LANES
"""Points whose distances from one query are summed side by side."""

_QUERIES = 8 * LANES
"""Queries that visit a cell together, one for each bit of an integer."""

_SLACK = 1 + 1e-9
"""A distance may round to a tie from this far above."""


def maximin(cells: Cells, points: Tensor, first: int) -> Tensor:
    """Start from row `first`, and always take the row farthest from those taken.

    Each round goes on among the farthest rows alone for as long as none of the others could win, and then
    brings all distances up to date at once.
    """
    rows, (n, d) = floats(points), points.shape
    projected, members = cells.project(rows), -np.sort(-cells.members)
    strips, distances = _strips(rows, members), np.full(n, np.inf)
    order, num_taken, taken = np.empty(n, np.int64), 0, np.array([first])
    while True:
        order[num_taken : num_taken + len(taken)], distances[taken] = taken, -1.0
        num_taken += len(taken)
        arguments = (cells.boxes, members, strips, rows[taken], projected[taken], distances)
        in_threads(partial(_bring_closer, *arguments), len(members), len(taken) * d * 2)
        if not distances.max() > 0:
            break
        candidates = _farthest(distances, min(4 * isqrt(n), 4 * num_taken + _STRIP, n - num_taken))
        own = _strips(rows, np.pad(candidates, (0, -len(candidates) % _STRIP)))
        taken = _take(rows, candidates, own, distances[candidates])
    # What is left coincides with points already taken.
    order[num_taken:] = np.flatnonzero(distances == 0)
    return torch.from_numpy(order)


def nearest(
    cells: Cells, points: Tensor, ranks: Tensor, queries: Tensor, limits: Tensor, count: int
) -> Tensor:
    """As the tree search's `nearest`. It is quickest if consecutive queries are near each other."""
    cell_ranks = np.where(cells.members >= 0, ranks.numpy()[cells.members], NEVER)
    moves = cell_ranks.argsort()
    strips = _strips(floats(points), np.take_along_axis(cells.members, moves, 1))
    rows, result = floats(queries), np.full((len(queries), count), -1, np.int32)
    projected = cells.project(rows)
    arguments = (cells.boxes, np.take_along_axis(cell_ranks, moves, 1), strips, rows, projected)
    work = partial(_nearest, *arguments, limits.long().contiguous().numpy(), result)
    if count:
        in_threads(work, len(rows), len(points))
    return torch.from_numpy(result)


def _strips(rows: np.ndarray, members: np.ndarray) -> np.ndarray:
    """The coordinates of `members` as `(strips, d, _STRIP)`, aligned with the cache lines."""
    coordinates = rows[members.reshape(-1, _STRIP)].transpose(0, 2, 1)
    strips = scratch(coordinates.size // LANES).reshape(coordinates.shape)
    strips[:] = coordinates
    return strips


def _farthest(distances: np.ndarray, count: int) -> np.ndarray:
    """The rows with the `count` largest distances, ascending. Lower rows win ties."""
    threshold = np.partition(distances, -count)[-count]
    above = np.flatnonzero(distances > threshold)
    return np.sort(np.concatenate([above, np.flatnonzero(distances == threshold)[: count - len(above)]]))


@intrinsic
def _at_most(typing_context: Any, left: Any, right: Any) -> Any:
    """One bit for each lane, set where `left <= right`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_ordered("<=", *arguments), ir.IntType(LANES))
        return builder.zext(bits, ir.IntType(64))

    return types.int64(left, right), generate


@inner
def _strip_distances(strips: np.ndarray, strip: int, rows: np.ndarray, row: int) -> Any:
    """Four independent sums keep the processor's pipelines full."""
    a = b = c = e = broadcast(0.0)
    for column in range(rows.shape[1]):
        start, value = 4 * (strip * rows.shape[1] + column), rows[np.uint64(row), column]
        to_a, to_b = load(strips, start) - value, load(strips, start + 1) - value
        to_c, to_e = load(strips, start + 2) - value, load(strips, start + 3) - value
        a, b, c, e = a + to_a * to_a, b + to_b * to_b, c + to_c * to_c, e + to_e * to_e
    return a, b, c, e


@inner
def _to_lanes(projected: np.ndarray, first: int, size: int, lanes: np.ndarray) -> None:
    """Lay out `size` rows from `first` on as `(vectors * k, LANES)`."""
    for query in range(size):
        for axis in range(projected.shape[1]):
            lanes[query // LANES * projected.shape[1] + axis, query % LANES] = projected[first + query, axis]


@inner
def _box_distances(boxes: np.ndarray, cell: int, lanes: np.ndarray, vector: int) -> Any:
    total = broadcast(0.0)
    for axis in range(boxes.shape[2]):
        value = load(lanes, vector * boxes.shape[2] + axis)
        below, above = boxes[np.uint64(cell), 0, axis] - value, value - boxes[np.uint64(cell), 1, axis]
        gap = zero_unless_greater(below, 0.0, below) + zero_unless_greater(above, 0.0, above)
        total += gap * gap
    return total


@inner
def _lower(strips: np.ndarray, strip: int, rows: np.ndarray, row: int, gaps: np.ndarray, at: int) -> None:
    """Lower strip number `at` of `gaps` to the distances from a row, where those are smaller."""
    for vector, distances in enumerate(_strip_distances(strips, strip, rows, row)):
        store(gaps, 4 * at + vector, _minimum(load(gaps, 4 * at + vector), distances))


@intrinsic
def _minimum(typing_context: Any, left: Any, right: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", *arguments), *arguments)

    return left(left, right), generate


@kernel
def _take(rows: np.ndarray, candidates: np.ndarray, strips: np.ndarray, distances: np.ndarray) -> np.ndarray:
    """Continue the order among `candidates`, while the farthest is ahead of where the last of them began."""
    size, threshold = len(candidates), distances.min()
    last = size - 1
    while distances[last] > threshold:
        last -= 1
    gaps, taken = scratch(4 * len(strips)).reshape(-1), np.empty(size, np.int64)
    for k in range(size):
        gaps[k] = distances[k]
    for count in range(size):
        largest = 0.0
        for k in range(size):
            largest = max(largest, gaps[k])
        largest, choice = rounded(largest), 0
        while largest > 0 and rounded(gaps[choice]) != largest:
            choice += 1
        if largest == 0 or precedes(largest, last, threshold, choice):
            return taken[:count]
        taken[count] = candidates[choice]
        for strip in range(len(strips)):
            _lower(strips, strip, rows, candidates[choice], gaps, strip)
    return taken


@kernel
def _bring_closer(
    boxes: np.ndarray,
    members: np.ndarray,
    strips: np.ndarray,
    taken: np.ndarray,
    projected: np.ndarray,
    distances: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Lower the `distances` of some cells' members to those from the rows `taken`, and drop those rows."""
    vectors = -(-len(taken) // LANES)
    lanes, gaps = scratch(vectors * projected.shape[1]), scratch(CELL_SIZE // LANES).reshape(-1)
    _to_lanes(projected, 0, len(taken), lanes)
    for cell in range(start, stop):
        first, size, largest = cell * (CELL_SIZE // _STRIP), 0, -1.0
        while size < CELL_SIZE and members[cell, size] >= 0:
            size += 1
        for slot in range(size - 1, -1, -1):
            gaps[slot] = distances[members[cell, slot]]
            largest = max(largest, gaps[slot])
            if gaps[slot] <= 0:
                size -= 1
                members[cell, slot], gaps[slot] = members[cell, size], gaps[size]
                members[cell, size] = -1
                for column in range(strips.shape[1]):
                    value = strips[first + size // _STRIP, column, size % _STRIP]
                    strips[first + slot // _STRIP, column, slot % _STRIP] = value
        for vector in range(vectors):
            bits = _at_most(_box_distances(boxes, cell, lanes, vector), broadcast(largest * _SLACK))
            while bits:
                row = vector * LANES + trailing_zeros(bits)
                bits &= bits - 1
                for strip in range(-(-size // _STRIP) if row < len(taken) else 0):
                    _lower(strips, first + strip, taken, row, gaps, strip)
        for slot in range(size):
            distances[members[cell, slot]] = rounded(gaps[slot])


@kernel
def _nearest(
    boxes: np.ndarray,
    cell_ranks: np.ndarray,
    strips: np.ndarray,
    queries: np.ndarray,
    projected: np.ndarray,
    limits: np.ndarray,
    result: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """The members of a cell are sorted by rank, so a query reads only those below its limit."""
    last, num_cells = result.shape[1] - 1, len(boxes)
    lanes, to_strip = scratch(_QUERIES // LANES * projected.shape[1]), scratch(4).reshape(-1)
    bounds, distances = scratch(_QUERIES // LANES).reshape(-1), np.empty((_QUERIES, last + 1))
    found, to_centres = np.empty(_QUERIES, np.int64), np.empty(num_cells)
    for first in range(start, stop, _QUERIES):
        size = min(_QUERIES, stop - first)
        _to_lanes(projected, first, size, lanes)
        for query in range(_QUERIES):
            bounds[query], found[query] = np.inf if query < size else -1.0, 0
            for k in range(last + 1):
                distances[query, k] = np.inf
        # The nearest cells come first, and make the bounds tight for the others.
        for cell in range(num_cells):
            to_centres[cell] = 0.0
        for axis in range(projected.shape[1]):
            total = 0.0
            for query in range(first, first + size):
                total += projected[query, axis]
            for cell in range(num_cells):
                to_centres[cell] += (boxes[cell, 0, axis] + boxes[cell, 1, axis] - 2 * total / size) ** 2
        for cell in np.argsort(to_centres):
            visitors = 0
            for vector in range(-(-size // LANES)):
                to_box = _box_distances(boxes, cell, lanes, vector)
                visitors |= _at_most(to_box, load(bounds, vector)) << LANES * vector
            while visitors:
                query = trailing_zeros(visitors)
                visitors &= visitors - 1
                own, ranks, limit = distances[query], result[first + query], limits[first + query]
                if own[last] == 0:
                    limit = ranks[last]
                for offset in range(0, CELL_SIZE, _STRIP):
                    if cell_ranks[cell, offset] >= limit:
                        break
                    strip = (cell * CELL_SIZE + offset) // _STRIP
                    bound, bits = broadcast(bounds[query]), 0
                    for vector, part in enumerate(_strip_distances(strips, strip, queries, first + query)):
                        store(to_strip, vector, part)
                        bits |= _at_most(part, bound) << LANES * vector
                    while bits:
                        slot = trailing_zeros(bits)
                        bits &= bits - 1
                        distance, rank = rounded(to_strip[slot]), cell_ranks[cell, offset + slot]
                        if (rank < limit) & precedes(distance, rank, own[last], ranks[last]):
                            insert(own, ranks, min(found[query], last), distance, rank)
                            found[query] += 1
                            bounds[query] = own[last] * _SLACK
