"""The bridge from `ExactGP.__call__` in eval mode to a method's posterior."""

import warnings
from copy import copy
from typing import Any, NamedTuple, Protocol, Self

import torch
from gpytorch import settings
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, Likelihood
from linear_operator import LinearOperator
from linear_operator.operators import (
    AddedDiagLinearOperator,
    DiagLinearOperator,
    PsdSumLinearOperator,
    RootLinearOperator,
)
from torch import Tensor

from gpyx.bridge.deferred import DeferredLinearOperator
from gpyx.bridge.means import BasisMean
from gpyx.bridge.noise import missing_targets, mix, without_missing
from gpyx.guards.checks import require_finite
from gpyx.guards.inference_mode import lasting_tensors
from gpyx.linalg.joint import MAX_DENSE_ROWS, DenseCovariance, LazyCovariance
from gpyx.linalg.low_rank import singular_root
from gpyx.linalg.operator import NoisyLinearOperator
from gpyx.linalg.triangular import lower_inverse


class Posterior(Protocol):
    """A zero-mean process conditioned on k columns of targets, which share one covariance."""

    def predict(self, x: Tensor) -> tuple[Tensor, LinearOperator]:
        """At `x`, `(*batch, t, d)`: the means, `(*batch, t, k)`, and the latent covariance."""


class Trend(NamedTuple):
    """A trend with estimated coefficients, and its `columns` at the test rows, `(*batch, t, p)`."""

    mean: BasisMean
    columns: Tensor

    def covariance(self, predicted: Tensor) -> LinearOperator:
        """What the estimate's error adds to a prediction, given the process's prediction of the columns."""
        # That error moves the prediction by the part of the trend which the process does not restore.
        unexplained = self.columns - predicted
        return RootLinearOperator(unexplained @ singular_root(self.mean.coefficient_covariance))


def _plus_trend(covariance: LinearOperator, trend: LinearOperator) -> LinearOperator:
    """The sum, whose roots and densities are exact for a small set."""
    if not 0 < covariance.shape[-1] <= MAX_DENSE_ROWS:
        return _WithTrend(covariance, trend)
    variances = covariance.diagonal() + trend.diagonal()
    return LazyCovariance.of(variances, lambda: DenseCovariance(covariance.to_dense() + trend.to_dense()))


class _WithTrend(PsdSumLinearOperator):
    """Its parts are sampled one by one, and so exactly, also once the likelihood has added noise."""

    def __add__(self, other: Tensor | LinearOperator | float) -> LinearOperator:
        is_noise = isinstance(other, DiagLinearOperator)
        return NoisyLinearOperator(self, other) if is_noise else super().__add__(other)


