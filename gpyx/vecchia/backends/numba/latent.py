"""Loops over graphs of latent values. A row's latent set is a clique, so its factor has no fill-in.

The posterior precision is P = A.T A + diag(d), for a factor A in a square pattern. Eliminating the rows
from last to first gives P = V.T V with V in the same pattern. Each loop costs O(width^2) a row.
"""

import numpy as np
from numpy import ndarray

from gpyx.parallel.compiler import compiled
from gpyx.vecchia.backends.numba.pieces import in_turn


def choose_latent(indices: ndarray, lengths: ndarray, sequence: ndarray) -> ndarray:
    """The rule of sparse general Vecchia (Katzfuss and Guinness 2021): which entries are latent values.

    A row keeps the largest set of neighbours that one of them, with its own latent set, contains.
    """
    is_latent, marks = np.zeros(indices.shape, np.bool_), np.full((2, len(indices)), -1)
    in_turn(_choose, len(indices), indices.shape[1] ** 2, indices, lengths, sequence, marks, is_latent)
    return is_latent


@compiled
def _choose(
    start: int,
    stop: int,
    indices: ndarray,
    lengths: ndarray,
    sequence: ndarray,
    marks: ndarray,
    is_latent: ndarray,
) -> None:
    wanted_by, kept_by = marks[0], marks[1]
    for row in sequence[start:stop]:
        for k in range(1, lengths[row]):
            wanted_by[indices[row, k]] = row
        best, most = row, 0
        for k in range(1, lengths[row]):
            other, shared = indices[row, k], 0
            for e in range(lengths[other]):
                shared += is_latent[other, e] & (wanted_by[indices[other, e]] == row)
            if shared > most:
                best, most = other, shared
            if most == lengths[row] - 1:
                break
        for e in range(lengths[best]):
            if is_latent[best, e]:
                kept_by[indices[best, e]] = row
        for k in range(lengths[row]):
            is_latent[row, k] = k == 0 or kept_by[indices[row, k]] == row


@compiled
def local_sequence(indices: ndarray, lengths: ndarray) -> ndarray:
    """A sequence that keeps to the storage order, pulling rows forward only where another needs them."""
    sequence, stack = np.empty(len(indices), np.int32), np.empty(len(indices), np.int32)
    next_entry, count = np.zeros(len(indices), np.int32), 0
    for start in range(len(indices)):
        depth, stack[0] = int(next_entry[start] == 0), start
        while depth:
            row = stack[depth - 1]
            next_entry[row] += 1
            if next_entry[row] == lengths[row]:
                sequence[count] = row
                count += 1
                depth -= 1
            elif next_entry[indices[row, next_entry[row]]] == 0:
                stack[depth] = indices[row, next_entry[row]]
                depth += 1
    return sequence


@compiled
def factorise(
    start: int,
    stop: int,
    spread: ndarray,
    indices: ndarray,
    lengths: ndarray,
    sequence: ndarray,
    weights: ndarray,
    factor: ndarray,
) -> None:
    """Overwrite `factor`, which holds d as its first column, with V. `spread` is `(n, 2)` zeros.

    Until its turn, a row holds P less the part a a.T that its own row of A adds. That part can be huge, and
    most of it cancels in the elimination, so the update is written without it.
    """
    for step in range(start, stop):
        row = np.uint32(sequence[-1 - step])
        a0, m0 = weights[row, 0], factor[row, 0]
        pivot = a0 * a0 + m0
        for k in range(1, lengths[row]):
            spread[indices[row, k], 0], spread[indices[row, k], 1] = weights[row, k], factor[row, k]
        for k in range(1, lengths[row]):
            other, a, m = indices[row, k], weights[row, k], factor[row, k]
            on_a, on_m = (m0 * a - a0 * m) / pivot, -(a0 * a + m) / pivot
            for e in range(lengths[other]):
                factor[other, e] += on_a * spread[indices[other, e], 0] + on_m * spread[indices[other, e], 1]
        root = np.sqrt(pivot)
        for k in range(lengths[row]):
            spread[indices[row, k], 0] = spread[indices[row, k], 1] = 0.0
            factor[row, k] = (a0 * weights[row, k] + factor[row, k]) / root


@compiled
def invert(
    start: int,
    stop: int,
    spread: ndarray,
    indices: ndarray,
    lengths: ndarray,
    sequence: ndarray,
    weights: ndarray,
    factor: ndarray,
    inverse: ndarray,
    product: ndarray,
) -> None:
    """Fill in the entries of inv(P), and of A inv(P), that lie in the pattern (Takahashi's recursion)."""
    # `spread`, (n, 4), holds the row's entries of V and A, and their products with inv(P) on its neighbours.
    for step in range(start, stop):
        row = np.uint32(sequence[step])
        for k in range(1, lengths[row]):
            other = indices[row, k]
            spread[other, 0], spread[other, 1] = factor[row, k], weights[row, k]
            spread[other, 2], spread[other, 3] = (
                factor[row, k] * inverse[other, 0],
                weights[row, k] * inverse[other, 0],
            )
        for k in range(1, lengths[row]):
            other, v, a = indices[row, k], factor[row, k], weights[row, k]
            with_v = with_a = 0.0
            for e in range(1, lengths[other]):
                third, entry = indices[other, e], inverse[other, e]
                with_v += entry * spread[third, 0]
                with_a += entry * spread[third, 1]
                spread[third, 2] += entry * v
                spread[third, 3] += entry * a
            spread[other, 2] += with_v
            spread[other, 3] += with_a
        own, own_product = 1 / factor[row, 0], 0.0
        for k in range(1, lengths[row]):
            other = indices[row, k]
            entry = inverse[row, k] = -spread[other, 2] / factor[row, 0]
            product[row, k] = spread[other, 3] + weights[row, 0] * entry
            own -= factor[row, k] * entry
            own_product += weights[row, k] * entry
            spread[other, 0] = spread[other, 1] = 0.0
        inverse[row, 0] = own / factor[row, 0]
        product[row, 0] = own_product + weights[row, 0] * inverse[row, 0]
