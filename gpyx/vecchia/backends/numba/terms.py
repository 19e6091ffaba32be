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
    Workspace,
    factorise,
    list_variables,
    pull_back,
    pull_back_deviance,
    row_start,
    workspace,
    write_weights,
)
from gpyx.vecchia.backends.numba.lanes import LANES, broadcast, load, scratch, store, total
from gpyx.vecchia.backends.numba.pieces import in_threads

_profile_on_lanes = inlined(evaluate_profile)

type Span = tuple[int, int, bool]
"""How many entries there are, where they start in `values`, and whether profiles and slopes are kept."""

type Tape = tuple[ndarray, ndarray, ndarray, ndarray, ndarray]
"""Eight blocks' coordinates, profiles and slopes, and the cotangents of their entries and coordinates."""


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


def deviance(blocks: Blocks, terms: Terms, targets: Tensor) -> list[Tensor]:
    results = np.empty((len(blocks.jitter), 2))
    sums = [terms.variances.shape, terms.coordinates.shape, blocks.diagonal.numel(), len(targets)]
    gradients = in_threads(_deviance, *_arguments(blocks, terms), floats(targets), results, sums=sums)
    return [torch.from_numpy(results), *gradients]


def _arguments(blocks: Blocks, terms: Terms) -> tuple[int, int, Rows, TermArrays]:
    """The number of blocks, the cost of one, and what the loops begin with."""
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
    variables, sizes, triangle, _, _ = work = workspace(rows)
    local, values, slopes, by_entries, _ = tape = _new_tape(terms, work)
    for first in range(start, stop, LANES):
        count = min(LANES, stop - first)
        size = list_variables(rows, first, count, variables, sizes)
        _fill(terms, size, variables, local, triangle, values, slopes)
        factorise(rows, first, size, work)
        pull_back(rows, first, count, work, given, by_entries, by_diagonal)
        _pull_back_terms(terms, count, size, variables, tape, by_variances, by_coordinates)


@compiled
def _deviance(
    start: int,
    stop: int,
    rows: Rows,
    terms: TermArrays,
    targets: ndarray,
    results: ndarray,
    by_variances: ndarray,
    by_coordinates: ndarray,
    by_diagonal: ndarray,
    by_targets: ndarray,
) -> None:
    variables, sizes, triangle, _, _ = work = workspace(rows)
    local, values, slopes, _, by_local = _new_tape(terms, work)
    # With one row a block, its cotangent can take the place of its factor.
    tape = local, values, slopes, triangle, by_local
    for first in range(start, stop, LANES):
        count = min(LANES, stop - first)
        size = list_variables(rows, first, count, variables, sizes)
        _fill(terms, size, variables, local, triangle, values, slopes)
        factorise(rows, first, size, work)
        pull_back_deviance(
            rows, first, count, size, work, (targets, results, triangle, by_diagonal, by_targets)
        )
        _pull_back_terms(terms, count, size, variables, tape, by_variances, by_coordinates)


@inlined
def _new_tape(terms: TermArrays, work: Workspace) -> Tape:
    local, entries = terms.coordinates.shape[1] * len(work[0]), len(work[2])
    kept = len(terms.profiles) * entries
    return scratch(local), scratch(kept), scratch(kept), scratch(entries), scratch(local)


@inlined
def _pull_back_terms(
    terms: TermArrays,
    count: int,
    size: int,
    variables: ndarray,
    tape: Tape,
    by_variances: ndarray,
    by_coordinates: ndarray,
) -> None:
    """The reverse of `_fill`."""
    (local, values, slopes, by_entries, by_local), width = tape, len(variables)
    for term in range(len(terms.profiles)):
        offset, summed, factor = term * len(by_entries), broadcast(0.0), 2 * terms.variances[term]
        for entry in range(row_start(size)):
            by_entry = load(by_entries, entry)
            summed += by_entry * load(values, offset + entry)
            store(slopes, offset + entry, by_entry * load(slopes, offset + entry) * factor)
        by_variances[term] += total(summed)
        for column in range(terms.bounds[term] * width, terms.bounds[term + 1] * width, width):
            for i in range(size):
                row, own, summed = offset + row_start(i), load(local, column + i), broadcast(0.0)
                for j in range(i):
                    pull = load(slopes, row + j) * (own - load(local, column + j))
                    summed += pull
                    store(by_local, column + j, load(by_local, column + j) - pull)
                store(by_local, column + i, summed)
    for k in range(size):
        for lane in range(count):
            variable = np.uint32(variables[k, lane])
            for column in range(terms.coordinates.shape[1]):
                by_coordinates[variable, column] += by_local[column * width + k, lane]
