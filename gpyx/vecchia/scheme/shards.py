"""Parts of a plan, each with the blocks of one region: a rank's share, or a chunk that bounds the memory."""

from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from gpyx.parallel.ranks import Ranks, current_ranks
from gpyx.vecchia.backends.pattern import Pattern
from gpyx.vecchia.factor.batch import Batch
from gpyx.vecchia.graph.points import PointSet, inverse_permutation
from gpyx.vecchia.graph.rules import Graph
from gpyx.vecchia.scheme.cache import Scheme, SchemeCache, Wish


@dataclass(frozen=True, eq=False)
class Shard:
    """Some rows of a `Plan`, over just the variables that they mention.

    Attributes:
        rows: The caller's row of each variable.
        num_rows: Of the whole plan.
    """

    rows: Tensor
    pattern: Pattern
    num_rows: int

    @classmethod
    def from_table(cls, table: Tensor, rows: Tensor, groups: Tensor | None = None) -> Shard:
        """From a padded table whose entry i stands for the caller's row `rows[i]`. The table is used up."""
        entries = table.add_(1).flatten()
        is_used = torch.bincount(entries, minlength=len(rows) + 1)[1:] > 0
        variables = torch.nn.functional.pad(is_used.cumsum(0, dtype=torch.int32), (1, 0)) - 1
        table.copy_(variables.index_select(0, entries).view_as(table))
        return cls(rows[is_used], Pattern.from_padded(table, None, groups), len(rows))

    @classmethod
    def cut(cls, plan: Any, number: int, count: int) -> Shard:
        """One of `count` equal parts of the blocks of a plan or a shard."""
        pattern, size = plan.pattern, len(plan.pattern.blocks)
        blocks = pattern.blocks[size * number // count : size * (number + 1) // count]
        is_member = blocks >= 0
        own = Pattern(pattern.indices[blocks[is_member]], pattern.lengths[blocks[is_member]])
        groups = (is_member.flatten().cumsum(0).view_as(blocks) - 1).where(is_member, -1)
        table = own.indices.where(own.is_entry, -1)
        return cls.from_table(table, plan.rows, None if pattern.groups is None else groups)

    def neighbors_of(self, rows: Tensor) -> Tensor:
        """As `Plan.neighbors_of`. Each row is looked up by the rank that has it."""
        pattern, places = self.pattern, rows.new_full((self.num_rows,), -1)
        places[self.rows[pattern.indices[:, 0]]] = torch.arange(len(pattern.lengths), device=rows.device)
        places, found = places[rows], rows.new_zeros(len(rows), pattern.width)
        is_own = places >= 0
        own = Pattern(pattern.indices[places[is_own]], pattern.lengths[places[is_own]])
        found[is_own] = (self.rows[own.indices] + 1) * own.is_entry
        return cast(Ranks, current_ranks()).add([found])[0][:, 1:] - 1

    def on(self, device: torch.device) -> Shard:
        return (
            self
            if self.rows.device == device
            else Shard(self.rows.to(device), self.pattern.on(device), self.num_rows)
        )


class ShardCache(SchemeCache):
    """Keeps this rank's shards, and renews them at the steps at which one process would renew its plans."""

    _place: tuple[int, int] | None = None

    def for_batch(self, batch: Batch, ranks: Ranks, wish: Wish, *, is_exact: bool) -> list[Scheme]:
        """One for each member of the batch, after checking that all ranks have the same batch and rule."""
        if self._place != (ranks.rank, ranks.size):
            self._place = ranks.rank, ranks.size
            self.clear()
        rule = self.rule
        settings = rule.num_neighbors, rule.options, self.is_frozen, len(self.latest), wish, is_exact
        ranks.require_same(
            batch.x.device,
            {
                "the inputs": batch.x,
                "the noise": batch.noise,
                "the kernel": batch.kernel,
                "the output scale": batch.scale,
                "the ordering": rule.ordering,
                "the neighbors": rule.neighbors,
                "the plan's settings": settings,
            },
        )
        schemes = self.get(list(batch), wish, is_exact=is_exact)
        choices = [(scheme.remedy, scheme.knots.tolist()) for scheme in schemes]
        ranks.require_same(batch.x.device, {"the knots that rounding has led them to": choices})
        return schemes

    def lay_out(self, points: PointSet, order: Tensor, graph: Graph | None = None) -> Any:
        rule, ranks = self.rule, cast(Ranks, current_ranks())
        is_nearest = graph is None and (rule.is_adaptive or rule.is_named("nearest"))
        if not (is_nearest and 0 < rule.num_neighbors < len(points) - 1):
            return Shard.cut(super().lay_out(points, order, graph), ranks.rank, ranks.size)
        rows = points.spatial_order
        own = ranks.share(len(rows))
        slots = torch.nn.functional.pad(inverse_permutation(rows)[order].int(), (1, 0), value=-1)
        positions = points.nearest_earlier(order, rule.num_neighbors, rows[own]).add_(1)
        table = positions.new_empty(len(positions), 1 + rule.num_neighbors)
        table[:, 0] = torch.arange(own.start, own.stop, device=rows.device)
        table[:, 1:] = slots.index_select(0, positions.flatten()).view_as(positions)
        del positions
        return Shard.from_table(table, rows)
