"""Chooses between the compiled and the portable implementation, whose modules have the same functions."""

from importlib import import_module
from types import ModuleType

from gpyx.vecchia.backends.pattern import Pattern

MAX_PORTABLE_ROWS, MAX_PORTABLE_ENTRIES = 800, 800 * 81**2
"""Up to here, a whole fit takes less time than compiling would."""

MAX_COMPILED_WIDTH = 256
"""Wider blocks outgrow the cache when eight are held together, and suit LAPACK."""


def compiled(name: str) -> ModuleType:
    """A compiled module. Numba is imported on first use."""
    return import_module(f"gpyx.vecchia.backends.numba.{name}")


def has_compiled_rows(pattern: Pattern) -> bool:
    return pattern.indices.is_cpu and len(pattern.lengths) > MAX_PORTABLE_ROWS


def has_compiled_blocks(pattern: Pattern, *, is_one_of_many: bool = False) -> bool:
    is_large = len(pattern.lengths) * pattern.width**2 > MAX_PORTABLE_ENTRIES and pattern.groups is None
    return (
        pattern.indices.is_cpu
        and pattern.width <= MAX_COMPILED_WIDTH
        and (is_one_of_many or is_large or has_compiled_rows(pattern))
    )
