"""Rows that may inform a point, found at several scales and in each summand's own metric.

The nearest rows say little about what varies slowly, and in a sum of kernels each part has its own idea of
near. The first rows of a maximin order are an even sample, so the nearest among them see a coarser scale.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from gpyx.vecchia.graph.points import PointSet, inverse_permutation

THINNING = 4
"""Each scale keeps one in this many of the rows of the last."""

MIN_COARSEST_ROWS = 16

SCALE_SHARE, SUMMAND_SHARE = 1 / 3, 1 / 2
"""The rows to take from each coarser scale and from each summand's metric, over the nearest rows."""


class Found(NamedTuple):
    metric: int
    rows: Tensor  # (t, k), nearest first, padded with -1


class Neighborhoods:
    """Searches among n rows.

    Args:
        sets: The rows in the kernel's metric, and then in that of each summand, if it has several.
        order: `(n,)`: the row at each position.
    """

    def __init__(self, sets: list[PointSet], order: Tensor) -> None:
        self.sets, self.order, self.positions = sets, order, inverse_permutation(order)

    def search(self, queries: list[Tensor], limits: Tensor, count: int, room: int) -> list[Found]:
        """The `count` nearest rows before each query's limit, and at most `room` others. Lists may overlap.

        Args:
            queries: For each metric, `(t, its columns)`.
            limits: `(t,)`: positions in the order.
        """
        n = len(self.order)
        thinnings = [THINNING**k for k in range(1, n.bit_length()) if n >= MIN_COARSEST_ROWS * THINNING**k]
        others = [(0, limits // thinning, SCALE_SHARE) for thinning in thinnings]
        others += [(metric, limits, SUMMAND_SHARE) for metric in range(1, len(self.sets))]
        unit = min(count, room / max(sum(share for *_, share in others), SCALE_SHARE))
        result = []
        for metric, ends, size in [(0, limits, count), *((m, ends, int(unit * s)) for m, ends, s in others)]:
            if size:
                found = self.sets[metric].nearest_ranks(self.positions, queries[metric], ends, min(size, n))
                result.append(Found(metric, self.order[found].where(found >= 0, -1)))
        return result

    def around(self, rows: Tensor, limits: Tensor, count: int, room: int) -> Tensor:
        """`search` from some of the rows themselves, as one table of distinct other rows."""
        found = self.search([points.points[rows] for points in self.sets], limits, count, room)
        table = torch.cat([part.rows for part in found], -1)
        return union(table.where(table != rows.unsqueeze(-1), -1), self.positions)[0]


def union(table: Tensor, keys: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Each row's distinct entries, padded with -1, and the column that each entry went to.

    Args:
        keys: By which the entries are sorted, in descending order. By default they are their own keys.
    """
    descending, sources = (table if keys is None else keys[table].where(table >= 0, -1)).sort(descending=True)
    columns = (descending.diff(prepend=descending[:, :1]) != 0).cumsum(-1)
    result = torch.full_like(columns, -1).scatter_(1, columns, table.gather(1, sources).long())
    return result[:, : int(columns.max()) + 1], torch.empty_like(columns).scatter_(1, sources, columns)
