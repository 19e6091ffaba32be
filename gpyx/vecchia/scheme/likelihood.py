"""The likelihood of a scheme, from sums over parts of its rows: those of a rank, and chunks of them."""

from functools import reduce

from torch import Tensor

from gpyx.guards.adjoints import recomputed
from gpyx.linalg.low_rank import Sums, trying_single
from gpyx.linalg.single import prefers_single
from gpyx.parallel.ranks import Ranks
from gpyx.vecchia.factor.batch import Batch, Problem
from gpyx.vecchia.factor.conditionals import rescaled
from gpyx.vecchia.factor.operator import whiten_copies
from gpyx.vecchia.factor.shortcuts import exact_inv_gram_logdet, in_one_pass
from gpyx.vecchia.factor.sparse import InverseFactor, multiply
from gpyx.vecchia.scheme.cache import Scheme
from gpyx.vecchia.scheme.knots import Knots, features_at
from gpyx.vecchia.scheme.shards import Shard
from gpyx.vecchia.scheme.sites import Merged

MAX_KEPT_FEATURES, FEATURES_PER_CHUNK = 2**25, 2**23
"""Beyond this many of the knots' features, they are computed in chunks, and again in the backward pass."""

GPU_FEATURES = 2**28
"""Stands for both on a GPU, where each chunk costs its launches."""


def inv_gram_logdet(
    batch: Batch, schemes: list[Scheme], ranks: Ranks | None, columns: Tensor, *, is_density: bool = False
) -> tuple[Tensor, Tensor]:
    """As in `StructuredLinearOperator`, in float64. Cost: O(n (m^3 + m^2 u + u^2)).

    Args:
        is_density: Whether the caller is likely to add the two results up. It changes only the speed.
    """
    problems = list(batch)
    gram, logdet = batch.members.map(
        lambda k, copies: _of_member(problems[k], schemes[k], ranks, copies, is_density), columns
    )
    return gram, logdet[..., 0, 0]


def _of_member(
    problem: Problem, scheme: Scheme, ranks: Ranks | None, copies: Tensor, is_density: bool
) -> list[Tensor]:
    merged, columns = Merged(problem, scheme.sites), copies.double()

    def add_up(x: Tensor, noise: Tensor, scale: Tensor, means: Tensor) -> Sums:
        own = Problem(problem.kernel, x, noise, scale)
        return sums(own, scheme.plan, Knots.at(own, scheme.knots), means, is_density)

    inputs = (*merged.problem[1:], merged.means(columns))
    if ranks is None:
        gram, logdet = _in_one_process(merged.problem, scheme, inputs[-1], is_density)
    else:
        gram, logdet = Sums(*ranks.sum(add_up, inputs, problem.kernel.kernel)).inv_gram_logdet()
    more_gram, more_logdet = merged.scatter(columns)
    return [gram + more_gram, (logdet + more_logdet).expand(len(copies), 1, 1)]


def _in_one_process(
    problem: Problem, scheme: Scheme, copies: Tensor, is_density: bool
) -> tuple[Tensor, Tensor]:
    if scheme.is_exact and (result := exact_inv_gram_logdet(problem, copies)):
        return result
    knots, single = Knots.at(problem, scheme.knots), None
    if knots is not None and prefers_single(problem.x):
        single = knots.in_single(problem.noise / problem.scale)

    def add_up(is_single: bool) -> Sums:
        return sums(problem, scheme.plan, single if is_single else knots, copies, is_density)

    return trying_single(add_up, single is not None, len(problem.x))


def sums(
    problem: Problem, plan: Shard, knots: Knots | None, copies: Tensor, is_density: bool = False
) -> Sums:
    """Over the rows of a plan or a shard, for float64 targets `(copies, n, k)`."""
    rank, k = 0 if knots is None else len(knots.whitener), copies.shape[-1]
    shapes = (rank, rank), (len(copies), rank, k), (len(copies), k, k), ()
    if not len(plan.pattern.lengths):
        return Sums(*map(copies.new_zeros, shapes))
    if is_density and not rank and len(copies) == k == 1:
        targets = copies.flatten().index_select(0, plan.rows)
        if both := in_one_pass(problem.take(plan.rows), plan.pattern, targets):
            return Sums._make((*map(copies.new_zeros, shapes[:2]), both[0].view(1, 1, 1), both[1]))

    def over(part: Shard) -> Sums:
        factor, features = whitened_features(problem.take(part.rows), part, knots)
        targets, logdet = whiten_copies(factor, copies.index_select(1, part.rows))
        gram = features.mT @ features if knots is None else knots.gram(features)
        return Sums(gram, (targets.mT @ features).mT, targets.mT @ targets, logdet[0, 0, 0])

    most, per_chunk = (MAX_KEPT_FEATURES, FEATURES_PER_CHUNK) if copies.is_cpu else (GPU_FEATURES,) * 2
    if (size := len(plan.pattern.lengths) * rank) <= most:
        return over(plan)
    count = -(-size // per_chunk)
    if (key := (Shard, count)) not in plan.pattern.cache:
        plan.pattern.cache[key] = [Shard.cut(plan, number, count) for number in range(count)]
    parts = (recomputed(over, part, preserve_rng_state=False) for part in plan.pattern.cache[key])
    return reduce(Sums.plus, parts)


def whitened_features(problem: Problem, plan: Shard, knots: Knots | None) -> tuple[InverseFactor, Tensor]:
    """W for what the knots leave, and W V, for a problem whose rows are the plan's variables."""
    features = features_at(knots, problem.x)
    factor = problem.factor(plan.pattern, features)
    if features is None:
        return factor, factor.weights.new_empty(len(factor.weights), 0)
    return factor, rescaled(multiply(*factor, features), 1 / problem.scale)
