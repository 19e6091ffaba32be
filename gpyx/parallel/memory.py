"""Large arrays for compiled loops."""

from math import prod

import numpy as np
import torch
from torch import Tensor

_LINE = 64


def host_array(*shape: int, is_zero: bool = False) -> Tensor:
    """In float64, starting on a cache line. NumPy asks for huge pages, which are far cheaper to touch."""
    size = prod(shape)
    memory = (np.zeros if is_zero else np.empty)(size + _LINE // 8)
    start = -memory.ctypes.data % _LINE // 8
    return torch.from_numpy(memory[start : start + size].reshape(shape))
