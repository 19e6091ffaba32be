"""A member's prior of the latent values under its scheme, for non-Gaussian data."""

import torch
from torch import Tensor

from gpyx.linalg.low_rank import jittered_cholesky
from gpyx.observations.smoothers import AtLocations, Independent, Locations, Prior, WithLowRank
from gpyx.vecchia.factor.batch import Problem
from gpyx.vecchia.factor.conditionals import latent_nugget
from gpyx.vecchia.latent.layout import LatentPlan
from gpyx.vecchia.latent.system import LatentPrior


def exact_prior(problem: Problem) -> Prior:
    """For so few rows that dense algebra is quicker than sparse bookkeeping. Cost: O(n^3) a step."""
    kernel, x, _, scale = problem
    root, _ = jittered_cholesky(kernel.cross(x, x) + latent_nugget(kernel.variances(x)).diag())
    return WithLowRank(scale.double().sqrt() * root, Independent(torch.zeros_like(root[0])))


def sparse_prior(problem: Problem, plan: LatentPlan, features: Tensor | None) -> Prior:
    """In the caller's order. Knots explain `features @ features.T` of the kernel, and the plan the rest."""
    kernel, x, _, scale = problem
    rest = AtLocations(LatentPrior(kernel, x, scale, plan, features), Locations(plan.slots, len(x)))
    return rest if features is None else WithLowRank(scale.double().sqrt() * features, rest)
