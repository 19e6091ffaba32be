"""The explicit inverse of a Vecchia covariance, for leave-one-out and random intercepts."""

from torch import Tensor

from gpyx.bridge.precision import precision_of
from gpyx.linalg.entries import Entries
from gpyx.linalg.precision import Precision
from gpyx.vecchia.factor.batch import Batch, Problem
from gpyx.vecchia.factor.plan import Plan
from gpyx.vecchia.graph.rules import GraphRule
from gpyx.vecchia.kernel import VecchiaKernel
from gpyx.vecchia.scheme.cache import Scheme
from gpyx.vecchia.scheme.operator import packed
from gpyx.vecchia.scheme.sites import Merged


@precision_of.register
def _precision(kernel: VecchiaKernel, x: Tensor, noise: Tensor, widening: float = 1) -> Precision:
    """Under the response variant, which alone has a sparse one."""
    batch = Batch(kernel.base_kernel, x, noise, x.new_ones(()))
    (problem,), (scheme,) = batch, kernel._schemes(batch)
    if widening > 1 and kernel.plans.rule.is_named("auto") and scheme.neighbors == "nearest":
        scheme = _with_nearest(round(widening * kernel.num_neighbors), problem, scheme)
    packing, array = packed(problem, scheme)
    plan = packing.plan
    weights, whitened = array[: len(plan.rows), 2:].split([plan.width, packing.rank], 1)
    factor = Entries.by_row(plan.pattern.indices, weights, len(weights))
    return Precision(factor, whitened, -2 * weights[:, 0].log().sum(), packing.slot_of_row, array[:, 0])


def _with_nearest(count: int, problem: Problem, scheme: Scheme) -> Scheme:
    points = problem.kernel.point_set(Merged(problem, scheme.sites).problem.x)
    graph = GraphRule(count, "maximin", "nearest").build(points, scheme.order)
    return scheme._replace(plan=Plan.from_graph(graph, points.spatial_order))
