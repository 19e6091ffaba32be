"""The stationary correlation functions that gpyx evaluates itself, with their derivatives.

Each is a polynomial in s times exp(-s), where s is its rate times the distance r (for RBF, times r^2):

    profile       correlation                 derivative by r^2, over its slope
    RBF           exp(-s)                     exp(-s)
    Matérn 1/2    exp(-s)                     exp(-s) / s
    Matérn 3/2    (1 + s) exp(-s)             exp(-s)
    Matérn 5/2    (1 + s + s^2 / 3) exp(-s)   (1 + s) exp(-s)
"""

from math import e, log2, sqrt
from typing import Any

import torch
from torch import Tensor

RBF, MATERN_12, MATERN_32, MATERN_52 = range(4)
RATES = 0.5, 1.0, sqrt(3), sqrt(5)
SLOPES = -1 / 2, -1 / 2, -3 / 2, -5 / 6
MATERN_BY_SMOOTHNESS = {0.5: MATERN_12, 1.5: MATERN_32, 2.5: MATERN_52}

LEAST_SQUARE = 1e-30
"""Keeps derivatives finite at coincident points, where they multiply a zero difference."""
_LEAST_DISTANCE = 1e-12
"""Below it, points count as coincident at the corner of Matérn 1/2."""
_MAX_HALVINGS = 200
"""Where decay stops, which keeps slow subnormal numbers out of the products that follow."""


def evaluate_profile(profile: int, squared_distance: Any) -> tuple[Any, Any]:
    """Return the correlation and its derivative by the squared distance, elementwise.

    With only arithmetic, `.exp()` and `.sqrt()`, this runs on tensors, on Numba's SIMD lanes and in Triton.
    The constants get no local names, since Triton would round those to float32.
    """
    if profile == RBF:
        decay = (squared_distance * -RATES[profile]).exp()
        return decay, decay * SLOPES[profile]
    distance = (squared_distance + LEAST_SQUARE).sqrt()
    decay = (distance * -RATES[profile]).exp()
    if profile == MATERN_12:
        return decay, decay * SLOPES[profile] / distance
    linear = distance * RATES[profile] + 1.0
    if profile == MATERN_32:
        return linear * decay, decay * SLOPES[profile]
    quadratic = squared_distance * (RATES[profile] * RATES[profile] / 3)
    return (linear + quadratic) * decay, linear * decay * SLOPES[profile]


def plain_profile(profile: int, first: Tensor, second: Tensor) -> Tensor:
    """The correlation between points `(..., d)` that broadcast. Slow, but differentiable to any order."""
    return _OwnSlope.apply(profile, (first - second).square().sum(-1))


class _OwnSlope(torch.autograd.Function):
    """Autograd's slope would lose all its digits at coincident points."""

    @staticmethod
    def forward(ctx: Any, profile: int, squared_distance: Tensor) -> Tensor:
        ctx.profile = profile
        ctx.save_for_backward(squared_distance)
        return evaluate_profile(profile, squared_distance)[0]

    @staticmethod
    def backward(ctx: Any, by_values: Tensor) -> tuple[None, Tensor]:
        return None, by_values * evaluate_profile(ctx.profile, *ctx.saved_tensors)[1]


def stretch(profile: int) -> float:
    """The factor on coordinates that saves `evaluate_in_place` a multiplication."""
    return sqrt(RATES[RBF] * log2(e)) if profile == RBF else RATES[profile]


def evaluate_in_place(profile: int, squared: Tensor) -> tuple[Tensor, Tensor]:
    """The table's two columns for a large array of squared, stretched distances, which it overwrites.

    Torch's `exp2` and `rsqrt` are two to three times faster than its `exp` and `sqrt` on AMD processors.
    """
    if profile == RBF:
        decay = squared.clamp_(0, _MAX_HALVINGS).neg_().exp2_()
        return decay, decay
    squared.clamp_(LEAST_SQUARE**2, (_MAX_HALVINGS / log2(e)) ** 2)
    s = squared.rsqrt().mul_(squared)
    decay = torch.mul(s, -log2(e), out=None if profile == MATERN_52 else squared).exp2_()
    if profile == MATERN_12:
        return decay, (decay / s).masked_fill_(s < _LEAST_DISTANCE, 0.0)
    linear = torch.addcmul(decay, s, decay, out=s)
    if profile == MATERN_32:
        return linear, decay
    return torch.addcmul(linear, squared, decay, value=1 / 3, out=squared), linear
