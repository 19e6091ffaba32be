"""A single-precision test that rules out most points, so that few exact distances are computed.

Points are snapped to integers that float32 holds exactly. Snapping adds at most sqrt(d) to a distance, and
clipping only shortens it, so the test never rules out a point that is within the bound.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from gpyx.parallel.compiler import inlined
from gpyx.parallel.simd import emit_at_most, emit_repeated
from gpyx.vecchia.backends.numba.lanes import LANES, LANES_TYPE, broadcast, load, scratch
from gpyx.vecchia.backends.numba.search import rounded

_WIDTH = 2 * LANES
_SINGLES = ir.VectorType(ir.FloatType(), _WIDTH)

STRIP = 4 * _WIDTH
"""Points that are tested side by side, one for each bit of an integer."""


class Grid(NamedTuple):
    origin: np.ndarray  # (d,)
    unit: float

    @classmethod
    def around(cls, rows: np.ndarray) -> Grid:
        """Outliers, such as codes for missing values, are clipped, or they would coarsen the whole grid."""
        sample = rows[:: 1 + len(rows) // 512]
        origin = np.median(sample, 0)
        deviations = np.abs(sample - origin)
        radius = np.median(deviations, 0).max() or deviations.max()
        return cls(origin, float(radius) / 2**17 or 1.0)

    def snap(self, rows: np.ndarray) -> np.ndarray:
        return np.rint((rows - self.origin) / self.unit).clip(-(2**23), 2**23).astype(np.float32)


def as_strips(snapped: np.ndarray, members: np.ndarray) -> np.ndarray:
    """The coordinates of `members` as `(strips, d, STRIP)`, aligned with the cache lines."""
    coordinates = snapped[members.reshape(-1, STRIP)].transpose(0, 2, 1)
    strips = scratch(coordinates.size // _WIDTH).view(np.float32).reshape(coordinates.shape)
    strips[:] = coordinates
    return strips


@inlined
def exact_distance(first: np.ndarray, i: int, second: np.ndarray, j: int) -> float:
    """The rounded squared distance between two rows."""
    total = 0.0
    for column in range(first.shape[1]):
        total += (first[np.uint64(i), column] - second[np.uint64(j), column]) ** 2
    return rounded(total)


@inlined
def on_grid(distance: float, unit: float, d: int) -> np.float32:
    """The most that `within` can compute for points at this squared distance."""
    return np.float32((np.sqrt(distance) / unit + 1.01 * np.sqrt(d)) ** 2 * (1 + (d + 8) * 2.0**-23))


@inlined
def within(strips: np.ndarray, strip: int, snapped: np.ndarray, row: int, bounds: Any) -> int:
    """One bit for each point of a strip that may be within its bound of a row.

    `bounds` comes from `one_bound` or `own_bounds`. Four independent sums keep the pipelines full.
    """
    a = b = c = e = broadcast(0.0)
    for column in range(snapped.shape[1]):
        start, value = 4 * (strip * snapped.shape[1] + column), _repeated(snapped[np.uint64(row), column])
        a, b = _add_square(a, load(strips, start), value), _add_square(b, load(strips, start + 1), value)
        c, e = _add_square(c, load(strips, start + 2), value), _add_square(e, load(strips, start + 3), value)
    low = _at_most(a, bounds[0]) | _at_most(b, bounds[1]) << _WIDTH
    return low | (_at_most(c, bounds[2]) | _at_most(e, bounds[3]) << _WIDTH) << 2 * _WIDTH


@inlined
def one_bound(bound: np.float32) -> Any:
    lanes = _repeated(bound)
    return lanes, lanes, lanes, lanes


@inlined
def own_bounds(bounds: np.ndarray, strip: int) -> Any:
    """From a float32 array with an entry for each point."""
    start = 4 * strip
    return load(bounds, start), load(bounds, start + 1), load(bounds, start + 2), load(bounds, start + 3)


# These read the bits of eight float64 lanes as sixteen float32 values.


@intrinsic
def _repeated(typing_context: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        singles = emit_repeated(builder, arguments[0], _WIDTH)
        return builder.bitcast(singles, context.get_value_type(LANES_TYPE))

    return LANES_TYPE(types.float32), generate


@intrinsic
def _add_square(typing_context: Any, total: Any, left: Any, right: Any) -> Any:
    """`total + (left - right) ** 2`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        total, left, right = (builder.bitcast(argument, _SINGLES) for argument in arguments)
        difference = builder.fsub(right, left)
        square = builder.fmul(difference, difference, flags=("contract",))
        return builder.bitcast(builder.fadd(total, square, flags=("contract",)), arguments[0].type)

    return total(total, left, right), generate


@intrinsic
def _at_most(typing_context: Any, left: Any, right: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit_at_most(builder, *(builder.bitcast(part, _SINGLES) for part in arguments))

    return types.int64(left, right), generate
