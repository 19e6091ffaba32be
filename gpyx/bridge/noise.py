"""Observations that are not one for each row with independent noise: missing targets, correlated outputs."""

from collections.abc import Callable
from typing import Any, Self

import torch
from gpytorch import settings
from gpytorch.distributions import MultivariateNormal
from linear_operator import LinearOperator
from linear_operator.operators import (
    ConstantDiagLinearOperator,
    KroneckerProductLinearOperator,
    MaskedLinearOperator,
    MatmulLinearOperator,
)
from torch import Tensor

from gpyx.guards.checks import NumericalError
from gpyx.linalg.operator import StructuredLinearOperator, inv_gram_logdet
from gpyx.linalg.sharded_operator import Recipe, ShardedLinearOperator
from gpyx.linalg.triangular import lower_inverse
from gpyx.parallel.ranks import current_ranks

_NO_WEIGHT = 1e12
"""Noise this many times a row's variance leaves its target no say."""


class MaskableLinearOperator(ShardedLinearOperator):
    """An approximation that is not yet built, since GPyTorch drops missing rows after it adds the noise."""

    @classmethod
    def of(cls, like: Tensor, build: Callable[..., LinearOperator]) -> Self:
        """`build()` is the covariance of all rows, and `build(observed)` that of some."""
        return cls(like, recipe=Recipe(lambda columns: inv_gram_logdet(build(), columns), build))

    def restricted(self, observed: Tensor) -> LinearOperator:
        """The approximation on the rows that the mask `observed`, `(n,)`, marks."""
        build: Any = self._recipe.whole
        return build() if observed.all() else build(observed)


def missing_targets(targets: Tensor) -> Tensor | None:
    """Which of `targets`, `(*batch, n)`, the `observation_nan_policy` leaves out; None if it leaves none."""
    policy, is_missing = settings.observation_nan_policy.value(), targets.isnan()
    if policy == "ignore" or not is_missing.any():
        return None
    return is_missing if policy == "fill" else is_missing.reshape(-1, targets.shape[-1]).any(0)


def observed_part(
    normal: MultivariateNormal, targets: Tensor
) -> tuple[MultivariateNormal, Tensor, Tensor | None]:
    """The distribution, the targets and the mask of the rows that no member of the batch lacks."""
    flat = targets.flatten(-len(normal.event_shape))
    if (is_missing := missing_targets(flat)) is None:
        return normal, targets, None
    observed, covariance = ~is_missing.reshape(-1, flat.shape[-1]).any(0), normal.lazy_covariance_matrix
    if isinstance(covariance, MaskableLinearOperator):
        covariance = covariance.restricted(observed)
    else:
        covariance = MaskedLinearOperator(covariance, observed, observed)
    return MultivariateNormal(normal.loc[..., observed], covariance), flat[..., observed], observed


def without_missing(
    x: Tensor, noise: Tensor, columns: Tensor, variances: Tensor, is_missing: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Drop the rows that every member of the batch lacks, and take all weight from the other gaps."""
    is_kept = ~is_missing.reshape(-1, is_missing.shape[-1]).all(0)
    noise = noise.where(~is_missing, _NO_WEIGHT * (noise + variances).detach())
    columns = columns.masked_fill(is_missing.unsqueeze(-1), 0.0)
    return x[..., is_kept, :], noise[..., is_kept], columns[..., is_kept, :]


def output_noise_root(noise: Any) -> Tensor | None:
    """L, `(*batch, q, q)`, if `noise` is L L' among the outputs of each input, and zero elsewhere."""
    match noise:
        case KroneckerProductLinearOperator(linear_ops=(ConstantDiagLinearOperator() as rows, outputs)):
            root, info = torch.linalg.cholesky_ex(rows.diag_values.unsqueeze(-1) * outputs.to_dense())
        case _:
            return None
    if info.any():
        raise NumericalError("The noise is singular. Give the likelihood has_global_noise=True.")
    if settings.observation_nan_policy.value() != "ignore" or current_ranks() is not None:
        raise ValueError("observation_nan_policy and gpyx.sharded() need a likelihood with rank=0.")
    return root


def mix(matrix: Tensor, columns: Tensor) -> Tensor:
    """Apply `matrix`, `(*batch, q, q)`, to the outputs of each input in `columns`, `(*batch, n q, k)`."""
    return (matrix.unsqueeze(-3) @ columns.unflatten(-2, (-1, matrix.shape[-1]))).flatten(-3, -2)


class MixedLinearOperator(StructuredLinearOperator):
    """The covariance of L f at each input, from `covariance`, that of f, and the lower triangle `root`, L."""

    def __init__(self, covariance: LinearOperator, root: Tensor) -> None:
        batch_shape = torch.broadcast_shapes(covariance.batch_shape, root.shape[:-2])
        if covariance.batch_shape != batch_shape:
            covariance = covariance.expand(*batch_shape, -1, -1)
        self.covariance, self.mixing = covariance, root.expand(*batch_shape, -1, -1)
        super().__init__(self.covariance, self.mixing)

    def inv_gram_logdet(self, columns: Tensor) -> tuple[Tensor, Tensor]:
        gram, logdet = inv_gram_logdet(self.covariance, mix(lower_inverse(self.mixing), columns))
        return gram, logdet + 2 * self.shape[-1] * self.mixing.diagonal(dim1=-2, dim2=-1).log().mean(-1)

    def evaluate_kernel(self) -> Self:
        return self

    def _inv_matmul(self, columns: Tensor) -> Tensor:
        inverse = lower_inverse(self.mixing)
        return mix(inverse.mT, self.covariance.solve(mix(inverse, columns)))

    def _matmul(self, rhs: Tensor) -> Tensor:
        return mix(self.mixing, self.covariance @ mix(self.mixing.mT, rhs))

    def _mixed(self, matrix: Tensor, root: LinearOperator) -> LinearOperator:
        rows = ConstantDiagLinearOperator(
            torch.ones_like(matrix[..., 0, :1]), self.shape[-1] // matrix.shape[-1]
        )
        return MatmulLinearOperator(KroneckerProductLinearOperator(rows, matrix), root)

    def _root(self) -> LinearOperator:
        return self._mixed(self.mixing, self.covariance.root_decomposition().root)

    def _inv_root(self) -> LinearOperator:
        return self._mixed(lower_inverse(self.mixing).mT, self.covariance.root_inv_decomposition().root)

    def _diagonal(self) -> Tensor:
        rows = torch.arange(self.shape[-1], device=self.device).view(-1, self.mixing.shape[-1], 1)
        blocks, mixing = self.covariance[..., rows, rows.mT], self.mixing.unsqueeze(-3)
        return (mixing @ blocks * mixing).sum(-1).flatten(-2)

    def _size(self) -> torch.Size:
        return self.covariance.shape

    def _expand_batch(self, batch_shape: torch.Size) -> Self:
        return type(self)(self.covariance, self.mixing.expand(*batch_shape, -1, -1))
