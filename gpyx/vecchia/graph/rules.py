"""Orderings and conditioning sets: who comes first, and who is conditioned on whom."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpyx.guards.checks import as_index, checked_count, require_choice, require_small
from gpyx.vecchia.backends.choice import MAX_COMPILED_WIDTH
from gpyx.vecchia.graph.grouping import merge_neighborhoods, rows_of_blocks
from gpyx.vecchia.graph.mesh import mesh_blocks
from gpyx.vecchia.graph.mra import multiresolution_blocks
from gpyx.vecchia.graph.points import PointSet, inverse_permutation

ORDERINGS = ("maximin", "random", "coordinate", "none")
NEIGHBOR_RULES = ("auto", "informative", "nearest", "previous", "grouped", "mra", "mesh")

_OPTIONS = {
    "max_block_size": ("grouped", 1),
    "num_levels": ("mra", 1),
    "num_splits": ("mra", 2),
    "num_knots": ("mra", 1),
    "num_cells": ("mesh", 1),
}
"""The rule that each option belongs to, and its least value."""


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

    @classmethod
    def previous(cls, order: Tensor, m: int) -> Graph:
        """Condition each position on the m before it."""
        positions = torch.arange(len(order), dtype=torch.int32, device=order.device)
        previous = (positions.unsqueeze(-1) - 1 - positions[:m]).clamp_min(-1)
        # In the exact GP every row is a tail of the last, so one factorisation serves them all.
        return cls(order, previous, positions.flip(0)[None] if m == len(order) - 1 else None)

    @classmethod
    def from_rows(cls, order: Tensor, rows: Tensor, table: Tensor) -> Graph:
        """Condition each of `rows`, which are all the rows in any order, on those that `table` lists."""
        positions = inverse_permutation(order)
        return cls(order, positions[table].where(table >= 0, -1).int()[inverse_permutation(positions[rows])])

    @classmethod
    def from_blocks(cls, order: Tensor, group: np.ndarray, blocks: np.ndarray) -> Graph:
        """Condition position i on the earlier entries of `blocks[group[i]]`, as in `rows_of_blocks`."""
        return cls(
            order, *(torch.from_numpy(part).to(order.device) for part in rows_of_blocks(group, blocks))
        )


class GraphRule:
    """The checked options of a `VecchiaKernel` that decide its graph.

    Args:
        **options: Each belongs to one value of `neighbors`. With m >= n - 1 none applies: the GP is exact.

            - `max_block_size` (`"grouped"`): the most rows in a merged block, by default 2 (m + 1).
            - `num_levels`, `num_splits` and `num_knots` (`"mra"`): the levels that have knots, the parts of
              a region, and the knots in each. By default the levels share m knots, and there are just enough
              splits and levels to use up the rows.
            - `num_cells` (`"mesh"`): the cells along each active column, or one number for each of the three
              columns that span the most lengthscales. By default a row has m neighbours at most.
    """

    def __init__(self, num_neighbors: int, ordering: Any, neighbors: Any, **options: Any) -> None:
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
        self.options = {name: _checked_option(name, value, neighbors) for name, value in options.items()}

    def is_named(self, name: str) -> bool:
        return isinstance(self.neighbors, str) and self.neighbors == name

    @property
    def is_adaptive(self) -> bool:
        """Whether a scheme may improve on this rule's own graph, which is then that of the nearest rows."""
        return self.is_named("auto") or self.is_named("informative")

    @property
    def is_tied_to_rows(self) -> bool:
        """Whether the user has given indices, which fit one set of rows only."""
        return isinstance(self.ordering, Tensor) or isinstance(self.neighbors, Tensor)

    @property
    def follows_metric(self) -> bool:
        """Whether the graph changes with the kernel's metric. Given positions need an order that does not."""
        # Cells that are given by column lie in the inputs' own coordinates.
        if isinstance(self.neighbors, Tensor) or isinstance(self.options.get("num_cells"), tuple):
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

    def build(self, points: PointSet, order: Tensor) -> Graph:
        """`order` is that of the method of this name. A partition rearranges it."""
        n, device = len(points), points.points.device
        m = min(self.num_neighbors, n - 1)
        if isinstance(self.neighbors, Tensor):
            return Graph(order, self.neighbors.to(device))
        is_shaped = any(self.options.get(name) for name in ("num_knots", "num_cells"))
        if m == n - 1 or (m == 0 and not is_shaped) or self.neighbors == "previous":
            return Graph.previous(order, m)
        if self.neighbors in ("mra", "mesh"):
            partition: Any = multiresolution_blocks if self.neighbors == "mra" else mesh_blocks
            moves, group, blocks = partition(points.locations[order].cpu().numpy(), m, **self.options)
            return Graph.from_blocks(order[torch.from_numpy(moves).to(device)], group, blocks)
        if self.neighbors == "grouped":
            size = self.options.get("max_block_size") or min(2 * (m + 1), MAX_COMPILED_WIDTH)
            require_small((n, min(size, n)), "The factor", "Use fewer neighbours or smaller blocks.")
            nearest = points.nearest_earlier(order, m).cpu().numpy()
            return Graph.from_blocks(order, *merge_neighborhoods(nearest, size))
        return Graph(order, points.nearest_earlier(order, m))

    def order(self, points: PointSet) -> Tensor:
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


def padding_last(neighbors: Tensor) -> Tensor:
    """Move each row's -1 entries to its end."""
    return neighbors.gather(-1, (neighbors < 0).byte().argsort(dim=-1, stable=True))


def _checked_option(name: str, value: Any, neighbors: Any) -> Any:
    if name not in _OPTIONS:
        raise TypeError(
            f"Unknown option {name!r}. The options of the neighbour rules are {', '.join(_OPTIONS)}."
        )
    rule, least = _OPTIONS[name]
    if not (isinstance(neighbors, str) and neighbors == rule):
        raise ValueError(f"{name} needs neighbors={rule!r}.")
    if value is None:
        return None
    is_by_column = name == "num_cells" and np.ndim(value) == 1
    counts = as_index(value, name).tolist() if is_by_column else [checked_count(value, name)]
    if any(count < least for count in counts):
        raise ValueError(f"{name} must be at least {least}; got {value}.")
    return tuple(counts) if is_by_column else counts[0]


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
