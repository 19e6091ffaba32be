"""Predictions from the posterior of the weights, and their update by new rows."""

from functools import partial
from typing import Any

import torch
from gpytorch.distributions import MultivariateNormal
from linear_operator import LinearOperator
from torch import Tensor

from gpyx.bridge.strategy import PredictionStrategy, training_rows
from gpyx.fic.operator import Source, StreamedFICLinearOperator
from gpyx.fic.process import NEGLIGIBLE_COST, Prior, product
from gpyx.guards.checks import require_finite, require_small
from gpyx.kernels.cross import cross_covariance
from gpyx.kernels.tree import metric_coordinates
from gpyx.linalg.jackknife import GapErrors, gap_errors
from gpyx.linalg.joint import MAX_DENSE_ROWS, DenseCovariance, LazyCovariance
from gpyx.linalg.low_rank import Sums
from gpyx.linalg.low_rank_operator import FICLinearOperator


class FICPosterior:
    """Means cost O(u) a row and variances O(u^2), whatever the number of training rows."""

    _gaps: GapErrors | None = None

    def __init__(self, prior: Prior, sums: Sums) -> None:
        self.prior, self.sums = prior, sums
        self._shrinker = shrinker = sums.weights().inverse_factor
        # Unlike `Weights.mean`, these products do not copy the factor for each of a batch of targets.
        mean = product(shrinker.mT, product(shrinker, sums.mixed))
        self._coefficients = product(prior.whitener.mT, mean) * prior.scale.sqrt()[..., None, None]

    @torch.no_grad()
    def measure_gaps(self, x: Tensor, noise: Tensor, targets: Tensor) -> None:
        """Widen the covariance in gaps, given one model's training rows, unless FIC is as good as exact."""
        prior = self.prior
        if prior.unexplained_cost(x, noise) <= NEGLIGIBLE_COST:
            return
        whitened_mean = self._shrinker @ self.sums.mixed[:, 0]

        def fitted(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            factor, diagonal = prior.parts(x[rows], training=True, shrinker=self._shrinker)
            return (
                factor,
                targets[rows] - factor @ whitened_mean,
                diagonal + noise[rows].maximum(prior.least_noise),
            )

        self._gaps = gap_errors(metric_coordinates(prior.kernel, x), prior.rank, fitted)

    def predict(self, x: Tensor) -> tuple[Tensor, LinearOperator]:
        chunks = self.prior.chunks(x)
        parts = [product(self.prior.cross(chunk)[0].mT, self._coefficients) for chunk in chunks]
        means = torch.cat(parts, -2).to(x.dtype)
        covariance = self._with_independent_residuals(x, means, len(chunks))
        if not 1 < x.shape[-2] <= MAX_DENSE_ROWS or self.prior.approximation == "sr":
            return means, covariance
        joint = partial(self._with_residual_covariance, x.clone(), covariance)
        # A graph must be recorded before the parameters change. Otherwise most callers want only variances.
        return means, joint() if means.requires_grad else LazyCovariance.of(covariance.diagonal(), joint)

    def _with_residual_covariance(self, x: Tensor, covariance: FICLinearOperator) -> DenseCovariance:
        """What the inducing points leave of the kernel is correlated between nearby rows. Cost: O(t^2 u)."""
        prior = self.prior
        require_small(covariance.shape, "The joint covariance", "Predict at fewer sets of rows at a time.")
        before, after = prior.parts(x, training=False)[0], covariance.parts[0].double()
        matrix = prior.scale[..., None, None] * cross_covariance(prior.kernel, x, x)
        matrix = (matrix - before @ before.mT + after @ after.mT).to(x.dtype)
        return DenseCovariance(matrix.diagonal_scatter(covariance.diagonal(), dim1=-2, dim2=-1))

    def _with_independent_residuals(self, x: Tensor, means: Tensor, num_chunks: int) -> FICLinearOperator:
        source = Source(self.prior, self._shrinker, self._gaps)
        # Streaming saves no memory if autograd keeps the factor anyway, or if there is only one chunk.
        if means.requires_grad or num_chunks == 1:
            factor, diagonal = (part.to(x.dtype) for part in source.parts(x))
            return FICLinearOperator(factor, diagonal.expand(means.shape[:-1]))
        return StreamedFICLinearOperator(x.detach().clone(), x.new_zeros(means.shape[:-1]), source=source)


class FICPredictionStrategy(PredictionStrategy):
    """Adds the statistics of fantasy rows to those of the old rows, which it does not visit again."""

    def get_fantasy_strategy(
        self,
        inputs: list[Tensor],
        targets: Tensor,
        full_inputs: list[Tensor],
        full_targets: Tensor,
        full_output: MultivariateNormal,
        **kwargs: Any,
    ) -> PredictionStrategy:
        strategy = super().get_fantasy_strategy(
            inputs, targets, full_inputs, full_targets, full_output, **kwargs
        )
        # The noise takes the mean's batch shape, not the targets', so all fantasies share one covariance.
        rows = training_rows(full_inputs, full_output, full_targets, strategy.likelihood)
        if rows.residuals.isnan().any():
            return strategy
        new = slice(self._data[0].shape[-2], None)
        x = rows.prior.x1[..., new, :]
        require_finite(x, "the new inputs")
        old = self._posterior_for(x)
        sums = old.sums.plus(old.prior.statistics(x, rows.noise[..., new], rows.residuals[..., new, :]))
        strategy._posteriors[self._key(x)] = FICPosterior(old.prior, sums)
        return strategy
