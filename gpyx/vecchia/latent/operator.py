"""The covariance of the observations, with the latent values integrated out."""

from functools import partial

import torch
from linear_operator import LinearOperator
from linear_operator.operators import CatLinearOperator
from torch import Tensor

from gpyx.vecchia.factor import sparse
from gpyx.vecchia.factor.operator import Map, MapOperator, VecchiaLinearOperator
from gpyx.vecchia.latent.layout import LatentPlan
from gpyx.vecchia.latent.system import LatentSystem


class LatentVecchiaLinearOperator(VecchiaLinearOperator):
    """The observations' block of a Vecchia covariance over 2 n variables. Its roots have 2 n columns.

    Products and samples cost O(n m). Solves and log-determinants factor the posterior precision.
    """

    def _structure(self, plan: LatentPlan, weights: Tensor) -> LatentSystem:
        return LatentSystem(plan, weights)

    def _variances_of_member(self, plan: LatentPlan, weights: Tensor) -> Tensor:
        return sparse.variances(plan.pattern, weights)[len(plan.rows) :]

    def _inv_matmul(self, columns: Tensor) -> Tensor:
        def solve(plan: LatentPlan, weights: Tensor, y: Tensor) -> Tensor:
            system = LatentSystem(plan, weights)
            return system.pull_back(system.innovations(system.means(y), y))[system.n :]

        return self.transform(solve, columns)

    def _matmul(self, rhs: Tensor) -> Tensor:
        return self.transform(
            lambda plan, weights, y: _root(plan, weights, _root_transposed(plan, weights, y)), rhs
        )

    def _root(self) -> LinearOperator:
        return self._wide(_root, _root_transposed)

    def _inv_root(self) -> LinearOperator:
        return self._wide(_inv_root, _inv_root_transposed)

    def _wide(self, *maps: Map) -> LinearOperator:
        """An n x 2 n matrix, from its products with vectors and its transpose's, as two square halves."""
        halves = [
            MapOperator(
                *self._args,
                handle=self.handle,
                maps=(partial(_from_half, maps[0], half), partial(_to_half, maps[1], half)),
            )
            for half in (0, 1)
        ]
        return CatLinearOperator(*halves, dim=-1, output_device=self.device)


def _root(plan: LatentPlan, weights: Tensor, innovations: Tensor) -> Tensor:
    return sparse.solve(plan.pattern, weights, innovations)[len(plan.rows) :]


def _root_transposed(plan: LatentPlan, weights: Tensor, y: Tensor) -> Tensor:
    return sparse.solve_transposed(plan.pattern, weights, torch.cat([torch.zeros_like(y), y]))


def _inv_root(plan: LatentPlan, weights: Tensor, innovations: Tensor) -> Tensor:
    system = LatentSystem(plan, weights)
    f = system.deviations(innovations)
    return system.pull_back(innovations - system.innovations(f, torch.zeros_like(f)))[system.n :]


def _inv_root_transposed(plan: LatentPlan, weights: Tensor, y: Tensor) -> Tensor:
    system = LatentSystem(plan, weights)
    return system.innovations(system.means(y), y)


def _from_half(product: Map, half: int, plan: LatentPlan, weights: Tensor, columns: Tensor) -> Tensor:
    return product(plan, weights, torch.cat([columns * (1 - half), columns * half]))


def _to_half(product: Map, half: int, plan: LatentPlan, weights: Tensor, columns: Tensor) -> Tensor:
    return product(plan, weights, columns).chunk(2)[half]
