"""Linear operators over a sparse inverse Cholesky factor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from linear_operator import LinearOperator
from torch import Tensor

from gpyx.linalg.low_rank import Structure
from gpyx.linalg.members import Members, compact
from gpyx.linalg.operator import StructuredLinearOperator
from gpyx.vecchia.backends.pattern import Pattern
from gpyx.vecchia.factor import sparse
from gpyx.vecchia.factor.plan import Plan

Map = Callable[[Any, Tensor, Tensor], Tensor]
"""A linear map of float64 `(n, k)` columns in the order of slots: `map(plan, weights, columns)`."""


@dataclass(frozen=True, eq=False)
class PlanHandle:
    """Hides index tensors from linear_operator, which would cast them to floats and slice them as batches."""

    plans: Sequence[Any]


class PlannedOperator(LinearOperator):
    """An operator whose batch members each have a plan, and weights in its pattern.

    Args:
        weights: `(*batch, rows, width)`.
        numbers: `(*batch, 1, 1)`: which plan each member has. As a tensor it follows batch indexing.
        handle: The plans.
    """

    def __init__(self, weights: Tensor, numbers: Tensor, *, handle: PlanHandle, **options: Any) -> None:
        super().__init__(weights, numbers, handle=handle, **options)
        self.weights, self.numbers, self.handle = weights, numbers, handle

    @classmethod
    def from_members(
        cls,
        members: Members,
        plans: Sequence[Any],
        weights: Sequence[Tensor],
        dtype: torch.dtype | None = None,
    ) -> Self:
        width = max(part.shape[-1] for part in weights)
        pad = torch.nn.functional.pad
        stacked = members.stack(
            [w if w.shape[-1] == width else pad(w, (0, width - w.shape[-1])) for w in weights]
        )
        numbers = (
            torch.arange(len(plans), device=stacked.device)
            .to(dtype or stacked.dtype)
            .view(*members.shape, 1, 1)
        )
        return cls.from_plans(plans, stacked, numbers)

    @classmethod
    def from_plans(cls, plans: Sequence[Any], weights: Tensor, numbers: Tensor) -> Self:
        return cls(weights, numbers, handle=PlanHandle(plans))

    @property
    def dtype(self) -> torch.dtype:
        """That of `numbers`, so that weights whose sums cancel can stay in float64."""
        return self.numbers.dtype

    def map_members(self, function: Callable[..., Sequence[Tensor]], columns: Tensor) -> list[Tensor]:
        """`Members.map` for `function(plan, weights, columns)`, whose columns are in the order of slots."""
        weights, numbers = compact(self.weights, 2), compact(self.numbers, 2)
        members = Members(weights.shape[:-2], numbers.shape[:-2])
        is_single = len(self.handle.plans) == 1  # reading a number waits for the GPU
        chosen = (0 if is_single else int(number) for number in members.unbind(numbers, 2))
        plans = [self.handle.plans[number].on(self.device) for number in chosen]
        member_weights = members.unbind(weights, 2)

        def call(number: int, copies: Tensor) -> Sequence[Tensor]:
            plan, own = plans[number], member_weights[number]
            own = own if own.shape[-1] == plan.width else own[:, : plan.width]
            return function(plan, own, copies.index_select(1, plan.rows))

        batch_shape = torch.broadcast_shapes(self.batch_shape, columns.shape[:-2])
        return members.map(call, columns.expand(*batch_shape, -1, -1))

    def transform(self, function: Map, columns: Tensor) -> Tensor:
        """Apply each member's map to columns `(*batch, n, k)` in the caller's order."""
        if columns.dim() == 1:
            return self.transform(function, columns.unsqueeze(-1)).squeeze(-1)

        def call(plan: Plan, weights: Tensor, copies: Tensor) -> list[Tensor]:
            result = function(plan, weights, side_by_side(copies).double())
            return [one_by_one(result.index_select(0, plan.slots), copies).to(copies.dtype)]

        return self.map_members(call, columns)[0]

    def _size(self) -> torch.Size:
        n = len(self.handle.plans[0].rows)
        return torch.Size((*self.weights.shape[:-2], n, n))

    def _expand_batch(self, batch_shape: torch.Size) -> Self:
        return type(self)(*(part.expand(*batch_shape, -1, -1) for part in self._args), **self._kwargs)


class VecchiaLinearOperator(PlannedOperator, StructuredLinearOperator):
    """The covariance inv(W.T @ W), where W is sparse, and triangular in the Vecchia order.

    `likelihood(model(x)).lazy_covariance_matrix` is one, and so is the covariance of a large prediction.
    Log-determinants, solves, products, roots and samples are exact and cost O(n m) a column.
    """

    def inv_gram_logdet(self, columns: Tensor) -> tuple[Tensor, Tensor]:
        whitened, logdet = self._whiten(columns)
        return (whitened.mT @ whitened).to(self.dtype), logdet

    def _inv_quads_logdet(self, columns: Tensor) -> tuple[Tensor, Tensor]:
        whitened, logdet = self._whiten(columns)
        return whitened.square().sum(-2).to(self.dtype), logdet

    def _whiten(self, columns: Tensor) -> tuple[Tensor, Tensor]:
        whitened, logdet = self.map_members(
            lambda plan, weights, copies: whiten_copies(self._structure(plan, weights), copies), columns
        )
        return whitened, logdet[..., 0, 0].to(self.dtype)

    def _structure(self, plan: Any, weights: Tensor) -> Structure:
        return sparse.InverseFactor(plan.pattern, weights)

    def _variances_of_member(self, plan: Any, weights: Tensor) -> Tensor:
        return sparse.variances(plan.pattern, weights)

    def _inv_matmul(self, columns: Tensor) -> Tensor:
        return self.transform(_chain(sparse.multiply, sparse.multiply_transposed), columns)

    def _matmul(self, rhs: Tensor) -> Tensor:
        return self.transform(_chain(sparse.solve_transposed, sparse.solve), rhs)

    def _root(self) -> LinearOperator:
        maps = (_chain(sparse.solve), _chain(sparse.solve_transposed))
        return MapOperator(*self._args, handle=self.handle, maps=maps)

    def _inv_root(self) -> LinearOperator:
        maps = (_chain(sparse.multiply_transposed), _chain(sparse.multiply))
        return MapOperator(*self._args, handle=self.handle, maps=maps)

    def _diagonal(self) -> Tensor:
        def variances(plan: Plan, weights: Tensor, copies: Tensor) -> list[Tensor]:
            result = self._variances_of_member(plan, weights)[plan.slots].to(self.dtype)
            return [result.unsqueeze(-1).expand(len(copies), -1, -1)]

        return self.map_members(variances, self.weights.new_empty(self.shape[-1], 0))[0].squeeze(-1)

    def _mul_constant(self, other: Tensor) -> LinearOperator:
        if (other <= 0).any():
            return super()._mul_constant(other)
        weights = self.weights * other.rsqrt()[..., None, None]
        return type(self)(weights, self.numbers.expand(*weights.shape[:-2], 1, 1), handle=self.handle)


class MapOperator(PlannedOperator):
    """A square matrix, such as W or its inverse. `maps` are the products with it and with its transpose."""

    def __init__(self, weights: Tensor, numbers: Tensor, *, handle: PlanHandle, maps: Sequence[Map]) -> None:
        super().__init__(weights, numbers, handle=handle, maps=maps)
        self.maps = maps

    def _matmul(self, rhs: Tensor) -> Tensor:
        return self.transform(self.maps[0], rhs)

    def _transpose_nonbatch(self) -> Self:
        return type(self)(*self._args, handle=self.handle, maps=self.maps[::-1])


def whiten_copies(structure: Structure, copies: Tensor) -> list[Tensor]:
    """For `Members.map`: the whitened `(copies, n, k)` in float64, and the log-determinant for each."""
    product, logdet = structure.whiten(side_by_side(copies).double())
    return [one_by_one(product, copies), logdet.expand(len(copies), 1, 1)]


def side_by_side(copies: Tensor) -> Tensor:
    """`(copies, n, k)` as `(n, copies * k)`."""
    return copies.transpose(0, 1).flatten(1)


def one_by_one(columns: Tensor, copies: Tensor) -> Tensor:
    """The inverse of `side_by_side(copies)`."""
    return columns.unflatten(1, (len(copies), copies.shape[-1])).transpose(0, 1)


def _chain(*steps: Callable[[Pattern, Tensor, Tensor], Tensor]) -> Map:
    def apply(plan: Plan, weights: Tensor, columns: Tensor) -> Tensor:
        for step in steps:
            columns = step(plan.pattern, weights, columns)
        return columns

    return apply
