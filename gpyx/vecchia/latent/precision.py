"""The posterior precision P = A.T A + diag(d) of the latent values, with differentiable algebra.

It is given by the weights of a `LatentPlan`: the rows of A, above rows that start with the root of d.
The factorisations are sequential, so they run on the host in float64. Results return to the inputs' device.
"""

from functools import cached_property
from typing import Any, Protocol

import numpy as np
import scipy
import torch
from linear_operator.utils.errors import NotPSDError
from torch import Tensor

from gpyx.guards.adjoints import Adjoint
from gpyx.parallel.memory import host_array
from gpyx.vecchia.backends.choice import is_worth_compiling
from gpyx.vecchia.backends.pattern import HOST, Pattern
from gpyx.vecchia.backends.torch.sparse import to_scipy
from gpyx.vecchia.factor import sparse
from gpyx.vecchia.latent.layout import LatentPlan, compiled_loops

MAX_DENSE_ROWS = 400

NUDGE = 1e-6
"""The relative change of a variance over which its gradient is taken as a difference."""


class Factor(Protocol):
    """A factorisation of P, built from a square pattern, the weights of A, and d."""

    logdet: float

    def solve(self, columns: Tensor) -> Tensor:
        """inv(P) @ columns."""

    def triangle(self) -> tuple[scipy.sparse.csr_array, np.ndarray]:
        """V with P = V.T V, and a sequence of its rows in which each refers only to earlier ones."""

    @property
    def selected_inverse(self) -> tuple[Tensor, Tensor]:
        """The diagonal of inv(P), and the entries of A inv(P) that lie in the pattern."""


class NestedFactor:
    """A `Factor` for a pattern without fill-in, or for d = 0. Cost: O(n m^2)."""

    def __init__(self, pattern: Pattern, weights: Tensor, precisions: Tensor) -> None:
        self._pattern, factor = pattern, np.zeros(weights.shape)
        factor[:, 0] = precisions.numpy()
        indices = pattern.indices.numpy().view(np.uint32)
        self._arrays = (
            indices,
            pattern.lengths.numpy(),
            pattern.order.numpy(),
            weights.contiguous().numpy(),
            factor,
        )
        self._run(compiled_loops().factorise, 2)
        self._factor = torch.from_numpy(factor)
        self.logdet = 2 * float(self._factor[:, 0].log().sum())
        if not np.isfinite(self.logdet):
            raise NotPSDError("The posterior precision of the latent values is singular.")

    def solve(self, columns: Tensor) -> Tensor:
        return sparse.solve(
            self._pattern, self._factor, sparse.solve_transposed(self._pattern, self._factor, columns)
        )

    def triangle(self) -> tuple[scipy.sparse.csr_array, np.ndarray]:
        return to_scipy(self._pattern, self._factor, len(self._factor)), self._pattern.order.numpy()

    @cached_property
    def selected_inverse(self) -> tuple[Tensor, Tensor]:
        inverse, product = np.empty(self._factor.shape), np.zeros(self._factor.shape)
        self._run(compiled_loops().invert, 4, inverse, product)
        return torch.from_numpy(inverse[:, 0].copy()), torch.from_numpy(product)

    def _run(self, loop: Any, num_scratch_columns: int, *results: np.ndarray) -> None:
        n, width = self._pattern.indices.shape
        compiled_loops().in_turn(
            loop, n, width**2, np.zeros((n, num_scratch_columns)), *self._arrays, *results
        )


class DenseFactor:
    """A `Factor` for so few rows that sparse bookkeeping would take longer than O(n^3) arithmetic."""

    def __init__(self, pattern: Pattern, weights: Tensor, precisions: Tensor) -> None:
        self._parts, self._indices = (pattern, weights, precisions), pattern.indices.long()
        entries = weights.where(pattern.is_entry, 0.0)
        self._prior = weights.new_zeros(len(weights), len(weights)).scatter_add_(1, self._indices, entries)
        self._lower, failure = torch.linalg.cholesky_ex(precisions.diag().addmm_(self._prior.T, self._prior))
        self.logdet = 2 * float(self._lower.diagonal().log().sum())
        if failure or not np.isfinite(self.logdet):
            raise NotPSDError("The posterior precision of the latent values is singular.")

    def solve(self, columns: Tensor) -> Tensor:
        return torch.cholesky_solve(columns, self._lower)

    def triangle(self) -> tuple[scipy.sparse.csr_array, np.ndarray]:
        # Each predictive variance walks the triangle, so it should be sparse.
        return _filled_factor(*self._parts).triangle()

    @cached_property
    def selected_inverse(self) -> tuple[Tensor, Tensor]:
        inverse = torch.cholesky_inverse(self._lower)
        product = (self._prior @ inverse).gather(1, self._indices)
        return inverse.diagonal(), product.where(self._parts[0].is_entry, 0.0)


