"""Blocks of a sum of stationary terms, with the kernel's formula fused into the loop. No table is needed."""

from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from gpyx.kernels.profiles import MATERN_12, MATERN_32, MATERN_52, RBF, evaluate_profile
from gpyx.parallel.compiler import compiled, floats, inlined
from gpyx.vecchia.backends.interface import Blocks, Cotangents, Terms
from gpyx.vecchia.backends.numba.blocks import (
    Rows,
    factorise,
    list_variables,
    pull_back,
    row_start,
    workspace,
    write_weights,
)
from gpyx.vecchia.backends.numba.lanes import LANES, broadcast, load, scratch, store
from gpyx.vecchia.backends.numba.pieces import in_threads

_profile_on_lanes = inlined(evaluate_profile)

type Span = tuple[int, int, bool]
"""How many entries there are, where they start in `values`, and whether profiles and slopes are kept."""


class TermArrays(NamedTuple):
    """Term t has the columns `bounds[t]:bounds[t + 1]` of the coordinates."""

    profiles: ndarray
    bounds: ndarray
    variances: ndarray
    coordinates: ndarray

    @classmethod
    def of(cls, terms: Terms) -> TermArrays:
        bounds = np.cumsum([0, *terms.widths])
        return cls(np.array(terms.profiles), bounds, floats(terms.variances), floats(terms.coordinates))


def factor(blocks: Blocks, terms: Terms) -> Tensor:
    weights = np.zeros(blocks.pattern.indices.shape)
    in_threads(_factor, *_arguments(blocks, terms), weights)
    return torch.from_numpy(weights)


def adjoint(blocks: Blocks, terms: Terms, given: Cotangents) -> list[Tensor]:
    sums = [terms.variances.shape, terms.coordinates.shape, blocks.diagonal.numel()]
    return in_threads(_adjoint, *_arguments(blocks, terms), tuple(map(floats, given)), sums=sums)


def _arguments(blocks: Blocks, terms: Terms) -> tuple[int, int, Rows, TermArrays]:
    """The number of blocks, the cost of one, and what both loops begin with."""
    rows = Rows.of(blocks, blocks.pattern.blocks)
    cost = rows.cost + blocks.pattern.width**2 * sum(terms.widths) // LANES
    return len(blocks.jitter), cost, rows, TermArrays.of(terms)


@inlined
def add_term(
    terms: TermArrays, term: int, span: Span, sums: ndarray, values: ndarray, slopes: ndarray
) -> None:
    """Add a term's covariances to those of the earlier ones, from the squared distances in `values`."""
    profile, rest = terms.profiles[term], (terms.variances[term], term > 0, span, sums, values, slopes)
    # Each profile gets a loop of its own, without the branches and register spills of a shared one.
    if profile == RBF:
        _add_profile(RBF, *rest)
    elif profile == MATERN_12:
        _add_profile(MATERN_12, *rest)
    elif profile == MATERN_32:
        _add_profile(MATERN_32, *rest)
    else:
        _add_profile(MATERN_52, *rest)


@inlined
def _add_profile(
    profile: int, variance: float, is_later: bool, span: Span, sums: ndarray, values: ndarray, slopes: ndarray
) -> None:
    count, offset, is_kept = span
    for entry in range(count):
        value, slope = _profile_on_lanes(profile, load(values, offset + entry))
        store(sums, entry, (load(sums, entry) if is_later else broadcast(0.0)) + value * variance)
        if is_kept:
            store(values, offset + entry, value)
            store(slopes, offset + entry, slope)


@inlined
def _fill(
    terms: TermArrays,
    size: int,
    variables: ndarray,
    local: ndarray,
    triangle: ndarray,
    values: ndarray,
    slopes: ndarray,
) -> None:
    """Gather the coordinates into `local` and fill the triangle. Keep the profiles if there is room."""
    width, entries = len(variables), row_start(size)
    for k in range(size):
        for lane in range(LANES):
            variable = np.uint32(variables[k, lane])
            for column in range(terms.coordinates.shape[1]):
                local[column * width + k, lane] = terms.coordinates[variable, column]
    is_kept = len(slopes) > 0
    for term in range(len(terms.profiles)):
        offset = term * len(triangle) if is_kept else 0
        low, high = terms.bounds[term] * width, terms.bounds[term + 1] * width
        for column in range(low, high, width):
            for i in range(size):
                start, own = offset + row_start(i), load(local, column + i)
                for j in range(i + 1):
                    difference = own - load(local, column + j)
                    earlier = load(values, start + j) if column > low else broadcast(0.0)
                    store(values, start + j, earlier + difference * difference)
        add_term(terms, term, (entries, offset, is_kept), triangle, values, slopes)


@compiled
def _factor(start: int, stop: int, rows: Rows, terms: TermArrays, weights: ndarray) -> None:
    width = weights.shape[1]
    variables, sizes, triangle, vectors, _ = work = workspace(rows)
    local = scratch(terms.coordinates.shape[1] * width)
    # A single term's squared distances can turn into covariances in place, within the first-level cache.
    distances = triangle if len(terms.profiles) == 1 else scratch(len(triangle))
    no_slopes = scratch(0)
    for first in range(start, stop, LANES):
        count = min(LANES, stop - first)
        size = list_variables(rows, first, count, variables, sizes)
        _fill(terms, size, variables, local, triangle, distances, no_slopes)
        factorise(rows, first, size, work)
        write_weights(rows, first, count, triangle, vectors, sizes, weights)


@compiled
def _adjoint(
    start: int,
    stop: int,
    rows: Rows,
    terms: TermArrays,
    given: tuple[ndarray, ...],
    by_variances: ndarray,
    by_coordinates: ndarray,
    by_diagonal: ndarray,
) -> None:
    width, num_terms, num_columns = rows.indices.shape[1], len(terms.profiles), terms.coordinates.shape[1]
    variables, sizes, triangle, _, _ = work = workspace(rows)
    local, by_local = scratch(num_columns * width), scratch(num_columns * width)
    values, slopes = scratch(num_terms * len(triangle)), scratch(num_terms * len(triangle))
    by_entries, by_variance = scratch(len(triangle)), scratch(num_terms)
    for first in range(start, stop, LANES):
        count = min(LANES, stop - first)
        size = list_variables(rows, first, count, variables, sizes)
        _fill(terms, size, variables, local, triangle, values, slopes)
        factorise(rows, first, size, work)
        pull_back(rows, first, count, size, work, given, by_entries, by_diagonal)
        for term in range(num_terms):
            offset, total, factor = term * len(triangle), broadcast(0.0), 2 * terms.variances[term]
            for entry in range(row_start(size)):
                by_entry = load(by_entries, entry)
                total += by_entry * load(values, offset + entry)
                store(slopes, offset + entry, by_entry * load(slopes, offset + entry) * factor)
            store(by_variance, term, load(by_variance, term) + total)
            for column in range(terms.bounds[term] * width, terms.bounds[term + 1] * width, width):
                for i in range(size):
                    row, own, total = offset + row_start(i), load(local, column + i), broadcast(0.0)
                    for j in range(i):
                        pull = load(slopes, row + j) * (own - load(local, column + j))
                        total += pull
                        store(by_local, column + j, load(by_local, column + j) - pull)
                    store(by_local, column + i, total)
        for k in range(size):
            for lane in range(count):
                variable = np.uint32(variables[k, lane])
                for column in range(num_columns):
                    by_coordinates[variable, column] += by_local[column * width + k, lane]
    for term in range(num_terms):
        for lane in range(LANES):
            by_variances[term] += by_variance[term, lane]
