"""What the ready-made models share: noise, starting values, the warm start and `predict`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from gpytorch.constraints import GreaterThan, Positive
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel, MaternKernel, ScaleKernel
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, GaussianLikelihood, Likelihood
from gpytorch.models import ExactGP
from linear_operator.operators import DiagLinearOperator, RootLinearOperator
from torch import Tensor

from gpyx.bridge.means import BasisMean
from gpyx.bridge.mixin import PredictionMixin
from gpyx.bridge.strategy import PredictionStrategy
from gpyx.bridge.wrapper import ApproximationKernel
from gpyx.data import TrainingData, as_vector, new_inputs
from gpyx.fitting.fit import FitResult, Optimizer, find_standard_errors
from gpyx.fitting.lbfgs import Curvature
from gpyx.fitting.parameters import ParameterVector
from gpyx.fitting.starting_values import noise_floor, residual_variance, start_kernel, start_parameter
from gpyx.linalg.low_rank import singular_root
from gpyx.models.memo import Memo
from gpyx.models.summary import Estimate, Summary, estimates, hyperparameter_estimates
from gpyx.results.prediction import Prediction

WARM_START_TOLERANCE = 0.5
"""In nats. A subset must not chase a variance towards zero, from where more rows could not pull it back."""


def default_kernel(num_dims: int, nu: float) -> Kernel:
    """Matérn with one lengthscale a column. Its raw parameters are logarithms, so steps suit any units."""
    matern = MaternKernel(nu, ard_num_dims=num_dims, lengthscale_constraint=Positive(torch.exp, torch.log))
    return ScaleKernel(matern, outputscale_constraint=Positive(torch.exp, torch.log))


class ReadyModel(PredictionMixin, ExactGP):
    """An `ExactGP` with a trend, a gpyx kernel and Gaussian noise, in the units of its data.

    Args:
        data: From `training_data`.
        covar_module: Its base kernel's parameters get starting values, unless they are set or frozen.
        basis: As for `BasisMean`.
        noise: None to learn the variance; a number, or one for each row, to fix it.
        likelihood: For a subclass whose observations are of another kind.
    """

    def __init__(
        self,
        data: TrainingData,
        covar_module: ApproximationKernel,
        *,
        basis: str | Callable[[Tensor], Tensor],
        noise: Any = None,
        likelihood: Likelihood | None = None,
    ) -> None:
        learns_noise = noise is None and likelihood is None
        likelihood = likelihood or _gaussian_likelihood(data, noise)
        super().__init__(data.x, data.y, likelihood)
        self.feature_names = data.feature_names
        self.mean_module = BasisMean(basis, data.x.shape[-1])
        self.covar_module = covar_module
        self.to(data.x)
        variance = self.set_starting_values(overwrite=False)
        if learns_noise:
            likelihood.noise_covar.raw_noise_constraint.lower_bound.copy_(noise_floor(variance))
        self._predictor = Memo()

    @property
    def noise(self) -> Tensor:
        """The noise variance: a scalar, or `(n,)` if each row was given its own."""
        noise = self.likelihood.noise.detach()
        return noise if self._has_row_noise else noise.squeeze(-1)

    def forward(self, x: Tensor) -> MultivariateNormal:
        return MultivariateNormal(self.mean_module(x), self.covar_module(x))

    def fit_with(self, optimizer: Optimizer) -> FitResult:
        """The recipe that `fit` follows: growing subsets of the rows, then all of them."""
        self.warm_start(optimizer)
        return optimizer.result(optimizer.maximize_with_refreshes()[1])

    def warm_start_sizes(self) -> list[int]:
        """The numbers of rows, ascending, to fit before all of them."""
        num_rows = len(self.train_targets)
        return [size for size in (1500, 12_000, 100_000) if 3 * size <= num_rows]

    def warm_start(self, optimizer: Optimizer) -> None:
        """Move the parameters near the optimum cheaply.

        Parameters that the user or an earlier fit has set compete with those chosen from the data, because
        a lengthscale that is far off sits on a plateau, where no gradient leads away.
        """
        vector, sizes = ParameterVector(self), self.warm_start_sizes()
        given = vector.get()
        self.set_starting_values(overwrite=True)
        fresh = vector.get()
        starts = [fresh] if np.allclose(given, fresh, atol=1e-3) else [given, fresh]
        if not sizes and len(starts) == 1:
            return
        outcomes = []
        try:
            with self._on_subset(sizes[0] if sizes else None):
                for start in starts:
                    vector.set(start)
                    optimizer.curvature = Curvature()
                    value, _ = optimizer.maximize_with_refreshes(tolerance=WARM_START_TOLERANCE)
                    outcomes.append((value, vector.get(), optimizer.curvature))
        finally:
            if outcomes:
                _, best, optimizer.curvature = max(outcomes, key=lambda outcome: outcome[0])
                vector.set(best)
        for size in sizes[1:]:
            with self._on_subset(size):
                optimizer.maximize_with_refreshes(tolerance=WARM_START_TOLERANCE)

    def predict(self, x: Any, *, noise: Any = True, joint: bool = True) -> Prediction:
        """Predict at the rows of `x`, with the uncertainty of `beta`. Puts the model in eval mode.

        Args:
            x: `(t, d)`, in any form that the constructor takes. Gradients reach it if it requires them.
            noise: True for new observations, False for the latent function, or the noise variances of
                the new rows: a number or `(t,)`.
            joint: If false, each row is predicted as if it were the only one, and samples are correlated
                only through the trend. A Vecchia GP fills gaps better when it is true.
        """
        x = new_inputs(x, self.train_inputs[0], self.feature_names)
        added_noise = self._new_noise(x, noise)
        self.eval()
        if not len(x):
            return Prediction(x.new_empty(0), [])
        strategy = self._trend_strategy()
        with torch.set_grad_enabled(x.requires_grad and torch.is_grad_enabled()):
            means, covariance = strategy.predict(x if joint else x.unsqueeze(-2))
            if not joint:
                means, covariance = means.squeeze(-2), DiagLinearOperator(covariance.diagonal().squeeze(-1))
            # An error in beta moves the prediction by the part of the trend that kriging does not restore.
            unexplained = self.mean_module.columns(x) - means[:, 1:]
            parts = [covariance, DiagLinearOperator(added_noise)]
            if unexplained.shape[-1]:
                root = singular_root(self.mean_module.coefficient_covariance)
                parts.append(RootLinearOperator(unexplained @ root))
            return Prediction(self.mean_module(x) + means[:, 0], parts)

    def summary(self, *, standard_errors: bool = True) -> Summary:
        """The parameters in the data's units. Puts the model in eval mode.

        Args:
            standard_errors: Whether to compute those of the kernel and the likelihood, from the observed
                information. That takes two gradients for each parameter.
        """
        errors = self._standard_errors() if standard_errors else {}
        (x,), columns = self.eval().train_inputs, self.feature_names
        result = Summary(hyperparameter_estimates(self, errors, columns) | self._linear_estimates())
        result.title = f"{type(self).__name__} on {len(x):,} rows"
        return result

    def _standard_errors(self) -> dict[str, Tensor]:
        return find_standard_errors(self)

    @torch.no_grad()
    def _linear_estimates(self) -> dict[str, Estimate]:
        """Of the coefficients that are solved for, given the other parameters."""
        (x,), mean = self.train_inputs, self.mean_module
        self._get_train_prior_distribution([x])
        names = self.feature_names or [f"x{number}" for number in range(x.shape[-1])]
        labels = ["1", *names, *(f"{name}^2" for name in names)][: len(mean.beta)]
        is_polynomial = type(mean) is BasisMean and not callable(mean.basis)
        errors = mean.beta_covariance.diagonal().sqrt()
        return estimates("beta", mean.beta, errors, labels if is_polynomial else None)

    @property
    def _has_row_noise(self) -> bool:
        return isinstance(self.likelihood, FixedNoiseGaussianLikelihood)

    @torch.no_grad()
    def set_starting_values(self, *, overwrite: bool) -> Tensor:
        """Set starting values, and return the variance about the trend that they share out."""
        (x,) = self.train_inputs
        variance = residual_variance(self._trend_columns(), self.train_targets)
        start_kernel(self.covar_module.base_kernel, x, 0.9 * variance, overwrite=overwrite)
        if not self._has_row_noise:
            start_parameter(self.likelihood.noise_covar, "noise", 0.1 * variance, overwrite=overwrite)
        return variance

    def _trend_columns(self) -> Tensor:
        """At the training rows, taken about one of them, since the trend may have no origin yet."""
        (x,), mean = self.train_inputs, self.mean_module
        return mean.columns(x if callable(mean.basis) else x - x[0] + mean.origin).detach()

    @contextmanager
    def _on_subset(self, size: int | None) -> Iterator[None]:
        """Hold a fixed subset of the rows for a while; all of them if `size` is None."""
        (x,), y = self.train_inputs, self.train_targets
        per_row = {name: getattr(self.likelihood, name) for name in self._row_attributes()}
        rows = self._subset_rows(size or len(y)).sort().values
        try:
            self.set_train_data(x[rows], y[rows], strict=False)
            for name, values in per_row.items():
                setattr(self.likelihood, name, values[rows])
            yield
        finally:
            self.set_train_data(x, y, strict=False)
            for name, values in per_row.items():
                setattr(self.likelihood, name, values)

    def _subset_rows(self, size: int) -> Tensor:
        y = self.train_targets
        return torch.from_numpy(np.random.default_rng(0).permutation(len(y))[:size]).to(y.device)

    def _row_attributes(self) -> list[str]:
        """The likelihood's attributes that have an entry for each training row."""
        return ["noise"] if self._has_row_noise else []

    def _new_noise(self, x: Tensor, noise: Any) -> Tensor:
        if is_true(noise) and self._has_row_noise:
            raise ValueError(
                "Each training row has its own noise, so that of new rows is unknown. "
                "Pass their variances as noise=, or noise=False for the latent function."
            )
        if np.ndim(noise) == 0:
            noise = (self.noise if is_true(noise) else x.new_tensor(float(noise))).expand(len(x))
        return checked_variances(as_vector(noise, "noise", len(x)).to(x))

    @torch.no_grad()
    def _trend_strategy(self) -> PredictionStrategy:
        """A strategy that also predicts the trend's columns, rebuilt when what it rests on has changed."""
        (x,) = self.train_inputs

        def build() -> PredictionStrategy:
            arguments = ([x], self._get_train_prior_distribution([x]), self.train_targets, self.likelihood)
            self.prediction_strategy = self.covar_module.prediction_strategy(*arguments)
            strategy = self.covar_module.prediction_strategy(*arguments)
            strategy.append_columns(self.mean_module.columns(x))
            return strategy

        return self._predictor.get(self._state, build)

    def _state(self) -> list[Tensor | str]:
        """All that a prediction rests on."""
        row_noise = [self.likelihood.noise] if self._has_row_noise else []
        return [
            *self.train_inputs,
            self.train_targets,
            *row_noise,
            *self.parameters(),
            *self.buffers(),
            self.covar_module.extra_repr(),
        ]

    def _clear_cache(self) -> None:
        super()._clear_cache()
        self._predictor = Memo()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "prediction_strategy": None}


def _gaussian_likelihood(data: TrainingData, noise: Any) -> GaussianLikelihood | FixedNoiseGaussianLikelihood:
    if np.ndim(noise) > 0:
        likelihood = FixedNoiseGaussianLikelihood(torch.ones_like(data.y))
        # The constructor would raise small variances to an absolute floor, whatever their units.
        likelihood.noise = checked_variances(data.per_row(noise, "noise"))
        return likelihood
    likelihood = GaussianLikelihood(noise_constraint=GreaterThan(0.0, torch.exp, torch.log)).to(data.x)
    if noise is not None:
        likelihood.noise = checked_variances(data.x.new_tensor([float(noise)]))
        likelihood.requires_grad_(False)
    return likelihood


def is_true(noise: Any) -> bool:
    """Whether `noise` asks for new observations, and is not the variance 1."""
    return noise is True or noise is np.True_


def checked_variances(variances: Tensor) -> Tensor:
    bad_rows = (~((variances >= 0) & variances.isfinite())).nonzero()
    if len(bad_rows):
        raise ValueError(f"noise holds variances, but entry {int(bad_rows[0])} is negative or not finite.")
    return variances
