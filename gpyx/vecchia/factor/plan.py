"""A graph laid out for computing, and the cache that knows when it has gone stale."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from gpyx.guards.checks import require_finite
from gpyx.kernels.tree import select_active_dims
from gpyx.vecchia.backends.pattern import Pattern
from gpyx.vecchia.factor.covariance import MemberKernel
from gpyx.vecchia.graph.points import PointSet, inverse_permutation
from gpyx.vecchia.graph.rules import Graph, GraphRule

MAX_DISTORTION = 0.15
"""The drift of the metric that training tolerates. In two dimensions it is a stretch of one axis by half."""

FEATURE_LENIENCY = 2
"""Learned features may drift this much further, since they jitter at every step.

Waiting longer, as for a fixed number of steps, can ruin the fit: stale neighbours remember the signal that
the features once had, and the network is then free to forget it.
"""

_PROBE_ROWS = 256
_ROUNDING = 1e-9


@dataclass(frozen=True, eq=False)
class Plan:
    """A square pattern whose rows are stored in spatial order. Slot i holds the caller's row `rows[i]`."""

    rows: Tensor
    pattern: Pattern

    @classmethod
    def from_graph(cls, graph: Graph, rows: Tensor) -> Plan:
        slots = inverse_permutation(rows)[graph.order].int()
        positions = inverse_permutation(slots)
        # The last entry maps the padding to itself.
        to_slot = torch.cat([slots, slots.new_full((1,), -1)])
        indices = torch.cat([positions.unsqueeze(-1), graph.neighbors.index_select(0, positions).int()], -1)
        groups = None if graph.groups is None else to_slot[graph.groups]
        if groups is not None:
            # Blocks are factored eight at a time, so like sizes go together, in tiles that stay in cache.
            leaders = groups[:, 0].long()
            sizes = (indices[leaders] >= 0).sum(-1)
            groups = groups[(leaders // 2048 * (indices.shape[1] + 1) + sizes).argsort(stable=True)]
        return cls(rows, Pattern.from_padded(to_slot[indices], slots, groups))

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


class _Record:
    """A plan, with what it was made from: the inputs, and the distances of a few near and far pairs."""

    def __init__(self, plan: Plan, kernel: MemberKernel, x: Tensor) -> None:
        self.plan, self.x, self.is_learned = plan, x.detach().clone(), x.requires_grad
        draws = torch.from_numpy(np.random.default_rng(0).integers(len(x), size=(2, _PROBE_ROWS)))
        own, far = draws.to(x.device)
        rows = torch.cat([own.unsqueeze(-1), plan.neighbors_of(own)], -1)
        near = rows.gather(1, (rows >= 0).sum(-1, keepdim=True) - 1).squeeze(-1)
        self._pairs = torch.cat([own, own, near, far])
        self._log_distances = self._measure(kernel, x)
        distinct = self._log_distances[self._log_distances.isfinite()]
        # In many dimensions all distances are alike, so a small change reorders them.
        spread = float(distinct.std()) if len(distinct) > 1 else 1.0
        self.tolerance = max(_ROUNDING, min(MAX_DISTORTION, spread / 4))

    def distortion(self, kernel: MemberKernel, x: Tensor) -> float:
        """The standard deviation of the log change of distances, which ignores shifts and common scales."""
        now, then = self._measure(kernel, x), self._log_distances.to(x.device)
        changes = (now - then)[now.isfinite() | then.isfinite()]
        return float(changes.clamp(-1e3, 1e3).std(correction=0)) if len(changes) else 0.0

    def _measure(self, kernel: MemberKernel, x: Tensor) -> Tensor:
        left, right = kernel.metric(x.detach()[self._pairs.to(x.device)]).chunk(2)
        return torch.linalg.vector_norm(left - right, dim=-1).log()


class PlanCache:
    """Keeps the plans of the latest inputs, one for each member of their batch."""

    def __init__(self, rule: GraphRule) -> None:
        self.rule = rule
        self.is_frozen = False
        self.is_stale = False
        self.num_builds = 0
        self._records: list[_Record] = []
        self._is_holding = self._is_held = False

    @property
    def is_empty(self) -> bool:
        return not self._records

    def clear(self) -> None:
        self._records = []

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Keep whichever plans the first evaluation in this context uses."""
        self._is_holding = True
        try:
            yield
        finally:
            self._is_holding = self._is_held = False

    def get(self, kernels: Sequence[MemberKernel], inputs: Sequence[Tensor], *, is_exact: bool) -> list[Plan]:
        """The plans for these members. With `is_exact` they do not depend on earlier calls, unless frozen."""
        self.rule.check_size(len(inputs[0]))
        if len(self._records) != len(inputs) or self._records[0].x.shape != inputs[0].shape:
            self._records = [self._build(kernel, x) for kernel, x in zip(kernels, inputs, strict=True)]
            self.is_stale = False
        elif not self.is_frozen:
            self.is_stale = False
            for number, (kernel, x) in enumerate(zip(kernels, inputs, strict=True)):
                if not self._is_current(self._records[number], kernel, x, is_exact):
                    self.is_stale |= self._is_held
                    self._records[number] = self._records[number] if self._is_held else self._build(kernel, x)
        self._is_held = self._is_holding
        return [record.plan.on(inputs[0].device) for record in self._records]

    def lay_out(self, points: PointSet) -> Plan:
        return Plan.from_graph(self.rule.build(points), points.spatial_order)

    def _build(self, kernel: MemberKernel, x: Tensor) -> _Record:
        if self.rule.follows_metric:
            points = kernel.point_set(x)
        else:
            points = PointSet(select_active_dims(kernel.kernel, x.detach()).double())
        require_finite(points.points, "the inputs over their lengthscales", "Check the kernel's parameters.")
        self.num_builds += 1
        return _Record(self.lay_out(points), kernel, x)

    def _is_current(self, record: _Record, kernel: MemberKernel, x: Tensor, is_exact: bool) -> bool:
        # Learned features move at every step; other inputs change only when the data do.
        is_learned = not is_exact and (x.requires_grad if torch.is_grad_enabled() else record.is_learned)
        if not is_learned and not torch.equal(record.x.to(x), x):
            return False
        if not self.rule.follows_metric or self.rule.num_neighbors >= len(x) - 1:
            return True
        tolerance = record.tolerance * (FEATURE_LENIENCY if is_learned else 1)
        return record.distortion(kernel, x) <= (_ROUNDING if is_exact else tolerance)

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_records": self._records if self.is_frozen else []}
