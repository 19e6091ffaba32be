"""Greedy selection of neighbours under a sum of stationary terms, with candidates side by side in lanes."""

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from gpyx.parallel.compiler import compiled, floats, inlined
from gpyx.vecchia.backends.interface import Blocks, Terms
from gpyx.vecchia.backends.numba.features import four_products, four_rows, whole_lanes
from gpyx.vecchia.backends.numba.lanes import LANES, broadcast, load, scratch, store
from gpyx.vecchia.backends.numba.pieces import in_threads
from gpyx.vecchia.backends.numba.terms import TermArrays, add_term
from gpyx.vecchia.backends.pattern import MIN_CANDIDATE_VARIANCE, SELECTION_TIE


def select(blocks: Blocks, terms: Terms, count: int) -> Tensor:
    pattern, features = blocks.pattern, whole_lanes(blocks.features)
    whole = floats(blocks.diagonal + terms.variances.sum())
    variances = whole if blocks.features is None else whole - np.einsum("ij,ij->i", features, features)
    result = np.full((len(pattern.lengths), count), -1, np.int32)
    rows = pattern.indices.numpy(), pattern.lengths.numpy(), variances, MIN_CANDIDATE_VARIANCE * whole
    cost = count * pattern.width * (2 + (sum(terms.widths) + features.shape[1]) // LANES)
    in_threads(_select, len(result), cost, *rows, TermArrays.of(terms), features, result)
    return torch.from_numpy(result)


@inlined
def _covariances(
    terms: TermArrays,
    features: ndarray,
    members: ndarray,
    local: ndarray,
    squares: ndarray,
    own: int,
    result: ndarray,
) -> None:
    """Of the variable `own` with all `members`, whose coordinates are `local`, after the features."""
    stride, count = len(squares), -(-len(members) // LANES)
    for term in range(len(terms.profiles)):
        for vector in range(count):
            squared = broadcast(0.0)
            for column in range(terms.bounds[term], terms.bounds[term + 1]):
                difference = load(local, column * stride + vector) - terms.coordinates[own, column]
                squared += difference * difference
            store(squares, vector, squared)
        add_term(terms, term, (count, 0, False), result, squares, squares)
    for first in range(0, len(members) if features.shape[1] else 0, 4):
        starts = four_rows(members, first, len(members) - 1, features)
        products = four_products(features, own * (features.shape[1] // LANES), starts)
        for k in range(4):
            result[first + k] -= products[k]


@compiled
def _select(
    start: int,
    stop: int,
    indices: ndarray,
    lengths: ndarray,
    variances: ndarray,
    floors: ndarray,
    terms: TermArrays,
    features: ndarray,
    result: ndarray,
) -> None:
    """A Cholesky factorisation of each row's block, whose next pivot tells most about its first variable."""
    count, stride = result.shape[1], -(-indices.shape[1] // LANES)
    local, factor = scratch(terms.coordinates.shape[1] * stride), scratch(count * stride).reshape(count, -1)
    left, floor, with_own = scratch(3 * stride).reshape(3, -1)
    squares = scratch(stride)
    for row in range(start, stop):
        members = indices[row, : lengths[row]]
        for k, member in enumerate(members):
            left[k], floor[k] = variances[member], floors[member]
            for column in range(terms.coordinates.shape[1]):
                local[column * stride + k // LANES, k % LANES] = terms.coordinates[member, column]
        _covariances(terms, features, members, local, squares, members[0], with_own)
        for step in range(count):
            best, most = 0, -1.0
            for k in range(1, len(members)):
                if (left[k] > floor[k]) & (with_own[k] ** 2 > most * left[k]):
                    best, most = k, with_own[k] ** 2 / left[k] * (1 + SELECTION_TIE)
            if not best:
                break
            result[row, step], new, scale = members[best], factor[step], left[best] ** -0.5
            _covariances(terms, features, members, local, squares, members[best], new)
            gain = with_own[best] * scale
            for vector in range(-(-len(members) // LANES)):
                value = load(new, vector)
                for earlier in range(step):
                    value -= load(factor, earlier * stride + vector) * factor[earlier, best]
                value *= scale
                store(new, vector, value)
                store(left, vector, load(left, vector) - value * value)
                store(with_own, vector, load(with_own, vector) - value * gain)
            left[best] = 0.0
