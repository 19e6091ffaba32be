"""Two ways to the likelihood that never store the factor. Each returns None where it does not apply."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gpyx.guards.adjoints import Adjoint, Plain
from gpyx.linalg.dense import dense_inv_gram_logdet
from gpyx.vecchia.backends import choice
from gpyx.vecchia.backends.interface import Blocks, Terms
from gpyx.vecchia.backends.pattern import MIN_PIVOT, Pattern
from gpyx.vecchia.factor.batch import Problem
from gpyx.vecchia.factor.conditionals import joined_terms, weights_from_terms
from gpyx.vecchia.factor.sparse import InverseFactor


def exact_inv_gram_logdet(problem: Problem, copies: Tensor) -> tuple[Tensor, Tensor] | None:
    """The exact GP's, for float64 `(copies, n, k)`, unless its covariance needs jitter. Cost: O(n^3)."""
    (kernel, x, noise, scale), n = problem, len(problem.x)
    left, right = torch.tril_indices(n, n, device=x.device)
    values = scale * kernel.on_pairs(x)(left, right).double()
    lower = values.new_zeros(n * n).scatter(0, left * n + right, values).view(n, n)
    matrix = lower + lower.mT + (noise - lower.diagonal()).diag()
    factor, failure = torch.linalg.cholesky_ex(matrix.detach())
    if (failure > 0) | ~(factor.diagonal().square() > MIN_PIVOT * matrix.diagonal()).all():
        return None
    return dense_inv_gram_logdet(matrix, factor, copies)


def in_one_pass(problem: Problem, pattern: Pattern, targets: Tensor) -> tuple[Tensor, Tensor] | None:
    """y' inv(C) y and log|C| over the pattern's rows, and on the way the gradient of their sum.

    That is the gradient which a log density asks for. Any other takes the usual two passes besides.
    `targets` is float64, `(n,)`.
    """
    backend, (kernel, x, noise, scale) = choice.for_blocks(pattern), problem
    if not torch.is_grad_enabled() or backend.deviance is None or pattern.groups is not None:
        return None
    if (terms := joined_terms(kernel, x)) is None:
        return None
    inputs = scale * terms.variances, terms.coordinates, noise.double().contiguous(), targets
    if not any(part.requires_grad for part in inputs[:3]):
        return None
    with torch.no_grad():
        blocks = Blocks(pattern, inputs[2], targets.new_zeros(len(pattern.lengths)))
        rows, *gradients = backend.deviance(blocks, Terms(*terms[:2], *inputs[:2]), targets)
        first_weights, whitened = rows.unbind(1)
        values = whitened.square().sum(), -2 * first_weights.log().sum()
    if not values[1].isfinite():
        return None
    return _KnownSum.apply(partial(_in_two_passes, pattern, terms[:2]), values, gradients, *inputs)


def _in_two_passes(
    pattern: Pattern, layout: Any, variances: Tensor, coordinates: Tensor, noise: Tensor, targets: Tensor
) -> tuple[Tensor, Tensor]:
    weights = weights_from_terms(pattern, Terms._make((*layout, variances, coordinates)), noise)
    whitened, logdet = InverseFactor(pattern, weights).whiten(targets.unsqueeze(-1))
    return whitened.square().sum(), logdet


class _KnownSum(Adjoint):
    """`function(*inputs)`, whose two `values` are known, and so are the `gradients` of their sum."""

    @staticmethod
    def forward(
        ctx: Any, function: Callable[..., Any], values: Any, gradients: list[Tensor], *inputs: Tensor
    ) -> tuple[Tensor, Tensor]:
        ctx.function, ctx.gradients = function, gradients
        ctx.save_for_backward(*inputs)
        return values

    @staticmethod
    def backward(ctx: Any, by_first: Tensor, by_second: Tensor) -> tuple[Tensor | None, ...]:
        if by_first == by_second:
            return None, None, None, *(by_first * part for part in ctx.gradients)
        with torch.enable_grad():
            leaves = [part.detach().requires_grad_() for part in ctx.saved_tensors]
            return (
                None,
                None,
                None,
                *torch.autograd.grad(ctx.function(*leaves), leaves, (by_first, by_second)),
            )

    @staticmethod
    def plain(ctx: Any) -> Plain:
        return ctx.function, ctx.saved_tensors
