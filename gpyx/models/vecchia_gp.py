"""The ready-made Vecchia model."""

from collections.abc import Callable
from typing import Any

import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from torch import Tensor

from gpyx.bridge.means import BasisMean
from gpyx.bridge.precision import precision_of
from gpyx.bridge.strategy import noise_variances
from gpyx.data import TrainingData, read_inputs
from gpyx.fitting.fit import FitResult, Optimizer
from gpyx.fitting.kernel_choice import with_scale
from gpyx.fitting.warm_start import subset_sizes
from gpyx.guards.inference_mode import lasting_tensors
from gpyx.kernels.tree import select_active_dims
from gpyx.linalg.sharded_operator import Recipe, ShardedLinearOperator
from gpyx.models.base import default_kernel
from gpyx.models.own_kernel import OwnKernelModel
from gpyx.models.varying_noise import with_varying_noise
from gpyx.observations.linked import read_observations
from gpyx.observations.weighted import weighted
from gpyx.vecchia import precision as _  # noqa: F401 (it registers the kernel's own)
from gpyx.vecchia.kernel import VecchiaKernel
from gpyx.vecchia.recipe import fit_ready_model, patch_rows

TREND_WIDENING, MAX_WIDENED_ROWS = 3, 200_000
"""Within this budget, the coefficients of covariates are solved for with this many times the neighbours."""


class VecchiaGP(OwnKernelModel):
    """A Vecchia GP with a trend, ready for `fit` and `predict`.

    Args:
        x: `(n, d)` or `(n,)`: a tensor, an array, a list or a data frame.
        y: `(n,)`. Rows where it is NaN are left out. For `"bernoulli"`, labels of any two classes; a
            prediction's `mean` is the probability of `classes[1]`. For `"categorical"`, labels of any number;
            `mean` then has a column for each of `classes`.
        kernel: The base kernel; one with no `ScaleKernel` is put inside one. By default Matérn 3/2 with a
            lengthscale for each column, and for Gaussian data `fit` chooses its form.
        basis: The trend, as for `BasisMean`.
        covariates: Names or positions of columns of `x` that enter the trend only; text and categories as
            contrasts with their first level. The kernel, `basis` and `active_dims` see the other columns.
        groups: Likewise, columns whose every value gets a random intercept. `groups.variance` and
            `group_effects()` give the estimates, and a new level gets the prior.
        likelihood: `"gaussian"`, or a family of `VariationalLikelihood`. The trend and the kernel are then on
            the scale of its link.
        noise: None to learn the noise variance; a number, or one for each row, to fix it; `"varying"` to
            learn it as a smooth function of the kernel's inputs, which `noise_at` gives.
        sample_weight: For each row, a divisor of its Gaussian noise variance, or a factor on any other
            log-likelihood. New rows have the weight 1.
        exposure: For counts, the factor on each row's rate.
        trials: For `"binomial"`, a number or one for each row. `y` counts the successes.
        inference: For non-Gaussian data, `"variational"` or `"laplace"`. A checkpoint restores its own.
        **options: Those of `VecchiaKernel`, such as `num_neighbors`.
    """

    def __init__(
        self,
        x: Any,
        y: Any,
        kernel: Kernel | None = None,
        *,
        basis: str | Callable[[Tensor], Tensor] = "constant",
        covariates: Any = None,
        groups: Any = None,
        likelihood: str = "gaussian",
        noise: Any = None,
        sample_weight: Any = None,
        exposure: Any = None,
        trials: Any = None,
        inference: str = "variational",
        **options: Any,
    ) -> None:
        x = read_inputs(x, covariates, groups)
        data, observations = read_observations(
            x, y, likelihood, noise=noise, exposure=exposure, trials=trials, inference=inference
        )
        observations = weighted(observations, data, sample_weight)
        options["active_dims"] = data.schema.active_dims(options.get("active_dims"))
        covar_module = vecchia_kernel(data, with_scale(kernel), options, is_gaussian=observations.is_gaussian)
        if data.schema.groups and observations.is_gaussian and covar_module.variant != "response":
            raise ValueError("Gaussian data with groups need the default variant. Leave variant out.")
        super().__init__(
            data, observations, BasisMean(basis, data.x.shape[-1], schema=data.schema), covar_module
        )
        self._note_given(kernel)

    def _get_train_prior_distribution(self, train_inputs: list[Tensor], **kwargs: Any) -> MultivariateNormal:
        """A covariate that varies slowly is told from the field by long ranges, which few neighbours miss."""
        (x,), y, kernel = train_inputs, self.train_targets, self.covar_module
        is_default = (
            kernel.plans.rule.is_named("auto") and kernel.variant == "response" and self.groups is None
        )
        is_wanted = self.schema.covariates and self.observations.is_gaussian and y.dim() == 1
        if not (is_default and is_wanted and len(y) <= MAX_WIDENED_ROWS):
            return super()._get_train_prior_distribution(train_inputs, **kwargs)
        with self._reading_trend():
            with torch.no_grad(), lasting_tensors():
                noise = noise_variances(self.likelihood, y, train_inputs)
                precision = precision_of(kernel, select_active_dims(kernel, x), noise, TREND_WIDENING)
                recipe = Recipe(
                    precision.inv_gram_logdet,
                    lambda: self.likelihood(self.forward(x), x).lazy_covariance_matrix,
                )
                self.mean_module.profile(
                    ShardedLinearOperator(x[:, :0], recipe=recipe), y - self.mean_module(x)
                )
            return self.forward(x)

    def fit_with(self, optimizer: Optimizer) -> FitResult:
        return with_varying_noise(optimizer, fit_ready_model(optimizer, subset_sizes(self), patch_rows))


def vecchia_kernel(
    data: TrainingData, kernel: Kernel | None, options: dict[str, Any], *, is_gaussian: bool = True
) -> VecchiaKernel:
    """The kernel for these data, with the user's indices renumbered for the rows that are kept."""
    kernel = default_kernel(data.x.shape[-1], 1.5, options.get("active_dims")) if kernel is None else kernel
    result = VecchiaKernel(kernel, **options)
    rule = result.plans.rule
    if rule.is_tied_to_rows and not data.is_kept.all():
        rule.keep_rows(data.is_kept.to(torch.device("cpu")))
    rule.check_size(len(data.x))
    result.to(data.x).resolve(select_active_dims(result, data.x), is_gaussian=is_gaussian)
    return result
