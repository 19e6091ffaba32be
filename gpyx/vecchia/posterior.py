"""Prediction: the test points continue the Vecchia order, as latent values in their own maximin order.

Each is conditioned on its nearest observations and, separately, on its nearest earlier test points. With
one budget for both, a dense set of test points would crowd out the data.
"""

from typing import NamedTuple

import torch
from gpytorch.kernels import Kernel
from linear_operator import LinearOperator
from torch import Tensor

from gpyx.core.checks import require_small
from gpyx.core.low_rank import identity_like
from gpyx.vecchia import sparse
from gpyx.vecchia.backends import MAX_COMPILED_WIDTH
from gpyx.vecchia.conditionals import conditional_weights
from gpyx.vecchia.covariance import MemberKernel
from gpyx.vecchia.exact import MAX_DENSE_ROWS, DenseCovariance, exact_posterior
from gpyx.vecchia.graphs import Graph
from gpyx.vecchia.members import Members, compact
from gpyx.vecchia.operator import VecchiaLinearOperator
from gpyx.vecchia.pattern import Pattern, round_distance
from gpyx.vecchia.plan import Plan
from gpyx.vecchia.portable import search as brute_force
from gpyx.vecchia.search import PointSet, central_rows, inverse_permutation

MAX_DENSE_COVARIANCE_ROWS = 512
"""Up to here the joint covariance is a plain matrix, which suits batches of small test sets."""

_MAX_ROWS_IN_BLOCKS = 128

NUGGET = {torch.float64: 1e-10, torch.float32: 1e-5}
"""The share of its variance that a latent value keeps to itself, by the precision of the kernel's values."""


class TestSets(NamedTuple):
    """c sets of t test points, numbered together in the order in which they are stored."""

    rows: Tensor  # (c, t): the caller's row, within its set, of each slot
    pattern: Pattern  # square, over the c t slots


def order_test_sets(coordinates: Tensor, count: int) -> TestSets:
    """Give each point of `coordinates`, `(c, t, d)`, its `count` nearest predecessors in its set."""
    copies, t = coordinates.shape[:2]
    count = min(count, t - 1)
    if t <= MAX_DENSE_COVARIANCE_ROWS:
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


def latent_nugget(kernel: MemberKernel, x: Tensor) -> Tensor:
    """Variances, one for each row, that keep blocks of coincident or very smooth latent values regular."""
    variances = kernel.variances(x)
    return NUGGET[variances.dtype] * (variances + 1e-3 * variances.mean()).double() + 1e-300


class _Data(NamedTuple):
    """One member's kernel and observations."""

    kernel: MemberKernel
    x: Tensor
    noise: Tensor
    scale: Tensor


