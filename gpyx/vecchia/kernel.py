"""The kernel that turns an `ExactGP` into a Vecchia GP."""

from contextlib import AbstractContextManager
from typing import Any, Self

from gpytorch.kernels import Kernel
from linear_operator import LinearOperator
from torch import Tensor

from gpyx.core.checks import require_choice
from gpyx.core.strategy import Posterior
from gpyx.core.wrapper import ApproximationKernel
from gpyx.vecchia.conditionals import conditional_weights
from gpyx.vecchia.covariance import MemberKernel
from gpyx.vecchia.graphs import GraphRule, checked_count
from gpyx.vecchia.members import Members, compact
from gpyx.vecchia.operator import VecchiaLinearOperator
from gpyx.vecchia.plan import PlanCache
from gpyx.vecchia.posterior import ResponsePosterior

VARIANTS = ("response",)


class VecchiaKernel(ApproximationKernel):
    """Conditions each row on a few earlier ones: p(y) = prod_i p(y_i | y_N(i)) (Vecchia 1988).

    Wrap the whole kernel of an `ExactGP` in it, `ScaleKernel` included. A loss and its gradient cost
    O(n m^3) time and O(n m) memory, and m >= n - 1 gives the exact GP.

    The plan (the order and the neighbours) follows the base kernel's metric. It is rebuilt when the inputs
    change, or when learned lengthscales or features have moved enough to matter.

    Args:
        base_kernel: Any GPyTorch kernel with one output a row.
        num_neighbors: m.
        ordering: `"maximin"`, `"random"`, `"coordinate"`, `"none"`, or indices whose entry i is the row at
            position i.
        neighbors: `"nearest"`, `"previous"`, or an `(n, m)` table of earlier positions, padded with -1.
        variant: `"response"`.
        num_prediction_neighbors: The observations that a test point is conditioned on, by default about
            2 m. It also gets a third as many earlier test points.
        active_dims: The columns to pass to the base kernel.
    """

    def __init__(
        self,
        base_kernel: Kernel,
        num_neighbors: int = 30,
        *,
        ordering: Any = "maximin",
        neighbors: Any = "nearest",
        variant: str = "response",
        num_prediction_neighbors: int | None = None,
        active_dims: Any = None,
        **neighbor_options: Any,
    ) -> None:
        super().__init__(base_kernel, active_dims=active_dims)
        require_choice(variant, "variant", VARIANTS)
        self.variant = variant
        self.plans = PlanCache(GraphRule(num_neighbors, ordering, neighbors, **neighbor_options))
        if num_prediction_neighbors is not None:
            num_prediction_neighbors = max(
                1, checked_count(num_prediction_neighbors, "num_prediction_neighbors")
            )
        self._num_prediction_neighbors = num_prediction_neighbors

    @property
    def num_neighbors(self) -> int:
        return self.plans.rule.num_neighbors

    @num_neighbors.setter
    def num_neighbors(self, value: int) -> None:
        self.plans.rule.num_neighbors = checked_count(value, "num_neighbors")
        self.refresh_plan()

    @property
    def num_prediction_neighbors(self) -> int:
        m = self.num_neighbors
        return self._num_prediction_neighbors or max(10, min(2 * m, m + 60))

    def freeze_plan(self, frozen: bool = True) -> Self:
        """Keep the plan while the inputs keep their shape, so that the loss is smooth, as L-BFGS needs."""
        self.plans.is_frozen = frozen
        return self

    def refresh_plan(self) -> Self:
        """Rebuild the plan at the next evaluation, even if it is frozen."""
        self.plans.clear()
        return self

    def holding_plan(self) -> AbstractContextManager[None]:
        return self.plans.holding()

    def is_stale(self) -> bool:
        return self.plans.is_stale

    def add_noise(self, x: Tensor, noise: Tensor, scale: Tensor) -> LinearOperator:
        batch_shape = Members(self.batch_shape, x.shape[:-2], noise.shape[:-1], scale.shape).shape
        x, noise, scale = compact(x, 2), compact(noise, 1), compact(scale, 0)
        members = Members(self.batch_shape, x.shape[:-2], noise.shape[:-1], scale.shape)
        kernels = [MemberKernel(self.base_kernel, members.shape, index) for index in members.indices]
        inputs = members.unbind(x, 2)
        plans = self.plans.get(kernels, inputs, is_exact=not self.training)
        relative_noise = members.unbind(noise / scale.unsqueeze(-1), 1)
        weights = [
            conditional_weights(
                kernel, rows.index_select(0, plan.rows), variances[plan.rows], plan.pattern
            ).to(x.dtype)
            for kernel, rows, variances, plan in zip(kernels, inputs, relative_noise, plans, strict=True)
        ]
        covariance = VecchiaLinearOperator.from_members(members, plans, weights)
        if scale.requires_grad or (scale != 1).any():
            covariance = covariance._mul_constant(scale)
        return covariance._expand_batch(batch_shape) if covariance.batch_shape != batch_shape else covariance

    def condition(self, x: Tensor, noise: Tensor, scale: Tensor, columns: Tensor) -> Posterior:
        return ResponsePosterior(self.base_kernel, x, noise, scale, columns, self.num_prediction_neighbors)

    def dense(self, x1: Tensor, x2: Tensor) -> Tensor:
        # The approximation belongs to a set of noisy observations, and not to a pair of inputs.
        return self.base_kernel(x1, x2).to_dense()
