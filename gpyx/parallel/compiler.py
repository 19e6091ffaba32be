"""How loops are compiled by Numba, and kept on disk.

Numba renews a cached function when its own file changes, but not when a helper that it inlined from another
file does. So each cache file is named after all the gpyx sources that the function's module imports.
"""

import ast
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

_PACKAGE = Path(__file__).parents[1]

inlined = numba.njit(error_model="numpy", no_cfunc_wrapper=True, no_cpython_wrapper=True, forceinline=True)
"""Decorates a helper that only compiled code calls."""


def compiled(function: Callable[..., Any]) -> Any:
    """Decorate a loop that Python calls. It releases the GIL, and is compiled on first use."""
    function.__qualname__ += f"_{_digest(function.__module__)}"
    result = numba.njit(function, nogil=True, error_model="numpy", no_cfunc_wrapper=True)
    # Numba raises this when it finds no folder to write to. The code then lives in memory alone.
    with suppress(RuntimeError):
        result.enable_caching()
    return result


def floats(tensor: Tensor) -> np.ndarray:
    """A contiguous float64 array, so that each loop is compiled once for all dtypes and layouts."""
    return tensor.detach().to("cpu", torch.float64).contiguous().numpy()


@cache
def _digest(module: str) -> str:
    """A hash of the source of this module and of every gpyx module that it imports, however indirectly."""
    modules = [module]
    for name in modules:
        modules += [other for other in _imports(name) if other not in modules]
    return sha256(b"".join(map(_source, modules))).hexdigest()[:16]


@cache
def _imports(module: str) -> list[str]:
    statements = [node for node in ast.parse(_source(module)).body if isinstance(node, ast.ImportFrom)]
    # An imported name may be a module itself.
    names = [f"{node.module}.{alias.name}" for node in statements for alias in node.names]
    names += [f"{node.module}" for node in statements]
    return [name for name in names if name.startswith("gpyx.") and _source(name)]


def _source(module: str) -> bytes:
    path = _PACKAGE.joinpath(*module.split(".")[1:]).with_suffix(".py")
    return path.read_bytes() if path.is_file() else b""
