"""The joint covariance of new rows whose variances are already known.

What the knots leave of each row's error is regressed on the errors of the nearest earlier new rows. That
chain gives the correlations only: it is scaled to the known variances, so it can neither move a mean nor
inflate a variance.
"""

import numpy as np
import torch
from linear_operator import LinearOperator, settings
from linear_operator.operators import DenseLinearOperator
from torch import Tensor
from torch.nn.functional import pad

from gpyx.guards.checks import require_small
from gpyx.linalg import joint as forms
from gpyx.linalg.low_rank import jittered_cholesky
from gpyx.linalg.triangular import lower_inverse
from gpyx.vecchia.backends.pattern import Pattern
from gpyx.vecchia.backends.torch import search as brute_force
from gpyx.vecchia.factor import sparse
from gpyx.vecchia.factor.plan import Plan
from gpyx.vecchia.graph.points import PointSet
from gpyx.vecchia.graph.rules import Graph
from gpyx.vecchia.predict.regression import Regressor, faded_union
from gpyx.vecchia.scheme.operator import Packing, SchemeLinearOperator

MAX_DENSE_ROWS = forms.MAX_DENSE_ROWS
"""Up to here a set keeps the caller's order, so that appending rows changes nothing for the earlier ones.
BoTorch relies on that. A larger set is put in maximin order, and gets a sparse factor."""

NUM_EARLIER = 30

EARLIER_LISTS = ((1.0, NUM_EARLIER), (1 / 8, 20), (1 / 64, 20))
"""In the caller's order: the share of the earlier rows to search, and how many of them to take."""

LINK_NOISE = 1e-4
"""The share of its variance that an earlier row's error gets as noise, which bounds the chain's weights."""

NEGLIGIBLE_VARIANCE = 1e-6
"""Scaling a sparse chain ignores ancestors that add a smaller share, or it would take quadratic time."""


def dense_covariance(regressor: Regressor, sets: Tensor, variances: Tensor) -> Tensor:
    """Of the errors at `sets`, `(c, t, d)`, whose variances are `(c, t)`. Cost: O(t^3) a set."""
    copies, t = variances.shape
    require_small((copies, t, t), "The joint covariance", "Predict at fewer sets of rows at a time.")
    if t == 1:
        return variances.unsqueeze(-1)
    x, positions = sets.flatten(0, 1), torch.arange(t, device=sets.device)
    coordinates = regressor.problem.kernel.metric(x).unflatten(0, (copies, t))
    # Sets that begin alike, with a baseline, share those rows, unless each needs its gradient.
    is_shared = (sets == sets[:1]).all(0).all(-1).cumprod(0).bool() & (not sets.requires_grad)
    starts = t * torch.arange(copies, device=x.device).view(-1, 1)
    distinct, sources = (starts + positions).where(~is_shared, positions).unique(return_inverse=True)
    # The caller's order may be a raster. Thinned lists then give the wide view that a maximin order has.
    draws, lists = torch.from_numpy(np.random.default_rng(0).random(t)).to(x.device), []
    for share, count in EARLIER_LISTS:
        if len(pool := (draws < share).nonzero()[:, 0]):
            found = brute_force.nearest(
                coordinates[:, pool], coordinates, torch.searchsorted(pool, positions), count
            )
            lists.append((starts.unsqueeze(-1) + pool[found]).where(found >= 0, -1).flatten(0, 1)[distinct])
    table, weights = _links(regressor, x, distinct, lists, variances.flatten())
    root = lower_inverse(weights.new_zeros(copies, t, t).scatter_add(2, table[sources] % t, weights[sources]))
    root = root * (variances.sqrt() / torch.linalg.vector_norm(root, dim=-1)).unsqueeze(-1)
    return root @ root.mT


def sparse_covariance(
    regressor: Regressor, x: Tensor, variances: Tensor, root: Tensor
) -> tuple[Packing, Tensor]:
    """That of the errors at `(t, d)`, plus `root @ root.T`, for a `PosteriorOperator`. Cost: O(t)."""
    require_small((len(x), NUM_EARLIER + root.shape[1]), "The joint covariance", "Use fewer rows at a time.")
    points = PointSet(regressor.problem.kernel.metric(x))
    order = points.maximin()
    plan = Plan.from_graph(Graph(order, points.nearest_earlier(order, NUM_EARLIER)), points.spatial_order)
    slots, ordered = torch.arange(len(x), device=x.device), variances[plan.rows]
    earlier = plan.pattern.indices.long().where(plan.pattern.is_entry, -1)[:, 1:]
    table, weights = _links(regressor, x[plan.rows], slots, [earlier], ordered)
    pattern = Pattern.from_padded(table, plan.pattern.sequence)
    plan, weights = Plan(plan.rows, pattern), weights * ordered.sqrt()[pattern.indices]
    chained = sparse.variances(pattern, weights, NEGLIGIBLE_VARIANCE)
    weights = weights * (chained / ordered).sqrt()[pattern.indices]
    packing, whole = (
        Packing(plan, plan.slots, root.shape[1], knows_variances=True),
        variances + root.square().sum(1),
    )
    return packing, packing.pack(
        torch.ones_like(whole), whole, weights, sparse.multiply(pattern, weights, root[plan.rows])
    )


class PosteriorOperator(SchemeLinearOperator):
    def _root(self) -> LinearOperator:
        if settings.fast_computations.covar_root_decomposition.on():
            return super()._root()
        # BoTorch switches fast roots off, and then takes any root for a Cholesky factor.
        return DenseLinearOperator(jittered_cholesky(self.to_dense().double())[0].to(self.dtype))


def _links(
    regressor: Regressor, x: Tensor, rows: Tensor, lists: list[Tensor], variances: Tensor
) -> tuple[Tensor, Tensor]:
    """A table of `rows` and the earlier rows of `x` that `lists` give each, and the chain's weights on it."""
    problem, chunks = regressor.problem, regressor.chunks(x[rows])
    earlier, fading = faded_union(problem, x[rows], x, lists, [0] * len(lists))
    table = torch.cat([rows.unsqueeze(-1), earlier], 1)
    added, fading = (pad(part, (1, 0)) for part in (LINK_NOISE * variances[earlier] / problem.scale, fading))
    parts = [regressor.link(x, table[chunk], added[chunk], fading[chunk]) for chunk in chunks]
    return table, torch.cat(parts)[torch.cat(chunks).argsort()]
