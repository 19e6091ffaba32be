"""Exact maximin ordering and nearest neighbours in many dimensions, by scanning cells of points.

Many queries visit a cell while it is in the cache, and each skips it if its box is too far away. Where
no box is, this is blocked brute force at O(n^2 d). `screen.py` does most of that work.
"""

from math import isqrt
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import types
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic
from numpy import ndarray
from torch import Tensor

from gpyx.parallel.compiler import compiled, floats, inlined
from gpyx.parallel.simd import emit_at_most
from gpyx.vecchia.backends.numba.lanes import LANES, broadcast, load, scratch, zero_unless_greater
from gpyx.vecchia.backends.numba.pieces import in_threads
from gpyx.vecchia.backends.numba.screen import (
    STRIP,
    Grid,
    as_strips,
    exact_distance,
    on_grid,
    one_bound,
    own_bounds,
    within,
)
from gpyx.vecchia.backends.numba.search import NEVER, insert, integers, precedes
from gpyx.vecchia.backends.tree import CELL_SIZE, Partitions

_QUERIES = 8 * LANES
"""Queries that visit a cell together, one for each bit of an integer."""

_SLACK = 1 + 1e-9
"""A distance may round to a tie from this far above."""


class _Rows(NamedTuple):
    """Points in both precisions."""

    exact: ndarray  # (n, d)
    snapped: ndarray  # (n, d), on a grid
    unit: float  # of that grid

    @classmethod
    def of(cls, points: Tensor, grid: Grid) -> _Rows:
        return cls(exact := floats(points), grid.snap(exact), grid.unit)


