"""Partitions of points as flat arrays, for the compiled searches: a k-d tree, large cells, and a line."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

LEAF_SIZE = 16
CELL_SIZE = 256
MAX_AXES = 8


class Tree(NamedTuple):
    """Node i has the children 2 i and 2 i + 1. Node 1 is the root, and the second half are the leaves."""

    members: np.ndarray  # (leaves, LEAF_SIZE): row numbers, padded with -1
    points: np.ndarray  # (leaves, d, LEAF_SIZE)
    boxes: np.ndarray  # (2 leaves, 2, d): lowest and highest corner

    @property
    def spatial_order(self) -> np.ndarray:
        """The rows, with near ones close together."""
        return self.members[self.members >= 0]


class Cells(NamedTuple):
    """Groups of near points. Their boxes lie along the leading principal axes."""

    members: np.ndarray  # (cells, CELL_SIZE): row numbers, padded with -1
    boxes: np.ndarray  # (cells, 2, k): lowest and highest corner
    origin: np.ndarray  # (d,)
    axes: np.ndarray  # (d, k), orthonormal

    def project(self, points: np.ndarray) -> np.ndarray:
        """The coordinates, `(n, k)`, that the boxes refer to."""
        return _product(points - self.origin, self.axes)


class Line(NamedTuple):
    """Distinct points in one dimension, in ascending order."""

    rows: np.ndarray
    values: np.ndarray


class Partitions:
    """Those of `points`, `(n, d)`, each built on first use."""

    def __init__(self, points: torch.Tensor) -> None:
        self.points = points

    @cached_property
    def tree(self) -> Tree:
        return build_tree(self.points.cpu().numpy())

    @cached_property
    def line(self) -> Line | None:
        """None for several columns, and for repeated points, whose lowest ranks only a tree finds quickly."""
        if self.points.shape[1] != 1:
            return None
        column = self.points[:, 0].cpu().numpy()
        values = column[rows := column.argsort()]
        return Line(rows, values) if np.square(np.diff(values)).all() else None

    @cached_property
    def cells(self) -> Cells:
        return build_cells(self.points.cpu().numpy())


def build_cells(points: np.ndarray) -> Cells:
    """Learned features often fill few directions, which are seldom the columns. Cost: O(n d log n)."""
    origin = points.mean(0)
    centred = points - origin
    sample = torch.from_numpy(centred[:: 1 + len(points) // 1024])
    axes = torch.linalg.svd(sample, full_matrices=False).Vh[:MAX_AXES].mT.numpy()
    tree = build_tree(_product(centred, axes), CELL_SIZE)
    # The margin covers the rounding of the projection, so no result depends on the axes.
    margin = 1e-13 * points.shape[1] * np.abs(centred).max()
    return Cells(tree.members, tree.boxes[len(tree.members) :] + [[-margin], [margin]], origin, axes)


def build_tree(points: np.ndarray, leaf_size: int = LEAF_SIZE) -> Tree:
    """Halve `points`, `(n, d)`, along the widest side until the parts fit a leaf. Cost: O(n d log n)."""
    n, d = points.shape
    depth = ((n - 1) // leaf_size).bit_length()
    total = -(-n >> depth) << depth
    # Equal halves need a few stand-ins, which are copies of points from all over.
    source = np.concatenate([np.arange(n), np.linspace(0, n - 1, total - n).astype(np.int64)])
    columns, members = np.ascontiguousarray(points[source].T), np.arange(total)
    for level in range(depth):
        nodes = columns.reshape(d, 1 << level, -1)
        size = nodes.shape[-1]
        sample = np.ascontiguousarray(nodes[..., :: max(1, size // 16)].T)
        keys = nodes[np.ptp(sample, axis=0).argmax(-1), np.arange(1 << level)]
        moves = (keys.argpartition(size // 2) + np.arange(0, total, size)[:, None]).ravel()
        columns, members = columns.take(moves, 1), members.take(moves)
    table = np.where(members < n, members, -1).reshape(1 << depth, -1)
    leaves = columns.reshape(d, 1 << depth, -1).transpose(1, 0, 2)
    padding = (0, leaf_size - table.shape[1])
    corners = _reduce_upwards(leaves.min(-1), np.minimum), _reduce_upwards(leaves.max(-1), np.maximum)
    return Tree(
        np.pad(table, ((0, 0), padding), constant_values=-1),
        np.ascontiguousarray(np.pad(leaves, ((0, 0), (0, 0), padding))),
        np.ascontiguousarray(np.stack(corners, 1)),
    )


def node_minima(values: np.ndarray) -> np.ndarray:
    """For each node of a tree that is numbered as a `Tree` is, the least of the `values` of its leaves."""
    return _reduce_upwards(values, np.minimum)


def _reduce_upwards(leaf_values: np.ndarray, combine: np.ufunc) -> np.ndarray:
    levels = [leaf_values]
    while len(levels[-1]) > 1:
        levels.append(combine(levels[-1][::2], levels[-1][1::2]))
    return np.concatenate([levels[-1], *reversed(levels)])


def _product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    # NumPy's BLAS has threads of its own, which would spin beside those of the search.
    return (torch.from_numpy(left) @ torch.from_numpy(right)).numpy()
