"""The ready-made relevance vector machine."""

import warnings
from dataclasses import replace
from typing import Any

import torch
from gpytorch.constraints import Positive
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel, RBFKernel
from gpytorch.means import ConstantMean
from torch import Tensor

from gpyx.bridge.strategy import PredictionStrategy, noise_variances
from gpyx.data import Schema, encode_labels, new_inputs, training_data
from gpyx.fitting.optimizer import FitResult, Optimizer
from gpyx.fitting.parameters import frozen
from gpyx.fitting.starting_values import start_kernel
from gpyx.guards.checks import require_choice
from gpyx.kernels.tree import metric_coordinates
from gpyx.models.base import ReadyModel
from gpyx.models.summary import Estimate, Summary, estimates
from gpyx.observations.gaussian import GaussianNoise
from gpyx.observations.labels import Labels, NoLikelihood
from gpyx.observations.model import ObservationModel
from gpyx.observations.weighted import weighted
from gpyx.results.prediction import Prediction
from gpyx.rvm.classifier import class_posterior
from gpyx.rvm.kernel import DesignKernel, RVMKernel
from gpyx.rvm.likelihood import RVMLikelihood
from gpyx.rvm.prior import ARDPrior
from gpyx.rvm.recipe import Limits, Recipe
from gpyx.rvm.search.design import MAX_ENTRIES
from gpyx.rvm.search.problems import Observations
from gpyx.rvm.solvers import noise_bounds, require_positive

DEFAULT_MAX_VECTORS = 500
FULL_SHARE = 0.97
"""A search that meets its limit ends a little below it, after its last deletions."""


