"""The inverse of an approximate covariance as an explicit sparse matrix less a low-rank one.

Solves alone would give its diagonal, or its products with the indicators of thousands of levels, only at the
price of a solve for each. Leave-one-out needs the first, and random intercepts the second. All is in float64.
"""

from typing import Any

import torch
from torch import Tensor

from gpyx.guards.adjoints import Adjoint
from gpyx.guards.checks import require_small
from gpyx.linalg.entries import Entries
from gpyx.linalg.low_rank import Weights, jittered_cholesky
from gpyx.linalg.triangular import identity_like, inverse_by_halves

_COLUMNS_AT_ONCE = 128


class Precision:
    """inv(C), for n rows at s sites whose weighted means have the covariance inv(W) (I + U U') inv(W').

    Args:
        factor: W, `(s, s)`.
        whitened: U, `(s, u)`.
        logdet: -2 log|W|.
        sites: `(n,)`, the site of each row.
        weights: `(n,)`, the inverse variances of the rows' scatter within a site. Any value suits a lone row.

    Attributes:
        logdet: log|C|.
    """

    def __init__(
        self, factor: Entries, whitened: Tensor, logdet: Tensor, sites: Tensor, weights: Tensor
    ) -> None:
        self._factor, self._weights, self._sites, s = factor, weights, sites, factor.shape[0]
        self._totals = weights.new_zeros(s).index_add(0, sites, weights)
        self._average = Entries.by_row(
            sites.unsqueeze(-1), (weights / self._totals[sites]).unsqueeze(-1), s
        ).T
        lower, _ = jittered_cholesky(whitened.mT @ whitened + identity_like(whitened))
        # Woodbury's formula: the sites' precision is W' (I - K K') W, with this K.
        self._low = torch.linalg.solve_triangular(lower.mT, whitened, upper=True, left=False)
        self.logdet = (
            logdet + 2 * lower.diagonal().log().sum() + self._totals.log().sum() - weights.log().sum()
        )

    @classmethod
    def of_low_rank(cls, whitened: Tensor, scales: Tensor, logdet: Tensor) -> Precision:
        """With W = diag(scales), and a site for each row."""
        rows = torch.arange(len(scales), device=scales.device)
        return cls(
            Entries(rows, rows, scales, (len(rows),) * 2), whitened, logdet, rows, torch.ones_like(scales)
        )

    def solve(self, columns: Tensor) -> Tensor:
        """inv(C) times `(n, k)`."""
        means = self._average.times(columns)
        whitened = self._factor.times(means)
        between = self._factor.T.times(whitened - self._low @ (self._low.mT @ whitened))
        return self._average.T.times(between) + self._weights.unsqueeze(-1) * (columns - means[self._sites])

    def inv_gram_logdet(self, columns: Tensor) -> tuple[Tensor, Tensor]:
        """`columns' inv(C) columns` and log|C|."""
        return columns.double().mT @ self.solve(columns.double()), self.logdet

    def diagonal(self) -> Tensor:
        """Of inv(C). Cost: O(u) for each entry of W."""
        factor, shares = self._factor, self._average.values
        of_sites = torch.zeros_like(self._totals).index_add(0, factor.columns, factor.values.square())
        of_sites = of_sites - factor.T.times(self._low).square().sum(1)
        return self._weights * (1 - shares) + shares.square() * of_sites[self._sites]

    def gram(self, design: Entries) -> Tensor:
        """Z' inv(C) Z, `(q, q)`, for a sparse Z, `(n, q)`."""
        means = self._average.times_sparse(design)
        whitened = self._factor.times_sparse(means)
        gram = whitened.gram()
        if self._low.shape[1]:
            explained = whitened.T.times(self._low)
            gram = gram.addmm(explained, explained.mT, alpha=-1)
        if len(self._totals) < len(self._weights):
            gram = gram + design.gram(self._weights) - means.gram(self._totals)
        return gram


def require_few_levels(design: Entries) -> None:
    require_small((design.shape[1],) * 2, "The posterior of these levels", "Merge the rarest levels.")


class WithEffects:
    """inv(C + Z Z'), for q standard normal effects with a sparse design Z. Cost: O(q^3)."""

    def __init__(self, inner: Precision, design: Entries) -> None:
        require_few_levels(design)
        self._inner, self._design, self._gram = inner, design, inner.gram(design)
        precision = self._gram.detach().clone()
        precision.diagonal().add_(1)
        self._lower, _ = jittered_cholesky(precision)

    def weights(self, columns: Tensor) -> Weights:
        """The effects' posterior, given targets `(n, k)`. It is not differentiable by C."""
        return Weights(self._lower, self._design.T.times(self._inner.solve(columns)))

    def solve(self, columns: Tensor) -> Tensor:
        return self._inner.solve(columns - self._design.times(self.weights(columns).mean))

    def inv_gram_logdet(self, columns: Tensor) -> tuple[Tensor, Tensor]:
        """`columns' inv(C + Z Z') columns` and log|C + Z Z'|, differentiable once."""
        # The effects minimise this sum of squares, so its gradient is right without theirs.
        with torch.no_grad():
            effects = self.weights(columns).mean
        rest = columns - self._design.times(effects)
        gram, logdet = self._inner.inv_gram_logdet(rest)
        return gram + effects.mT @ effects, logdet + _Logdet.apply(self._gram, self._lower)

    def diagonal(self) -> Tensor:
        """Cost: a solve for each effect."""
        roots = inverse_by_halves(self._lower).mT.split(_COLUMNS_AT_ONCE, 1)
        explained = (self._inner.solve(self._design.times(part)).square().sum(1) for part in roots)
        return self._inner.diagonal() - sum(explained)


class _Logdet(Adjoint):
    """log|I + gram| from its factor. Autograd through the factorisation would take four times as long."""

    @staticmethod
    def forward(ctx: Any, gram: Tensor, lower: Tensor) -> Tensor:
        ctx.save_for_backward(lower)
        return 2 * lower.diagonal().log().sum()

    @staticmethod
    def backward(ctx: Any, by_logdet: Tensor) -> tuple[Tensor, None]:
        return torch.cholesky_inverse(*ctx.saved_tensors).mT.mul_(by_logdet), None
