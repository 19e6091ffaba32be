"""Exact maximin ordering and nearest neighbours. Ties go to the lower index, so results are reproducible."""

from functools import cached_property

import torch
from torch import Tensor

from gpyx.guards.checks import require_finite, require_float64, require_small
from gpyx.vecchia.backends import choice
from gpyx.vecchia.backends.interface import Search
from gpyx.vecchia.backends.torch import search as brute_force
from gpyx.vecchia.backends.tree import Partitions


class PointSet(Partitions):
    """Searches among the float64 rows of `points`, `(n, d)`. Results are on their device."""

    def __len__(self) -> int:
        return len(self.points)

    @property
    def locations(self) -> Tensor:
        """The columns that place a point."""
        return self.points

    @cached_property
    def _search(self) -> Search:
        return choice.for_search(self)

    @cached_property
    def spatial_order(self) -> Tensor:
        """The rows, with near ones close together, which is the order that suits the caches."""
        if not choice.is_worth_compiling(len(self)):
            return torch.arange(len(self), device=self.points.device)
        rows = self.tree.spatial_order if self.line is None else self.line.rows
        return torch.from_numpy(rows).to(self.points.device)

    def maximin(self) -> Tensor:
        """Start at the row nearest the mean, and always take the row farthest from those taken."""
        return self._search.maximin(central_rows(self.points))

    def nearest_earlier(self, order: Tensor, count: int, rows: Tensor | None = None) -> Tensor:
        """For each position of `order`, or each of `rows`, the `count` nearest earlier positions.

        They are int32, padded with -1. The search is quickest if consecutive `rows` are near each other.
        """
        positions = inverse_permutation(order)
        if rows is not None:
            return self.nearest_ranks(positions, self.points[rows], positions[rows], count)
        limits = positions[self.spatial_order]
        found = self.nearest_ranks(positions, self.points[self.spatial_order], limits, count)
        return found.index_select(0, inverse_permutation(limits))

    def nearest(self, queries: Tensor, count: int) -> Tensor:
        """For each of `queries`, `(t, d)`, the `count` nearest rows: int32, padded with -1."""
        rows = torch.arange(len(self), device=queries.device)
        return self.nearest_ranks(rows, queries, rows.new_full((len(queries),), len(self)), count)

    def nearest_ranks(self, ranks: Tensor, queries: Tensor, limits: Tensor, count: int) -> Tensor:
        """As `Search.nearest`."""
        require_small((len(queries), count), "The table of neighbours", "Use fewer neighbours.")
        if not count:
            return queries.new_empty(len(queries), 0, dtype=torch.int32)
        return self._search.nearest(ranks, queries, limits, count)


def central_rows(points: Tensor) -> Tensor:
    """The row nearest the mean of `points`, `(*batch, n, d)`."""
    return brute_force.squared_distances(points.mean(-2, keepdim=True), points).squeeze(-2).argmin(-1)


def inverse_permutation(order: Tensor) -> Tensor:
    """Along the last axis."""
    numbers = torch.arange(order.shape[-1], device=order.device, dtype=order.dtype)
    return torch.empty_like(order).scatter_(-1, order.long(), numbers.expand_as(order))


def maximin_order(x: Tensor) -> Tensor:
    """Order the rows of `x`, `(n, d)`, so that each is as far as possible from all earlier ones.

    Entry i of the result is the row at position i; the first is the row nearest the mean.
    Exact. Cost: about O(n log n) where the points fill few dimensions, and O(n^2 d) at worst.
    """
    points = _as_points(x)
    return points.maximin() if len(points) else torch.empty(0, dtype=torch.int64, device=points.points.device)


def ordered_neighbors(x: Tensor, m: int) -> Tensor:
    """For each row of `x`, `(n, d)`, the `m` nearest earlier rows: `(n, m)`, nearest first, padded with -1.

    Exact. Cost: about O(n m log n) where the points fill few dimensions, and O(n^2 d) at worst.
    """
    if m < 0:
        raise ValueError(f"m must not be negative; got {m}.")
    points = _as_points(x)
    order = torch.arange(len(points), device=points.points.device)
    return points.nearest_earlier(order, m).long() if len(points) else order.new_empty(0, m)


def _as_points(x: Tensor) -> PointSet:
    points = x.detach() if isinstance(x, Tensor) else torch.tensor(x, dtype=torch.float64)
    require_float64(points)
    points = points.unsqueeze(-1) if points.dim() == 1 else points
    if points.dim() != 2:
        raise ValueError(f"x must have shape (rows, columns); got {tuple(points.shape)}.")
    require_finite(points, "x")
    return PointSet(points.double())
