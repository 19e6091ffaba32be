"""Which back end does a piece of work. All give the same results, so this decides speed alone.

A new back end is a folder that defines a `BACKEND`, its name in `NAMES`, and a case in the functions below.
"""

import warnings
from dataclasses import replace
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from gpyx.vecchia.backends.interface import Backend, Search
from gpyx.vecchia.backends.pattern import Pattern
from gpyx.vecchia.backends.torch.product_search import ProductSearch
from gpyx.vecchia.backends.torch.search import BruteForce
from gpyx.vecchia.backends.tree import Partitions

NAMES = ("torch", "numba", "triton")

MAX_UNCOMPILED_ROWS, MAX_UNCOMPILED_ENTRIES = 800, 800 * 81**2
"""Up to here, a whole fit takes less time than compiling would."""

MAX_COMPILED_WIDTH, MAX_TRITON_WIDTH = 256, 64
"""Wider blocks outgrow the processor's cache, or the GPU's registers, and suit a library's factorisations."""

SPARE_WIDTH = 96
"""Numba takes blocks that are wider by this much, as those of a joint prediction are by the earlier rows.
Its tables number a block's pairs with 16 bits, which sets the limit."""

MAX_LEVELS = 4096
"""A GPU solves with one launch a level. Past this many, as along a time series, the host is quicker."""

MIN_TRITON_ARCHITECTURE = 80

MAX_TREE_DIMENSION = 3
"""In more dimensions a tree prunes too little, and a scan of large cells is faster."""


def load(name: str) -> Backend:
    """Compilers are slow to import, so each back end is loaded on first use."""
    return import_module(f"gpyx.vecchia.backends.{name}").BACKEND


def is_worth_compiling(num_rows: int) -> bool:
    return num_rows > MAX_UNCOMPILED_ROWS


def for_blocks(pattern: Pattern, num_rows_in_all: int = 0) -> Backend:
    """To factor the blocks of `pattern`, which may be a small part of a model with `num_rows_in_all`."""
    rows = max(len(pattern.lengths), num_rows_in_all)
    is_wide = rows * pattern.width**2 > MAX_UNCOMPILED_ENTRIES and pattern.groups is None
    name = _compiler(pattern) if is_wide or is_worth_compiling(rows) else "torch"
    widest = MAX_TRITON_WIDTH if name == "triton" else MAX_COMPILED_WIDTH + SPARE_WIDTH
    if name != "torch" and pattern.width <= widest:
        return load(name)
    # The CPU gains from evaluating each distinct pair once; a GPU would run out of room for the tables.
    return replace(load("torch"), terms=None) if pattern.indices.is_cpu else load("torch")


def for_products(pattern: Pattern) -> Backend:
    return load(_compiler(pattern) if is_worth_compiling(len(pattern.lengths)) else "torch")


def for_dense(x: torch.Tensor) -> Backend:
    return load("numba" if x.is_cpu and is_worth_compiling(len(x)) else "torch")


def for_solves(pattern: Pattern) -> Backend:
    """Numba also takes the large solves that a GPU cannot, through copies on the host."""
    if not is_worth_compiling(len(pattern.lengths)):
        return load("torch")
    if _compiler(pattern) == "triton":
        from gpyx.vecchia.backends.levels import levels

        if len(levels(pattern).bounds) <= MAX_LEVELS:
            return load("triton")
    return load("numba")


def for_search(partitions: Partitions) -> Search:
    """In few dimensions the host's pruning beats even a GPU's brute force, and the sooner the more rows."""
    n, d = partitions.points.shape
    suits_products = not is_worth_compiling(n) or (d > MAX_TREE_DIMENSION and n <= 2 ** (11 + d))
    if suits_products and not partitions.points.is_cpu:
        return ProductSearch(partitions.points)
    if not is_worth_compiling(n):
        return BruteForce(partitions.points)
    if partitions.line is not None:
        return import_module("gpyx.vecchia.backends.numba.line").LineSearch(partitions.line)
    # A scan tests every cell's box, so from about 8,192 * 4^d rows the tree wins again.
    if d <= MAX_TREE_DIMENSION or n > 2**13 * 4**d:
        return import_module("gpyx.vecchia.backends.numba.search").TreeSearch(partitions)
    return scan(partitions)


def scan(partitions: Partitions, budget: int | None = None) -> Any:
    """A `ScanSearch`."""
    return import_module("gpyx.vecchia.backends.numba.scan").ScanSearch(partitions, budget)


@cache
def runs_triton(device: torch.device) -> bool:
    """Triton comes with torch's CUDA builds for Linux. It needs a recent card, and a C compiler to start."""
    if device.type != "cuda" or not torch.cuda.is_available() or not find_spec("triton"):
        return False
    try:
        with torch.cuda.device(device):
            target = import_module("triton").runtime.driver.active.get_current_target()
    except Exception as error:
        warnings.warn(f"Triton does not start, so gpyx takes a slower path on the GPU: {error}", stacklevel=1)
        return False
    return target.backend == "cuda" and target.arch >= MIN_TRITON_ARCHITECTURE


def _compiler(pattern: Pattern) -> str:
    # Triton's atomic sums come in any order, so their last digits vary from run to run.
    if runs_triton(pattern.indices.device) and not torch.are_deterministic_algorithms_enabled():
        return "triton"
    return "numba" if pattern.indices.is_cpu else "torch"
