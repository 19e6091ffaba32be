"""Normal distributions of latent values f, and what Gaussian observations of them reveal.

The iteration for non-Gaussian data needs nothing else of an approximation. Tensors are float64, and columns
are `(n, k)`.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from gpyx.linalg.low_rank import Diagonal, Weights, jittered_cholesky
from gpyx.linalg.triangular import identity_like


class Smoother(Protocol):
    """A `Structure` for the covariance of latent values f plus noise. Every method is differentiable."""

    def means(self, columns: Tensor, /) -> Tensor:
        """The posterior mean of f, given each column as the noisy values."""

    def variances(self) -> Tensor:
        """The posterior variances of f, `(n,)`."""

    def whiten(self, columns: Tensor, means: Tensor, /) -> tuple[Tensor, Tensor]:
        """As for any `Structure`. The columns' `means` are passed along to save a solve."""


class Prior(Protocol):
    """A normal distribution of f with mean zero. It may keep the work of its first call."""

    def given_noise(self, noise: Tensor) -> Smoother:
        """For independent noise with these variances, `(n,)`; differentiable by them."""


class Locations(NamedTuple):
    """Rows that have the same inputs, and so the same latent value."""

    of_rows: Tensor  # (n,), each row's location
    size: int

    @classmethod
    @torch.no_grad()
    def of(cls, x: Tensor) -> Locations:
        """For `(*batch, n, d)`: rows that agree throughout the batch. They keep the order of first rows."""
        rows = torch.arange(x.shape[-2], device=x.device)
        labels = torch.zeros_like(rows)
        # A column at a time is much faster than `unique` along an axis, and one often tells all rows apart.
        for column in x.mT.flatten(0, -2):
            distinct, places = column.unique(return_inverse=True)
            if len(distinct) < len(rows):
                distinct, labels = (labels * len(rows) + places).unique(return_inverse=True)
            if len(distinct) == len(rows):
                return cls(rows, len(rows))
        firsts = rows.scatter_reduce(0, labels, rows, "amin", include_self=False)[labels]
        distinct, labels = firsts.unique(return_inverse=True)
        return cls(labels, len(distinct))

    def total(self, columns: Tensor) -> Tensor:
        """From `(*batch, n, k)` to `(*batch, size, k)`."""
        zeros = columns.new_zeros(*columns.shape[:-2], self.size, columns.shape[-1])
        return zeros.index_add(-2, self.of_rows, columns)

    def inputs(self, x: Tensor) -> Tensor:
        """Those of each location, exactly. Its rows share the gradient."""
        if self.size == x.shape[-2]:
            return x
        shared = x.new_zeros(*x.shape[:-2], self.size, x.shape[-1]).index_copy(-2, self.of_rows, x.detach())
        return shared + self.total(x - x.detach()) / self.total(x.new_ones(x.shape[-2], 1))

    def pool(self, noise: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
        """The noise `(*batch, size)` and the columns of one observation a location that says as much."""
        noise = noise.unsqueeze(-1)
        pooled = 1 / self.total(1 / noise)
        return pooled.squeeze(-1), pooled * self.total(columns / noise)


class AtLocations(NamedTuple):
    """The `Prior` of the rows, from that of their locations."""

    prior: Prior
    locations: Locations

    def given_noise(self, noise: Tensor) -> Smoother:
        pooled, _ = self.locations.pool(noise, noise.new_empty(len(noise), 0))
        return _Pooled(self.prior.given_noise(pooled), self.locations, noise)

    def on_rows(self, rows: Tensor) -> AtLocations:
        """For some of the rows, among which is one of each location."""
        return AtLocations(self.prior, self.locations._replace(of_rows=self.locations.of_rows[rows]))


class _Pooled(NamedTuple):
    inner: Smoother
    locations: Locations
    noise: Tensor

    def means(self, columns: Tensor) -> Tensor:
        return self.inner.means(self.locations.pool(self.noise, columns)[1])[self.locations.of_rows]

    def variances(self) -> Tensor:
        return self.inner.variances()[self.locations.of_rows]

    def whiten(self, columns: Tensor, means: Tensor) -> tuple[Tensor, Tensor]:
        noise, pooled = self.locations.pool(self.noise, columns)
        between, logdet = self.inner.whiten(pooled, self.locations.pool(self.noise, means)[1])
        if self.locations.size == len(columns):
            return between, logdet
        within, of_rows = Diagonal(self.noise).whiten(columns - pooled[self.locations.of_rows])
        return torch.cat([between, within]), logdet + of_rows - noise.log().sum()


@dataclass(frozen=True)
class Independent:
    """A `Prior` of independent values with these variances.

    With `is_ignored`, the posterior leaves them as they are, as in the variational bound of a sparse GP.
    """

    variances: Tensor
    is_ignored: bool = False

    def given_noise(self, noise: Tensor) -> Smoother:
        zeros = torch.zeros_like(noise)
        return _Shrinker(*((zeros, self.variances) if self.is_ignored else (self.variances, zeros)), noise)


class _Shrinker(NamedTuple):
    signal: Tensor
    ignored: Tensor
    noise: Tensor

    def means(self, columns: Tensor) -> Tensor:
        return columns * (self.signal / (self.signal + self.noise)).unsqueeze(-1)

    def variances(self) -> Tensor:
        return self.ignored + self.signal * self.noise / (self.signal + self.noise)

    def whiten(self, columns: Tensor, means: Tensor) -> tuple[Tensor, Tensor]:
        whitened, logdet = Diagonal(self.signal + self.noise).whiten(columns)
        return whitened, logdet + (self.ignored / self.noise).sum()


class WithLowRank(NamedTuple):
    """The `Prior` of `factor @ w + r`, for u standard normal w and r from `rest`. Cost: O(n u^2)."""

    factor: Tensor
    rest: Prior

    def given_noise(self, noise: Tensor) -> Smoother:
        return _LowRankSmoother(self.factor, self.rest.given_noise(noise))


class _LowRankSmoother:
    def __init__(self, factor: Tensor, rest: Smoother) -> None:
        self._rest = rest
        smoothed = rest.means(factor)
        # Given the data, the rest takes back `smoothed @ w` of any change of the weights.
        self._reach, (self._whitened, _) = factor - smoothed, rest.whiten(factor, smoothed)
        self._lower, _ = jittered_cholesky(self._whitened.T @ self._whitened + identity_like(factor))

    def _solve(self, columns: Tensor) -> tuple[Tensor, Tensor, Tensor, Weights]:
        """The rest's means, whitened columns and log-determinant; and the posterior of the weights."""
        means = self._rest.means(columns)
        whitened, logdet = self._rest.whiten(columns, means)
        return means, whitened, logdet, Weights(self._lower, self._whitened.T @ whitened)

    def means(self, columns: Tensor) -> Tensor:
        means, _, _, weights = self._solve(columns)
        return means + self._reach @ weights.mean

    def variances(self) -> Tensor:
        roots = torch.linalg.solve_triangular(self._lower, self._reach.T, upper=False)
        return self._rest.variances() + roots.square().sum(0)

    def whiten(self, columns: Tensor, means: Tensor) -> tuple[Tensor, Tensor]:
        _, whitened, logdet, weights = self._solve(columns)
        return torch.cat([whitened - self._whitened @ weights.mean, weights.mean]), logdet + weights.logdet
