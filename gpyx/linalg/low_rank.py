"""Low rank plus a structure: C = V V' + S, the covariance of targets y = V w + e with u normal weights w.

The errors e have the covariance S, a `Structure`. Once it has whitened V and y, what is left is ridge
regression, whose answer is `Weights`. FIC, the RVM and the trend all come down to this. `LowRankPlus` works
from the rows; `Sums` from sums over them, which can be added up chunk by chunk, or over processes.

V is `(*batch, n, u)`, where u may be zero, and batch shapes broadcast. The weights' precision squares the
condition number, so give everything in float64.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor

from gpyx.guards.adjoints import Adjoint
from gpyx.guards.checks import NumericalError
from gpyx.linalg.single import MAX_ERROR, ROUNDING, prefers_single, single_product
from gpyx.linalg.triangular import identity_like, inverse_by_halves, lower_inverse, square_by_halves

EPSILON = torch.finfo(torch.float64).eps

TINY = 1e-100
"""Stands in for a zero that would be divided by. Its square and its inverse are still float64 numbers."""

MAX_SIGNAL_TO_NOISE = 1e6
"""Above this ratio of a row's variances, the hand-written adjoint loses digits that autograd keeps."""

MAX_PRECISION = 1e10
"""Beside a larger entry of V' inv(S) V, rounding would leave too few digits of the prior's identity."""

MAX_SINGLE_DISTORTION = 1e-2
"""The share by which float32 products may change the weights' covariance, and with it the gradient."""

ROUNDING_PIVOT = 32  # in epsilons of its diagonal entry; a smaller pivot is noise, whatever its sign
FIRST_JITTER = 512  # in epsilons; it grows tenfold from there
MAX_JITTER = 1e-2  # a matrix that needs more is indefinite, and not merely rounded


class Structure(Protocol):
    """A positive definite matrix S, `(*batch, n, n)`, known by how it whitens."""

    def whiten(self, columns: Tensor) -> tuple[Tensor, Tensor]:
        """For columns `(*batch, n, k)`, return r with `r'r = columns' inv(S) columns`, and `log|S|`.

        r is a linear map of the columns, and may have more than n rows.
        """


class Diagonal(NamedTuple):
    """The `Structure` of independent errors with positive variances, `(*batch, n)`."""

    variances: Tensor

    def whiten(self, columns: Tensor) -> tuple[Tensor, Tensor]:
        return columns * self.variances.rsqrt().unsqueeze(-1), self.variances.log().sum(-1)


class Weights:
    """The normal posterior of the weights, for k sets of targets. Cost: O(u^3).

    Each part is computed when it is first read, and kept. If that is under `no_grad`, it has no gradient.

    Args:
        factor: `(*batch, u, u)`, the lower factor L of the precision M = prior + V' inv(S) V.
        mixed: `(*batch, u, k)`, V' inv(S) y.
    """

    def __init__(self, factor: Tensor, mixed: Tensor) -> None:
        self.factor, self.mixed = factor, mixed

    @cached_property
    def explained(self) -> Tensor:
        """inv(L) `mixed`. Its square is what the weights take off y' inv(S) y."""
        return torch.linalg.solve_triangular(self.factor, self.mixed, upper=False)

    @cached_property
    def mean(self) -> Tensor:
        """`(*batch, u, k)`."""
        return torch.linalg.solve_triangular(self.factor.mT, self.explained, upper=True)

    @property
    def logdet(self) -> Tensor:
        """log|M|."""
        return 2 * self.factor.diagonal(dim1=-2, dim2=-1).log().sum(-1)

    @cached_property
    def inverse_factor(self) -> Tensor:
        """inv(L). Its transpose is a root of the covariance."""
        return inverse_by_halves(self.factor)

    @property
    def covariance(self) -> Tensor:
        """inv(M), as a new tensor."""
        return square_by_halves(self.inverse_factor)

    @torch.no_grad()
    def tolerate_single(self, num_rows: int) -> bool:
        """Whether M may come from products in float32, which change each M_ij by a share of sqrt(M_ii M_jj).

        That moves log|M| in proportion to the variances, and y' inv(C) y to the squared means.
        """
        own = Weights(self.factor, self.mixed)
        errors = ROUNDING * _squared_lengths(self.factor)
        in_logdet = (errors * _squared_lengths(own.inverse_factor.mT)).sum(-1)
        in_squares = (errors.unsqueeze(-1) * own.mean.square()).sum(-2) / num_rows
        return bool((in_logdet < MAX_SINGLE_DISTORTION).all() & (in_squares < MAX_ERROR).all())


