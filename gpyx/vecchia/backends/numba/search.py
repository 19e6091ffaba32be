"""Exact maximin ordering and nearest neighbours on a k-d tree: near-linear in n at low dimension."""

from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from gpyx.parallel.compiler import compiled, floats, inlined
from gpyx.vecchia.backends.numba.lanes import LANES, broadcast, load, scratch, store
from gpyx.vecchia.backends.numba.pieces import in_threads, in_turn
from gpyx.vecchia.backends.pattern import round_distance
from gpyx.vecchia.backends.tree import LEAF_SIZE, Partitions, Tree, node_minima

rounded = inlined(round_distance)
NEVER = np.iinfo(np.int32).max


_COST_OF_A_STEP, _COST_OF_A_NEIGHBOR = 2000, 100
"""In operations, as measured in two dimensions."""


class TreeSearch:
    """A `Search` that runs on the host."""

    def __init__(self, partitions: Partitions) -> None:
        self._points, self._tree = partitions.points, partitions.tree
        self._ranked: tuple[Any, ...] = (None,)

    def maximin(self, first: Tensor) -> Tensor:
        tree, points = self._tree, floats(self._points)
        distances, order = np.where(tree.members >= 0, np.inf, -1.0), np.full(len(points), -1)
        farthest, choices = np.full(len(tree.boxes), np.inf), np.full(len(tree.boxes), int(first))
        in_turn(_maximin, len(order), _COST_OF_A_STEP, tree, points, distances, farthest, choices, order)
        # What is left coincides with points already taken.
        order[order < 0] = np.sort(tree.members[distances >= 0])
        return torch.from_numpy(order).to(first.device)

    def nearest(self, ranks: Tensor, queries: Tensor, limits: Tensor, count: int) -> Tensor:
        tree, result = self._tree, np.empty((len(queries), count), np.int32)
        if (ranked := self._ranked)[0] is not ranks:
            leaf_ranks = np.where(tree.members >= 0, integers(ranks)[tree.members], NEVER)
            ranked = self._ranked = ranks, leaf_ranks, node_minima(leaf_ranks.min(-1))
        arguments = *ranked[1:], floats(queries), integers(limits)
        in_threads(_nearest, len(result), _COST_OF_A_NEIGHBOR * count, tree, *arguments, result)
        return torch.from_numpy(result).to(queries.device)


def integers(tensor: Tensor) -> ndarray:
    return tensor.to("cpu", torch.int64).contiguous().numpy()


@inlined
def _box_distance(boxes: ndarray, node: int, points: ndarray, row: int) -> float:
    total = 0.0
    for column in range(points.shape[1]):
        value = points[np.uint64(row), column]
        gap = value - min(max(value, boxes[np.uint64(node), 0, column]), boxes[np.uint64(node), 1, column])
        total += gap * gap
    return rounded(total)


@inlined
def _leaf_distances(leaves: ndarray, leaf: int, points: ndarray, row: int, result: ndarray) -> None:
    vectors, d = LEAF_SIZE // LANES, points.shape[1]
    for vector in range(vectors):
        total = broadcast(0.0)
        for column in range(d):
            difference = load(leaves, (leaf * d + column) * vectors + vector) - points[np.uint64(row), column]
            total += difference * difference
        store(result, vector, total)


