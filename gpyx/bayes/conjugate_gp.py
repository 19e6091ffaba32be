"""The conjugate nearest-neighbour GP (Finley and others 2019): a Bayesian fit without sampling."""

from collections.abc import Callable
from math import inf
from typing import Any

import numpy as np
import torch
from gpytorch.constraints import Positive
from gpytorch.kernels import Kernel, ScaleKernel
from gpytorch.priors import GammaPrior
from torch import Tensor

from gpyx.bayes.conjugate_recipe import fit_ready_model
from gpyx.bridge.means import BasisMean
from gpyx.data import read_inputs, training_data
from gpyx.fitting.fit import FitResult, Optimizer
from gpyx.fitting.starting_values import residual_variance
from gpyx.guards.checks import checked_count, require_choice
from gpyx.models.base import ReadyModel, default_kernel
from gpyx.models.vecchia_gp import vecchia_kernel
from gpyx.observations.gaussian import GaussianNoise
from gpyx.results.student import StudentPrediction

DEFAULT_LENGTHSCALES = (1 / 27, 1 / 9, 1 / 3, 1.0, 3.0)
"""As multiples of the starting lengthscale, which is half the spread of the inputs."""

DEFAULT_NOISE_RATIOS = (1e-3, 1e-2, 1e-1, 1.0, 10.0)


class ConjugateGP(ReadyModel):
    """y ~ N(H beta, s (R + noise_ratio I)) under the response Vecchia approximation, for a correlation R.

    `beta` has a flat prior and the output scale s an inverse gamma one, so `fit` finds their posterior in
    closed form. It leaves s at its posterior mean. Given several lengthscales or noise ratios, it first
    chooses the pair that predicts best in cross-validation.

    Attributes:
        scores: After a choice, the mean score of each pair, `(lengthscales, noise_ratios)`. Lower is better.

    Args:
        x: `(n, d)` or `(n,)`: a tensor, an array, a list or a data frame.
        y: `(n,)`. Rows where it is NaN are left out.
        kernel: R, with a lengthscale and no `ScaleKernel`. By default Matérn 3/2.
        basis: The trend, as for `BasisMean`.
        covariates: As for `VecchiaGP`.
        lengthscale: A number, a list of candidates, or `(candidates, d)` for one a column. By default five
            candidates around the spread of each column.
        noise_ratio: The noise variance divided by s: a number, or a list of candidates.
        prior_shape: Of the prior of s.
        prior_scale: Of the prior of s. By default the variance of `y` about its trend.
        score: `"crps"`, the continuous ranked probability score, or `"rmspe"`, the root mean squared error.
        num_folds: Of the cross-validation.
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
        lengthscale: Any = None,
        noise_ratio: Any = DEFAULT_NOISE_RATIOS,
        prior_shape: float = 2.0,
        prior_scale: float | None = None,
        score: str = "crps",
        num_folds: int = 5,
        **options: Any,
    ) -> None:
        require_choice(score, "score", ["crps", "rmspe"])
        data = training_data(read_inputs(x, covariates), y)
        options["active_dims"] = data.schema.active_dims(options.get("active_dims"))
        d = data.x.shape[-1]
        kernel = default_kernel(d, 1.5, options.get("active_dims")).base_kernel if kernel is None else kernel
        if not kernel.has_lengthscale or kernel.batch_shape:
            raise ValueError("kernel must be one correlation with a lengthscale, without a ScaleKernel.")
        scaled = ScaleKernel(kernel, outputscale_constraint=Positive(torch.exp, torch.log))
        covar_module = vecchia_kernel(data, scaled, {"neighbors": "nearest"} | options)
        super().__init__(
            data, GaussianNoise.of(data, None), BasisMean(basis, d, schema=data.schema), covar_module
        )
        # The noise follows from its ratio, however small that is.
        self.likelihood.noise_covar.raw_noise_constraint.lower_bound.zero_()
        self.prior_shape = _positive(prior_shape, "prior_shape").item()
        variance = residual_variance(self.trend_columns(), data.y).item()
        self.prior_scale = _positive(variance if prior_scale is None else prior_scale, "prior_scale").item()
        # The closed form has no use for it, but `sample_posterior` has.
        prior = GammaPrior(*data.x.new_tensor([self.prior_shape, self.prior_scale]))
        scaled.register_prior("precision_prior", prior, inverse_outputscale)
        if lengthscale is None:
            lengthscale = np.multiply.outer(DEFAULT_LENGTHSCALES, kernel.lengthscale[0].tolist())
        lengthscales = _positive(lengthscale, "lengthscale")
        self.lengthscales = lengthscales.reshape(len(lengthscales), -1)
        if self.lengthscales.shape[1] not in (1, kernel.lengthscale.shape[-1]):
            raise ValueError(f"Each candidate needs 1 or {kernel.lengthscale.shape[-1]} lengthscales.")
        self.noise_ratios = _positive(noise_ratio, "noise_ratio").ravel()
        self.score, self.num_folds = score, checked_count(num_folds, "num_folds", 2)
        self.scores: Tensor | None = None
        if self.posterior_shape <= 1:
            raise ValueError("With so few rows the posterior has no finite variance. Raise prior_shape.")
        if len(self.lengthscales) * len(self.noise_ratios) > 1 and covar_module.plans.rule.is_tied_to_rows:
            raise ValueError("Given indices fit no fold. Pass one lengthscale and one noise_ratio with them.")

    @property
    def outputscale(self) -> Tensor:
        """The posterior mean of s."""
        return self.covar_module.base_kernel.outputscale.detach()

    @property
    def outputscale_variance(self) -> Tensor:
        """The posterior variance of s."""
        return self.outputscale.square() / max(self.posterior_shape - 2, 0)

    @property
    def posterior_shape(self) -> float:
        """Of the inverse gamma posterior of s."""
        return self.prior_shape + len(self.train_targets) / 2

    @property
    def posterior_scale(self) -> Tensor:
        """Of the inverse gamma posterior of s."""
        return self.outputscale * (self.posterior_shape - 1)

    @property
    def lengthscale(self) -> Tensor:
        """The one in use, `(1 or d,)`."""
        return self.covar_module.base_kernel.base_kernel.lengthscale.detach()[0]

    @property
    def noise_ratio(self) -> Tensor:
        """The one in use."""
        return self.noise / self.outputscale

    def fit_with(self, optimizer: Optimizer) -> FitResult:
        return fit_ready_model(optimizer)

    def predict(self, x: Any, *, noise: Any = True, joint: bool = True, **per_row: Any) -> StudentPrediction:
        """As for `VecchiaGP`, with the uncertainty of s too."""
        normal = super().predict(x, noise=noise, joint=joint, **per_row)
        return StudentPrediction(normal, 2 * self.posterior_shape)

    def _standard_errors(self) -> dict[str, Tensor]:
        """Posterior standard deviations. The lengthscale is chosen and not estimated, so it has none."""
        deviation = self.outputscale_variance.sqrt()
        return {
            "covar_module.base_kernel.outputscale": deviation,
            "likelihood.noise_covar.noise": self.noise_ratio * deviation,
        }


def inverse_outputscale(kernel: ScaleKernel) -> Tensor:
    return 1 / kernel.outputscale


def _positive(values: Any, name: str) -> np.ndarray:
    array = np.atleast_1d(torch.as_tensor(values, dtype=torch.float64).numpy(force=True)).copy()
    if not (array.size and ((array > 0) & (array < inf)).all()):
        raise ValueError(f"{name} must be positive and finite; got {values!r}.")
    return array
