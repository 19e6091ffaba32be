"""Puts one member's posterior together from its scheme and the options of prediction."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from gpyx.vecchia.factor.batch import Problem
from gpyx.vecchia.graph.neighborhoods import Neighborhoods
from gpyx.vecchia.latent.system import LatentSystem
from gpyx.vecchia.predict.exact import DensePosterior, ExactMeans
from gpyx.vecchia.predict.latent import LatentPosterior
from gpyx.vecchia.predict.posterior import MemberPosterior
from gpyx.vecchia.predict.regression import Regressor
from gpyx.vecchia.scheme import auto
from gpyx.vecchia.scheme.cache import Scheme
from gpyx.vecchia.scheme.knots import Knots, KnotSequence
from gpyx.vecchia.scheme.likelihood import sums
from gpyx.vecchia.scheme.operator import Covariance, packed
from gpyx.vecchia.scheme.sites import Merged


class Request(NamedTuple):
    """How to predict. The last two say whether more knots and neighbours may be taken."""

    kind: str
    num_nearest: int
    max_dense_rows: int
    has_maximin_order: bool
    may_add_knots: bool
    may_add_neighbors: bool


@torch.no_grad()
def neighborhoods(problem: Problem, request: Request, order: Tensor | None = None) -> Neighborhoods:
    """`order` is the scheme's, if there is one."""
    kernel, x, *_ = problem
    points = kernel.point_set(x)
    if request.kind == "nearest":
        return Neighborhoods([points], torch.arange(len(x), device=x.device))
    order = order if order is not None and request.has_maximin_order else points.maximin()
    return Neighborhoods([points, *kernel.summand_sets(x)], order)


def on_latent_values(
    problem: Problem, system: LatentSystem, request: Request, targets: Tensor
) -> MemberPosterior:
    """For float64 `targets`, `(c, n, k)`."""
    latent = problem._replace(noise=torch.zeros_like(problem.noise))
    return LatentPosterior(
        Regressor(latent, neighborhoods(latent, request), request.num_nearest), system, targets
    )


def on_observations(
    whole: Problem, scheme: Scheme | None, request: Request, targets: Tensor
) -> MemberPosterior:
    """For float64 `targets`, `(c, n, k)`. Without a scheme there are no sites and no knots."""
    merged = Merged(whole, scheme and scheme.sites)
    problem, targets, count = merged.problem, merged.means(targets), request.num_nearest
    if len(problem.x) <= request.max_dense_rows:
        return DensePosterior(problem, targets)
    search, knots = neighborhoods(problem, request, scheme and scheme.order), None
    if scheme is not None:
        rank = len(scheme.knots)
        if request.may_add_knots or request.may_add_neighbors:
            rank = max(rank, auto.rank_for_gaps(problem, scheme.error)) if request.may_add_knots else rank
            sequence = KnotSequence(problem, scheme.order, len(scheme.knots), by_term=request.may_add_knots)
            rank, count = auto.prediction_remedy(problem, search, sequence, rank, count, request[-2:])
            scheme = scheme._replace(knots=sequence.first(rank)) if rank > len(scheme.knots) else scheme
        knots = Knots.at(problem, scheme.knots)
    regressor = Regressor(problem, search, count, knots, is_plain=request.kind == "nearest")
    approximate = partial(_approximate, regressor, scheme)
    if request.kind != "exact" or scheme is None:
        return approximate(targets)
    with torch.no_grad():
        covariance = Covariance(*packed(problem, scheme._replace(sites=None)))
    return ExactMeans(problem, targets, covariance, approximate)


def _approximate(regressor: Regressor, scheme: Scheme | None, targets: Tensor) -> MemberPosterior:
    if scheme is None or regressor.knots is None:
        return MemberPosterior(regressor, targets, targets[:, :0], targets.new_empty(0, 0))
    weights = sums(regressor.problem, scheme.plan, regressor.knots, targets).weights()
    return MemberPosterior(regressor, targets, weights.mean, weights.inverse_factor.mT)
