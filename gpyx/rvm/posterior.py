"""Predictions from the relevance vectors alone."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce

import torch
from torch import Tensor

from gpyx.kernels.cross import row_chunks
from gpyx.linalg.jackknife import GapErrors, gap_errors
from gpyx.linalg.low_rank import Diagonal, LowRankPlus, Sums
from gpyx.linalg.low_rank_operator import FICLinearOperator
from gpyx.rvm.novelty import Novelty
from gpyx.rvm.search.problems import least_noise


@dataclass(frozen=True)
class WeightPosterior:
    """A normal distribution of r weights, in float64.

    Attributes:
        basis: Maps inputs `(*batch, t, d)` to columns `(*batch, r, t)`.
        mean: `(*batch, r, k)`, for k sets of targets.
        root: `(*batch, r, r)`; the covariance is `root @ root.mT`.
        novelty: None for the textbook variance.
        targets: The mean and the variance, each `(*batch, 1)`, of the first set of targets.
        gaps: Further errors of the weights.
    """

    basis: Callable[[Tensor], Tensor]
    mean: Tensor
    root: Tensor
    novelty: Novelty | None
    targets: tuple[Tensor, Tensor]
    gaps: GapErrors | None = None

    def predict(self, x: Tensor) -> tuple[Tensor, FICLinearOperator]:
        """The means, `(*batch, t, k)`, and the latent covariance. Cost: O(t r^2)."""
        columns = self.basis(x).mT
        means = columns @ self.mean
        remote = remote_variance(self.novelty, x, means[..., 0], *self.targets)
        factor = columns @ self.root
        factor = factor if self.gaps is None else self.gaps.widened(factor)
        return means.to(x.dtype), FICLinearOperator(factor.to(x.dtype), remote.to(x.dtype))

    def with_gaps(self, x: Tensor, points: Tensor, noise: Tensor, targets: Tensor) -> WeightPosterior:
        """Widened in gaps, given one model's training rows, and those as `points` in the kernel's metric."""
        noise = noise.double().maximum(least_noise(targets.unsqueeze(-1)))

        def fitted(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            columns = self.basis(x[rows]).mT
            return columns @ self.root, targets[rows] - columns @ self.mean[:, 0], noise[rows]

        return replace(self, gaps=gap_errors(points, len(self.root), fitted))


def remote_variance(
    novelty: Novelty | None, x: Tensor, prediction: Tensor, mean: Tensor, variance: Tensor
) -> Tensor:
    """Far from the data, the function is taken to have the mean and variance that it has among them."""
    if novelty is None:
        return torch.zeros_like(prediction)
    return novelty(x) * (variance + (prediction - mean).square())


def regression_posterior(
    basis: Callable[[Tensor], Tensor],
    spread: Tensor,
    x: Tensor,
    noise: Tensor,
    targets: Tensor,
    novelty: Novelty | None,
) -> WeightPosterior:
    """Condition weights with prior deviations `spread`, `(*batch, r)`, on `targets`, `(*batch, n, k)`.

    Differentiable. Cost: O(n r^2), a chunk of rows at a time.
    """
    targets, spread = targets.double(), spread.unsqueeze(-1)
    noise = noise.double().maximum(least_noise(targets))

    def add_up(rows: slice) -> Sums:
        factor = (basis(x[..., rows, :]) * spread).mT
        return LowRankPlus(factor, Diagonal(noise[..., rows])).sums(targets[..., rows, :])

    weights = reduce(Sums.plus, map(add_up, row_chunks(x.shape[-2], spread.shape[-2], x.device))).weights()
    mean, root = spread * weights.mean, spread * weights.inverse_factor.mT
    variance, centre = torch.var_mean(targets[..., 0], -1, correction=0, keepdim=True)
    return WeightPosterior(basis, mean, root, novelty, (centre, variance))
