"""Products and triangular solves with a sparse factor W. Each costs O(rows width k) for k columns.

A program holds a tile `(ROWS, ENTRIES, COLUMNS)`. A solve takes one launch for each of the pattern's levels.
"""

from collections.abc import Iterable
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpyx.vecchia.backends.levels import levels
from gpyx.vecchia.backends.pattern import Pattern
from gpyx.vecchia.backends.triton.launch import floats, launch

TILE_ENTRIES = 2**11
_MAX_SIDE = 32


class Matrix(NamedTuple):
    """W, and the number of columns that it is applied to. Only a solve has a `sequence` of rows."""

    indices: Tensor
    lengths: Tensor
    width: int
    weights: Tensor
    sequence: Tensor | None
    num_columns: int


def multiply(pattern: Pattern, weights: Tensor, columns: Tensor) -> Tensor:
    result = columns.new_zeros(len(weights), columns.shape[1], dtype=torch.float64)
    _run(_gather, result, pattern, floats(weights), floats(columns), None)
    return result.to(columns.dtype)


def multiply_transposed(pattern: Pattern, weights: Tensor, columns: Tensor, size: int) -> Tensor:
    result = columns.new_zeros(size, columns.shape[1], dtype=torch.float64)
    _run(_scatter, result, pattern, floats(weights), floats(columns), None)
    return result.to(columns.dtype)


def sampled_outer(pattern: Pattern, left: Tensor, right: Tensor) -> Tensor:
    result = left.new_zeros(pattern.indices.shape, dtype=torch.float64)
    _run(_sample, result, pattern, result, floats(left), floats(right))
    return result


def solve(pattern: Pattern, weights: Tensor, columns: Tensor, transposed: bool) -> Tensor:
    sequence, bounds = levels(pattern)
    spans = list(pairwise(bounds))
    known, weights = floats(columns), floats(weights)
    solution = torch.empty_like(known)
    if transposed:
        _run(_scatter, torch.zeros_like(known), pattern, weights, known, solution, sequence, spans[::-1])
    else:
        _run(_gather, solution, pattern, weights, known, solution, sequence, spans)
    return solution.to(columns.dtype)