class ScanSearch:
    """A `Search` that runs on the host. It is quickest if consecutive queries are near each other.

    Args:
        budget: A query stops once it has its neighbours and has read this many rows. By default it is exact.
    """

    def __init__(self, partitions: Partitions, budget: int | None = None) -> None:
        self._budget = budget or partitions.cells.members.size
        self._cells, self._grid = partitions.cells, Grid.around(floats(partitions.points))
        self._rows = _Rows.of(partitions.points, self._grid)
        self._ranked: tuple[Any, ...] = (None,)

    def maximin(self, first: Tensor, num_exact: int | None = None) -> Tensor:
        """Each round goes on among the farthest rows alone for as long as none of the others could win,
        and then brings all distances up to date at once. Rows after about `num_exact` are sorted by those.
        """
        cells, rows, (n, d) = self._cells, self._rows, self._rows.exact.shape
        projected, members = cells.project(rows.exact), -np.sort(-cells.members)
        strips, distances = as_strips(rows.snapped, members), np.full(n, np.inf)
        order, num_taken, taken = np.empty(n, np.int64), 0, np.array([int(first)])
        while True:
            order[num_taken : num_taken + len(taken)], distances[taken] = taken, -1.0
            num_taken += len(taken)
            latest = _Rows(rows.exact[taken], rows.snapped[taken], rows.unit)
            arguments = (cells.boxes, members, strips, rows.exact, latest, projected[taken], distances)
            in_threads(_bring_closer, len(members), len(taken) * d * 2, *arguments)
            if num_taken >= (num_exact or n) or not distances.max() > 0:
                break
            candidates = _farthest(distances, min(4 * isqrt(n), 4 * num_taken + STRIP, n - num_taken))
            own = as_strips(rows.snapped, np.pad(candidates, (0, -len(candidates) % STRIP)))
            taken = _take(rows, candidates, own, distances[candidates])
        order[num_taken:] = np.argsort(-distances, stable=True)[: n - num_taken]
        return torch.from_numpy(order).to(first.device)

    def nearest(self, ranks: Tensor, queries: Tensor, limits: Tensor, count: int) -> Tensor:
        cells, rows, asked = self._cells, self._rows, _Rows.of(queries, self._grid)
        if (ranked := self._ranked)[0] is not ranks:
            cell_ranks = np.where(cells.members >= 0, integers(ranks)[cells.members], NEVER)
            members = np.take_along_axis(cells.members, cell_ranks.argsort(), 1)
            points = as_strips(rows.snapped, members), rows.exact[members.ravel()]
            ranked = self._ranked = ranks, np.sort(cell_ranks), *points
        result = np.full((len(queries), count), -1, np.int32)
        arguments = cells.boxes, *ranked[1:], asked, cells.project(asked.exact), integers(limits), result
        cost = self._budget * queries.shape[1]
        in_threads(_nearest, -(-len(queries) // _QUERIES), cost, *arguments, self._budget)
        return torch.from_numpy(result).to(queries.device)


def _farthest(distances: ndarray, count: int) -> ndarray:
    """The rows with the `count` largest distances, ascending. Lower rows win ties."""
    threshold = np.partition(distances, -count)[-count]
    above = np.flatnonzero(distances > threshold)
    return np.sort(np.concatenate([above, np.flatnonzero(distances == threshold)[: count - len(above)]]))


@intrinsic
def _at_most(typing_context: Any, left: Any, right: Any) -> Any:
    """One bit for each lane, set where `left <= right`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit_at_most(builder, *arguments)

    return types.int64(left, right), generate


@inlined
def _to_lanes(projected: ndarray, first: int, size: int, lanes: ndarray) -> None:
    """Lay out `size` rows from `first` on as `(vectors * k, LANES)`."""
    for query in range(size):
        for axis in range(projected.shape[1]):
            lanes[query // LANES * projected.shape[1] + axis, query % LANES] = projected[first + query, axis]


@inlined
def _box_distances(boxes: ndarray, cell: int, lanes: ndarray, vector: int) -> Any:
    total = broadcast(0.0)
    for axis in range(boxes.shape[2]):
        value = load(lanes, vector * boxes.shape[2] + axis)
        below, above = boxes[np.uint64(cell), 0, axis] - value, value - boxes[np.uint64(cell), 1, axis]
        gap = zero_unless_greater(below, 0.0, below) + zero_unless_greater(above, 0.0, above)
        total += gap * gap
    return total


@inlined
def _lower(
    bits: int,
    first: int,
    members: ndarray,
    points: ndarray,
    rows: _Rows,
    row: int,
    gaps: ndarray,
    bounds: ndarray,
) -> None:
    """Lower `gaps` and `bounds` to the distances from a row, where `bits` marks a slot from `first` on."""
    while bits:
        slot = first + trailing_zeros(bits)
        bits &= bits - 1
        gaps[slot] = min(gaps[slot], exact_distance(points, members[slot], rows.exact, row))
        bounds[slot] = on_grid(gaps[slot], rows.unit, points.shape[1])


@compiled
def _take(rows: _Rows, candidates: ndarray, strips: ndarray, gaps: ndarray) -> ndarray:
    """Continue the order among `candidates`, while the farthest is ahead of where the last of them began."""
    size, threshold = len(candidates), gaps.min()
    last = size - 1
    while gaps[last] > threshold:
        last -= 1
    bounds, taken = np.empty(STRIP * len(strips), np.float32), np.empty(size, np.int64)
    for k in range(len(bounds)):
        bounds[k] = on_grid(gaps[k], rows.unit, strips.shape[1]) if k < size else -1.0
    for count in range(size):
        largest, choice = 0.0, 0
        for k in range(size):
            if gaps[k] > largest:
                largest, choice = gaps[k], k
        if largest == 0 or precedes(largest, last, threshold, choice):
            return taken[:count]
        taken[count] = row = candidates[choice]
        for strip in range(len(strips)):
            bits = within(strips, strip, rows.snapped, row, own_bounds(bounds, strip))
            _lower(bits, strip * STRIP, candidates, rows.exact, rows, row, gaps, bounds)
    return taken


@compiled
def _bring_closer(
    start: int,
    stop: int,
    boxes: ndarray,
    members: ndarray,
    strips: ndarray,
    points: ndarray,
    taken: _Rows,
    projected: ndarray,
    distances: ndarray,
) -> None:
    """Lower the `distances` of some cells' members to those from the rows `taken`, and drop those rows."""
    vectors, d = -(-len(projected) // LANES), strips.shape[1]
    lanes, gaps, bounds = (
        scratch(vectors * projected.shape[1]),
        np.empty(CELL_SIZE),
        np.empty(CELL_SIZE, np.float32),
    )
    _to_lanes(projected, 0, len(projected), lanes)
    for cell in range(start, stop):
        first, size, largest, own = cell * (CELL_SIZE // STRIP), 0, -1.0, members[cell]
        while size < CELL_SIZE and own[size] >= 0:
            size += 1
        for slot in range(size - 1, -1, -1):
            gaps[slot] = distances[own[slot]]
            largest = max(largest, gaps[slot])
            if gaps[slot] <= 0:
                size -= 1
                own[slot], gaps[slot] = own[size], gaps[size]
                own[size] = -1
                for column in range(d):
                    value = strips[first + size // STRIP, column, size % STRIP]
                    strips[first + slot // STRIP, column, slot % STRIP] = value
        for slot in range(CELL_SIZE):
            bounds[slot] = on_grid(gaps[slot], taken.unit, d) if slot < size else -1.0
        for vector in range(vectors):
            visitors = _at_most(_box_distances(boxes, cell, lanes, vector), broadcast(largest * _SLACK))
            while visitors:
                row = vector * LANES + trailing_zeros(visitors)
                visitors &= visitors - 1
                for strip in range(-(-size // STRIP) if row < len(projected) else 0):
                    bits = within(strips, first + strip, taken.snapped, row, own_bounds(bounds, strip))
                    _lower(bits, strip * STRIP, own, points, taken, row, gaps, bounds)
        for slot in range(size):
            distances[own[slot]] = gaps[slot]


@compiled
def _nearest(
    start: int,
    stop: int,
    boxes: ndarray,
    cell_ranks: ndarray,
    strips: ndarray,
    points: ndarray,
    queries: _Rows,
    projected: ndarray,
    limits: ndarray,
    result: ndarray,
    budget: int,
) -> None:
    """The members of a cell are sorted by rank, so a query reads only those below its limit."""
    last, num_cells = result.shape[1] - 1, len(boxes)
    lanes, grid_bounds = scratch(_QUERIES // LANES * projected.shape[1]), np.empty(_QUERIES, np.float32)
    bounds, distances = scratch(_QUERIES // LANES).reshape(-1), np.empty((_QUERIES, last + 1))
    found, read, to_centres = np.empty(_QUERIES, np.int64), np.empty(_QUERIES, np.int64), np.empty(num_cells)
    for first in range(start * _QUERIES, stop * _QUERIES, _QUERIES):
        size = min(_QUERIES, len(result) - first)
        _to_lanes(projected, first, size, lanes)
        read[:], num_open = 0, size
        for query in range(_QUERIES):
            bounds[query], grid_bounds[query], found[query] = np.inf if query < size else -1.0, np.inf, 0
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
        for cell in np.argsort(to_centres):  # type: ignore[assignment]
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
                for offset in range(0, CELL_SIZE, STRIP):
                    if cell_ranks[cell, offset] >= limit:
                        break
                    read[query] += STRIP
                    strip, bound = (cell * CELL_SIZE + offset) // STRIP, one_bound(grid_bounds[query])
                    bits = within(strips, strip, queries.snapped, first + query, bound)
                    while bits:
                        slot = offset + trailing_zeros(bits)
                        bits &= bits - 1
                        rank = cell_ranks[cell, slot]
                        if rank >= limit:
                            break
                        distance = exact_distance(
                            points, cell * CELL_SIZE + slot, queries.exact, first + query
                        )
                        if precedes(distance, rank, own[last], ranks[last]):
                            insert(own, ranks, min(found[query], last), distance, rank)
                            found[query] += 1
                    if bounds[query] > own[last] * _SLACK:
                        bounds[query] = own[last] * _SLACK
                        grid_bounds[query] = on_grid(own[last], queries.unit, points.shape[1])
                if read[query] >= budget and found[query] > last:
                    bounds[query], num_open = -1.0, num_open - 1
            if not num_open:
                break
