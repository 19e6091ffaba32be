"""The covariance of a scheme with sites or knots, for all that the likelihood's sums do not give.

On the sites it is V V' + inv(W'W) = inv(W) (I + U U') inv(W'), with U = W V. With L L' = I + U'U, the matrix
G = I + U inv(I + L) U' is a square root of I + U U'. Within a site there is only the rows' noise.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from linear_operator import LinearOperator
from torch import Tensor
from torch.nn.functional import pad

from gpyx.linalg.low_rank import jittered_cholesky
from gpyx.linalg.sharded_operator import ShardedLinearOperator
from gpyx.linalg.triangular import identity_like
from gpyx.parallel.ranks import current_ranks
from gpyx.vecchia.factor import sparse
from gpyx.vecchia.factor.batch import Batch, Problem
from gpyx.vecchia.factor.operator import MapOperator, VecchiaLinearOperator
from gpyx.vecchia.factor.plan import Plan
from gpyx.vecchia.scheme.cache import Scheme
from gpyx.vecchia.scheme.knots import Knots
from gpyx.vecchia.scheme.likelihood import whitened_features
from gpyx.vecchia.scheme.sites import Merged


@dataclass(frozen=True, eq=False)
class Packing:
    """How one array `(n, 2 + m + 1 + u)` holds a `Covariance`, since an operator can batch only arrays.

    Its columns are the rows' precisions, their variances where those are known, W's weights, and U.
    """

    plan: Plan
    slot_of_row: Tensor
    rank: int
    knows_variances: bool = False

    @property
    def rows(self) -> Tensor:
        return torch.arange(len(self.slot_of_row), device=self.slot_of_row.device)

    slots = rows

    @property
    def width(self) -> int:
        return 2 + self.plan.width + self.rank

    def pack(self, precisions: Tensor, variances: Tensor, weights: Tensor, whitened: Tensor) -> Tensor:
        by_site = pad(torch.cat([weights, whitened], 1), (0, 0, 0, len(precisions) - len(weights)))
        return torch.cat([torch.stack([precisions, variances], 1), by_site], 1)

    def on(self, device: torch.device) -> Packing:
        return Packing(self.plan.on(device), self.slot_of_row.to(device), self.rank, self.knows_variances)


class LazyVecchiaLinearOperator(ShardedLinearOperator, VecchiaLinearOperator):
    """A `covariance_operator` that waits. The likelihood alone takes less time and memory than it does."""

    def __getattr__(self, name: str) -> Any:
        if name in ("weights", "numbers", "handle"):
            return getattr(self._whole, name)
        raise AttributeError(name)

    @property
    def dtype(self) -> torch.dtype:
        return self._like.dtype

    @property
    def requires_grad(self) -> bool:
        return self._whole.requires_grad

    def _inv_quads_logdet(self, columns: Tensor) -> tuple[Tensor, Tensor]:
        if columns.shape[-1] > 1 and current_ranks() is None:
            # Their Gram matrix could be far larger than the factor.
            return self._whole._inv_quads_logdet(columns)
        gram, logdet = self._by_recipe(columns, is_density=True)
        return gram.diagonal(dim1=-2, dim2=-1), logdet

    def _mul_constant(self, other: Tensor) -> LinearOperator:
        return self._whole._mul_constant(other)


def covariance_operator(batch: Batch, schemes: list[Scheme]) -> LinearOperator:
    """That of the observations. Without sites and knots it is a plain `VecchiaLinearOperator`."""
    pairs, dtype = list(zip(batch, schemes, strict=True)), batch.x.dtype
    if all(scheme.is_plain for scheme in schemes):
        weights = [own.take(plan.rows).factor(plan.pattern).weights.to(dtype) for own, (plan, *_) in pairs]
        plans = [scheme.plan for scheme in schemes]
        return batch.expanded(VecchiaLinearOperator.from_members(batch.members, plans, weights))
    packings, arrays = zip(*(packed(*pair) for pair in pairs), strict=True)
    return batch.expanded(SchemeLinearOperator.from_members(batch.members, packings, arrays, dtype))


def packed(problem: Problem, scheme: Scheme) -> tuple[Packing, Tensor]:
    """The covariance of a problem's rows under its scheme. Cost: O(n (m + u)) memory."""
    merged, plan = Merged(problem, scheme.sites), scheme.plan
    knots = Knots.at(merged.problem, scheme.knots)
    factor, whitened = whitened_features(merged.problem.take(plan.rows), plan, knots)
    packing = Packing(
        plan, plan.slots if scheme.sites is None else plan.slots[scheme.sites.of_row], whitened.shape[1]
    )
    return packing, packing.pack(merged.precisions, merged.precisions, factor.weights, whitened)


