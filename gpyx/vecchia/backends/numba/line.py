"""Exact searches among distinct points on a line, where sorting takes the place of a tree."""

from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from gpyx.parallel.compiler import compiled, floats, inlined
from gpyx.vecchia.backends.numba.pieces import in_threads
from gpyx.vecchia.backends.numba.search import NEVER, insert, integers, precedes, rounded
from gpyx.vecchia.backends.tree import Line, node_minima

_COST_OF_A_NEIGHBOR = 25


class LineSearch:
    """A `Search` that runs on the host. A place is an index into the sorted points."""

    def __init__(self, line: Line) -> None:
        self._line = line
        self._ranked: tuple[Any, ...] = (None,)

    def maximin(self, first: Tensor) -> Tensor:
        rows, distances = self._line.rows, np.empty(len(self._line.rows))
        _split_gaps(self._line, int((rows == int(first)).argmax()), distances)
        # A point is never further from the others than the one that split its gap, nor wins a tie with it.
        return torch.from_numpy(distances).argsort(descending=True, stable=True).to(first.device)

    def nearest(self, ranks: Tensor, queries: Tensor, limits: Tensor, count: int) -> Tensor:
        line, result = self._line, np.empty((len(queries), count), np.int32)
        if (ranked := self._ranked)[0] is not ranks:
            # A never-ranked place at each end, and as many more as make a power of two.
            padding = (1, (1 << (len(ranks) + 1).bit_length()) - len(ranks) - 1)
            by_place = np.pad(integers(ranks)[line.rows], padding, constant_values=NEVER)
            ranked = self._ranked = ranks, node_minima(by_place)
        arguments = ranked[1], floats(queries)[:, 0].copy(), integers(limits)
        in_threads(_nearest, len(result), _COST_OF_A_NEIGHBOR * count, line.values, *arguments, result)
        return torch.from_numpy(result).to(queries.device)


@compiled
def _split_gaps(line: Line, first: int, distances: ndarray) -> None:
    """Each row's squared distance from those before it in the order. Gaps do not affect each other."""
    (rows, values), n = line, len(distances)
    distances[rows[first]] = np.inf
    gaps, depth = np.empty((n + 1, 2), np.int64), 2
    gaps[0, 0], gaps[0, 1], gaps[1, 0], gaps[1, 1] = -1, first, first, n
    while depth:
        depth -= 1
        low, high = gaps[depth, 0], gaps[depth, 1]
        left, right = values[low] if low >= 0 else -np.inf, values[high] if high < n else np.inf
        largest, choice = -1.0, -1
        for place in range(low + 1, high):
            distance = rounded(min(values[place] - left, right - values[place]) ** 2)
            if distance > largest or (distance == largest and rows[place] < rows[choice]):
                largest, choice = distance, place
        if choice >= 0:
            distances[rows[choice]] = largest
            gaps[depth, 1], gaps[depth + 1, 0], gaps[depth + 1, 1] = choice, choice, high
            depth += 2


@inlined
def _next_below(minima: ndarray, leaf: int, step: int, limit: int) -> int:
    """The nearest leaf in the direction `step` whose rank is below `limit`, or 0. O(log(its distance))."""
    node, is_forward = leaf + step, step > 0
    while minima[np.uint64(node)] >= limit:
        # The last node of a level has no bit clear, and the first has one bit set.
        edge = node + is_forward
        if not edge & (edge - 1):
            return 0
        node += step
        node >>= (node & 1) != is_forward
    while 2 * node < len(minima):
        node = 2 * node + (not is_forward)
        node += step * (minima[np.uint64(node)] >= limit)
    return node


@compiled
def _nearest(
    start: int,
    stop: int,
    values: ndarray,
    minima: ndarray,
    queries: ndarray,
    limits: ndarray,
    result: ndarray,
) -> None:
    """Merge the two sides. Distances that tie after rounding still have to be sorted by rank."""
    last, origin = result.shape[1] - 1, len(minima) // 2 + 1
    distances, ranks, place = np.empty(last + 1), np.empty(last + 1, np.int64), 0
    for query in range(start, stop):
        for k in range(last + 1):
            distances[k], ranks[k] = np.inf, -1
        point, limit, found = queries[query], limits[query], 0
        # Queries often come in sorted order.
        is_next = place + 1 < len(values) and values[place + 1] == point
        place = place + 1 if is_next else np.searchsorted(values, point)
        left, right = (
            _next_below(minima, origin + place, -1, limit),
            _next_below(minima, origin + place - 1, 1, limit),
        )
        while left or right:
            to_left = point - values[np.uint64(left - origin)] if left else np.inf
            to_right = values[np.uint64(right - origin)] - point if right else np.inf
            is_right = not left or to_right < to_left
            leaf, distance = right if is_right else left, rounded(min(to_left, to_right) ** 2)
            if distance > distances[last]:
                break
            if precedes(distance, minima[np.uint64(leaf)], distances[last], ranks[last]):
                insert(distances, ranks, min(found, last), distance, minima[np.uint64(leaf)])
                found += 1
            leaf = _next_below(minima, leaf, 2 * is_right - 1, limit)
            left, right = left if is_right else leaf, leaf if is_right else right
        for k in range(last + 1):
            result[query, k] = ranks[k]
