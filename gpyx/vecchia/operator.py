"""Linear operators over a sparse inverse Cholesky factor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from linear_operator import LinearOperator
from torch import Tensor

from gpyx.core.operator import StructuredLinearOperator
from gpyx.vecchia import sparse
from gpyx.vecchia.members import Members, compact
from gpyx.vecchia.pattern import Pattern
from gpyx.vecchia.plan import Plan

Step = Callable[[Pattern, Tensor, Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class PlanHandle:
    """Hides index tensors from linear_operator, which would cast them to floats and slice them as batches."""

    plans: Sequence[Any]


class PlannedOperator(LinearOperator):
    """An operator whose batch members each have weights `(n, width)` and a plan.

    Args:
        weights: `(*batch, n, width)`, in the order of the plan's slots.
        numbers: `(*batch, 1, 1)`: which plan each member has. As a tensor it follows batch indexing.
        handle: The plans.
    """

    def __init__(self, weights: Tensor, numbers: Tensor, *, handle: PlanHandle, **options: Any) -> None:
        super().__init__(weights, numbers, handle=handle, **options)
        self.weights, self.numbers, self.handle = weights, numbers, handle

    @classmethod
    def from_members(cls, members: Members, plans: Sequence[Any], weights: Sequence[Tensor]) -> Self:
        width = max(part.shape[-1] for part in weights)
        pad = torch.nn.functional.pad
        stacked = members.stack(
            [w if w.shape[-1] == width else pad(w, (0, width - w.shape[-1])) for w in weights]
        )
        numbers = torch.arange(len(plans), device=stacked.device).to(stacked).view(*members.shape, 1, 1)
        return cls.from_plans(plans, stacked, numbers)

    @classmethod
    def from_plans(cls, plans: Sequence[Any], weights: Tensor, numbers: Tensor) -> Self:
        return cls(weights, numbers, handle=PlanHandle(plans))

    def map_members(self, function: Callable[..., Sequence[Tensor]], columns: Tensor) -> list[Tensor]:
        """`Members.map` for `function(plan, weights, columns)`, whose columns are in the order of slots."""
        weights, numbers = compact(self.weights, 2), compact(self.numbers, 2)
        members = Members(weights.shape[:-2], numbers.shape[:-2])
        plans = [self.handle.plans[int(number)].on(self.device) for number in members.unbind(numbers, 2)]
        member_weights = members.unbind(weights, 2)

        def call(number: int, copies: Tensor) -> Sequence[Tensor]:
            plan = plans[number]
            return function(plan, member_weights[number], copies.index_select(1, plan.rows))

        batch_shape = torch.broadcast_shapes(self.batch_shape, columns.shape[:-2])
        return members.map(call, columns.expand(*batch_shape, -1, -1))

    def transform(self, function: Callable[[Any, Tensor, Tensor], Tensor], columns: Tensor) -> Tensor:
        """Apply `function(plan, weights, columns)`, a linear map of `(n, k)` columns in the order of slots."""
        if columns.dim() == 1:
            return self.transform(function, columns.unsqueeze(-1)).squeeze(-1)

        def call(plan: Plan, weights: Tensor, copies: Tensor) -> list[Tensor]:
            result = function(plan, weights, side_by_side(copies).double())
            return [one_by_one(result.index_select(0, plan.slots), copies).to(copies.dtype)]

        return self.map_members(call, columns)[0]

    def _size(self) -> torch.Size:
        return torch.Size((*self.weights.shape[:-1], self.weights.shape[-2]))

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
        def whiten(plan: Plan, weights: Tensor, copies: Tensor) -> list[Tensor]:
            product, first = sparse.whiten(
                plan.pattern, _trimmed(plan, weights), side_by_side(copies).double()
            )
            return [one_by_one(product, copies), (-2 * first.double().log().sum()).expand(len(copies), 1, 1)]

        whitened, logdet = self.map_members(whiten, columns)
        return whitened, logdet[..., 0, 0].to(self.dtype)

    def _inv_matmul(self, columns: Tensor) -> Tensor:
        return self.transform(_chain(sparse.multiply, sparse.multiply_transposed), columns)

    def _matmul(self, rhs: Tensor) -> Tensor:
        return self.transform(_chain(sparse.solve_transposed, sparse.solve), rhs)

    def _root(self) -> LinearOperator:
        return _Factor(*self._args, handle=self.handle, steps=(sparse.solve, sparse.solve_transposed))

    def _inv_root(self) -> LinearOperator:
        return _Factor(*self._args, handle=self.handle, steps=(sparse.multiply_transposed, sparse.multiply))

    def _diagonal(self) -> Tensor:
        def variances(plan: Plan, weights: Tensor, copies: Tensor) -> list[Tensor]:
            result = sparse.variances(plan.pattern, _trimmed(plan, weights))[plan.slots]
            return [result.unsqueeze(-1).expand(len(copies), -1, -1)]

        return self.map_members(variances, self.weights.new_empty(self.shape[-1], 0))[0].squeeze(-1)

    def _mul_constant(self, other: Tensor) -> LinearOperator:
        if (other <= 0).any():
            return super()._mul_constant(other)
        weights = self.weights * other.rsqrt()[..., None, None]
        return type(self)(weights, self.numbers.expand(*weights.shape[:-2], 1, 1), handle=self.handle)


class _Factor(PlannedOperator):
    """W, its transpose or one of their inverses. `steps` are the products with it and with its transpose."""

    def __init__(
        self, weights: Tensor, numbers: Tensor, *, handle: PlanHandle, steps: Sequence[Step]
    ) -> None:
        super().__init__(weights, numbers, handle=handle, steps=steps)
        self.steps = steps

    def _matmul(self, rhs: Tensor) -> Tensor:
        return self.transform(_chain(self.steps[0]), rhs)

    def _transpose_nonbatch(self) -> Self:
        return type(self)(*self._args, handle=self.handle, steps=self.steps[::-1])


def side_by_side(copies: Tensor) -> Tensor:
    """`(copies, n, k)` as `(n, copies * k)`."""
    return copies.transpose(0, 1).flatten(1)


def one_by_one(columns: Tensor, copies: Tensor) -> Tensor:
    """The inverse of `side_by_side(copies)`."""
    return columns.unflatten(1, (len(copies), copies.shape[-1])).transpose(0, 1)


def _trimmed(plan: Plan, weights: Tensor) -> Tensor:
    return weights if weights.shape[-1] == plan.pattern.width else weights[:, : plan.pattern.width]


def _chain(*steps: Step) -> Callable[[Plan, Tensor, Tensor], Tensor]:
    def apply(plan: Plan, weights: Tensor, columns: Tensor) -> Tensor:
        for step in steps:
            columns = step(plan.pattern, _trimmed(plan, weights), columns)
        return columns

    return apply
