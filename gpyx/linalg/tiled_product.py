"""A one-thread float64 matrix product on AVX-512 or AVX2 registers, which can skip a triangle.

No library serves as well. Torch offers no triangular product, and its MKL uses half the register width on AMD
processors. SciPy's BLAS has `dtrmm` and `dsyrk`, but its wrappers hold the GIL, so our threads would run one
at a time; and `dsyrk` takes no weights of both signs, which FIC's gradient has.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gpyx.parallel.compiler import compiled
from gpyx.parallel.simd import HAS_WIDE_REGISTERS, emit_repeated

FULL, LOWER_LEFT, UPPER_LEFT, LOWER_RESULT = range(4)
"""What may be skipped: nothing, the zeros of a triangular left factor, or the upper part of the result."""

# The sums of a tile take three quarters of the registers, which leaves enough for the operands.
_HEIGHT = 6
_LANES, _VECTORS = (8, 4) if HAS_WIDE_REGISTERS else (4, 2)
_WIDTH = _LANES * _VECTORS
_PANELS = 32 // _WIDTH  # so 32 columns of the right factor are in the cache at a time
_LINE = 64  # the bytes of a cache line, at which the scratch memory starts
# An unsigned index spares the test for a negative one.
_u = np.uint64


@intrinsic
def _multiply_tile(
    typing_context: Any, left: Any, top: Any, panel: Any, start: Any, stop: Any, tile: Any
) -> Any:
    """`tile = left[top : top + _HEIGHT, start:stop] @ panel[start:stop]`, the last row repeated."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        left, panel, tile = (
            context.make_array(signature.args[index])(context, builder, arguments[index])
            for index in (0, 2, 5)
        )
        top, start, stop = (arguments[index] for index in (1, 3, 4))
        vector, integer = ir.VectorType(ir.DoubleType(), _LANES), top.type

        def vector_at(array: Any, index: Any) -> Any:
            return builder.gep(builder.bitcast(array.data, vector.as_pointer()), [index], source_etype=vector)

        num_rows, row_length = cgutils.unpack_tuple(builder, left.shape)
        offsets = []
        for i in range(_HEIGHT):
            row = builder.add(top, integer(i))
            row = builder.select(
                builder.icmp_signed("<", row, num_rows), row, builder.sub(num_rows, integer(1))
            )
            offsets.append(builder.mul(row, row_length))
        sums = [cgutils.alloca_once_value(builder, vector(None)) for _ in range(_HEIGHT * _VECTORS)]
        with cgutils.for_range(builder, stop, start) as loop:
            first = builder.mul(loop.index, integer(_VECTORS))
            columns = [
                builder.load(vector_at(panel, builder.add(first, integer(j))), align=8, typ=vector)
                for j in range(_VECTORS)
            ]
            for i, offset in enumerate(offsets):
                entry = builder.load(builder.gep(left.data, [builder.add(offset, loop.index)]))
                entry = emit_repeated(builder, entry, _LANES)
                for column, total in zip(columns, sums[i * _VECTORS :], strict=False):
                    term = builder.fmul(entry, column, flags=("contract",))
                    builder.store(builder.fadd(builder.load(total), term, flags=("contract",)), total)
        for index, total in enumerate(sums):
            builder.store(builder.load(total), vector_at(tile, integer(index)), align=8)

    return types.void(left, types.intp, panel, types.intp, types.intp, tile), generate


@compiled
def multiply(left: np.ndarray, right: np.ndarray, result: np.ndarray, shape: int) -> None:
    """Set `result` to `left @ right`; for `LOWER_RESULT`, add `left @ right.T` to its lower triangle.

    Entries just above that triangle change too. All three are C-contiguous float64 matrices, and their
    shapes are not checked.
    """
    depth = left.shape[1]
    num_rows, num_columns = result.shape
    memory = np.zeros((_PANELS * depth + _HEIGHT) * _WIDTH + _LINE // 8)
    aligned = memory[(_LINE - np.int64(memory.ctypes.data) % _LINE) % _LINE // 8 :]
    tile, panels = aligned[: _HEIGHT * _WIDTH], aligned[_HEIGHT * _WIDTH :]
    for first in range(0, num_columns, _PANELS * _WIDTH):
        last = min(first + _PANELS * _WIDTH, num_columns)
        # A contiguous copy of these columns stays in the cache while the left factor streams past.
        for column in range(first, last, _WIDTH):
            width, panel = min(_WIDTH, last - column), panels[(column - first) * depth :]
            for k in range(depth):
                for j in range(width):
                    entry = (
                        right[_u(column + j), _u(k)]
                        if shape == LOWER_RESULT
                        else right[_u(k), _u(column + j)]
                    )
                    panel[_u(k * _WIDTH + j)] = entry
        for top in range(first if shape == LOWER_RESULT else 0, num_rows, _HEIGHT):
            start = top if shape == UPPER_LEFT else 0
            stop = min(top + _HEIGHT, depth) if shape == LOWER_LEFT else depth
            for column in range(first, min(last, top + _HEIGHT) if shape == LOWER_RESULT else last, _WIDTH):
                _multiply_tile(left, top, panels[(column - first) * depth :], start, stop, tile)
                for i in range(min(_HEIGHT, num_rows - top)):
                    for j in range(min(_WIDTH, last - column)):
                        old = result[_u(top + i), _u(column + j)] if shape == LOWER_RESULT else 0.0
                        result[_u(top + i), _u(column + j)] = old + tile[_u(i * _WIDTH + j)]
