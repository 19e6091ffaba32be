"""The evidence as a function of the kernel's parameters, with the precisions and the noise profiled out.

At the profiled optimum their derivatives vanish, so the gradient is that of the sums alone.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from gpyx.linalg.low_rank import TINY
from gpyx.rvm.search.evidence import ActiveSet, refine
from gpyx.rvm.search.problems import Problem

PROFILE_TOLERANCE, PROFILE_STEPS = 0.003, 10  # in nats and Newton steps, for the precisions in each call
SIGNAL_GRID = -3, 11, 400  # `logspace` of the signal-to-noise ratios to try, along the strongest direction


class ProfiledEvidence:
    """For a fixed set of columns, each with its own precision. A call costs O(n r^2).

    Attributes:
        best: The active set of the best call so far, from which each call starts.

    Args:
        problem: In classification, its Gaussian approximation is held as it is.
        columns: Evaluates the candidates `index` at the current parameters, differentiably.
    """

    def __init__(self, problem: Problem, columns: Callable[[Tensor], Tensor], start: ActiveSet) -> None:
        self._weighting, self._columns, self.best = problem.weighting, columns, start

    def __call__(self) -> Tensor:
        index, order = self.best.index.sort()
        sums = self._weighting.bordered(self._columns(index), index)
        values = sums.detach()
        active = ActiveSet(index, self.best.ratio[order], values[:-1], values[-1], self.best.targets)
        if active.is_valid:
            active = refine(active, PROFILE_TOLERANCE, PROFILE_STEPS)
        if active.beats(self.best):
            self.best = active
        kept = torch.searchsorted(index, active.index)
        return _with_gradient(active, sums[kept][:, kept], sums[-1, kept])


def shared_evidence(problem: Problem, columns: Tensor, index: Tensor) -> Tensor:
    """For the candidates `index` with one precision between them. Cost: O(n k^2 + k^3).

    This is a Gaussian process with two more parameters, which cannot overfit as many precisions can.
    """
    sums, targets = problem.weighting.bordered(columns, index), problem.targets
    gram, projection = sums.detach()[:-1], sums.detach()[-1]
    if not gram.sum().isfinite():
        return sums.sum()
    eigenvalues, directions = torch.linalg.eigh(gram)
    eigenvalues = eigenvalues.clamp_min(0)
    ratios = torch.logspace(*SIGNAL_GRID, dtype=gram.dtype, device=gram.device) / (eigenvalues[-1] + TINY)
    growth = 1 + torch.outer(ratios, eigenvalues)
    misfit = targets.square - ratios * (growth.reciprocal() @ (projection @ directions).square())
    noise = (misfit / targets.num_rows).clamp(targets.min_noise, targets.max_noise)
    best = (targets.num_rows * noise.log() + misfit / noise + growth.log().sum(-1)).argmin()
    active = ActiveSet(index, ratios[best].expand(len(index)), gram, projection, targets)
    return _with_gradient(active, sums[:-1], sums[-1])


def _with_gradient(active: ActiveSet, gram: Tensor, projection: Tensor) -> Tensor:
    """The evidence of `active`, with the gradient that reaches it through its sums."""
    weights, root = active.weights, active.covariance_root
    second_moment = torch.addr(root @ root.mT, weights, weights)
    linear = (weights @ projection - (second_moment * gram).sum() / 2) / active.noise
    return active.log_evidence + (linear - linear.detach())
