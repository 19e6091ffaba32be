"""The ready-made Vecchia model."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from gpyx.data import TrainingData, as_vector, encode_labels, training_data
from gpyx.fitting.fit import FitResult, Optimizer
from gpyx.fitting.starting_values import residual_variance, start_kernel, start_parameter
from gpyx.guards.checks import require_choice
from gpyx.kernels.tree import metric_coordinates
from gpyx.models.base import WARM_START_TOLERANCE, ReadyModel, default_kernel
from gpyx.observations.families import SHAPED_FAMILIES
from gpyx.observations.likelihood import FAMILIES, LaplaceLikelihood
from gpyx.results.prediction import ResponsePrediction
from gpyx.vecchia.kernel import VecchiaKernel

_NUM_PATCHES = 32

MAX_LOGIT_VARIANCE = 30.0
"""A soft cap on a classifier's prior variance. Separable classes drive it up without end, and Laplace's
approximation then gives probabilities near one half."""


class VecchiaGP(ReadyModel):
    """A Vecchia GP with a trend, ready for `fit` and `predict`.

    Args:
        x: `(n, d)` or `(n,)`: a tensor, an array, a list or a data frame.
        y: `(n,)`. Rows where it is NaN are left out.
        kernel: The base kernel; by default Matérn 3/2 with a lengthscale for each column.
        basis: The trend, as for `BasisMean`.
        likelihood: `"gaussian"`, or a family of `LaplaceLikelihood`, which gives a `LaplaceVecchiaGP`.
        noise: None to learn the noise variance; a number, or one for each row, to fix it.
        **options: Those of `VecchiaKernel`, such as `num_neighbors`.
    """

    def __new__(cls, *args: Any, likelihood: str = "gaussian", **kwargs: Any) -> VecchiaGP:
        require_choice(likelihood, "likelihood", ["gaussian", *FAMILIES])
        return super().__new__(LaplaceVecchiaGP if cls is VecchiaGP and likelihood != "gaussian" else cls)

    def __init__(
        self,
        x: Any,
        y: Any,
        kernel: Kernel | None = None,
        *,
        basis: str | Callable[[Tensor], Tensor] = "constant",
        likelihood: str = "gaussian",
        noise: Any = None,
        **options: Any,
    ) -> None:
        require_choice(likelihood, "likelihood", ["gaussian"])
        data = training_data(x, y)
        super().__init__(data, vecchia_kernel(data, kernel, options), basis=basis, noise=noise)

    def warm_start_sizes(self) -> list[int]:
        return [] if self.covar_module.plans.rule.is_tied_to_rows else super().warm_start_sizes()

    @torch.no_grad()
    def _subset_rows(self, size: int) -> Tensor:
        """Scattered rows, and patches around some: most of the likelihood lies in the short distances."""
        (x,), shuffled = self.train_inputs, super()._subset_rows(len(self.train_targets))
        coordinates = metric_coordinates(self.covar_module.base_kernel, x)
        distances = torch.full_like(coordinates[:, 0], torch.inf)
        for centres in coordinates[shuffled[:_NUM_PATCHES]].split(8):
            distances = distances.minimum(torch.cdist(coordinates, centres).amin(1))
        distances[shuffled[: size // 5]] = 0.0
        return distances.float().argsort(stable=True)[:size]

    def warm_start(self, optimizer: Optimizer) -> None:
        """SGV has nearly the latent variant's optimum, at a small part of its cost."""
        kernel = self.covar_module
        if kernel.variant != "latent" or not self.warm_start_sizes():
            super().warm_start(optimizer)
            return
        try:
            kernel.variant = "sgv"
            super().warm_start(optimizer)
            optimizer.maximize_with_refreshes(tolerance=WARM_START_TOLERANCE)
        finally:
            kernel.variant = "latent"


