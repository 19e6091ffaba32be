"""A Numba type for eight float64 values in SIMD registers.

A block is too small to vectorise inside, so eight are processed side by side, one in each lane. Code on
lanes reads like scalar code, and does not depend on the auto-vectoriser or on a vector maths library.
LLVM splits the vector where the processor's registers are narrower.
"""

import operator
from collections.abc import Callable
from math import factorial, log
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, overload_method, register_model

from gpyx.parallel.compiler import compiled
from gpyx.parallel.simd import emit_repeated

LANES = 8

_VECTOR = ir.VectorType(ir.DoubleType(), LANES)
_INTEGERS = ir.VectorType(ir.IntType(64), LANES)
_FUSABLE = ("contract",)


class _LanesType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="Lanes")


LANES_TYPE = _LanesType()


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _VECTOR)


@compiled
def scratch(rows: int) -> np.ndarray:
    """Zeros of shape `(rows, LANES)`, with each row on its own cache line."""
    memory = np.zeros((rows + 1) * LANES)
    start = (64 - np.int64(memory.ctypes.data) % 64) % 64 // 8
    return memory[start : start + rows * LANES].reshape((rows, LANES))


def _row_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.gep(builder.bitcast(data, _VECTOR.as_pointer()), [arguments[1]], source_etype=_VECTOR)


@intrinsic
def load(typing_context: Any, array: Any, row: Any) -> Any:
    """Row `row` of a C-contiguous array, read as float64 of shape `(rows, LANES)`. Not bounds-checked."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_row_pointer(context, builder, signature, arguments), align=8, typ=_VECTOR)

    return LANES_TYPE(array, types.intp), generate


@intrinsic
def store(typing_context: Any, array: Any, row: Any, value: Any) -> Any:
    """The inverse of `load`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[2], _row_pointer(context, builder, signature, arguments), align=8)

    return types.void(array, types.intp, LANES_TYPE), generate


def _lanewise(emit: Callable[..., Any]) -> Callable[..., Any]:
    """Make the typing rule and code of an intrinsic whose operands are lanes, or scalars to broadcast."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pairs = zip(signature.args, arguments, strict=True)
        operands = [
            value if kind == LANES_TYPE else emit_repeated(builder, value, LANES) for kind, value in pairs
        ]
        return emit(builder, *operands)

    return lambda *kinds: (
        LANES_TYPE(*(kind if kind == LANES_TYPE else types.float64 for kind in kinds)),
        generate,
    )


def _define_arithmetic(instruction: str, *operators: Callable[..., Any]) -> None:
    @intrinsic
    def apply(typing_context: Any, left: Any, right: Any) -> Any:
        return _lanewise(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=_FUSABLE))(
            left, right
        )

    for function in operators:
        overload(function)(lambda a, b: (lambda a, b: apply(a, b)) if LANES_TYPE in (a, b) else None)


_define_arithmetic("fadd", operator.add, operator.iadd)
_define_arithmetic("fsub", operator.sub, operator.isub)
_define_arithmetic("fmul", operator.mul, operator.imul)
_define_arithmetic("fdiv", operator.truediv)


@intrinsic
def broadcast(typing_context: Any, value: Any) -> Any:
    """The same number in every lane."""
    return _lanewise(lambda builder, lanes: lanes)(value)


@intrinsic
def zero_unless_greater(typing_context: Any, left: Any, right: Any, value: Any) -> Any:
    """`value` in the lanes where `left > right`, and zero in the others."""

    def emit(builder: Any, a: Any, b: Any, kept: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", a, b), kept, _VECTOR(None))

    return _lanewise(emit)(left, right, value)


@intrinsic
def total(typing_context: Any, value: Any) -> Any:
    """The sum over the lanes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(ir.DoubleType(), [ir.DoubleType(), _VECTOR])
        function = cgutils.get_or_insert_function(
            builder.module, kind, f"llvm.vector.reduce.fadd.v{LANES}f64"
        )
        return builder.call(function, [ir.DoubleType()(-0.0), arguments[0]], fastmath=("reassoc",))

    return types.float64(LANES_TYPE), generate


@intrinsic
def _sqrt(typing_context: Any, value: Any) -> Any:
    def emit(builder: Any, x: Any) -> Any:
        kind = ir.FunctionType(_VECTOR, [_VECTOR])
        return builder.call(
            cgutils.get_or_insert_function(builder.module, kind, f"llvm.sqrt.v{LANES}f64"), [x]
        )

    return _lanewise(emit)(value)


@intrinsic
def _exp(typing_context: Any, value: Any) -> Any:
    """exp(x) for x <= 0, to about one unit in the last place, as 2^k exp(r) with |r| <= log(2) / 2."""

    def emit(builder: Any, x: Any) -> Any:
        def constant(number: float) -> Any:
            return _VECTOR([number] * LANES)

        def multiply_add(a: Any, b: Any, c: Any) -> Any:
            return builder.fadd(builder.fmul(a, b, flags=_FUSABLE), c, flags=_FUSABLE)

        # Adding this rounds to an integer, and leaves k + 1023 in the low bits.
        rounder = 1.5 * 2**52 + 1023
        shifted = multiply_add(x, constant(1 / log(2)), constant(rounder))
        k = builder.fsub(shifted, constant(rounder))
        r = multiply_add(k, constant(-log(2)), x)
        series = constant(1 / factorial(12))
        for power in range(11, -1, -1):
            series = multiply_add(series, r, constant(1 / factorial(power)))
        two_to_k = builder.shl(builder.bitcast(shifted, _INTEGERS), _INTEGERS([52] * LANES))
        result = builder.fmul(series, builder.bitcast(two_to_k, _VECTOR))
        # Flushing early keeps slow subnormal numbers out of the products that follow.
        return builder.select(builder.fcmp_ordered("<", x, constant(-80.0)), _VECTOR(None), result)

    return _lanewise(emit)(value)


overload_method(_LanesType, "sqrt")(lambda value: lambda value: _sqrt(value))
overload_method(_LanesType, "exp")(lambda value: lambda value: _exp(value))
