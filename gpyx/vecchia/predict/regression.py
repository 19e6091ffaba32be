"""Test points continue the Vecchia order, as latent values in their own maximin order.

Each is conditioned on its nearest training rows and, separately, on its nearest earlier test points. With
one budget for both, a dense set of test points would crowd out the data.
"""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from gpyx.guards.checks import require_small
from gpyx.vecchia.backends.choice import MAX_COMPILED_WIDTH
from gpyx.vecchia.backends.pattern import Pattern, round_distance
from gpyx.vecchia.backends.torch import search as brute_force
from gpyx.vecchia.factor import sparse
from gpyx.vecchia.factor.conditionals import conditional_weights, latent_nugget
from gpyx.vecchia.factor.covariance import MemberKernel
from gpyx.vecchia.factor.plan import Plan
from gpyx.vecchia.graph.points import PointSet, central_rows, inverse_permutation
from gpyx.vecchia.graph.rules import Graph

MAX_SMALL_SET = 512
"""Up to this many test points, sets are ordered all at once, and each set's slots are in sequence."""

_ONE_SIDED_RATIO = 0.1234
"""A point lies outside the data if its least squared distance to a neighbour is this share of the largest.
No regular grid meets the value exactly, so rounding never decides."""


class TestSets(NamedTuple):
    """c sets of t test points, numbered together in the order in which they are stored."""

    rows: Tensor  # (c, t): the caller's row, within its set, of each slot
    pattern: Pattern  # square, over the c t slots

    @property
    def flat_rows(self) -> Tensor:
        """The caller's row of each slot, with the sets laid end to end."""
        copies, t = self.rows.shape
        return (self.rows + t * torch.arange(copies, device=self.rows.device).unsqueeze(-1)).flatten()


class Link(NamedTuple):
    """Some test slots, with the training rows that each is conditioned on and their weights."""

    slots: Tensor
    rows: Tensor
    weights: Tensor


