"""The iteration that finds the mode of a posterior, for non-Gaussian observations.

About a point, the log-likelihood is close to that of Gaussian data, and the posterior mean given those is
the next point. A caller proposes that step, in latent values or in weights; this decides how far to go.
"""

from collections.abc import Callable
from math import inf, isnan

import torch
from linear_operator.utils.errors import NotPSDError
from torch import Tensor

TOLERANCE = 1e-7
"""A step of this size ends the iteration."""

STALL_SIZE, STALL_STEPS = 1e-4, 3
"""Steps below this size that have not shrunk for so many turns are rounding error, and end it too."""

MAX_ITERATIONS = 300
MAX_HALVINGS = 20

SWING = 0.5
"""A step swings if it undoes this share of the one before."""

RECOVERY = 1.2
"""The factor by which steps lengthen again while they do not swing."""


def iterate(
    propose: Callable[[Tensor], tuple[Tensor, float]],
    point: Tensor,
    objective: Callable[[Tensor], float] | None = None,
) -> Tensor:
    """Follow steps from `point`, a vector, to where they vanish.

    Args:
        propose: Returns the full step from a point, and its size in units that suit `TOLERANCE`.
        objective: If the steps climb a function, each is halved until it gains. Without one, as when the
            prior depends on the point, steps are shortened while they swing to and fro.
    """
    length, last_step, smallest, since_smallest = 1.0, torch.zeros_like(point), inf, 0
    value = -inf if objective is None else objective(point)
    for _ in range(MAX_ITERATIONS):
        step, size = propose(point)
        smallest, since_smallest = (size, 0) if size < smallest else (smallest, since_smallest + 1)
        if size < TOLERANCE or (size < STALL_SIZE and since_smallest >= STALL_STEPS):
            return point + length * step
        if isnan(size):
            break
        if objective is None:
            is_swinging = step @ last_step < -SWING * (last_step @ last_step)
            length = length / 2 if is_swinging else min(1.0, RECOVERY * length)
            point, last_step = point + length * step, step
            continue
        for halvings in range(MAX_HALVINGS):
            trial = point + step / 2**halvings
            if (reached := objective(trial)) > value:
                point, value = trial, reached
                break
        else:
            return point
    raise NotPSDError("The mode of the latent values was not found. Start from a smaller output scale.")
