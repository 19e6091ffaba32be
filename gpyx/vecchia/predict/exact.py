"""The posterior when a prediction's neighbours would be all of the data anyway."""

import torch
from gpytorch.kernels import Kernel
from linear_operator import LinearOperator
from linear_operator.operators import (
    CholLinearOperator,
    DenseLinearOperator,
    TriangularLinearOperator,
)
from torch import Tensor

from gpyx.guards.checks import require_small
from gpyx.kernels.cross import cross_covariance
from gpyx.linalg.low_rank import jittered_cholesky
from gpyx.linalg.triangular import identity_like


class DenseCovariance(DenseLinearOperator):
    """A small covariance whose root is its Cholesky factor, with jitter that follows its units."""

    def _cholesky(self, upper: bool = False) -> LinearOperator:
        lower = jittered_cholesky(self.tensor.double())[0].to(self.dtype)
        return TriangularLinearOperator(lower.mT if upper else lower, upper=upper)

    def root_decomposition(self, method: str | None = None) -> LinearOperator:
        return CholLinearOperator(self.cholesky()) if method is None else super().root_decomposition(method)


def exact_posterior(
    kernel: Kernel, x: Tensor, noise: Tensor, scale: Tensor, columns: Tensor, new_x: Tensor
) -> tuple[Tensor, LinearOperator]:
    """`Posterior.predict` by dense algebra in float64. Cost: O(n^3 + n^2 t + n t^2)."""
    n, scale = x.shape[-2], scale[..., None, None]
    size = max(n, new_x.shape[:-1].numel())
    require_small((n, size), "A prediction from all rows", "Use fewer neighbours, or fewer rows at a time.")
    lower, _ = jittered_cholesky(scale * cross_covariance(kernel, x, x) + noise.double().diag_embed())
    if lower.dim() == 2:
        # The sets go side by side, since broadcasting would copy the factor for each.
        cross = scale * cross_covariance(kernel, x, new_x.flatten(0, -2))
        explained = torch.linalg.solve_triangular(lower, cross, upper=False)
        explained = explained.unflatten(1, new_x.shape[:-1]).movedim(0, -2)
    else:
        explained = torch.linalg.solve_triangular(
            lower, scale * cross_covariance(kernel, x, new_x), upper=False
        )
    means = (explained.mT @ torch.linalg.solve_triangular(lower, columns.double(), upper=False)).to(x.dtype)
    prior = scale * cross_covariance(kernel, new_x, new_x)
    # The subtraction leaves rounding errors of the size of the prior, which must not make variances negative.
    covariance = prior * (1 + 1e-12 * identity_like(prior)) - explained.mT @ explained
    return means, DenseCovariance(covariance.to(x.dtype))