def _run(
    kernel: Any,
    result: Tensor,
    pattern: Pattern,
    weights: Tensor,
    columns: Tensor,
    other: Tensor | None,
    sequence: Tensor | None = None,
    spans: Iterable[tuple[int, int]] | None = None,
) -> None:
    """Launch `kernel` on each span of `sequence`, or once on all rows."""
    if not (result.numel() and columns.numel()):
        return
    rows = pattern.indices.contiguous(), pattern.lengths.contiguous(), pattern.width
    matrix = Matrix(*rows, weights, sequence, columns.shape[1])
    entries, at_once = (min(_MAX_SIDE, triton.next_power_of_2(n)) for n in (pattern.width, columns.shape[1]))
    sizes = {"ROWS": TILE_ENTRIES // (entries * at_once), "ENTRIES": entries, "COLUMNS": at_once}
    for start, stop in spans or [(0, len(weights))]:
        programs = triton.cdiv(stop - start, sizes["ROWS"])
        launch(kernel, programs, result, matrix, columns, other, start, stop, **sizes)


@triton.jit
def _rows(matrix: Matrix, start: int, stop: int, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's rows and their lengths, `(ROWS, 1)`. Those past the span have no entries."""
    row = start + tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    is_row = row < stop
    if matrix.sequence is not None:
        row = tl.load(matrix.sequence + row, is_row, 0).to(tl.int64)
    return row, tl.load(matrix.lengths + row, is_row, 0)


@triton.jit
def _entries(
    matrix: Matrix, row: tl.tensor, length: tl.tensor, position: tl.tensor, column: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Where some entries of the rows are, then where their variables' columns are, each with its mask."""
    entry, is_entry = row * matrix.width + position, position < length
    if matrix.sequence is not None:
        is_entry &= position > 0
    variable = tl.load(matrix.indices + entry, is_entry, 0).to(tl.int64)
    places = variable[:, :, None] * matrix.num_columns + column[:, None, :]
    return entry, is_entry, places, is_entry[:, :, None] & (column < matrix.num_columns)[:, None, :]


@triton.jit(do_not_specialize=["start", "stop"])
def _gather(
    result: tl.tensor,
    matrix: Matrix,
    columns: tl.tensor,
    solution: tl.tensor,
    start: int,
    stop: int,
    ROWS: tl.constexpr,
    ENTRIES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Rows of W @ columns; or of inv(W) @ columns, given the `solution` at all earlier levels."""
    row, length = _rows(matrix, start, stop, ROWS)
    source = columns if solution is None else solution
    for first_column in range(0, matrix.num_columns, COLUMNS):
        column = first_column + tl.arange(0, COLUMNS)[None, :]
        own, is_own = row * matrix.num_columns + column, (length > 0) & (column < matrix.num_columns)
        total = tl.zeros((ROWS, COLUMNS), tl.float64)
        for first in range(0, matrix.width, ENTRIES):
            position = first + tl.arange(0, ENTRIES)[None, :]
            entry, is_entry, places, is_place = _entries(matrix, row, length, position, column)
            weights = tl.load(matrix.weights + entry, is_entry, 0)
            total += tl.sum(weights[:, :, None] * tl.load(source + places, is_place, 0), 1)
        if solution is not None:
            pivot = tl.load(matrix.weights + row * matrix.width, length > 0, 1)
            total = (tl.load(columns + own, is_own, 0) - total) / pivot
        tl.store(result + own, total, is_own)


@triton.jit(do_not_specialize=["start", "stop"])
def _scatter(
    sums: tl.tensor,
    matrix: Matrix,
    columns: tl.tensor,
    solution: tl.tensor,
    start: int,
    stop: int,
    ROWS: tl.constexpr,
    ENTRIES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Add the rows' part of W.T @ columns to `sums`.

    Or write their `solution` of inv(W.T) @ columns, given the sums from all later levels, and add its part.
    """
    row, length = _rows(matrix, start, stop, ROWS)
    for first_column in range(0, matrix.num_columns, COLUMNS):
        column = first_column + tl.arange(0, COLUMNS)[None, :]
        own, is_own = row * matrix.num_columns + column, (length > 0) & (column < matrix.num_columns)
        values = tl.load(columns + own, is_own, 0)
        if solution is not None:
            pivot = tl.load(matrix.weights + row * matrix.width, length > 0, 1)
            values = (values - tl.load(sums + own, is_own, 0)) / pivot
            tl.store(solution + own, values, is_own)
        for first in range(0, matrix.width, ENTRIES):
            position = first + tl.arange(0, ENTRIES)[None, :]
            entry, is_entry, places, is_place = _entries(matrix, row, length, position, column)
            weights = tl.load(matrix.weights + entry, is_entry, 0)
            tl.atomic_add(sums + places, weights[:, :, None] * values[:, None, :], is_place, sem="relaxed")


@triton.jit(do_not_specialize=["start", "stop"])
def _sample(
    result: tl.tensor,
    matrix: Matrix,
    left: tl.tensor,
    right: tl.tensor,
    start: int,
    stop: int,
    ROWS: tl.constexpr,
    ENTRIES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, length = _rows(matrix, start, stop, ROWS)
    for first in range(0, matrix.width, ENTRIES):
        position = first + tl.arange(0, ENTRIES)[None, :]
        total = tl.zeros((ROWS, ENTRIES), tl.float64)
        for first_column in range(0, matrix.num_columns, COLUMNS):
            column = first_column + tl.arange(0, COLUMNS)[None, :]
            own = tl.load(
                left + row * matrix.num_columns + column, (length > 0) & (column < matrix.num_columns), 0
            )
            _, _, places, is_place = _entries(matrix, row, length, position, column)
            total += tl.sum(own[:, None, :] * tl.load(right + places, is_place, 0), 2)
        tl.store(result + row * matrix.width + position, total, position < length)
