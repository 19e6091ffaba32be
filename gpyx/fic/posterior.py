"""Predictions from the posterior of the weights, and their update by new rows."""

from typing import Any

from gpytorch.distributions import MultivariateNormal
from linear_operator import LinearOperator
from torch import Tensor

from gpyx.bridge.strategy import PredictionStrategy, noise_variances
from gpyx.fic.operator import Source, StreamedFICLinearOperator
from gpyx.fic.process import Weights
from gpyx.guards.checks import require_finite
from gpyx.linalg.low_rank_operator import FICLinearOperator


class FICPosterior:
    """Means cost O(u) a row and variances O(u^2), whatever the number of training rows."""

    def __init__(self, weights: Weights) -> None:
        self.weights = weights

    def predict(self, x: Tensor) -> tuple[Tensor, LinearOperator]:
        means = self.weights.means(x).to(x.dtype)
        source = Source(self.weights.prior, self.weights.shrinker)
        # A graph holds the factor anyway, and few rows are not worth passing over twice.
        if means.requires_grad or len(source.prior.chunks(x)) == 1:
            factor, diagonal = (part.to(x.dtype) for part in source.parts(x))
            return means, FICLinearOperator(factor, diagonal.expand(means.shape[:-1]))
        return means, StreamedFICLinearOperator(
            x.detach().clone(), x.new_zeros(means.shape[:-1]), source=source
        )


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
        new = slice(self.num_train, None)
        x = full_output.lazy_covariance_matrix.evaluate_kernel().x1[..., new, :]
        require_finite(x, "the new inputs")
        # The unexpanded mean lets all fantasies of the targets share one covariance.
        noise = noise_variances(strategy.likelihood, full_output.mean, full_inputs)[..., new]
        residuals = (full_targets - full_output.mean)[..., new, None]
        weights = self._posterior_for(x).weights.updated(x, noise, residuals)
        strategy._posteriors[x.dtype, x.device] = FICPosterior(weights)
        return strategy
