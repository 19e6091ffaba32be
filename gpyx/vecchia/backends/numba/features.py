"""Products of the rows of a matrix of features, `(variables, u)`, where u is a multiple of the lanes."""

from typing import Any

import numpy as np
from numpy import ndarray
from torch import Tensor
from torch.nn.functional import pad

from gpyx.parallel.compiler import floats, inlined
from gpyx.parallel.simd import HAS_WIDE_REGISTERS
from gpyx.vecchia.backends.numba.lanes import LANES, broadcast, load, total


def whole_lanes(features: Tensor | None) -> ndarray:
    """With zero columns added where they are needed."""
    if features is None:
        return np.empty((0, 0))
    missing = -features.shape[1] % LANES
    return floats(pad(features, (0, missing)) if missing else features)


@inlined
def four_rows(rows: ndarray, first: int, last: int, features: ndarray) -> tuple[int, int, int, int]:
    """The vectors at which four rows' features begin, from `first` on. `last` stands in for later rows."""
    size = features.shape[1] // LANES
    a, b, c, d = first, min(first + 1, last), min(first + 2, last), min(first + 3, last)
    return rows[a] * size, rows[b] * size, rows[c] * size, rows[d] * size


@inlined
def four_products(features: ndarray, start: int, starts: Any) -> Any:
    """Of one row with four others."""
    sums = _zeros()
    for step in range(features.shape[1] // LANES):
        sums = _add_products(sums, load(features, start + step), _load_four(features, starts, step))
    return _totals(sums)


@inlined
def sixteen_products(features: ndarray, steps: Any, left: Any, right: Any) -> Any:
    """Of four rows with four others, over the vectors `range(*steps)`. Each load serves four products."""
    if not HAS_WIDE_REGISTERS:
        # Sixteen sums would not fit in the registers of AVX2.
        p, q = (
            _two_by_two(features, steps, left[:2], right[:2]),
            _two_by_two(features, steps, left[:2], right[2:]),
        )
        r, s = (
            _two_by_two(features, steps, left[2:], right[:2]),
            _two_by_two(features, steps, left[2:], right[2:]),
        )
        return p[:2] + q[:2] + p[2:] + q[2:] + r[:2] + s[:2] + r[2:] + s[2:]
    a = b = c = d = _zeros()
    for step in range(steps[0], steps[1]):
        own, others = _load_four(features, left, step), _load_four(features, right, step)
        a, b = _add_products(a, own[0], others), _add_products(b, own[1], others)
        c, d = _add_products(c, own[2], others), _add_products(d, own[3], others)
    return _totals(a) + _totals(b) + _totals(c) + _totals(d)


@inlined
def _two_by_two(features: ndarray, steps: Any, left: Any, right: Any) -> Any:
    a, b, c, d = _zeros()
    for step in range(steps[0], steps[1]):
        x, y = load(features, left[0] + step), load(features, left[1] + step)
        u, v = load(features, right[0] + step), load(features, right[1] + step)
        a, b, c, d = a + x * u, b + x * v, c + y * u, d + y * v
    return _totals((a, b, c, d))


@inlined
def _zeros() -> Any:
    zero = broadcast(0.0)
    return zero, zero, zero, zero


@inlined
def _load_four(features: ndarray, starts: Any, step: int) -> Any:
    a, b, c, d = starts
    return (
        load(features, a + step),
        load(features, b + step),
        load(features, c + step),
        load(features, d + step),
    )


@inlined
def _add_products(sums: Any, x: Any, y: Any) -> Any:
    return sums[0] + x * y[0], sums[1] + x * y[1], sums[2] + x * y[2], sums[3] + x * y[3]


@inlined
def _totals(sums: Any) -> Any:
    return total(sums[0]), total(sums[1]), total(sums[2]), total(sums[3])
