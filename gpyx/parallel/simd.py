"""What the processor offers, and LLVM instructions on SIMD vectors that several compiled loops emit."""

from typing import Any

import torch
from llvmlite import ir

HAS_WIDE_REGISTERS = torch.backends.cpu.get_cpu_capability() == "AVX512"


def emit_repeated(builder: Any, value: Any, count: int) -> Any:
    """A vector of `count` copies of a scalar."""
    first = builder.insert_element(ir.VectorType(value.type, count)(ir.Undefined), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), count)(None))


def emit_at_most(builder: Any, left: Any, right: Any) -> Any:
    """An int64 with one bit for each entry, set where `left <= right`."""
    bits = builder.bitcast(builder.fcmp_ordered("<=", left, right), ir.IntType(left.type.count))
    return builder.zext(bits, ir.IntType(64))