class LaplaceVecchiaGP(VecchiaGP):
    """What `VecchiaGP` returns for non-Gaussian data. The trend and the kernel are on the scale of the link.

    Args:
        y: For `"bernoulli"`, labels of any two classes; `mean` is the probability of `classes[1]`.
        exposure: For counts, the factor on each row's rate.
    """

    def __init__(
        self,
        x: Any,
        y: Any,
        kernel: Kernel | None = None,
        *,
        basis: str | Callable[[Tensor], Tensor] = "constant",
        likelihood: str,
        exposure: Any = None,
        **options: Any,
    ) -> None:
        if "noise" in options:
            raise TypeError(f"{likelihood} observations have no noise variance to fix.")
        classes = None
        if likelihood == "bernoulli":
            classes, y = encode_labels(y)
            if len(classes) > 2:
                raise ValueError(f"bernoulli observations have two classes; y holds {len(classes)}.")
        data = training_data(x, y)
        module = LaplaceLikelihood(
            likelihood, exposure=None if exposure is None else data.per_row(exposure, "exposure")
        )
        # With stand-ins for the rows that are left out, the error names the caller's row.
        module.require_possible(data.y[0].repeat(len(data.is_kept)).masked_scatter(data.is_kept, data.y))
        ReadyModel.__init__(self, data, vecchia_kernel(data, kernel, options), basis=basis, likelihood=module)
        self.classes = classes

    @property
    def noise(self) -> NoReturn:
        raise AttributeError("Only Gaussian observations have a noise variance.")

    def predict(self, x: Any, *, noise: Any = True, joint: bool = True, exposure: Any = None) -> Any:
        """Predict new observations, or with `noise=False` the latent function on the scale of the link.

        Args:
            exposure: For counts: a number, or one for each row. By default it is one.
        """
        if not isinstance(noise, bool | np.bool_):
            raise TypeError("Non-Gaussian observations have no noise variance, so noise is True or False.")
        latent = super().predict(x, noise=False, joint=joint)
        if np.ndim(exposure):
            exposure = as_vector(exposure, "exposure", len(latent.mean))
        latent.mean = latent.mean + self.likelihood.offset(exposure, latent.mean)
        with torch.no_grad():
            family = self.likelihood.family
        return ResponsePrediction(latent, family) if noise else latent

    def fit_with(self, optimizer: Optimizer) -> FitResult:
        if self.classes is not None:
            plain = optimizer.objective

            def restrained() -> Tensor:
                variance = self.covar_module(self.train_inputs[0][:100], diag=True).mean()
                excess = (variance / MAX_LOGIT_VARIANCE).log().relu()
                return plain() - (1 + 10 / len(self.train_targets)) * excess**2

            optimizer.objective = restrained
        return super().fit_with(optimizer)

    def _row_attributes(self) -> list[str]:
        return [] if self.likelihood.exposure is None else ["exposure"]

    @torch.no_grad()
    def set_starting_values(self, *, overwrite: bool) -> Tensor:
        likelihood, y = self.likelihood, self.train_targets
        rough = likelihood.family.rough_latent(y) - likelihood.offset(likelihood.exposure, y)
        variance = (
            y.new_ones(())
            if likelihood.family_name == "bernoulli"
            else residual_variance(self._trend_columns(), rough)
        )
        variance = variance.clamp(1e-3, 10)
        start_kernel(self.covar_module.base_kernel, self.train_inputs[0], 0.7 * variance, overwrite=overwrite)
        if likelihood.family_name in SHAPED_FAMILIES:
            start_parameter(likelihood, "shape", 1 + 3 / variance, overwrite=overwrite)
        return variance


def vecchia_kernel(data: TrainingData, kernel: Kernel | None, options: dict[str, Any]) -> VecchiaKernel:
    """The kernel for these data, with the user's indices renumbered for the rows that are kept."""
    result = VecchiaKernel(default_kernel(data.x.shape[-1], 1.5) if kernel is None else kernel, **options)
    rule = result.plans.rule
    if rule.is_tied_to_rows and not data.is_kept.all():
        rule.keep_rows(data.is_kept.to(torch.device("cpu")))
    rule.check_size(len(data.x))
    return result