class Sums(NamedTuple):
    """All that the weights and the likelihood need of the rows. Those of independent sets of rows add up."""

    features: Tensor  # V' inv(S) V, (*batch, u, u)
    mixed: Tensor  # V' inv(S) y, (*batch, u, k)
    targets: Tensor  # y' inv(S) y, (*batch, k, k)
    logdet: Tensor  # log|S|, (*batch,)

    @classmethod
    def from_gram(cls, gram: Tensor, logdet: Tensor) -> Self:
        """From [V y]' inv(S) [V y], for one column y."""
        return cls(gram[..., :-1, :-1], gram[..., :-1, -1:], gram[..., -1:, -1:], logdet)

    def plus(self, other: Sums) -> Sums:
        return Sums(*(mine + theirs for mine, theirs in zip(self, other, strict=True)))

    def weights(self, prior: Tensor | float = 1.0) -> Weights:
        """The posterior under a prior precision, one for all or `(*batch, u)`. Zero is a flat prior."""
        precision = self.features.clone()
        precision.diagonal(dim1=-2, dim2=-1).add_(prior)
        return Weights(jittered_cholesky(precision)[0], self.mixed)

    def inv_gram_logdet(self, weights: Weights | None = None) -> tuple[Tensor, Tensor]:
        """y' inv(C) y and log|S| + log|M| by Woodbury's formula. By default the latter is log|C|."""
        weights = weights or self.weights()
        return self.targets - weights.explained.mT @ weights.explained, self.logdet + weights.logdet


def trying_single(add_up: Callable[[bool], Sums], is_single: bool, num_rows: int) -> tuple[Tensor, Tensor]:
    """`add_up(is_single).inv_gram_logdet()`, done again in float64 if float32 products prove too coarse."""
    sums = add_up(is_single)
    weights = sums.weights()
    if is_single and not weights.tolerate_single(num_rows):
        return add_up(False).inv_gram_logdet()
    return sums.inv_gram_logdet(weights)


class LowRankPlus:
    """V V' + S, which is a `Structure` itself. Cost: that of whitening u columns, and O(n u^2) a call.

    Args:
        is_single: Whether `inv_gram_logdet` should try float32 for its large products.

    Attributes:
        whitened: V, whitened by S.
    """

    def __init__(self, factor: Tensor, structure: Structure, *, is_single: bool = False) -> None:
        self.structure, self.is_single = structure, is_single
        self.whitened, _ = structure.whiten(factor)

    def weights(self, columns: Tensor) -> Weights:
        """The posterior given targets `(*batch, n, k)`, under a standard normal prior."""
        return _ridge(self.whitened, self.structure.whiten(columns)[0])

    def sums(self, columns: Tensor) -> Sums:
        """For targets `(*batch, n, k)`."""
        whitened, (targets, logdet) = self.whitened, self.structure.whiten(columns)
        return Sums(whitened.mT @ whitened, whitened.mT @ targets, targets.mT @ targets, logdet)

    def whiten(self, columns: Tensor) -> tuple[Tensor, Tensor]:
        """The whitened residuals, above u more rows that hold the weights' mean; and log|C|."""
        targets, logdet = self.structure.whiten(columns)
        weights = _ridge(self.whitened, targets)
        residuals = targets - self.whitened @ weights.mean
        return torch.cat([residuals, weights.mean], -2), logdet + weights.logdet

    def inv_gram_logdet(self, columns: Tensor) -> tuple[Tensor, Tensor]:
        """`columns' inv(C) columns`, `(*batch, k, k)`, and log|C|, with a quicker gradient than `whiten`."""
        targets, logdet = self.structure.whiten(columns)
        is_noisy = (_squared_lengths(self.whitened) < MAX_SIGNAL_TO_NOISE).all()
        if is_noisy:
            gram, added = _GramLogdet.apply(self.whitened, targets, self.is_single)
        else:
            gram, added, _ = _gram_logdet(self.whitened, targets, _ridge(self.whitened, targets))
        return gram, logdet + added


