"""Searches in linear time, for many rows that fill many dimensions. Exact ones take quadratic time there.

All distances are then much alike, so a nearly nearest row tells about as much as the nearest.
"""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from gpyx.vecchia.backends import choice
from gpyx.vecchia.backends.interface import Search
from gpyx.vecchia.backends.tree import Cells, Partitions, build_cells
from gpyx.vecchia.graph.points import PointSet, central_rows

EXACTLY_ORDERED, ROWS_PER_QUERY = 2**12, 2**14
"""The rows that get their exact place in the order, and those that a search for neighbours reads."""

MIN_DIMENSIONS = 16
"""In fewer, an exact search skips most rows."""


class ApproximatePointSet(PointSet):
    """Past the first rows, the order is by distance from those. A search reads the nearest cells only.

    The cells are cut in that order, so the caller's order of the rows does not matter.
    """

    def maximin(self) -> Tensor:
        return self._order

    @cached_property
    def cells(self) -> Cells:
        order = self._order.numpy()
        cells = build_cells(self.points.numpy()[order])
        return cells._replace(members=np.where(cells.members >= 0, order[cells.members], -1))

    @cached_property
    def spatial_order(self) -> Tensor:
        return torch.from_numpy(self.cells.members[self.cells.members >= 0])

    @cached_property
    def _order(self) -> Tensor:
        return choice.scan(Partitions(self.points)).maximin(central_rows(self.points), EXACTLY_ORDERED)

    @cached_property
    def _search(self) -> Search:
        return choice.scan(self, ROWS_PER_QUERY)


def in_linear_time(exact: PointSet) -> PointSet:
    """The same set, or an approximate one where that is much faster. A GPU stays exact."""
    points = exact.points
    is_large = len(points) > 2 * ROWS_PER_QUERY and points.shape[1] > MIN_DIMENSIONS
    if not (is_large and points.is_cpu and type(exact) is PointSet):
        return exact
    covariance = points.mT.cov()
    # The number of principal axes, if their variances were equal.
    is_filled = covariance.trace() ** 2 > MIN_DIMENSIONS * covariance.square().sum()
    return ApproximatePointSet(points) if is_filled else exact
