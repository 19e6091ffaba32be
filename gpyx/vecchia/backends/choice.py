"""Which back end does a piece of work. All give the same results, so this decides speed alone.

A new back end is a folder that defines a `BACKEND`, its name in `NAMES`, and a case in the functions below.
"""

from importlib import import_module

from gpyx.vecchia.backends.interface import Backend, Search
from gpyx.vecchia.backends.pattern import Pattern
from gpyx.vecchia.backends.torch.search import BruteForce
from gpyx.vecchia.backends.tree import Partitions

NAMES = ("torch", "numba")

MAX_UNCOMPILED_ROWS, MAX_UNCOMPILED_ENTRIES = 800, 800 * 81**2
"""Up to here, a whole fit takes less time than compiling would."""

MAX_COMPILED_WIDTH = 256
"""Wider blocks outgrow the cache when eight are held together, and suit LAPACK."""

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
    can_compile = pattern.indices.is_cpu and pattern.width <= MAX_COMPILED_WIDTH
    return load("numba" if can_compile and (is_wide or is_worth_compiling(rows)) else "torch")


def for_products(pattern: Pattern) -> Backend:
    return load("numba" if pattern.indices.is_cpu and is_worth_compiling(len(pattern.lengths)) else "torch")


def for_solves(pattern: Pattern) -> Backend:
    """The recursion over the rows is sequential, so both back ends run it on the host."""
    return load("numba" if is_worth_compiling(len(pattern.lengths)) else "torch")


def for_search(partitions: Partitions) -> Search:
    """Only a small search stays on a GPU: brute force there is far slower than the host's pruning."""
    n, d = partitions.points.shape
    if not is_worth_compiling(n):
        return BruteForce(partitions.points)
    # A scan tests every cell's box, so from about 8,192 * 4^d rows the tree wins again.
    if d <= MAX_TREE_DIMENSION or n > 2**13 * 4**d:
        return import_module("gpyx.vecchia.backends.numba.search").TreeSearch(partitions)
    return import_module("gpyx.vecchia.backends.numba.scan").ScanSearch(partitions)
