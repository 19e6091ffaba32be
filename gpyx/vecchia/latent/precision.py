"""The posterior precision P = A.T A + diag(d) of the latent values, with differentiable algebra.

It is given by the weights of a `LatentPlan`: the rows of A, above rows that start with the root of d.
The factorisations are sequential, so they run on the host in float64. Results return to the inputs' device.
"""

from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from linear_operator.utils.errors import NotPSDError
from scipy.sparse import csr_array
from torch import Tensor
from torch.autograd.function import once_differentiable

from gpyx.vecchia import sparse
from gpyx.vecchia.backends import compiled, has_compiled_rows
from gpyx.vecchia.latent.fill_in import FilledFactor
from gpyx.vecchia.latent.layout import HOST, LatentPlan
from gpyx.vecchia.pattern import Pattern
from gpyx.vecchia.portable.sparse import to_scipy


class Factor(Protocol):
    """A factorisation of P, built from a square pattern, the weights of A, and d."""

    logdet: float

    def solve(self, columns: Tensor) -> Tensor:
        """inv(P) @ columns."""

    def triangle(self) -> tuple[csr_array, np.ndarray]:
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
        compiled("latent").factorise(*self._arrays)
        self._factor = torch.from_numpy(factor)
        self.logdet = 2 * float(self._factor[:, 0].log().sum())
        if not np.isfinite(self.logdet):
            raise NotPSDError("The posterior precision of the latent values is singular.")

    def solve(self, columns: Tensor) -> Tensor:
        return sparse.solve(
            self._pattern, self._factor, sparse.solve_transposed(self._pattern, self._factor, columns)
        )

    def triangle(self) -> tuple[csr_array, np.ndarray]:
        return to_scipy(self._pattern, self._factor, len(self._factor)), self._pattern.order.numpy()

    @cached_property
    def selected_inverse(self) -> tuple[Tensor, Tensor]:
        inverse, product = np.empty(self._factor.shape), np.zeros(self._factor.shape)
        compiled("latent").invert(*self._arrays, inverse, product)
        return torch.from_numpy(inverse[:, 0].copy()), torch.from_numpy(product)


def factorise(plan: LatentPlan, weights: Tensor) -> Factor:
    kind = NestedFactor if has_compiled_rows(plan.latent) and not plan.has_fill else FilledFactor
    conditionals, observations = _on_host(weights).chunk(2)
    return kind(plan.latent, conditionals, observations[:, 0].square())


def logdet(factor: Factor, weights: Tensor) -> Tensor:
    """log|P|."""
    return _Logdet.apply(factor, weights)


def solve(factor: Factor, pattern: Pattern, weights: Tensor, columns: Tensor) -> Tensor:
    """inv(P) @ columns, where `pattern` is the plan's `latent`."""
    return _Solve.apply(factor, pattern.on(weights.device), weights, columns)


def joined(conditionals: Tensor, observations: Tensor, factor: Tensor | float = 1.0) -> Tensor:
    """`factor * conditionals`, `(n, width)`, above `observations`, whose rows are padded with zeros."""
    n, width = conditionals.shape
    # NumPy asks for huge pages. On torch's small ones, touching the memory takes longer than the algebra.
    shape = (2 * n, width)
    result = torch.from_numpy(np.zeros(shape)) if conditionals.is_cpu else conditionals.new_zeros(shape)
    torch.mul(conditionals, factor, out=result[:n])
    result[n:, : observations.shape[1]] = observations
    return result


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().to(HOST, torch.float64)


class _Logdet(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, factor: Factor, weights: Tensor) -> Tensor:
        ctx.factor = factor
        ctx.save_for_backward(weights)
        return weights.new_tensor(factor.logdet)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, by_logdet: Tensor) -> tuple[None, Tensor]:
        variances, product = (part.to(by_logdet) for part in ctx.factor.selected_inverse)
        roots = ctx.saved_tensors[0][len(variances) :, :1]
        return None, joined(product, 2 * by_logdet * variances.unsqueeze(-1) * roots, 2 * by_logdet)


class _Solve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, factor: Factor, pattern: Pattern, weights: Tensor, columns: Tensor) -> Tensor:
        solution = factor.solve(_on_host(columns)).to(columns)
        ctx.factor, ctx.pattern = factor, pattern
        ctx.save_for_backward(weights, solution)
        return solution

    @staticmethod
    @once_differentiable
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
