"""What the ready-made models share: they join a trend, a gpyx kernel, an observation model and a recipe."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.means import Mean
from gpytorch.models import ExactGP
from linear_operator.operators import DiagLinearOperator
from torch import Tensor

from gpyx.bridge.mixin import PredictionMixin
from gpyx.bridge.strategy import PredictionStrategy, Trend
from gpyx.bridge.wrapper import ApproximationKernel
from gpyx.data import TrainingData, new_inputs
from gpyx.fitting.fit import find_standard_errors
from gpyx.fitting.kernel_choice import NAMES, named_kernel
from gpyx.fitting.starting_values import start_kernel, start_parameter
from gpyx.groups.intercepts import RandomIntercepts, prior_covariance
from gpyx.groups.kernel import GroupedKernel
from gpyx.kernels.tree import select_active_dims
from gpyx.models.arguments import Arguments
from gpyx.models.memo import Memo
from gpyx.models.summary import Estimate, Summary, effect_estimates, estimates, hyperparameter_estimates
from gpyx.observations.model import ObservationModel
from gpyx.results.prediction import Prediction
from gpyx.results.response import observed

GROUP_SHARE = 0.1
"""Of the variance about the trend, with which each column of groups starts."""

PRIOR_JITTER = 1e-6
"""Relative to the prior variance. An approximation is one of noisy values, so a draw needs some noise."""


def default_kernel(num_columns: int, nu: float, active_dims: Any = None) -> Kernel:
    """Matérn with one lengthscale an active column."""
    return named_kernel(num_columns if active_dims is None else len(active_dims), NAMES[nu])


class ReadyModel(PredictionMixin, ExactGP):
    """An `ExactGP` in the units of its data. A subclass gives `fit` its recipe as `fit_with(optimizer)`.

    The base kernel's parameters get starting values, unless they are set or frozen.
    """

    # `predict` adds it, and `model(x)` takes beta as known.
    adds_trend_uncertainty = False

    arguments: Arguments

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        model = super().__new__(cls)
        model.arguments = Arguments.of(cls.__init__, args, kwargs)
        return model

    def __init__(
        self,
        data: TrainingData,
        observations: ObservationModel,
        mean_module: Mean,
        covar_module: ApproximationKernel,
    ) -> None:
        super().__init__(data.x, data.y, observations.likelihood)
        self.schema, self._observations, self._predictor = data.schema, observations, Memo()
        self.mean_module, self.covar_module = mean_module, covar_module
        self.groups = RandomIntercepts(data.schema.groups) if data.schema.groups else None
        self.to(data.x)
        self.set_starting_values(overwrite=False)

    @property
    def observations(self) -> ObservationModel:
        """The kind of targets. It follows `likelihood`, which GPyTorch replaces in a fantasy model."""
        return replace(self._observations, likelihood=self.likelihood)

    @property
    def noise(self) -> Tensor:
        """The noise variance: a scalar, `(n,)` if each row was given its own, or one for each output."""
        return self.observations.noise

    @torch.no_grad()
    def noise_at(self, x: Any) -> Tensor:
        """The noise variance of new Gaussian observations at the rows of `x`, `(t,)`."""
        if not self.observations.is_gaussian:
            raise TypeError("Only Gaussian observations have a noise variance.")
        return self.observations.new_rows(new_inputs(x, self.train_inputs[0], self.schema), True)[1]

    @property
    def classes(self) -> np.ndarray | None:
        """The sorted labels of a classifier; otherwise None."""
        return self.observations.classes

    @property
    def feature_names(self) -> list[Any] | None:
        """The columns, if `x` was a data frame."""
        return self.schema.names

    @property
    def prior_kernel(self) -> ApproximationKernel:
        """`covar_module`, plus the random intercepts of any groups."""
        return self.covar_module if self.groups is None else GroupedKernel(self.covar_module, self.groups)

    def forward(self, x: Tensor) -> MultivariateNormal:
        return MultivariateNormal(self.mean_module(x), self.prior_kernel(x))

    def predict(self, x: Any, *, noise: Any = True, joint: bool = True, **per_row: Any) -> Prediction:
        """Predict at the rows of `x`, with the uncertainty of `beta`. Puts the model in eval mode.

        Args:
            x: `(t, d)`, in any form that the constructor takes. Gradients reach it if it requires them.
            noise: True for new observations, False for the latent function (on the scale of any link), or
                for Gaussian data the noise variances of the new rows: a number or `(t,)`.
            joint: Has no effect. The joint covariance is built only if samples or `covariance` ask for it.
            **per_row: For counts, `exposure`: a number or `(t,)`. A model fitted with exposures needs it.
                For binomial data, `trials` likewise; with 1, the mean is the probability of a success.
        """
        return self._distribution(x, self._predict_latent, noise, per_row)

    def prior(self, x: Any, *, noise: Any = False, **per_row: Any) -> Prediction:
        """What the model expects at `x` from its trend and its parameters alone. `sample` simulates from it.

        The arguments are those of `predict`, except that the latent function is the default.
        """
        return self._distribution(x, self._prior_latent, noise, per_row)

    def _distribution(
        self,
        x: Any,
        latent_at: Callable[[Tensor], tuple[Tensor, list[Any]]],
        noise: Any,
        per_row: dict[str, Any],
    ) -> Prediction:
        x = new_inputs(x, self.train_inputs[0], self.schema)
        offsets, added_noise = self.observations.new_rows(x, noise, **per_row)
        self.eval()
        with torch.set_grad_enabled(x.requires_grad and torch.is_grad_enabled()):
            mean, parts = latent_at(x) if len(x) else (offsets, [])
            mean = (mean + offsets).expand(*self.observations.batch_shape, -1)
            latent = Prediction(mean, [*parts, DiagLinearOperator(added_noise.expand_as(mean))])
        family = self.observations.family_of_new_rows(x, **per_row) if noise is not False else None
        return observed(latent, family) if family is not None and noise else latent

    def _prior_latent(self, x: Tensor) -> tuple[Tensor, list[Any]]:
        if self.observations.family is None and not self.observations.is_gaussian:
            raise ValueError("An RVM classifier has no Gaussian process to draw from.")
        # This solves for the trend. The copy then leaves the training rows their plan.
        self._trend_strategy()
        prior = deepcopy(self.covar_module)(x)
        jitter = PRIOR_JITTER * prior.diagonal().detach()
        parts = [prior.add_diagonal(jitter.expand(*self.observations.batch_shape, -1))]
        if self.groups is not None:
            labels = x[:, self.groups.columns].expand(*self.observations.batch_shape, -1, -1)
            parts.append(prior_covariance(labels, self.groups.variance))
        return self.mean_module(x), parts

    def _predict_latent(self, x: Tensor) -> tuple[Tensor, list[Any]]:
        """The mean, and operators that sum to the covariance."""
        features = x if self.groups else select_active_dims(self.covar_module, x)
        means, covariance = self._trend_strategy().predict(features)
        trend = Trend(self.mean_module, self.mean_module.columns(x))
        return self.mean_module(x) + means[..., 0], [covariance, trend.covariance(means[..., 1:])]

    def summary(self, *, standard_errors: bool = True) -> Summary:
        """The parameters in the data's units. Puts the model in eval mode.

        Args:
            standard_errors: Whether to compute those of the kernel and the likelihood, from the observed
                information. That takes two gradients for each parameter.
        """
        # The work moves parameters and changes dtypes, and another thread may be predicting.
        copy = deepcopy(self.eval())
        errors = copy._standard_errors() if standard_errors else {}
        result = Summary(hyperparameter_estimates(self, errors, self.schema.names) | copy._linear_estimates())
        options = self.covar_module.extra_repr()
        result.title = f"{type(self).__name__} on {len(self.train_targets):,} rows ({options})"
        if (choice := getattr(self.covar_module.base_kernel, "choice", None)) is not None:
            result.title += f", kernel: {choice}"
        return result

    @torch.no_grad()
    def group_effects(self) -> dict[Any, dict[Any, Estimate]]:
        """By column and level, the posterior mean and standard deviation of each random intercept."""
        if self.groups is None:
            raise ValueError("The model has no random intercepts. Build it with groups=.")
        posterior = self.eval()._trend_strategy()._posterior_for(self.train_inputs[0][:1])
        return effect_estimates(posterior, self.mean_module.coefficient_covariance, self.schema, self.classes)

    def _standard_errors(self) -> dict[str, Tensor]:
        return find_standard_errors(self)

    @torch.no_grad()
    def _linear_estimates(self) -> dict[str, Estimate]:
        """Of the coefficients that are solved for, given the other parameters."""
        (x,), mean = self.train_inputs, self.mean_module
        self._get_train_prior_distribution([x])
        errors, labels = mean.beta_covariance.diagonal(dim1=-2, dim2=-1).sqrt(), mean.labels(self.schema)
        if labels and self.observations.batch_shape and self.classes is not None:
            labels = [f"{name}: {label}" for name in self.classes for label in labels]
        return estimates("beta", mean.beta, errors, labels)

    @torch.no_grad()
    def set_starting_values(self, *, overwrite: bool) -> None:
        """Share out the variance about the trend between the kernel and the likelihood."""
        (x,), observations = self.train_inputs, self.observations
        variance = observations.start(x, self.train_targets, self.trend_columns(), overwrite=overwrite)
        kernel, features = self.covar_module.base_kernel, select_active_dims(self.covar_module, x)
        start_kernel(kernel, features, observations.signal_share * variance, overwrite=overwrite)
        if self.groups is not None:
            start_parameter(self.groups, "variance", GROUP_SHARE * variance, overwrite=overwrite)

    def trend_columns(self) -> Tensor:
        """At the training rows, taken about one of them, since the trend may have no origin yet."""
        (x,), mean = self.train_inputs, self.mean_module
        return mean.columns_about(x, x[0]).detach()

    @contextmanager
    def on_rows(self, rows: Tensor) -> Iterator[None]:
        """Hold only these training rows for a while, in their original order."""
        (x,), y, per_row = self.train_inputs, self.train_targets, self.observations.per_row()
        rows = rows.sort().values
        try:
            self.set_train_data(x[rows], y[rows], strict=False)
            for name, values in per_row.items():
                setattr(self.likelihood, name, values[rows])
            yield
        finally:
            self.set_train_data(x, y, strict=False)
            for name, values in per_row.items():
                setattr(self.likelihood, name, values)

    @torch.no_grad()
    def _trend_strategy(self) -> PredictionStrategy:
        """A strategy that also predicts the trend's columns, rebuilt when what it rests on has changed."""

        def build() -> PredictionStrategy:
            strategy = self._renew_strategy()
            return strategy.with_columns(self.mean_module.columns(*self.train_inputs), **self._conditioning())

        return self._predictor.get(self._state, build)

    def _conditioning(self) -> dict[str, Any]:
        """Options of the kernel's `condition` that only `predict` uses."""
        return {}

    def _renew_strategy(self) -> PredictionStrategy:
        """Build the one that `model(x)` and `get_fantasy_model` use."""
        x = list(self.train_inputs)
        arguments = (x, self._get_train_prior_distribution(x), self.train_targets, self.likelihood)
        self.prediction_strategy = strategy = self.prior_kernel.prediction_strategy(*arguments)
        return strategy

    def _state(self) -> list[Tensor | str]:
        """All that a prediction rests on."""
        return [
            *self.train_inputs,
            self.train_targets,
            *self.observations.per_row().values(),
            *self.parameters(),
            *self.buffers(),
            self.prior_kernel.options(),
        ]

    def _clear_cache(self) -> None:
        super()._clear_cache()
        self._predictor = Memo()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "prediction_strategy": None}