def factorise(plan: LatentPlan, weights: Tensor, added: Tensor | float = 0.0) -> Factor:
    """Of P, with `added` on its diagonal."""
    conditionals, observations = _on_host(weights).chunk(2)
    arguments = plan.latent, conditionals, observations[:, 0].square() + added
    if is_worth_compiling(len(conditionals)):
        return (_filled_factor if plan.has_fill else NestedFactor)(*arguments)
    return (DenseFactor if len(conditionals) <= MAX_DENSE_ROWS else _filled_factor)(*arguments)


def logdet(factor: Factor, weights: Tensor) -> Tensor:
    """log|P|."""
    return _Logdet.apply(factor, weights)


def variances(factor: Factor, plan: LatentPlan, weights: Tensor) -> Tensor:
    """The diagonal of inv(P)."""
    return _Variances.apply(factor, plan, weights)


def solve(factor: Factor, pattern: Pattern, weights: Tensor, columns: Tensor) -> Tensor:
    """inv(P) @ columns, where `pattern` is the plan's `latent`."""
    return _Solve.apply(factor, pattern.on(weights.device), weights, columns)


def joined(conditionals: Tensor, observations: Tensor, factor: Tensor | float = 1.0) -> Tensor:
    """`factor * conditionals`, `(n, width)`, above `observations`, whose rows are padded with zeros."""
    n, width = conditionals.shape
    shape = (2 * n, width)
    result = host_array(*shape, is_zero=True) if conditionals.is_cpu else conditionals.new_zeros(shape)
    torch.mul(conditionals, factor, out=result[:n])
    result[n:, : observations.shape[1]] = observations
    return result


def _filled_factor(pattern: Pattern, weights: Tensor, precisions: Tensor) -> Factor:
    # Imported here, like SciPy's subpackages, only by those who need it.
    from gpyx.vecchia.latent.fill_in import FilledFactor

    return FilledFactor(pattern, weights, precisions)


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().to(HOST, torch.float64)


class _Logdet(Adjoint):
    @staticmethod
    def forward(ctx: Any, factor: Factor, weights: Tensor) -> Tensor:
        ctx.factor = factor
        ctx.save_for_backward(weights)
        return weights.new_tensor(factor.logdet)

    @staticmethod
    def backward(ctx: Any, by_logdet: Tensor) -> tuple[None, Tensor]:
        (weights,), (variances, product) = ctx.saved_tensors, ctx.factor.selected_inverse
        return None, _logdet_gradient(weights, variances, product, by_logdet)


def _logdet_gradient(weights: Tensor, variances: Tensor, product: Tensor, factor: Tensor) -> Tensor:
    """`factor` times the gradient of log|P| by the weights, which is linear in the selected inverse."""
    by_roots = 2 * factor * variances.to(factor).unsqueeze(-1) * weights[len(variances) :, :1]
    return joined(product.to(factor), by_roots, 2 * factor)


class _Variances(Adjoint):
    """They are slopes of log|P| along the diagonal, so their adjoint is a slope of its gradient."""

    @staticmethod
    def forward(ctx: Any, factor: Factor, plan: LatentPlan, weights: Tensor) -> Tensor:
        ctx.factor, ctx.plan = factor, plan
        ctx.save_for_backward(weights)
        return factor.selected_inverse[0].to(weights, copy=True)

    @staticmethod
    def backward(ctx: Any, by_variances: Tensor) -> tuple[Tensor | None, ...]:
        (weights,), before, direction = ctx.saved_tensors, ctx.factor.selected_inverse, _on_host(by_variances)
        if not direction.any():
            return None, None, None
        length = NUDGE / (direction * before[0]).abs().max()
        after = factorise(ctx.plan, weights, length * direction).selected_inverse
        changes = after[0] - before[0], after[1] - before[1]
        return None, None, _logdet_gradient(weights, *changes, 1 / length.to(weights))


class _Solve(Adjoint):
    @staticmethod
    def forward(ctx: Any, factor: Factor, pattern: Pattern, weights: Tensor, columns: Tensor) -> Tensor:
        solution = factor.solve(_on_host(columns)).to(columns)
        ctx.factor, ctx.pattern = factor, pattern
        ctx.save_for_backward(weights, solution)
        return solution

    @staticmethod
    def backward(ctx: Any, by_solution: Tensor) -> tuple[Tensor | None, ...]:
        weights, solution = ctx.saved_tensors
        by_columns, by_weights = ctx.factor.solve(_on_host(by_solution)).to(solution), None
        if ctx.needs_input_grad[2]:
            conditionals, observations = weights.chunk(2)
            products = sparse.multiply(ctx.pattern, conditionals, torch.cat([solution, by_columns], 1))
            by_conditionals = sparse.sampled_outer(
                ctx.pattern, -products, torch.cat([by_columns, solution], 1)
            )
            by_roots = -2 * observations[:, :1] * (by_columns * solution).sum(1, keepdim=True)
            by_weights = joined(by_conditionals, by_roots)
        return None, None, by_weights, by_columns
