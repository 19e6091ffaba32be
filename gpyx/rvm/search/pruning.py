"""Pruning during gradient training.

An optimiser moves log(alpha) by a bounded step, so no precision ever reaches infinity, and the model would
stay dense. The evidence says in closed form which columns are better gone, and which should come back.
"""

import torch
from torch import Tensor

from gpyx.rvm.search.evidence import ActiveSet
from gpyx.rvm.search.growth import Shortlist, pull_for
from gpyx.rvm.search.problems import Problem
from gpyx.rvm.search.reestimation import residual_noise

MIN_GAIN_TO_RETURN = 2.0
"""In nats. It is high because the optimiser's precisions lag, which makes any new column look better."""

MIN_NOISE_SHARE = 0.01  # of the optimiser's noise: the least at which columns are judged
NUM_LISTED, MAX_RETURNING = 64, 8  # pruned columns that are looked at closely, and restored, in one revision


def revise(problem: Problem, variances: Tensor) -> ActiveSet | None:
    """Delete up to a quarter of the active columns and add a few others, without lowering the evidence.

    Args:
        problem: With fixed noise. Its first candidates are the active ones.
        variances: Their prior variances.

    Returns:
        The new set, or None if the evidence cannot be computed.
    """
    active = problem.at(torch.arange(len(variances), device=variances.device), variances)
    if active.is_valid:
        # While the optimiser's noise is still too high, it would make needed columns look useless.
        noise = min(max(residual_noise(active), MIN_NOISE_SHARE), 1.0)
        active = active.with_ratio(variances / noise, active.targets.with_noise(noise))
    if not active.is_valid:
        return None
    gamma = active.gamma
    unwanted = (active.excess < -gamma).nonzero()[:, 0]
    weakest = unwanted[gamma[unwanted].argsort()][: 1 + len(active) // 4]
    # Each was judged with the others present, so deleting all at once can lose evidence. Then try half.
    while len(weakest):
        trial = active.with_ratio(active.ratio.index_fill(0, weakest, 0.0))
        if trial.log_evidence >= active.log_evidence:
            active = trial
            break
        weakest = weakest[: len(weakest) // 2]
    grown = Shortlist(problem.sums, active, NUM_LISTED).grow(
        active, MAX_RETURNING, pull_for(MIN_GAIN_TO_RETURN)
    )
    return grown if grown is not None and grown.beats(active) else active
