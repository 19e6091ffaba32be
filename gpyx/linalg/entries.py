"""Sparse matrices with the few products that random intercepts need, differentiable by their entries.

Torch's own sparse products make a dense matrix of the operand's shape in their backward pass.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpyx.guards.adjoints import Adjoint

_NUMBERS_AT_ONCE = 2**21


class Entries(NamedTuple):
    """`values` at (`rows`, `columns`), each `(entries,)`. Those at one place add up."""

    rows: Tensor
    columns: Tensor
    values: Tensor
    shape: tuple[int, int]

    @classmethod
    def by_row(cls, columns: Tensor, values: Tensor, num_columns: int) -> Entries:
        """From the same number of entries in each row: `columns` is `(n, w)`, and `values` broadcasts."""
        rows = torch.arange(len(columns), device=columns.device).repeat_interleave(columns.shape[1])
        flat = values.expand(columns.shape).flatten()
        return cls(rows, columns.flatten().long(), flat, (len(columns), num_columns))

    @property
    def T(self) -> Entries:
        return Entries(self.columns, self.rows, self.values, self.shape[::-1])

    def times(self, dense: Tensor) -> Tensor:
        """The product with `(columns, k)`."""
        return _Product.apply(self, self.values, dense)

    def times_sparse(self, other: Entries) -> Entries:
        other, starts, lengths = other._by_rows()
        counts = lengths[self.columns]
        mine = torch.repeat_interleave(counts)
        theirs = (starts[self.columns] + counts - counts.cumsum(0))[mine] + torch.arange(
            len(mine), device=mine.device
        )
        values = self.values.index_select(0, mine) * other.values.index_select(0, theirs)
        return Entries(self.rows[mine], other.columns[theirs], values, (self.shape[0], other.shape[1]))

    def gram(self, weights: Tensor | None = None) -> Tensor:
        """A' diag(weights) A as a dense matrix. Cost: the sum of the squared numbers of entries in a row."""
        layout = self._by_rows()
        values = layout[0].values
        return _Gram.apply(layout, values, values if weights is None else values * weights[layout[0].rows])

    def _by_rows(self) -> tuple[Entries, Tensor, Tensor]:
        """With one entry a place, row after row; and each row's first entry and number of entries."""
        places, index = (self.rows * self.shape[1] + self.columns).unique(return_inverse=True)
        values = self.values.new_zeros(len(places)).index_add(0, index, self.values)
        merged = Entries(places // self.shape[1], places % self.shape[1], values, self.shape)
        lengths = merged.rows.bincount(minlength=self.shape[0])
        return merged, lengths.cumsum(0) - lengths, lengths


class _Product(Adjoint):
    @staticmethod
    def forward(ctx: Any, matrix: Entries, values: Tensor, dense: Tensor) -> Tensor:
        ctx.matrix = matrix._replace(values=values.detach())
        ctx.save_for_backward(dense)
        places = torch.stack([matrix.rows, matrix.columns])
        return (
            torch.sparse_coo_tensor(places, values, matrix.shape, check_invariants=False) @ dense.contiguous()
        )

    @staticmethod
    def backward(ctx: Any, by_product: Tensor) -> tuple[None, Tensor | None, Tensor]:
        (dense,), matrix, by_values = ctx.saved_tensors, ctx.matrix, None
        if ctx.needs_input_grad[1]:
            size = _NUMBERS_AT_ONCE // (8 * dense.shape[1] + 1) + 1
            pairs = zip(matrix.rows.split(size), matrix.columns.split(size), strict=True)
            by_values = torch.cat(
                [(by_product.index_select(0, i) * dense.index_select(0, j)).sum(1) for i, j in pairs]
            )
        return None, by_values, matrix.T.times(by_product)


class _Gram(Adjoint):
    """A'B, for two sets of values in one layout whose product is symmetric."""

    @staticmethod
    def forward(ctx: Any, layout: Any, left: Tensor, right: Tensor) -> Tensor:
        ctx.layout, size = layout, layout[0].shape[1]
        ctx.save_for_backward(left, right)
        gram = left.new_zeros(size * size)
        for entries, places in _pairs(*layout):
            gram.scatter_add_(
                0, places.flatten(), (left[entries].unsqueeze(-1) * right[entries].unsqueeze(-2)).flatten()
            )
        return gram.view(size, size)

    @staticmethod
    def backward(ctx: Any, by_gram: Tensor) -> tuple[None, Tensor, Tensor]:
        (left, right), by_gram = ctx.saved_tensors, by_gram.contiguous()
        by_left, by_right = torch.zeros_like(left), torch.zeros_like(right)
        for entries, places in _pairs(*ctx.layout):
            blocks = by_gram.take(places)
            by_left[entries] = (blocks * right[entries].unsqueeze(-2)).sum(-1)
            by_right[entries] = (blocks * left[entries].unsqueeze(-1)).sum(-2)
        return None, by_left, by_right


def _pairs(matrix: Entries, starts: Tensor, lengths: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """For some rows of one length w at a time: their entries, `(c, w)`, and the flat places of all pairs."""
    for width in lengths[lengths > 0].unique().tolist():
        for first in starts[lengths == width].split(_NUMBERS_AT_ONCE // width**2 + 1):
            entries = first.unsqueeze(-1) + torch.arange(width, device=first.device)
            columns = matrix.columns[entries]
            yield entries, (columns * matrix.shape[1]).unsqueeze(-1) + columns.unsqueeze(-2)