class RVM(ReadyModel):
    """A relevance vector machine for regression or classification, ready for `fit` and `predict`.

    Args:
        x: `(n, d)` or `(n,)`: a tensor, an array, a list or a data frame.
        y: `(n,)`. Rows where it is missing are left out.
        kernel: The basis function; by default RBF with a lengthscale for each column. With `"design"`, the
            columns of `x` are the basis functions.
        bias: Whether to add a constant. In regression its prior is centred on the mean of `y`.
        likelihood: `"gaussian"`, `"bernoulli"` or `"categorical"`.
        learn_kernel: Whether `fit` moves the kernel's parameters.
        centers: `(c, d)`; by default the rows of `x`.
        noise: None to learn the noise variance; a number, or one for each row, to fix it.
        sample_weight: As for `VecchiaGP`.
        variance: As for `RVMKernel`.
        max_vectors: The most weights to keep. By default 500, with a warning if `fit` needs more.
        max_candidates: How many centres to consider. By default all, if the design fits `max_entries`.
        max_entries: The most entries of a stored design. A larger one is evaluated in blocks of rows.
    """

    center_numbers: Tensor

    def __init__(
        self,
        x: Any,
        y: Any,
        kernel: Kernel | str | None = None,
        *,
        bias: bool = True,
        likelihood: str = "gaussian",
        learn_kernel: bool = True,
        centers: Any = None,
        noise: Any = None,
        sample_weight: Any = None,
        variance: str = "calibrated",
        max_vectors: int | None = None,
        max_candidates: int | None = None,
        max_entries: int = MAX_ENTRIES,
    ) -> None:
        require_choice(likelihood, "likelihood", ["gaussian", "bernoulli", "categorical"])
        require_positive(max_vectors=max_vectors, max_candidates=max_candidates, max_entries=max_entries)
        classes = None
        if likelihood != "gaussian":
            classes, y = encode_labels(y)
            if likelihood == "bernoulli" and len(classes) > 2:
                raise ValueError(f'y holds {len(classes)} classes. Pass likelihood="categorical".')
            if noise is not None:
                raise ValueError("A classifier has no noise variance. Leave noise out.")
        data = training_data(x, y)
        covar_module = _covar_module(data.x, data.schema, kernel, centers, bias, variance)
        self._num_functions = len(classes) if classes is not None and likelihood == "categorical" else 1
        covar_module.prior = ARDPrior(covar_module.prior.event_shape[0] * self._num_functions)
        covar_module.prior.active.fill_(False)
        # No weight is active yet, so the noise starts with all of the variance.
        observations: ObservationModel = (
            GaussianNoise.of(data, noise, RVMLikelihood, signal_share=0.0)
            if classes is None
            else Labels(NoLikelihood(likelihood), classes)
        )
        observations = weighted(observations, data, sample_weight)
        super().__init__(data, observations, ConstantMean().requires_grad_(False), covar_module)
        self.learn_kernel, self.max_vectors = learn_kernel, max_vectors
        self.max_candidates, self.max_entries = max_candidates, max_entries
        self._centre_mean()
        is_center = data.is_kept if centers is None and kernel != "design" else None
        numbers = torch.arange(len(covar_module.centers), device=data.x.device)
        self.register_buffer("center_numbers", numbers if is_center is None else is_center.nonzero()[:, 0])

    @property
    def relevance_index(self) -> Tensor:
        """The relevance vectors, ascending, `(r,)`: rows of `x` or `centers`, or columns of a design."""
        return self.center_numbers[self._relevant]

    @property
    def alpha(self) -> Tensor:
        """The precisions of `weights`, infinite where a weight is pruned."""
        return self._per_vector(self.covar_module.prior.alpha.detach())

    @property
    def weights(self) -> Tensor:
        """The posterior mean for each relevance vector and then the bias; by class if categorical."""
        prior = self.covar_module.prior
        weights = torch.zeros_like(prior.log_alpha.detach())
        weights[prior.index] = self._posterior().mean.flatten().to(weights)
        weights[-1] += self.mean_module.constant
        return self._per_vector(weights)

    def forward(self, x: Tensor) -> MultivariateNormal:
        if self.classes is not None:
            raise ValueError(
                "A classifier has no Gaussian marginal likelihood, and so no standard errors. "
                "Use fit and predict."
            )
        return super().forward(x)

    def fit_with(self, optimizer: Optimizer) -> FitResult:
        self._centre_mean()
        limits = Limits(self.max_vectors or DEFAULT_MAX_VECTORS, self.max_candidates, self.max_entries)
        result = Recipe(self, self._search_data(), limits, optimizer).run(learn_kernel=self.learn_kernel)
        if self.max_vectors is None and len(self.covar_module.prior.index) > FULL_SHARE * DEFAULT_MAX_VECTORS:
            message = f"The fit is limited to {DEFAULT_MAX_VECTORS} vectors. Raise max_vectors for more."
            warnings.warn(message, stacklevel=3)
        return result

    def predict(self, x: Any, *, noise: Any = True, joint: bool = True, **per_row: Any) -> Prediction:
        """As for `VecchiaGP`, from the relevance vectors alone.

        A classifier gives the probabilities of its classes, whatever `noise` is.
        """
        if self.classes is None:
            return super().predict(x, noise=noise, **per_row)
        x, posterior = new_inputs(x, self.train_inputs[0], self.schema), self.eval()._posterior()
        with torch.set_grad_enabled(x.requires_grad and torch.is_grad_enabled()):
            return posterior.predict(x, **per_row)

    def _predict_latent(self, x: Tensor) -> tuple[Tensor, list[Any]]:
        means, covariance = self._posterior().predict(x)
        return self.mean_module.constant + means[:, 0], [covariance]

    @torch.no_grad()
    def _trend_strategy(self) -> PredictionStrategy:
        """There is no trend, and `_predictor` holds the posterior of the weights."""
        return self._renew_strategy()

    def get_fantasy_model(self, *args: Any, **kwargs: Any) -> RVM:
        """As in GPyTorch, whose strategy `predict` has no need to build."""
        if not self.training:
            self._renew_strategy()
        return super().get_fantasy_model(*args, **kwargs)

    def summary(self, *, standard_errors: bool = True) -> Summary:
        """The kernel, the noise and the weights. Their errors take the precisions `alpha` as known."""
        result = super().summary(standard_errors=standard_errors and self.classes is None)
        result.title += f", with {len(self.relevance_index)} relevance vectors"
        return result

    def _standard_errors(self) -> dict[str, Tensor]:
        with frozen(*([] if self.learn_kernel else [self.covar_module.base_kernel])):
            return super()._standard_errors()

    @torch.no_grad()
    def _linear_estimates(self) -> dict[str, Estimate]:
        prior = self.covar_module.prior
        errors = torch.zeros_like(prior.log_alpha)
        errors[prior.index] = torch.linalg.vector_norm(self._posterior().root, dim=-1).to(errors)
        labels = [*self.relevance_index.tolist(), "bias"][: len(self.weights)]
        if self.classes is not None and self._num_functions > 1:
            labels = [f"{label}, {name}" for label in labels for name in self.classes]
        return estimates("weight", self.weights, self._per_vector(errors), labels)

    @property
    def _relevant(self) -> Tensor:
        is_active = self.covar_module.prior.active.view(-1, self._num_functions).any(-1)
        return is_active[: len(self.center_numbers)].nonzero()[:, 0]

    def _per_vector(self, values: Tensor) -> Tensor:
        table = values.view(-1, self._num_functions)
        return torch.cat([table[self._relevant], table[len(self.center_numbers) :]]).squeeze(-1)

    @torch.no_grad()
    def set_starting_values(self, *, overwrite: bool) -> None:
        """The weights carry the scale, so the basis functions have height one."""
        (x,) = self.train_inputs
        self.observations.start(x, self.train_targets, x.new_ones(len(x), 1), overwrite=overwrite)
        start_kernel(self.covar_module.base_kernel, x, x.new_ones(()), overwrite=overwrite)

    def _centre_mean(self) -> None:
        if self.classes is None and self.covar_module.bias:
            self.mean_module.raw_constant.copy_(self.train_targets.mean())

    def _search_data(self) -> Observations:
        x, y = self.train_inputs[0].double(), self.train_targets.double()
        weights = None if (given := self.observations.sample_weight) is None else given.double()
        if self.classes is not None:
            codes = torch.arange(len(self.classes), device=y.device)[-self._num_functions :]
            return Observations(x, (y == codes.unsqueeze(-1)).double(), weights=weights)
        observations = Observations(x, y - self.mean_module.constant, weights=weights)
        if "noise" in self.observations.per_row():
            return replace(observations, noise=self.noise.double())
        return replace(observations, noise_bounds=noise_bounds(self.likelihood))

    @torch.no_grad()
    def _posterior(self) -> Any:
        """A `WeightPosterior` or a `ClassPosterior`, rebuilt when anything that it rests on has changed."""

        def build() -> Any:
            kernel, data = self.covar_module, self._search_data()
            if self.classes is not None:
                return class_posterior(kernel, data)
            noise, scale = noise_variances(self.likelihood, self.train_targets, [data.x]), data.x.new_ones(())
            posterior: Any = kernel.condition(data.x, noise, scale, data.targets.unsqueeze(-1))
            if kernel.variance == "textbook":
                return posterior
            return posterior.with_gaps(
                data.x, metric_coordinates(kernel.base_kernel, data.x), noise, data.targets
            )

        return self._predictor.get(self._state, build)


def _covar_module(
    x: Tensor, schema: Schema, kernel: Kernel | str | None, centers: Any, bias: bool, variance: str
) -> RVMKernel:
    if isinstance(kernel, str):
        require_choice(kernel, "A kernel given by name", ["design"])
        if centers is not None:
            raise ValueError("A design has no centers. Leave them out.")
        return DesignKernel(x.shape[-1], bias=bias)
    if kernel is None:
        kernel = RBFKernel(ard_num_dims=x.shape[-1], lengthscale_constraint=Positive(torch.exp, torch.log))
    points = x if centers is None else new_inputs(centers, x, schema)
    result = RVMKernel(kernel, points, bias=bias, variance=variance)
    if result.batch_shape:
        raise ValueError("The kernel has a batch shape. Build a model for each.")
    return result
