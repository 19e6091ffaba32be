"""Algebra of C = V V' + diag(D).

The factor V is `(*batch, n, u)`, where u may be zero, and the diagonal D is `(*batch, n)`. Batch shapes
broadcast. Everything costs O(n u^2). The capacitance matrix I + V' V / D squares the condition number, so
the work is done in float64, and results have the dtype of V.
"""

from typing import Any

import torch
from torch import Tensor

from gpyx.guards.adjoints import first_order

EPSILON = torch.finfo(torch.float64).eps

MAX_SIGNAL_TO_NOISE = 1e6
"""Above this ratio of a row's variances, the hand-written adjoint loses digits that autograd keeps."""


def identity_like(matrix: Tensor) -> Tensor:
    """The identity with as many rows as `matrix` has columns."""
    return torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)


def lower_inverse(lower: Tensor) -> Tensor:
    """The inverse of lower triangles, `(*batch, u, u)`."""
    return torch.linalg.solve_triangular(lower, identity_like(lower), upper=False)


def jittered_cholesky(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Factor positive semi-definite matrices `(*batch, u, u)`, inflating the diagonal of those that need it.

    Returns:
        The lower factors, and the fraction `(*batch,)` by which each diagonal grew.
    """
    jitter = matrix.new_zeros(matrix.shape[:-2])
    if not matrix.numel():
        return matrix, jitter
    epsilon = torch.finfo(matrix.dtype).eps
    diagonal = matrix.diagonal(dim1=-2, dim2=-1)
    # A row without variance, such as the origin under a linear kernel, borrows the largest.
    sizes = diagonal.where(diagonal > 0, diagonal.amax(-1, keepdim=True).clamp_min(epsilon**2))
    inflated = matrix
    while jitter.max() < 1e-2:
        factor, info = torch.linalg.cholesky_ex(inflated)
        # A pivot at the level of rounding is noise, whatever its sign.
        pivots = factor.diagonal(dim1=-2, dim2=-1).square()
        failed = (info > 0) | ~(pivots > 32 * epsilon * sizes).all(-1)
        if not failed.any():
            return factor, jitter
        jitter = jitter.where(~failed, (10 * jitter).clamp_min(512 * epsilon))
        inflated = matrix + torch.diag_embed(jitter.unsqueeze(-1) * sizes)
    raise ValueError("The kernel matrix is not positive semi-definite, or holds NaN. Check its parameters.")


def inv_gram_logdet(factor: Tensor, diagonal: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    """Return `columns' inv(C) columns`, `(*batch, k, k)`, and `log|C|`, for columns `(*batch, n, k)`."""
    wide = factor.double()
    sizes = _squared_lengths(wide)
    parts = wide, _floored(diagonal, sizes), columns.double()
    is_noisy = (sizes < MAX_SIGNAL_TO_NOISE * parts[1]).all()
    gram, logdet = _GramLogdet.apply(*parts) if is_noisy else _gram_logdet(*parts)[:2]
    return gram.to(factor.dtype), logdet.to(factor.dtype)


def row_sums(factor: Tensor, diagonal: Tensor, columns: Tensor) -> tuple[Tensor, ...]:
    """V'V / D, V' columns / D, columns' columns / D and log D, each summed over the rows, in float64."""
    whitened, deviations = _whiten(factor, diagonal)
    targets = columns / deviations
    return (
        whitened.mT @ whitened,
        whitened.mT @ targets,
        targets.mT @ targets,
        2 * deviations.log().sum((-2, -1)),
    )


def inv_gram_logdet_from_sums(
    features: Tensor, mixed: Tensor, targets: Tensor, logdet: Tensor
) -> tuple[Tensor, Tensor]:
    """`inv_gram_logdet` from `row_sums`, by Woodbury's formula. Cost: O(u^3)."""
    capacitance = capacitance_from_sum(features)
    explained = torch.linalg.solve_triangular(capacitance, mixed, upper=False)
    half_logdet = capacitance.diagonal(dim1=-2, dim2=-1).log().sum(-1)
    return targets - explained.mT @ explained, logdet + 2 * half_logdet


def capacitance_from_sum(features: Tensor) -> Tensor:
    """The lower factor of I + V'V / D, given V'V / D."""
    return jittered_cholesky(features + identity_like(features))[0]


def solve(factor: Tensor, diagonal: Tensor, columns: Tensor) -> Tensor:
    """Return `inv(C) columns`, `(*batch, n, k)`."""
    whitened, deviations = _whiten(factor, diagonal)
    _, residuals = _ridge(whitened, _capacitance_factor(whitened), columns / deviations)
    return (residuals / deviations).to(factor.dtype)


def square_root(factor: Tensor, diagonal: Tensor, *, inverse: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    """Return `(s, left, right)` such that R = diag(s) + left right' has R R' = C, or inv(C).

    R is square, so it maps n standard normal numbers to a sample. With U = V / sqrt(D) and
    M M' = I + U'U, the matrix I + U inv(I + M) U' is a root of I + U U'.
    """
    whitened, deviations = _whiten(factor, diagonal)
    capacitance = _capacitance_factor_by_qr(whitened)
    shifted = capacitance + identity_like(capacitance)
    if inverse:
        scales = deviations.reciprocal()
        left = -torch.linalg.solve_triangular(capacitance.mT, whitened, upper=True, left=False)
    else:
        scales, left = deviations, whitened
    left = scales * torch.linalg.solve_triangular(shifted, left, upper=False, left=False)
    return scales[..., 0].to(factor.dtype), left.to(factor.dtype), whitened.to(factor.dtype)


def _gram_logdet(factor: Tensor, diagonal: Tensor, columns: Tensor) -> tuple[Tensor, ...]:
    """The two results, and then what their adjoint needs."""
    deviations = diagonal.sqrt().unsqueeze(-1)
    whitened = factor / deviations
    capacitance = _capacitance_factor(whitened)
    weights, residuals = _ridge(whitened, capacitance, columns / deviations)
    # A sum of squares, where Woodbury's formula subtracts two large numbers.
    gram = residuals.mT @ residuals + weights.mT @ weights
    half_logdet = deviations.log().sum((-2, -1)) + capacitance.diagonal(dim1=-2, dim2=-1).log().sum(-1)
    return gram, 2 * half_logdet, whitened, deviations, capacitance, weights, residuals


class _GramLogdet(torch.autograd.Function):
    """Autograd would make some twenty arrays of the factor's size, and spend most of its time on them."""

    @staticmethod
    def forward(ctx: Any, factor: Tensor, diagonal: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
        gram, logdet, *saved = _gram_logdet(factor, diagonal, columns)
        ctx.save_for_backward(*saved)
        return gram, logdet

    @staticmethod
    @first_order
    def backward(ctx: Any, by_gram: Tensor, by_logdet: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        whitened, deviations, capacitance, weights, residuals = ctx.saved_tensors
        by_logdet, pulls = by_logdet[..., None, None], residuals @ (by_gram + by_gram.mT)
        inverse = lower_inverse(capacitance)
        # Rows run along the last axis, which is how kernels lay a factor out.
        orthonormal = inverse @ whitened.mT
        leverages = torch.linalg.vector_norm(orthonormal, dim=-2).square().unsqueeze(-1)
        by_whitened = (2 * by_logdet * inverse.mT) @ orthonormal
        by_whitened -= (weights @ pulls.mT).sum_to_size(by_whitened.shape)
        fit = (pulls * residuals).sum(-1, keepdim=True).sum_to_size(leverages.shape)
        by_diagonal = (by_logdet * (1 - leverages) - fit / 2) / deviations.square()
        return by_whitened.mT.div_(deviations), by_diagonal.squeeze(-1), pulls / deviations


def _squared_lengths(factor: Tensor) -> Tensor:
    return torch.linalg.vector_norm(factor.detach(), dim=-1).square()


def _floored(diagonal: Tensor, sizes: Tensor) -> Tensor:
    """D in float64, with its zeros raised to the rounding error of C."""
    return diagonal.double().maximum(EPSILON * sizes + torch.finfo(torch.float64).tiny)


def _whiten(factor: Tensor, diagonal: Tensor) -> tuple[Tensor, Tensor]:
    """Return V / sqrt(D) and sqrt(D) as a column."""
    factor = factor.double()
    deviations = _floored(diagonal, _squared_lengths(factor)).sqrt().unsqueeze(-1)
    return factor / deviations, deviations


def _capacitance_factor(whitened: Tensor) -> Tensor:
    capacitance = whitened.mT @ whitened + identity_like(whitened)
    # The identity must survive the rounding of the product.
    if (capacitance.diagonal(dim1=-2, dim2=-1) > 1e10).any():
        return _capacitance_factor_by_qr(whitened)
    return torch.linalg.cholesky(capacitance)


def _capacitance_factor_by_qr(whitened: Tensor) -> Tensor:
    identity = identity_like(whitened).expand(*whitened.shape[:-2], -1, -1)
    lower = torch.linalg.qr(torch.cat([whitened, identity], -2)).R.mT
    return lower * lower.diagonal(dim1=-2, dim2=-1).sign().unsqueeze(-2)


def _ridge(whitened: Tensor, capacitance: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The weights w that minimise |targets - U w|^2 + |w|^2, and the residuals."""
    weights = torch.cholesky_solve(whitened.mT @ targets, capacitance)
    return weights, targets - whitened @ weights


def singular_root(covariance: Tensor) -> Tensor:
    """A root of a singular covariance whose variances may differ by many orders of magnitude."""
    spread = covariance.diagonal().sqrt().unsqueeze(-1)
    spread = spread.where(spread > 0, 1.0)
    eigenvalues, directions = torch.linalg.eigh(covariance / spread / spread.mT)
    return spread * directions * eigenvalues.clamp_min(0).sqrt()
