"""A graph laid out for computing."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from gpyx.kernels.cross import row_chunks
from gpyx.vecchia.backends.pattern import Pattern
from gpyx.vecchia.graph.points import inverse_permutation
from gpyx.vecchia.graph.rules import Graph


@dataclass(frozen=True, eq=False)
class Plan:
    """A square pattern whose rows are stored in spatial order. Slot i holds the caller's row `rows[i]`."""

    rows: Tensor
    pattern: Pattern

    @classmethod
    def from_graph(cls, graph: Graph, rows: Tensor) -> Plan:
        slots = inverse_permutation(rows)[graph.order].int()
        positions = inverse_permutation(slots)
        indices = positions.new_empty(len(rows), 1 + graph.neighbors.shape[1])
        lengths = torch.empty_like(positions)
        # The padding, -1, reads this zero.
        padded = pad(slots, (0, 1))
        for chunk in row_chunks(len(rows), indices.shape[1], rows.device):
            own = positions[chunk]
            table = torch.cat([own.unsqueeze(-1).long(), graph.neighbors.index_select(0, own)], -1)
            lengths[chunk] = (table >= 0).count_nonzero(-1)
            torch.take(padded, table, out=indices[chunk])
        groups = None if graph.groups is None else slots[graph.groups].where(graph.groups >= 0, -1)
        if groups is not None:
            # Blocks are factored eight at a time, so like sizes go together, in tiles that stay in cache.
            leaders = groups[:, 0].long()
            groups = groups[
                (leaders // 2048 * (indices.shape[1] + 1) + lengths[leaders]).argsort(stable=True)
            ]
        return cls(rows, Pattern(indices, lengths, slots, groups))

    @property
    def width(self) -> int:
        return self.pattern.width

    @cached_property
    def slots(self) -> Tensor:
        """The slot of each of the caller's rows."""
        return inverse_permutation(self.rows)

    def neighbors_of(self, rows: Tensor) -> Tensor:
        """The caller's rows that each of `rows`, `(p,)`, is conditioned on: `(p, m)`, padded with -1."""
        slots = self.slots[rows]
        columns = torch.arange(1, self.pattern.width, device=rows.device)
        is_entry = columns < self.pattern.lengths[slots].unsqueeze(-1)
        return self.rows[self.pattern.indices[slots][:, 1:]].where(is_entry, -1)

    def on(self, device: torch.device) -> Plan:
        return self if self.rows.device == device else Plan(self.rows.to(device), self.pattern.on(device))
