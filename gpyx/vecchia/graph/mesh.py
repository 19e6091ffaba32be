"""The cubic meshed GP (Peruzzi, Banerjee and Finley 2022), on cells of equal counts."""

from math import ceil

import numpy as np

from gpyx.guards.checks import require_small
from gpyx.vecchia.backends.pattern import round_distance
from gpyx.vecchia.graph.grouping import as_table
from gpyx.vecchia.graph.partition import Regions, column_ranks

MAX_AXES = 3
"""The most columns that are cut by default. Each adds a parent, which leaves fewer rows for a cell."""


def mesh_blocks(
    points: np.ndarray, m: int, num_cells: int | tuple[int, ...] | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Cut `points`, `(n, d)`, into slabs along one axis, each slab along the next axis, and so on.

    A row is conditioned on the earlier rows of its cell and on one parent cell for each axis: the cell of the
    preceding slab that faces its cell's upper quartiles. Cost: O(n log n + n d).

    Returns:
        The row at each position, and the arguments of `rows_of_blocks`.
    """
    n = len(points)
    cuts = _cuts(points, m, num_cells)
    ranks = column_ranks(points[:, list(cuts)])
    stages = [Regions.whole(n)]
    for axis, parts in enumerate(cuts.values()):
        stages.append(stages[-1].sorted_by(ranks[stages[-1].rows, axis]).cut(parts))
    cells = stages[-1].sorted_by(stages[-1].rows)
    own, starts = as_table(cells.labels, np.arange(n)), cells.starts
    require_small((n, min(n, (len(cuts) + 1) * own.shape[1])), "The factor", "Use more cells.")

    # The lower side of a cell is covered by its other parents, so this measures better than the median.
    quartile_places = starts + np.bincount(cells.labels) * 3 // 4
    # For each axis so far, the slab that holds each cell's parent, or -1.
    parents: list[np.ndarray] = []
    for axis, (coarse, fine) in enumerate(zip(stages, stages[1:], strict=False)):
        quartiles = ranks[cells.sorted_by(ranks[cells.rows, axis]).rows[quartile_places], axis]
        keys = coarse.labels << 32 | ranks[fine.rows, axis]
        for slabs in parents:
            # Among ties, the preceding slab's rows rank lower, so take the last row below the quartile.
            facing = np.maximum(keys.searchsorted(slabs << 32 | quartiles) - 1, coarse.starts[slabs])
            slabs[:] = np.where(slabs >= 0, fine.labels[facing], -1)
        is_first = fine.labels[starts] == fine.labels[coarse.starts[coarse.labels[starts]]]
        parents.append(np.where(is_first, -1, fine.labels[starts] - 1))
    blocks = [own, *(np.where(parent[:, None] >= 0, own[parent], -1) for parent in parents)]
    return cells.rows, cells.labels, np.concatenate(blocks, -1)


def _cuts(points: np.ndarray, m: int, num_cells: int | tuple[int, ...] | None) -> dict[int, int]:
    """The parts of each column that is cut. By default cells are near cubes, and blocks hold m + 1 rows."""
    n, d = points.shape
    if isinstance(num_cells, tuple):
        if len(num_cells) != d:
            raise ValueError(f"num_cells has {len(num_cells)} entries, but the kernel reads {d} columns.")
        return {column: parts for column, parts in enumerate(num_cells) if parts > 1} or {0: 1}
    spreads = round_distance((points - points[0]).std(0))
    columns = [
        int(column) for column in (-spreads).argsort(kind="stable")[:MAX_AXES] if spreads[column] > 0
    ] or [0]
    if num_cells is not None:
        return dict.fromkeys(columns, num_cells)

    for count in range(min(len(columns), m), 1, -1):
        size, cuts = (m + 1) // (count + 1), {}
        # From the narrowest column on, each takes its share of the cells, but no more than it has values.
        largest = n
        for axis in range(count - 1, 0, -1):
            relative = spreads[columns[: axis + 1]] / spreads[columns[axis]]
            share = round((largest / size / relative.prod()) ** (1 / (axis + 1)))
            cuts[columns[axis]] = max(1, min(share, len(np.unique(points[:, columns[axis]]))))
            largest = ceil(largest / cuts[columns[axis]])
        if min(cuts.values()) > 1:
            return cuts | {columns[0]: ceil(largest / size)}
    return {columns[0]: ceil(n / ((m + 1) // 2))}