class Covariance:
    """One member's, as products of `(n, k)` columns with square roots of it and of its inverse."""

    def __init__(self, packing: Packing, array: Tensor) -> None:
        self._packing, self._array, plan = packing, array.double(), packing.plan
        weights, self._whitened = self._array[: len(plan.rows), 2:].split([plan.width, packing.rank], 1)
        self._factor, self._slots = sparse.InverseFactor(plan.pattern, weights), packing.slot_of_row
        self._rows = self._array[:, :1].sqrt()
        self._sites = weights.new_zeros(len(weights), 1).index_add(0, self._slots, self._array[:, :1]).sqrt()

    def root(self, columns: Tensor) -> Tensor:
        return (
            self._on_sites(lambda z: self._sites * sparse.solve(*self._factor, self._mix(z)), columns)
            / self._rows
        )

    def root_transposed(self, columns: Tensor) -> Tensor:
        def on_sites(z: Tensor) -> Tensor:
            return self._mix(sparse.solve_transposed(*self._factor, self._sites * z), transposed=True)

        return self._on_sites(on_sites, columns / self._rows)

    def inv_root(self, columns: Tensor) -> Tensor:
        def on_sites(z: Tensor) -> Tensor:
            return sparse.multiply_transposed(*self._factor, self._unmix(z, transposed=True)) / self._sites

        return self._on_sites(on_sites, columns) * self._rows

    def inv_root_transposed(self, columns: Tensor) -> Tensor:
        return self._on_sites(
            lambda z: self._unmix(sparse.multiply(*self._factor, z / self._sites)), columns * self._rows
        )

    def matmul(self, columns: Tensor) -> Tensor:
        return self.root(self.root_transposed(columns))

    def solve(self, columns: Tensor) -> Tensor:
        return self.inv_root(self.inv_root_transposed(columns))

    def whiten(self, columns: Tensor) -> tuple[Tensor, Tensor]:
        parts = self._lower.diagonal(), self._sites, 1 / self._rows, 1 / self._factor.weights[:, 0]
        return self.inv_root_transposed(columns), 2 * torch.cat(
            [part.flatten() for part in parts]
        ).log().sum()

    def variances(self) -> Tensor:
        if self._packing.knows_variances:
            return self._array[:, 1]
        on_sites = sparse.variances(*self._factor) + sparse.solve(*self._factor, self._whitened).square().sum(
            1
        )
        return on_sites[self._slots] + (self._rows**-2 - self._sites[self._slots] ** -2)[:, 0]

    @cached_property
    def _lower(self) -> Tensor:
        return jittered_cholesky(self._whitened.mT @ self._whitened + identity_like(self._whitened))[0]

    def _mix(self, z: Tensor, *, transposed: bool = False) -> Tensor:
        """G z."""
        return z + self._whitened @ _solve(
            self._lower + identity_like(self._lower), self._whitened.mT @ z, transposed
        )

    def _unmix(self, z: Tensor, *, transposed: bool = False) -> Tensor:
        """inv(G) z = z - U inv(I + L') inv(L) U' z."""
        steps = [self._lower, self._lower + identity_like(self._lower)]
        first, second = steps[::-1] if transposed else steps
        return z - self._whitened @ _solve(second, _solve(first, self._whitened.mT @ z, False), True)

    def _on_sites(self, function: Any, columns: Tensor) -> Tensor:
        """Apply `function` to the part of standardised columns that a site's rows share. Keep the rest."""
        shares = self._rows / self._sites[self._slots]
        shared = columns.new_zeros(len(self._sites), columns.shape[1]).index_add(
            0, self._slots, shares * columns
        )
        return shares * function(shared)[self._slots] + (columns - shares * shared[self._slots])


class SchemeLinearOperator(VecchiaLinearOperator):
    """A `VecchiaLinearOperator` with sites and a low-rank part, whose plans are `Packing`s."""

    def _structure(self, plan: Packing, weights: Tensor) -> Covariance:
        return Covariance(plan, weights)

    def _variances_of_member(self, plan: Packing, weights: Tensor) -> Tensor:
        return Covariance(plan, weights).variances()

    def _inv_matmul(self, columns: Tensor) -> Tensor:
        return self.transform(_map(Covariance.solve), columns)

    def _matmul(self, rhs: Tensor) -> Tensor:
        return self.transform(_map(Covariance.matmul), rhs)

    def _root(self) -> LinearOperator:
        return MapOperator(
            *self._args, handle=self.handle, maps=(_map(Covariance.root), _map(Covariance.root_transposed))
        )

    def _inv_root(self) -> LinearOperator:
        maps = _map(Covariance.inv_root), _map(Covariance.inv_root_transposed)
        return MapOperator(*self._args, handle=self.handle, maps=maps)

    def _mul_constant(self, other: Tensor) -> LinearOperator:
        return LinearOperator._mul_constant(self, other)


def _map(method: Any) -> Any:
    return lambda packing, array, columns: method(Covariance(packing, array), columns)


def _solve(lower: Tensor, columns: Tensor, transposed: bool) -> Tensor:
    return torch.linalg.solve_triangular(lower.mT if transposed else lower, columns, upper=transposed)
