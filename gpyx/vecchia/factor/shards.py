"""The response variant's likelihood as a sum over ranks, each of which has the blocks of one region."""

from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from gpyx.parallel.ranks import Ranks, current_ranks
from gpyx.vecchia.backends.pattern import Pattern
from gpyx.vecchia.factor.batch import Batch
from gpyx.vecchia.factor.operator import whiten_copies
from gpyx.vecchia.factor.plan import Plan, PlanCache
from gpyx.vecchia.graph.points import PointSet, inverse_permutation
from gpyx.vecchia.graph.rules import GraphRule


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
        return Shard(self.rows.to(device), self.pattern.on(device), self.num_rows)


class ShardCache(PlanCache):
    """Keeps this rank's shards, and renews them at the steps at which one process would renew its plans."""

    _place: tuple[int, int] | None = None

    def for_batch(self, batch: Batch, ranks: Ranks, *, is_exact: bool) -> list[Shard]:
        """One for each member of the batch, after checking that all ranks have the same batch and rule."""
        if self._place != (ranks.rank, ranks.size):
            self._place = ranks.rank, ranks.size
            self.clear()
        rule = self.rule
        settings = rule.num_neighbors, rule.options, self.is_frozen, self.is_empty, is_exact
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
        return cast(list[Shard], self.get(batch.kernels, batch.inputs, is_exact=is_exact))

    def lay_out(self, points: PointSet) -> Any:
        rule, ranks = self.rule, cast(Ranks, current_ranks())
        is_nearest = isinstance(rule.neighbors, str) and rule.neighbors == "nearest"
        if not (is_nearest and 0 < rule.num_neighbors < len(points) - 1):
            return _cut_from(super().lay_out(points), ranks)
        order, rows = GraphRule(0, rule.ordering, "previous").build(points).order, points.spatial_order
        own = ranks.share(len(rows))
        slots = torch.nn.functional.pad(inverse_permutation(rows)[order].int(), (1, 0), value=-1)
        positions = points.nearest_earlier(order, rule.num_neighbors, rows[own]).add_(1)
        table = positions.new_empty(len(positions), 1 + rule.num_neighbors)
        table[:, 0] = torch.arange(own.start, own.stop, device=rows.device)
        table[:, 1:] = slots.index_select(0, positions.flatten()).view_as(positions)
        del positions
        return Shard.from_table(table, rows)


def sharded_inv_gram_logdet(
    batch: Batch, shards: list[Shard], ranks: Ranks, columns: Tensor
) -> tuple[Tensor, Tensor]:
    """`VecchiaLinearOperator.inv_gram_logdet`, in float64, with only this rank's weights in memory."""
    ranks.require_same(columns.device, {"the targets or the mean": columns})

    def add_up(x: Tensor, noise: Tensor, scale: Tensor, columns: Tensor) -> list[Tensor]:
        members = list(Batch(batch.kernel, x, noise, scale))

        def of_member(number: int, copies: Tensor) -> list[Tensor]:
            shard, size = shards[number], copies.shape[-1]
            if not len(shard.pattern.lengths):
                return [copies.new_zeros(len(copies), k, k, dtype=torch.float64) for k in (size, 1)]
            factor = members[number].take(shard.rows).factor(shard.pattern)
            whitened, logdet = whiten_copies(factor, copies.index_select(1, shard.rows))
            return [whitened.mT @ whitened, logdet]

        return batch.members.map(of_member, columns)

    gram, logdet = ranks.sum(add_up, (batch.x, batch.noise, batch.scale, columns), batch.kernel)
    return gram, logdet[..., 0, 0]


def _cut_from(plan: Plan, ranks: Ranks) -> Shard:
    """This rank's share of the plan's blocks."""
    pattern = plan.pattern
    blocks = pattern.blocks[ranks.share(len(pattern.blocks))]
    is_member = blocks >= 0
    own = Pattern(pattern.indices[blocks[is_member]], pattern.lengths[blocks[is_member]])
    groups = (is_member.flatten().cumsum(0).view_as(blocks) - 1).where(is_member, -1)
    table = own.indices.where(own.is_entry, -1)
    return Shard.from_table(table, plan.rows, None if pattern.groups is None else groups)
