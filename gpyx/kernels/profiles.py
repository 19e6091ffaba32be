"""Stationary correlation functions of the squared distance, with their derivatives.

The formulas use only arithmetic, `.exp()` and `.sqrt()`, so the same source runs on tensors and,
compiled by Numba, on SIMD lanes.
"""

from math import sqrt
from typing import Any

RBF, MATERN_12, MATERN_32, MATERN_52 = range(4)
MATERN_BY_SMOOTHNESS = {0.5: MATERN_12, 1.5: MATERN_32, 2.5: MATERN_52}

_SQRT_3, _SQRT_5 = sqrt(3), sqrt(5)


def evaluate_profile(profile: int, squared_distance: Any) -> tuple[Any, Any]:
    """Return the correlation and its derivative by the squared distance, elementwise."""
    if profile == RBF:
        value = (squared_distance * -0.5).exp()
        return value, value * -0.5
    # The offset keeps derivatives finite at coincident points, where they multiply a zero difference.
    distance = (squared_distance + 1e-30).sqrt()
    if profile == MATERN_12:
        value = (distance * -1.0).exp()
        return value, value * -0.5 / distance
    if profile == MATERN_32:
        decay = (distance * -_SQRT_3).exp()
        return (distance * _SQRT_3 + 1.0) * decay, decay * -1.5
    decay = (distance * -_SQRT_5).exp()
    linear = distance * _SQRT_5 + 1.0
    return (linear + squared_distance * (5 / 3)) * decay, linear * decay * (-5 / 6)