class Regression(NamedTuple):
    """W g + B v is standard normal, for the test points' latent values g and the training rows' values v."""

    sets: TestSets
    weights: Tensor  # of W
    links: list[Link]  # the rows of B

    def means(self, values: Tensor) -> Tensor:
        """E(g | v), `(c, t, k)` in the caller's order, for v of shape `(1 or c, n, k)`."""
        (copies, t), flat = self.sets.rows.shape, values.flatten(0, 1).double()
        total = flat.new_zeros(copies * t, flat.shape[-1])
        for slots, rows, weights in self.links:
            if len(values) > 1:
                rows = rows + values.shape[1] * (slots // t).unsqueeze(-1)
            total = total.index_add(0, slots, sparse.multiply(Pattern.from_padded(rows), weights, flat))
        means = sparse.solve(self.sets.pattern, self.weights, -total)
        return means[inverse_permutation(self.sets.flat_rows)].unflatten(0, (copies, t))


class Regressor:
    """One member's kernel and training rows. Cost: O(t m^3), and a search tree that is built once."""

    def __init__(
        self, kernel: MemberKernel, x: Tensor, noise: Tensor, scale: Tensor, num_neighbors: int
    ) -> None:
        self._kernel, self._x, self._noise, self._scale = kernel, x, noise, scale
        self._m = min(num_neighbors, len(x))
        # With all the data in view, the earlier test points are the only source of error.
        self._num_earlier = 30 if self._m == len(x) else -(-self._m // 3)

    @cached_property
    def _points(self) -> PointSet:
        return self._kernel.point_set(self._x)

    def regress(self, sets: Tensor, *, on_latent: bool = False) -> Regression:
        """Condition `sets`, `(c, t, d)`, on the training rows' observations or on their latent values."""
        (copies, t), m, n = sets.shape[:2], self._m, len(self._x)
        require_small(
            (copies * t, m + min(self._num_earlier, t)), "This prediction", "Predict at fewer rows at a time."
        )
        coordinates = self._coordinates(sets)
        order = order_test_sets(coordinates, self._num_earlier)
        new_x, coordinates = (part.flatten(0, 1)[order.flat_rows] for part in (sets, coordinates))

        slots, nearest = torch.arange(copies * t, device=sets.device), self._points.nearest(coordinates, m)
        weights, link = self._condition(new_x, order.pattern, slots, nearest, on_latent)
        wider = min(4 * m, MAX_COMPILED_WIDTH - order.pattern.width, n)
        if wider <= m or not len(slots := _deep_in_gaps(order, coordinates, self._points.points, nearest)):
            return Regression(order, weights, [link])
        nearest = self._points.nearest(coordinates[slots], wider)
        better, wide_link = self._condition(new_x, order.pattern, slots, nearest, on_latent)
        link = link._replace(weights=link.weights.index_fill(0, slots, 0.0))
        return Regression(order, weights.index_put((slots,), better), [link, wide_link])

    def _coordinates(self, sets: Tensor) -> Tensor:
        # The metric centres its inputs, so a training row goes along to tell by how much.
        coordinates = self._kernel.metric(torch.cat([self._x[:1], sets.flatten(0, 1)]))
        return (coordinates[1:] - coordinates[0] + self._points.points[0]).unflatten(0, sets.shape[:2])

    def _condition(
        self, new_x: Tensor, earlier: Pattern, slots: Tensor, nearest: Tensor, on_latent: bool
    ) -> tuple[Tensor, Link]:
        x, noise, local, m = self._x, self._noise, nearest, nearest.shape[1]
        if nearest.numel() < len(x):
            used, local = nearest.unique(return_inverse=True)
            x, noise = x[used], noise[used]
        both, indices = torch.cat([new_x, x]), earlier.indices[slots]
        if on_latent:
            diagonal = latent_nugget(self._kernel, both)
        else:
            diagonal = torch.cat([latent_nugget(self._kernel, new_x), noise / self._scale])
        indices = torch.cat([indices[:, :1], len(new_x) + local.int(), indices[:, 1:]], -1)
        weights = conditional_weights(
            self._kernel, both, diagonal, Pattern(indices, earlier.lengths[slots] + m)
        )
        own, on_rows, on_earlier = weights.split([1, m, earlier.width - 1], -1)
        factor = self._scale.double().rsqrt()
        return torch.cat([own, on_earlier], -1) * factor, Link(slots, nearest, on_rows * factor)


def order_test_sets(coordinates: Tensor, count: int) -> TestSets:
    """Give each point of `coordinates`, `(c, t, d)`, its `count` nearest predecessors in its set."""
    copies, t = coordinates.shape[:2]
    count = min(count, t - 1)
    if t <= MAX_SMALL_SET:
        rows = brute_force.maximin(coordinates, central_rows(coordinates))
        ranked, positions = (
            coordinates.take_along_dim(rows.unsqueeze(-1), 1),
            torch.arange(t, device=rows.device),
        )
        earlier = brute_force.nearest(ranked, ranked, positions, count)
        indices = torch.cat([positions.expand(copies, t).unsqueeze(-1), earlier], -1)
        sequences = positions.expand(copies, t)
    else:
        plans = []
        for points in map(PointSet, coordinates):
            order = points.maximin()
            plans.append(
                Plan.from_graph(Graph(order, points.nearest_earlier(order, count)), points.spatial_order)
            )
        rows = torch.stack([plan.rows for plan in plans])
        indices = torch.stack([plan.pattern.indices.where(plan.pattern.is_entry, -1) for plan in plans])
        sequences = torch.stack([plan.pattern.order for plan in plans])
    starts = t * torch.arange(copies, dtype=torch.int32, device=rows.device).unsqueeze(-1)
    indices = (indices + starts.unsqueeze(-1)).where(indices >= 0, -1)
    return TestSets(rows, Pattern.from_padded(indices.flatten(0, 1), (sequences + starts).flatten()))


def _deep_in_gaps(sets: TestSets, coordinates: Tensor, data: Tensor, observed: Tensor) -> Tensor:
    """The few slots that lie farthest from all that precedes them, and see the data from one side only.

    They settle the coarse shape of the prediction in a gap, so more neighbours for them help all the others.
    """
    t, pattern = sets.rows.shape[1], sets.pattern
    count = min(t // 16, max(48, t // 64))
    if not count:
        return observed.new_empty(0)
    near, far = ((coordinates - data[observed[:, k]]).square().sum(-1) for k in (0, -1))
    to_earlier = (coordinates - coordinates[pattern.indices[:, 1]]).square().sum(-1)
    gaps = round_distance(near.where(pattern.lengths == 1, near.minimum(to_earlier)))
    gaps = gaps.where(near > _ONE_SIDED_RATIO * far, 0.0).view(-1, t)
    return (gaps > gaps.topk(count + 1).values[:, -1:]).flatten().nonzero()[:, 0]