class ResponsePosterior:
    """A `Posterior`. Cost: O(t m^3) and a search, with nothing that grows with n but the search tree."""

    def __init__(
        self, kernel: Kernel, x: Tensor, noise: Tensor, scale: Tensor, columns: Tensor, num_neighbors: int
    ) -> None:
        x, noise, scale = compact(x, 2), compact(noise, 1), compact(scale, 0)
        self._arguments = (kernel, x, noise, scale, columns)
        self._columns, self._num_neighbors = columns, num_neighbors
        self._members = members = Members(kernel.batch_shape, x.shape[:-2], noise.shape[:-1], scale.shape)
        kernels = [MemberKernel(kernel, members.shape, index) for index in members.indices]
        parts = (members.unbind(x, 2), members.unbind(noise, 1), members.unbind(scale, 0))
        self._data = list(map(_Data, kernels, *parts))
        self._points: dict[int, tuple[PointSet, Tensor]] = {}

    def predict(self, x: Tensor) -> tuple[Tensor, LinearOperator]:
        n, t = self._columns.shape[-2], x.shape[-2]
        if not t:
            batch_shape = torch.broadcast_shapes(self._members.shape, x.shape[:-2], self._columns.shape[:-2])
            return x.new_empty(*batch_shape, 0, self._columns.shape[-1]), DenseCovariance(
                x.new_empty(*batch_shape, 0, 0)
            )
        if n <= self._num_neighbors and (t <= MAX_DENSE_ROWS or n > _MAX_ROWS_IN_BLOCKS):
            return exact_posterior(*self._arguments, x)
        plans: list[Plan] = []

        def predict_member(number: int, sets: Tensor, columns: Tensor) -> list[Tensor]:
            order, weights, means = self._regress(number, sets, compact(columns, 2))
            slots = inverse_permutation(order.rows).unsqueeze(-1)
            means = means.take_along_dim(slots, 1).to(x.dtype)
            if t <= MAX_DENSE_COVARIANCE_ROWS:
                root = _dense_root(order.pattern, weights, t).take_along_dim(slots, 1)
                return [means, (root @ root.mT).to(x.dtype)]
            numbers = len(plans) + torch.arange(len(sets), device=x.device).view(-1, 1, 1)
            plans.extend(_separate_plans(order))
            return [means, weights.unflatten(0, (-1, t)).to(x.dtype), numbers.to(x.dtype)]

        means, *parts = self._members.map(predict_member, x, self._columns)
        if t <= MAX_DENSE_COVARIANCE_ROWS:
            return means, DenseCovariance(parts[0])
        return means, VecchiaLinearOperator.from_plans(plans, *parts)

    def _regress(self, number: int, sets: Tensor, columns: Tensor) -> tuple[TestSets, Tensor, Tensor]:
        """Order one member's test sets, `(c, t, d)`; return that, their factor and their means, by slot."""
        data, (copies, t) = self._data[number], sets.shape[:2]
        m = min(self._num_neighbors, len(data.x))
        # With all the data in view, the earlier test points are the only source of error.
        num_earlier = 30 if m == len(data.x) else -(-m // 3)
        require_small(
            (copies * t, m + min(num_earlier, t)), "This prediction", "Predict at fewer rows at a time."
        )
        points, coordinates = self._coordinates(number, sets.flatten(0, 1))
        order = order_test_sets(coordinates.unflatten(0, (copies, t)), num_earlier)
        slots = torch.arange(copies * t, device=sets.device)
        rows = order.rows.flatten() + slots // t * t
        new_x, coordinates = sets.flatten(0, 1)[rows], coordinates[rows]

        def regress(slots: Tensor, observed: Tensor) -> Tensor:
            earlier = Pattern(order.pattern.indices[slots], order.pattern.lengths[slots])
            return _conditionals(data, new_x, earlier, observed, columns, slots // t)

        observed = points.nearest(coordinates, m)
        rows = regress(slots, observed)
        wider = min(4 * m, MAX_COMPILED_WIDTH - order.pattern.width, len(data.x))
        if wider > m and len(in_gaps := _deep_in_gaps(order, coordinates, points.points, observed)):
            rows = rows.index_put((in_gaps,), regress(in_gaps, points.nearest(coordinates[in_gaps], wider)))
        weights, from_data = rows.split([order.pattern.width, columns.shape[-1]], -1)
        weights = weights.contiguous()
        return order, weights, sparse.solve(order.pattern, weights, -from_data).unflatten(0, (copies, t))

    def _coordinates(self, number: int, new_x: Tensor) -> tuple[PointSet, Tensor]:
        """The training points in the kernel's metric, and `new_x` about the same centre."""
        kernel, x, _, _ = self._data[number]
        if number not in self._points:
            self._points[number] = (kernel.point_set(x), x[:1].detach())
        points, anchor = self._points[number]
        coordinates = kernel.metric(torch.cat([anchor, new_x.detach()]))
        return points, coordinates[1:] - coordinates[0] + points.points[0]


def _conditionals(
    data: _Data, new_x: Tensor, earlier: Pattern, observed: Tensor, columns: Tensor, sets: Tensor
) -> Tensor:
    """Condition some test points on `earlier` ones and on the `observed` rows, `(points, m)`.

    Returns:
        Side by side: the weights of test points, and the weighted sums of the observations in `columns`,
        `(1 or c, n, k)`, of which each point reads the member that `sets` names.
    """
    kernel, x, noise, scale = data
    if observed.numel() < len(x):
        used, observed = observed.unique(return_inverse=True)
        x, noise, columns, observed = x[used], noise[used], columns[:, used], observed.int()
    m = observed.shape[1]
    indices = torch.cat([earlier.indices[:, :1], len(new_x) + observed, earlier.indices[:, 1:]], -1)
    diagonal = torch.cat([latent_nugget(kernel, new_x), noise / scale])
    weights = conditional_weights(
        kernel, torch.cat([new_x, x]), diagonal, Pattern(indices, earlier.lengths + m)
    )
    own, on_data, on_earlier = weights.split([1, m, earlier.width - 1], -1)
    if len(columns) > 1:
        observed = observed + len(x) * sets.unsqueeze(-1)
    from_data = sparse.multiply(Pattern.from_padded(observed), on_data, columns.flatten(0, 1).double())
    return torch.cat([own, on_earlier, from_data], -1) * scale.double().rsqrt()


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
    # The ratio is one that no regular grid meets exactly.
    gaps = gaps.where(near > 0.1234 * far, 0.0).view(-1, t)
    return (gaps > gaps.topk(count + 1).values[:, -1:]).flatten().nonzero()[:, 0]


def _dense_root(pattern: Pattern, weights: Tensor, t: int) -> Tensor:
    """inv(W) for each set, `(c, t, t)`, where the slots are in sequence."""
    require_small((len(weights), t), "The joint covariance", "Predict at fewer sets of rows at a time.")
    factor = (
        weights.new_zeros(len(weights), t).scatter_add(1, pattern.indices.long() % t, weights).view(-1, t, t)
    )
    return torch.linalg.solve_triangular(factor, identity_like(factor), upper=False)


def _separate_plans(sets: TestSets) -> list[Plan]:
    t, whole = sets.rows.shape[1], sets.pattern
    parts = zip(
        sets.rows,
        (whole.indices % t).split(t),
        whole.lengths.split(t),
        (whole.order % t).split(t),
        strict=True,
    )
    return [Plan(rows, Pattern(*arrays)) for rows, *arrays in parts]
