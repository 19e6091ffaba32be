"""The products F F' of the features of one block after another.

Neighbouring blocks share many variables, so each variable keeps its slot in a square of products for as long
as it stays, and only the newcomers' rows are computed. A product has the same value whichever block made it.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from gpyx.parallel.compiler import inlined
from gpyx.vecchia.backends.numba.features import four_rows, sixteen_products
from gpyx.vecchia.backends.numba.lanes import LANES

_VECTORS_PER_PASS = 32
"""Of each variable's features. So few stay in the cache for a whole block."""

_CELLS = 4096
"""Variables whose numbers differ by a multiple of this forget each other's slots, which only costs time."""


class Products(NamedTuple):
    """One thread's memory of its latest block."""

    square: ndarray  # by slot
    slots: ndarray  # of the block's variables
    holders: ndarray  # the variable in each slot, or -1
    cells: ndarray  # the latest slot of each variable, modulo `_CELLS`
    listed: ndarray  # the variables that stayed and then the newcomers, above their slots


@inlined
def no_products(width: int) -> Products:
    slots, holders, cells = (
        np.zeros(width, np.int32),
        np.full(width, -1, np.int32),
        np.zeros(_CELLS, np.int32),
    )
    return Products(np.zeros((width, width)), slots, holders, cells, np.zeros((2, width), np.int32))


@inlined
def move_to_block(known: Products, features: ndarray, variables: ndarray) -> None:
    """Afterwards, the product of `variables[i]` and `variables[j]` is `square[slots[i], slots[j]]`."""
    num_old, last = _assign_slots(known, variables), len(variables) - 1
    listed, slots, num_vectors = known.listed[0], known.listed[1], features.shape[1] // LANES
    for first in range(0, num_vectors, _VECTORS_PER_PASS):
        steps = first, min(first + _VECTORS_PER_PASS, num_vectors)
        for i in range(num_old, last + 1, 4):
            left = four_rows(listed, i, last, features)
            for j in range(0, min(i + 3, last) + 1, 4):
                tile = sixteen_products(features, steps, left, four_rows(listed, j, last, features))
                for a in range(min(4, last + 1 - i)):
                    for b in range(min(4, i + a + 1 - j)):
                        row, column = np.uint32(slots[i + a]), np.uint32(slots[j + b])
                        total = tile[4 * a + b] + (known.square[row, column] if first else 0.0)
                        known.square[row, column] = known.square[column, row] = total


@inlined
def _assign_slots(known: Products, variables: ndarray) -> int:
    """Fill `slots` and `listed`, and return how many variables stayed."""
    slots, holders, listed, count = known.slots, known.holders, known.listed, 0
    for k, variable in enumerate(variables):
        slot = known.cells[variable % _CELLS]
        slots[k] = slot if holders[slot] == variable else -1
        if slots[k] >= 0:
            listed[0, count], listed[1, count] = variable, slot
            count += 1
    holders[:] = -1
    for k in range(count):
        holders[listed[1, k]] = listed[0, k]
    num_old, free = count, 0
    for k, variable in enumerate(variables):
        if slots[k] < 0:
            while holders[free] >= 0:
                free += 1
            slots[k] = known.cells[variable % _CELLS] = listed[1, count] = free
            holders[free] = listed[0, count] = variable
            count += 1
    return num_old