def plus_diagonal(factor: Tensor, diagonal: Tensor) -> LowRankPlus:
    """V V' + diag(D) in float64, with the zeros of D raised to the rounding error of the sum."""
    is_single, factor = prefers_single(factor), factor.double()
    floor = EPSILON * _squared_lengths(factor) + torch.finfo(torch.float64).tiny
    return LowRankPlus(factor, Diagonal(diagonal.double().maximum(floor)), is_single=is_single)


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
    while jitter.max() < MAX_JITTER:
        factor, info = torch.linalg.cholesky_ex(inflated)
        pivots = factor.diagonal(dim1=-2, dim2=-1).square()
        failed = (info > 0) | ~(pivots > ROUNDING_PIVOT * epsilon * sizes).all(-1)
        if not failed.any():
            return factor, jitter
        jitter = jitter.where(~failed, (10 * jitter).clamp_min(FIRST_JITTER * epsilon))
        inflated = matrix + torch.diag_embed(jitter.unsqueeze(-1) * sizes)
    raise NumericalError(
        "The kernel matrix is not positive semi-definite, or holds NaN. Check its parameters."
    )


def precision_factor_by_qr(whitened: Tensor) -> Tensor:
    """The lower factor of I + `whitened' whitened`, without forming that product."""
    identity = identity_like(whitened).expand(*whitened.shape[:-2], -1, -1)
    lower = torch.linalg.qr(torch.cat([whitened, identity], -2)).R.mT
    return lower * lower.diagonal(dim1=-2, dim2=-1).sign().unsqueeze(-2)


def _ridge(whitened: Tensor, targets: Tensor) -> Weights:
    """The weights, whose mean w minimises |targets - whitened w|^2 + |w|^2."""
    precision = whitened.mT @ whitened + identity_like(whitened)
    loses_prior = (precision.diagonal(dim1=-2, dim2=-1) > MAX_PRECISION).any()
    factor = precision_factor_by_qr(whitened) if loses_prior else torch.linalg.cholesky(precision)
    return Weights(factor, whitened.mT @ targets)


def _single_ridge(whitened: Tensor, targets: Tensor) -> Weights | None:
    """`_ridge` from a product in float32, if that is accurate enough."""
    factor, failures = torch.linalg.cholesky_ex(
        single_product(whitened.mT, whitened) + identity_like(whitened)
    )
    weights = Weights(factor, whitened.mT @ targets)
    return weights if not failures.any() and weights.tolerate_single(targets.shape[-2]) else None


def _gram_logdet(whitened: Tensor, targets: Tensor, weights: Weights) -> tuple[Tensor, Tensor, Tensor]:
    """The two results for S = I, and the residuals."""
    residuals = targets - whitened @ weights.mean
    # A sum of squares, where Woodbury's formula subtracts two large numbers.
    gram = residuals.mT @ residuals + weights.mean.mT @ weights.mean
    return gram, weights.logdet, residuals


class _GramLogdet(Adjoint):
    """Autograd would make many arrays of the factor's size, and spend most of its time on them."""

    @staticmethod
    def forward(ctx: Any, whitened: Tensor, targets: Tensor, is_single: bool) -> tuple[Tensor, Tensor]:
        single = _single_ridge(whitened, targets) if is_single else None
        weights, ctx.product = single or _ridge(whitened, targets), single_product if single else torch.matmul
        gram, logdet, residuals = _gram_logdet(whitened, targets, weights)
        ctx.save_for_backward(whitened, weights.factor, weights.mean, residuals)
        return gram, logdet

    @staticmethod
    def backward(ctx: Any, by_gram: Tensor, by_logdet: Tensor) -> tuple[Tensor, Tensor, None]:
        whitened, factor, mean, residuals = ctx.saved_tensors
        by_targets, inverse = residuals @ (by_gram + by_gram.mT), lower_inverse(factor)
        # Kernels store a factor transposed, so its gradient is built in that layout, which spares a copy.
        by_whitened = ctx.product(
            2 * by_logdet[..., None, None] * inverse.mT, ctx.product(inverse, whitened.mT)
        )
        if by_targets.dim() == 2:
            by_whitened.addmm_(mean, by_targets.mT, alpha=-1)
        else:
            by_whitened -= (mean @ by_targets.mT).sum_to_size(by_whitened.shape)
        return by_whitened.mT, by_targets, None


def _squared_lengths(factor: Tensor) -> Tensor:
    return torch.linalg.vector_norm(factor.detach(), dim=-1).square()


def singular_root(covariance: Tensor) -> Tensor:
    """Roots of singular covariances, `(*batch, p, p)`, whose variances may be in very different units."""
    spread = covariance.diagonal(dim1=-2, dim2=-1).sqrt().unsqueeze(-1)
    units = spread.where(spread > 0, 1.0)
    eigenvalues, directions = torch.linalg.eigh(covariance / units / units.mT)
    return spread * directions * eigenvalues.clamp_min(0).sqrt().unsqueeze(-2)
