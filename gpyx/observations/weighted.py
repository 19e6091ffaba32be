"""Rows that count for more or less than others."""

from dataclasses import replace
from typing import Any

from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import GaussianLikelihood
from torch import Tensor

from gpyx.data import TrainingData
from gpyx.observations.model import ObservationModel
from gpyx.observations.varying import VaryingNoise


class WeightedLikelihood(GaussianLikelihood):
    """Each training row has the variance `noise / sample_weight`."""

    sample_weight: Tensor

    def marginal(self, function_dist: MultivariateNormal, *params: Any, **kwargs: Any) -> MultivariateNormal:
        if function_dist.event_shape != self.sample_weight.shape:
            raise ValueError(
                f"There are {len(self.sample_weight)} weights for {function_dist.event_shape[0]} rows. Use "
                "predict for new rows, and build a new model for other training rows."
            )
        covariance = function_dist.lazy_covariance_matrix.add_diagonal(self.noise / self.sample_weight)
        return MultivariateNormal(function_dist.mean, covariance)


def weighted(observations: ObservationModel, data: TrainingData, sample_weight: Any) -> ObservationModel:
    """A weight divides a row's Gaussian noise variance, or multiplies any other log-likelihood."""
    if sample_weight is None:
        return observations
    weights, likelihood = data.per_row(sample_weight, "sample_weight"), observations.likelihood
    if len(bad := data.is_kept.nonzero()[:, 0][weights <= 0]):
        raise ValueError(
            f"sample_weight is not positive in row {int(bad[0])}. To leave it out, set y to NaN."
        )
    if isinstance(observations, VaryingNoise):
        raise ValueError('noise="varying" takes no sample_weight. Leave one of them out.')
    if "noise" in observations.per_row():
        likelihood.noise = likelihood.noise / weights
        return observations
    if observations.is_gaussian:
        noise, likelihood = likelihood.noise_covar, WeightedLikelihood()
        likelihood.noise_covar = noise
    likelihood.register_buffer("sample_weight", weights)
    return replace(observations, likelihood=likelihood)
