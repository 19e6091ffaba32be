"""The iterations that find a posterior for non-Gaussian observations.

About a point, the log-likelihood is close to that of Gaussian data, and the posterior given those is the next
point. A caller proposes that step, in latent values or in weights; this decides how far to go.
"""

from collections import deque
from collections.abc import Callable
from math import inf, isfinite
from typing import NamedTuple

import torch
from linear_operator.utils.errors import NotPSDError
from torch import Tensor

TOLERANCE = 1e-7
"""A step of this size ends the climb."""

STALL_SIZE, STALL_STEPS = 1e-4, 3
"""Steps below this size that have not shrunk for so many turns are rounding error, and end an iteration."""

MAX_ITERATIONS = 300
MAX_HALVINGS = 20

MEMORY = 6
"""The earlier steps from which `settle` extrapolates."""

SETBACK = 2.0
"""A step that is this many times longer than the last shows that the extrapolation has failed."""

LINEAR_SHARE = 0.5
"""Only steps within this share of their limits are extrapolated from."""

SWING = 0.3
"""A step swings if it undoes this share of one of the two before."""

RECOVERY = 1.2
"""The factor by which steps lengthen again while they do not swing."""

_RIDGE = 1e-10


class _Progress:
    """Tells from the sizes of the steps when to stop, and raises if that time does not come."""

    def __init__(self, tolerance: float) -> None:
        self.tolerance, self._smallest, self._since_smallest, self._count = tolerance, inf, 0, 0

    def is_done(self, size: float) -> bool:
        self._count += 1
        if not isfinite(size) or self._count > MAX_ITERATIONS:
            raise NotPSDError(
                "The mode of the latent values was not found. Start from a smaller output scale."
            )
        self._since_smallest = 0 if size < self._smallest else self._since_smallest + 1
        self._smallest = min(self._smallest, size)
        return size < self.tolerance or (size < STALL_SIZE and self._since_smallest >= STALL_STEPS)


def iterate(
    propose: Callable[[Tensor], tuple[Tensor, float]], point: Tensor, objective: Callable[[Tensor], float]
) -> Tensor:
    """Follow steps from `point` up an objective, halving each until it gains.

    `propose` returns the full step from a point, and its size in units that suit `TOLERANCE`.
    """
    progress, value = _Progress(TOLERANCE), objective(point)
    while True:
        step, size = propose(point)
        if progress.is_done(size):
            return point + step
        for halvings in range(MAX_HALVINGS):
            trial = point + step / 2**halvings
            if (reached := objective(trial)) > value:
                point, value = trial, reached
                break
        else:
            return point


class Step(NamedTuple):
    """What `settle` is offered at a point."""

    full: Tensor
    factors: Tensor  # make its entries comparable
    limits: Tensor  # the most that each entry may move


def settle(propose: Callable[[Tensor], Step], point: Tensor, tolerance: float, share: float = inf) -> Tensor:
    """Follow steps to where they vanish, with no objective to climb, by Anderson's acceleration.

    Args:
        tolerance: Of the length of a step times its factors.
        share: The last step is also at most this share of the first, unless it is below `TOLERANCE`.
    """
    progress, length, last_size = _Progress(tolerance), 1.0, inf
    history, recent = deque[Tensor](maxlen=MEMORY + 1), deque[Tensor](maxlen=2)
    while True:
        step, factors, limits = propose(point)
        size = float((factors * step).norm())
        if not recent:
            progress.tolerance = max(min(tolerance, share * size), TOLERANCE)
        if progress.is_done(size):
            return point + length * step
        is_far = (step.abs() > LINEAR_SHARE * limits).any()
        if is_far or (size > SETBACK * last_size and len(history) > 1):
            history.clear()
        step = step.clamp(-limits, limits)
        if not history:
            is_swinging = any((old * (step + SWING * old) * factors**2).sum() < 0 for old in recent)
            length = length / 2 if is_swinging else min(1.0, RECOVERY * length)
        if not is_far:
            history.append(torch.stack([step, point]))
        move = _extrapolated(history, factors, length) if len(history) > 1 else length * step
        point, last_size = point + move.clamp(-limits, limits), size
        recent.append(step)


def _extrapolated(history: deque[Tensor], factors: Tensor, length: float) -> Tensor:
    """The move from the last point to where a linear model of the recent steps puts the shortest one."""
    step = history[-1][0]
    steps, points = torch.stack(list(history)).diff(dim=0).unbind(1)
    scaled = (steps * factors).flatten(1)
    gram = scaled @ scaled.T
    gram.diagonal().mul_(1 + _RIDGE).add_(torch.finfo(gram.dtype).tiny)
    shares = torch.linalg.solve(gram, scaled @ (step * factors).flatten())
    return length * step - torch.tensordot(shares, points + length * steps, 1)
