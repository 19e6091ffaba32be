"""Blocks of a sum of stationary terms, gathered, evaluated and factored in one launch. None is stored."""

from itertools import accumulate
from types import FunctionType
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from gpyx.kernels import profiles
from gpyx.vecchia.backends.interface import Blocks, Cotangents, Terms
from gpyx.vecchia.backends.triton.blocks import (
    Rows,
    Tile,
    addressable,
    for_each_tile,
    invert,
    locate,
    pull_back,
    write_weights,
)
from gpyx.vecchia.backends.triton.launch import floats

# The function that the other back ends call. Triton wants the globals that it reads marked as constants.
_constants = {name: tl.constexpr(value) for name, value in vars(profiles).items() if name[0].isupper()}
_profile = triton.jit(
    FunctionType(profiles.evaluate_profile.__code__, {"__name__": profiles.__name__, "tl": tl, **_constants})
)


class TermArrays(NamedTuple):
    """Term t has the columns `bounds[t]:bounds[t + 1]` of the coordinates."""

    profiles: tuple[tl.constexpr, ...]
    bounds: tuple[tl.constexpr, ...]
    num_columns: int
    variances: Tensor
    coordinates: Tensor


def factor(blocks: Blocks, terms: Terms) -> Tensor:
    weights = blocks.jitter.new_zeros(blocks.pattern.indices.shape)
    for_each_tile(
        _factor, weights, blocks, blocks.pattern.blocks, _arrays(terms), num_terms=len(terms.profiles)
    )
    return weights


def adjoint(blocks: Blocks, terms: Terms, given: Cotangents) -> list[Tensor]:
    # Each block has its own cotangents of the variances, or all programs would queue to add to one address.
    shapes = (len(blocks.jitter), len(terms.profiles)), terms.coordinates.shape, (blocks.diagonal.numel(),)
    by_variances, by_coordinates, by_diagonal = map(blocks.jitter.new_zeros, shapes)
    arguments = _arrays(terms), addressable(given), by_variances, by_coordinates
    for_each_tile(
        _adjoint, by_diagonal, blocks, blocks.pattern.blocks, *arguments, num_terms=len(terms.profiles)
    )
    return [by_variances.sum(0), by_coordinates, by_diagonal]


def _arrays(terms: Terms) -> TermArrays:
    bounds = tuple(map(tl.constexpr, accumulate(terms.widths, initial=0)))
    tensors = floats(terms.variances), floats(terms.coordinates)
    return TermArrays(tuple(map(tl.constexpr, terms.profiles)), bounds, sum(terms.widths), *tensors)


@triton.jit
def _differences(terms: TermArrays, tile: Tile, column: int) -> tl.tensor:
    local = tl.load(terms.coordinates + tile.variable * terms.num_columns + column, tile.is_entry, 0)
    return local[:, None, :] - local[:, :, None]


@triton.jit
def _correlations(terms: TermArrays, tile: Tile, term: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """With their derivatives by the squared distances."""
    squared = _zeros(tile)
    for column in range(terms.bounds[term], terms.bounds[term + 1]):
        differences = _differences(terms, tile, column)
        squared += differences * differences
    return _profile(terms.profiles[term], squared)


@triton.jit
def _covariances(terms: TermArrays, tile: Tile) -> tl.tensor:
    matrix = _zeros(tile)
    for term in tl.static_range(len(terms.profiles)):
        matrix += tl.load(terms.variances + term) * _correlations(terms, tile, term)[0]
    return matrix


@triton.jit
def _zeros(tile: Tile) -> tl.tensor:
    return tl.zeros((tile.variable.shape[0], tile.variable.shape[1], tile.variable.shape[1]), tl.float64)


@triton.jit
def _factor(
    weights: tl.tensor, rows: Rows, terms: TermArrays, COUNT: tl.constexpr, SIZE: tl.constexpr
) -> None:
    tile = locate(rows, COUNT, SIZE)
    write_weights(rows, tile, invert(rows, tile, _covariances(terms, tile)), weights)


@triton.jit
def _adjoint(
    by_diagonal: tl.tensor,
    rows: Rows,
    terms: TermArrays,
    given: Cotangents,
    by_variances: tl.tensor,
    by_coordinates: tl.tensor,
    COUNT: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    tile = locate(rows, COUNT, SIZE)
    by_matrix = pull_back(rows, tile, invert(rows, tile, _covariances(terms, tile)), given, by_diagonal)
    for term in tl.static_range(len(terms.profiles)):
        correlations, slopes = _correlations(terms, tile, term)
        by_variance = tl.sum(tl.sum(by_matrix * correlations, 1), 1, keep_dims=True)
        tl.store(by_variances + tile.block * len(terms.profiles) + term, by_variance, tile.is_block)
        # A square's derivative gives one factor of two, and the symmetry of the matrix another.
        by_differences = by_matrix * slopes * (4 * tl.load(terms.variances + term))
        for column in range(terms.bounds[term], terms.bounds[term + 1]):
            by_local = tl.sum(by_differences * _differences(terms, tile, column), 1)
            places = tile.variable * terms.num_columns + column
            tl.atomic_add(by_coordinates + places, by_local, tile.is_entry, sem="relaxed")
