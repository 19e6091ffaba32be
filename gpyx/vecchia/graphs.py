"""Orderings and conditioning sets: who comes first, and who is conditioned on whom."""

from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpyx.core.checks import as_index, require_choice, require_small
from gpyx.vecchia.search import PointSet

ORDERINGS = ("maximin", "random", "coordinate", "none")
NEIGHBOR_RULES = ("nearest", "previous")


class Graph(NamedTuple):
    """A Vecchia approximation's structure, in positions.

    Attributes:
        order: `(n,)`: the row at each position.
        neighbors: `(n, m)`: the earlier positions that each is conditioned on, padded at the end with -1.
        groups: As for `Pattern`.
    """

    order: Tensor
    neighbors: Tensor
    groups: Tensor | None = None


class GraphRule:
    """The checked options of a `VecchiaKernel` that decide its graph."""

    def __init__(self, num_neighbors: int, ordering: Any, neighbors: Any) -> None:
        self.num_neighbors = checked_count(num_neighbors, "num_neighbors")
        self.ordering = ordering if isinstance(ordering, str) else _checked_order(ordering)
        self.neighbors = neighbors if isinstance(neighbors, str) else _checked_neighbors(neighbors)
        for name, value, choices in (
            ("ordering", ordering, ORDERINGS),
            ("neighbors", neighbors, NEIGHBOR_RULES),
        ):
            if isinstance(value, str):
                require_choice(value, name, choices)
        if isinstance(self.neighbors, Tensor):
            self.num_neighbors = self.neighbors.shape[1]

    @property
    def is_tied_to_rows(self) -> bool:
        """Whether the user has given indices, which fit one set of rows only."""
        return isinstance(self.ordering, Tensor) or isinstance(self.neighbors, Tensor)

    @property
    def follows_metric(self) -> bool:
        """Whether the graph changes with the kernel's metric. Given positions need an order that does not."""
        if isinstance(self.neighbors, Tensor):
            return False
        return self.neighbors != "previous" or (isinstance(self.ordering, str) and self.ordering == "maximin")

    def check_size(self, n: int) -> None:
        """Refuse n rows, if the options cannot serve them."""
        for name, value in ("ordering", self.ordering), ("neighbors", self.neighbors):
            if isinstance(value, Tensor) and len(value) != n:
                raise ValueError(f"{name} has {len(value)} rows, but the inputs have {n}.")
        require_small((n, min(self.num_neighbors + 1, n)), "The factor", "Use fewer neighbours.")

    def keep_rows(self, is_kept: Tensor) -> None:
        """Renumber the user's indices for data that have lost the rows where `is_kept` is false."""
        self.check_size(len(is_kept))
        if isinstance(self.ordering, Tensor):
            order, is_kept_row = self.ordering, is_kept
            is_kept = is_kept_row[order]
            self.ordering = (is_kept_row.cumsum(0) - 1)[order[is_kept]]
        elif self.ordering != "none":
            raise ValueError("With NaN targets, a table of neighbors needs its ordering as indices too.")
        if isinstance(self.neighbors, Tensor):
            renumbered = torch.cat([(is_kept.cumsum(0) - 1).where(is_kept, -1), torch.tensor([-1])])
            self.neighbors = padding_last(renumbered[self.neighbors[is_kept]]).int()

    def build(self, points: PointSet) -> Graph:
        n, device = len(points), points.points.device
        m = min(self.num_neighbors, n - 1)
        if isinstance(self.neighbors, Tensor):
            return Graph(self._order(points), self.neighbors.to(device))
        positions = torch.arange(n, dtype=torch.int32, device=device)
        if m == n - 1 or self.neighbors == "previous":
            previous = (positions.unsqueeze(-1) - 1 - positions[:m]).clamp_min(-1)
            # In the exact GP every row is a tail of the last, so one factorisation serves them all.
            return Graph(self._order(points), previous, positions.flip(0)[None] if m == n - 1 else None)
        order = self._order(points)
        return Graph(order, points.nearest_earlier(order, m))

    def _order(self, points: PointSet) -> Tensor:
        if isinstance(self.ordering, Tensor):
            return self.ordering.to(points.points.device)
        if self.ordering == "maximin":
            return points.maximin()
        if self.ordering == "coordinate":
            order = np.lexsort(points.points.cpu().numpy().T[::-1])
        elif self.ordering == "random":
            order = np.random.default_rng(0).permutation(len(points))
        else:
            order = np.arange(len(points))
        return torch.from_numpy(order).to(points.points.device)


def checked_count(value: Any, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer; got {value!r}.")
    if int(value) < 0:
        raise ValueError(f"{name} must not be negative; got {value}.")
    return int(value)


def padding_last(neighbors: Tensor) -> Tensor:
    """Move each row's -1 entries to its end."""
    return neighbors.gather(-1, (neighbors < 0).byte().argsort(dim=-1, stable=True))


def _checked_order(ordering: Any) -> Tensor:
    order = as_index(ordering, "ordering")
    if order.dim() != 1:
        raise ValueError(f"ordering must have shape (n,); got {tuple(order.shape)}.")
    values, entries = order.sort(stable=True)
    is_bad = (order < 0) | (order >= len(order))
    is_bad[entries[1:][values[1:] == values[:-1]]] = True
    if is_bad.any():
        entry = int(is_bad.nonzero()[0])
        raise ValueError(
            f"ordering must be a permutation of 0 to {len(order) - 1}, but entry {entry} is "
            f"{int(order[entry])}, which is out of range or repeated."
        )
    return order


def _checked_neighbors(neighbors: Any) -> Tensor:
    table = as_index(neighbors, "neighbors")
    if table.dim() != 2:
        raise ValueError(f"neighbors must have shape (n, m); got {tuple(table.shape)}.")
    ascending = table.sort(-1).values
    is_repeated = (ascending[:, 1:] == ascending[:, :-1]) & (ascending[:, 1:] >= 0)
    is_outside = (table < -1) | (table >= torch.arange(len(table), device="cpu").unsqueeze(-1))
    if len(bad_rows := (is_outside.any(-1) | is_repeated.any(-1)).nonzero()):
        row = int(bad_rows[0])
        raise ValueError(
            f"Row {row} of neighbors is {table[row].tolist()}, but it must hold distinct earlier "
            f"positions (below {row}), padded with -1."
        )
    return padding_last(table).int()
