"""FIC as a prior of latent values, for non-Gaussian data."""

import torch
from torch import Tensor

from gpyx.fic.process import Prior
from gpyx.guards.checks import require_small
from gpyx.linalg.members import Members
from gpyx.observations.smoothers import Independent, WithLowRank
from gpyx.parallel.ranks import current_ranks


def latent_priors(prior: Prior, x: Tensor, batch_shape: torch.Size) -> list[WithLowRank]:
    """One for each entry of the batch. The iteration visits the rows many times, so it keeps their features.

    Cost: O(n u) memory, and O(n u^2) time a step.
    """
    if prior.kernel.training and current_ranks() is not None:
        raise ValueError("gpyx.sharded() needs Gaussian noise. Fit other observations in one process.")
    require_small(
        (*batch_shape, x.shape[-2], prior.rank), "The low-rank factor", "Use fewer inducing points."
    )
    factor, diagonal = prior.parts(x.double(), training=False)
    members, is_bound = Members(batch_shape), prior.approximation == "variational"
    pairs = zip(members.unbind(factor, 2), members.unbind(diagonal, 1), strict=True)
    return [WithLowRank(part, Independent(variances, is_ignored=is_bound)) for part, variances in pairs]