class PredictionStrategy:
    """Holds the training features, noise and residuals, and the posterior that the kernel makes of them."""

    def __init__(
        self,
        train_inputs: list[Tensor],
        train_prior_dist: MultivariateNormal,
        train_labels: Tensor,
        likelihood: Likelihood,
        *,
        detach: bool | None = None,
    ) -> None:
        self.train_prior_dist = train_prior_dist
        self.train_shape = train_prior_dist.event_shape
        self.num_train = self.train_shape.numel()
        self.likelihood = likelihood
        self._detach = settings.detach_test_caches.on() if detach is None else detach

        with torch.set_grad_enabled(torch.is_grad_enabled() and not self._detach):
            rows = training_rows(train_inputs, train_prior_dist, train_labels, likelihood)
        prior = rows.prior
        self._kernel: Any = prior.kernel
        data = (prior.x1, rows.noise, prior.scale[..., 0, 0], rows.residuals)
        self._data = tuple(tensor.detach() for tensor in data) if self._detach else data
        self._posteriors: dict[tuple[torch.dtype, torch.device, str], Posterior] = {}
        self._with_trend: PredictionStrategy | None = None
        self._options: dict[str, Any] = {}

    @property
    def kernel(self) -> Any:
        """That of `training_data`. With correlated noise it is not the prior's, as the rows mix outputs."""
        return self._kernel

    @property
    def training_data(self) -> tuple[Tensor, ...]:
        """The arguments of the kernel's `condition`."""
        return self._observed(*self._data)

    def with_columns(self, columns: Tensor, **options: Any) -> Self:
        """A copy with `columns`, `(*batch, n, k)`, as further targets, and `options` for `condition`."""
        *rest, residuals = self._data
        columns = (columns.detach() if self._detach else columns).expand(*residuals.shape[:-1], -1)
        result = copy(self)
        result._data, result._posteriors = (*rest, torch.cat([residuals, columns], -1)), {}
        result._options = options
        return result

    def predict(self, features: Tensor) -> tuple[Tensor, LinearOperator]:
        """`Posterior.predict`, with the residuals as the first column."""
        return self._posterior_for(features).predict(features)

    @lasting_tensors()
    def _posterior_for(self, features: Tensor) -> Any:
        require_finite(features, "the test inputs")
        if settings.observation_nan_policy.value() == "fill":
            # GPyTorch warns of this policy's cost too.
            message = "'fill' keeps the rows that part of a batch lacks, with no weight. 'mask' drops them."
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        key = self._key(features)
        if key not in self._posteriors:
            with torch.set_grad_enabled(torch.is_grad_enabled() and not self._detach):
                data = (part.to(features, copy=part.is_inference()) for part in self._data)
                self._posteriors = {key: self._condition(*self._observed(*data))}
        return self._posteriors[key]

    def _key(self, features: Tensor) -> tuple[torch.dtype, torch.device, str]:
        # GPyTorch keeps the strategy when a model is cast or moved, or the policy changes.
        return features.dtype, features.device, settings.observation_nan_policy.value()

    def _observed(self, x: Tensor, noise: Tensor, scale: Tensor, columns: Tensor) -> tuple[Tensor, ...]:
        if (is_missing := missing_targets(columns[..., 0])) is not None:
            self.train_prior_dist.lazy_covariance_matrix.require_maskable()
            variances = scale.unsqueeze(-1) * self._kernel.diagonal(x, x)
            x, noise, columns = without_missing(x, noise, columns, variances, is_missing)
        require_finite(x, "the training inputs")
        require_finite(columns, "the targets (less the mean)", "Drop that row.")
        return x, noise, scale, columns

    def _condition(self, x: Tensor, noise: Tensor, scale: Tensor, columns: Tensor) -> Posterior:
        return self._kernel.condition(x, noise, scale, columns, **self._options)

    def exact_prediction(
        self,
        test_mean: Tensor,
        test_test_covar: DeferredLinearOperator,
        test_train_covar: Any,
        **options: Any,
    ) -> tuple[Tensor, LinearOperator]:
        """The cross-covariance is never read, so `PredictionMixin` may pass a `Trend` in its place."""
        x, trend = test_test_covar.x1, test_train_covar
        if not isinstance(trend, Trend):
            means, covariance = self._posterior_for(x).predict(x, **options)
            return test_mean + test_test_covar.from_members(means[..., 0]), test_test_covar.joined(covariance)
        self._with_trend = self._with_trend or self.with_columns(self.train_prior_dist.trend_columns)
        means, covariance = self._with_trend._posterior_for(x).predict(x, **options)
        return test_mean + means[..., 0], _plus_trend(covariance, trend.covariance(means[..., 1:]))

    def get_fantasy_strategy(
        self,
        inputs: list[Tensor],
        targets: Tensor,
        full_inputs: list[Tensor],
        full_targets: Tensor,
        full_output: MultivariateNormal,
        **kwargs: Any,
    ) -> PredictionStrategy:
        shape = torch.broadcast_shapes(full_output.mean.shape, full_targets.shape)
        prior = type(full_output)(full_output.mean.expand(shape), full_output.lazy_covariance_matrix)
        likelihood = self.likelihood.get_fantasy_likelihood(**kwargs)
        # Acquisition functions differentiate through the fantasy inputs.
        return type(self)(full_inputs, prior, full_targets, likelihood, detach=False)

    def __getstate__(self) -> dict[str, Any]:
        """A posterior is rebuilt on first use, since it may hold a factorisation that cannot be pickled."""
        return {**self.__dict__, "_posteriors": {}}

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        """Copies of a model start without a strategy, as in GPyTorch."""


class TrainingRows(NamedTuple):
    """The data as a kernel's `condition` takes them. The prior's inputs have passed any feature network."""

    prior: DeferredLinearOperator
    noise: Tensor  # (*batch, n)
    residuals: Tensor  # (*batch, n, 1)


def training_rows(
    inputs: Any, normal: MultivariateNormal, targets: Tensor, likelihood: Likelihood
) -> TrainingRows:
    """Arrange the targets of a model whose prior at the training `inputs` is `normal`."""
    prior, noise = normal.lazy_covariance_matrix, _noise_covariance(likelihood, normal, inputs)
    residuals = (targets - normal.mean).flatten(-len(normal.event_shape))
    if isinstance(noise, DiagLinearOperator):
        variances, residuals = prior.to_members(noise.diagonal()), prior.to_members(residuals)
        return TrainingRows(prior, variances, residuals.unsqueeze(-1))
    prior, root = prior.decorrelated(noise)
    residuals = mix(lower_inverse(root), residuals.unsqueeze(-1))
    return TrainingRows(prior, root.new_ones(prior.shape[-1]), residuals)


def noise_variances(likelihood: Likelihood, mean: Tensor, inputs: Any) -> Tensor:
    """The variances, `(*batch, n)`, that `likelihood` adds to a normal distribution with this mean."""
    return _noise_covariance(
        likelihood, MultivariateNormal(mean, DiagLinearOperator(mean)), inputs
    ).diagonal()


def _noise_covariance(likelihood: Likelihood, normal: MultivariateNormal, inputs: Any) -> LinearOperator:
    n = normal.loc.shape[-1]
    if isinstance(likelihood, FixedNoiseGaussianLikelihood) and likelihood.noise.shape[-1] != n:
        raise ValueError(f"There are {likelihood.noise.shape[-1]} noise variances for {n} rows.")
    certain = type(normal)(normal.mean, DiagLinearOperator(torch.zeros_like(normal.loc)))
    total = likelihood(certain, inputs).lazy_covariance_matrix
    if isinstance(total, AddedDiagLinearOperator):
        # Correlated noise, beside the zeros.
        return next(part for part in total.linear_ops if not isinstance(part, DiagLinearOperator))
    return total