@compiled
def _maximin(
    start: int,
    stop: int,
    tree: Tree,
    points: ndarray,
    distances: ndarray,
    farthest: ndarray,
    choices: ndarray,
    order: ndarray,
) -> None:
    """Each node tracks its farthest point. A new point visits only the nodes that it can bring closer."""
    num_leaves, queue = len(tree.members), np.empty(len(choices), np.int64)
    to_leaf = scratch(LEAF_SIZE // LANES).reshape(LEAF_SIZE)
    for taken in range(start, stop):
        if farthest[1] <= 0:
            return
        row = order[taken] = choices[1]
        queue[0] = 1
        visited, queued = 0, 1
        while visited < queued:
            node = queue[visited]
            visited += 1
            if node < num_leaves:
                for child in range(2 * node, 2 * node + 2):
                    queue[queued] = child
                    queued += _box_distance(tree.boxes, child, points, row) < farthest[child]
                continue
            leaf = node - num_leaves
            _leaf_distances(tree.points, leaf, points, row, to_leaf)
            largest, choice = -1.0, -1
            for slot in range(LEAF_SIZE):
                member = tree.members[leaf, slot]
                distance = -1.0 if member == row else min(distances[leaf, slot], rounded(to_leaf[slot]))
                distances[leaf, slot] = distance
                if (distance > largest) | ((distance == largest) & (member < choice)):
                    largest, choice = distance, member
            farthest[node], choices[node] = largest, choice
        for step in range(queued - 1, -1, -1):
            node = queue[step]
            if node < num_leaves:
                left, right = 2 * node, 2 * node + 1
                is_tie = farthest[right] == farthest[left]
                winner = left + (
                    (farthest[right] > farthest[left]) | (is_tie & (choices[right] < choices[left]))
                )
                farthest[node], choices[node] = farthest[winner], choices[winner]


@inlined
def precedes(distance: float, rank: int, other_distance: float, other_rank: int) -> bool:
    return (distance < other_distance) | ((distance == other_distance) & (rank < other_rank))


@inlined
def insert(distances: ndarray, ranks: ndarray, free: int, distance: float, rank: int) -> None:
    """Put a point into the sorted lists, overwriting their entry `free`."""
    k, one = np.uint64(free), np.uint64(1)
    while k and precedes(distance, rank, distances[k - one], ranks[k - one]):
        distances[k], ranks[k] = distances[k - one], ranks[k - one]
        k -= one
    distances[k], ranks[k] = distance, rank


@compiled
def _nearest(
    start: int,
    stop: int,
    tree: Tree,
    leaf_ranks: ndarray,
    node_ranks: ndarray,
    queries: ndarray,
    limits: ndarray,
    result: ndarray,
) -> None:
    num_leaves, last = len(tree.members), result.shape[1] - 1
    distances, ranks = np.empty(last + 1), np.empty(last + 1, np.int64)
    stack, stack_distances = np.empty(64, np.int64), np.empty(64)
    to_leaf = scratch(LEAF_SIZE // LANES).reshape(LEAF_SIZE)
    for query in range(start, stop):
        for k in range(last + 1):
            distances[k], ranks[k] = np.inf, -1
        limit, found, depth = limits[query], 0, 1
        stack[0], stack_distances[0] = 1, 0.0
        while depth:
            depth -= 1
            node = stack[depth]
            if node_ranks[node] >= limit:
                continue
            if not precedes(stack_distances[depth], node_ranks[node], distances[last], ranks[last]):
                continue
            if node < num_leaves:
                left = _box_distance(tree.boxes, 2 * node, queries, query)
                right = _box_distance(tree.boxes, 2 * node + 1, queries, query)
                is_left_first = precedes(left, node_ranks[2 * node], right, node_ranks[2 * node + 1])
                stack[depth], stack_distances[depth] = 2 * node + is_left_first, max(left, right)
                stack[depth + 1], stack_distances[depth + 1] = 2 * node + 1 - is_left_first, min(left, right)
                depth += 2
                continue
            leaf = node - num_leaves
            _leaf_distances(tree.points, leaf, queries, query, to_leaf)
            for slot in range(LEAF_SIZE):
                distance, rank = rounded(to_leaf[slot]), leaf_ranks[leaf, slot]
                if (rank < limit) & precedes(distance, rank, distances[last], ranks[last]):
                    insert(distances, ranks, min(found, last), distance, rank)
                    found += 1
        for k in range(last + 1):
            result[query, k] = ranks[k]
