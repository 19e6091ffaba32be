"""Targets with a family of their own: counts, shares, positive numbers, classes, heavy tails."""

from typing import Any

import numpy as np
import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from gpyx.data import TrainingData, as_vector, encode_labels, training_data
from gpyx.fitting.starting_values import least_squares_residuals, residual_variance, start_parameter
from gpyx.guards.checks import require_choice
from gpyx.observations.gaussian import GaussianNoise
from gpyx.observations.likelihood import FAMILIES, RestorableLikelihood
from gpyx.observations.model import ObservationModel
from gpyx.observations.varying import VaryingNoise

STARTING_VARIANCES = (1e-3, 10.0)
"""The least and the most to start from, on the scale of the link. Rough latent values are noisy."""

NORMAL_MAD = 0.6745
"""The median distance of a standard normal variable from zero."""

MAX_LOGIT_VARIANCE = 30.0
"""A soft cap on a classifier's prior variance where separable classes would drive it up without end.
Laplace's method then gives probabilities near one half, and the nodes that average a softmax miss its tails.
The bound for two classes is in closed form, and needs no cap."""

_CAP_STIFFNESS = 10
"""The penalty for passing the cap is one nat a row, and this many more so that it holds with few rows."""

_CAP_ROWS = 100
"""The prior variance is averaged over this many."""


class Linked(ObservationModel):
    """Any family of `VariationalLikelihood`. The trend and the kernel are on the scale of its link."""

    @property
    def family(self) -> Any:
        return self.likelihood.family

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return (self.likelihood.num_classes,) if self.likelihood.num_classes else ()

    def per_row(self) -> dict[str, Tensor]:
        given = {name: getattr(self.likelihood, name) for name in ("exposure", "trials")}
        return super().per_row() | {name: values for name, values in given.items() if values is not None}

    def start(self, x: Tensor, y: Tensor, columns: Tensor, *, overwrite: bool) -> Tensor:
        if self.classes is not None:
            return y.new_ones(())
        if self.likelihood.family_name == "student_t":
            variance = _robust_variance(columns, y)
            start_parameter(
                self.likelihood, "scale", ((1 - self.signal_share) * variance).sqrt(), overwrite=overwrite
            )
            return variance
        rough = self.family.rough_latent(y) - self.likelihood.offset(self.exposure, y)
        variance = residual_variance(columns, rough).clamp(*STARTING_VARIANCES)
        if hasattr(self.likelihood, "raw_shape"):
            # The scatter adds about 1 / shape to the variance of the rough values: give it under a third.
            start_parameter(self.likelihood, "shape", 1 + 3 / variance, overwrite=overwrite)
        return variance

    def new_rows(
        self, x: Tensor, noise: Any, exposure: Any = None, trials: Any = None
    ) -> tuple[Tensor, Tensor]:
        offsets, variances = super().new_rows(x, noise)
        # The latent function is the log rate per unit, unless an exposure is given.
        offset = self.likelihood.offset_of_new_counts if noise else self.likelihood.offset
        return offset(_read(exposure, "exposure", x), offsets), variances

    @torch.no_grad()
    def family_of_new_rows(self, x: Tensor, trials: Any = None, **others: Any) -> Any:
        return self.likelihood.family_of_new_rows(_read(trials, "trials", x), x[:, 0])

    def penalty(self, kernel: Kernel, x: Tensor) -> Tensor | float:
        if self.classes is None or (self.likelihood.is_variational and not self.batch_shape):
            return 0.0
        excess = (kernel(x[:_CAP_ROWS], diag=True).mean() / MAX_LOGIT_VARIANCE).log().relu()
        return (1 + _CAP_STIFFNESS / len(x)) * excess**2


def _read(values: Any, name: str, x: Tensor) -> Any:
    return as_vector(values, name, len(x)) if np.ndim(values) else values


def _robust_variance(columns: Tensor, y: Tensor) -> Tensor:
    """About the trend. An outlier can tilt that, so the targets' own spread is a limit."""
    spreads = [
        (each - each.median()).abs().median() for each in (y, least_squares_residuals(columns, y).to(y))
    ]
    variance = (min(spreads) / NORMAL_MAD) ** 2
    return (
        variance
        if variance > torch.finfo(y.dtype).eps * y.var(correction=0)
        else residual_variance(columns, y)
    )


def read_observations(
    x: Any, y: Any, family: str, *, noise: Any, exposure: Any, trials: Any, inference: str
) -> tuple[TrainingData, ObservationModel]:
    """Check a ready-made model's arguments and data against each other. Classes may be any labels."""
    require_choice(family, "likelihood", ["gaussian", *FAMILIES])
    require_choice(inference, "inference", ["variational", "laplace"])
    if family == "gaussian":
        if exposure is not None:
            raise TypeError('Only counts have an exposure. Pass likelihood="poisson", or leave it out.')
        if trials is not None:
            raise TypeError('Only likelihood="binomial" has trials.')
        data = training_data(x, y)
        if isinstance(noise, str):
            require_choice(noise, "noise, unless it is None or numbers,", ["varying"])
            return data, VaryingNoise.of_inputs(data)
        return data, GaussianNoise.of(data, noise)
    if noise is not None:
        raise TypeError(f"{family} observations have no noise variance, so leave noise out.")
    classes, options = None, dict[str, Any]()
    if family in ("bernoulli", "categorical"):
        classes, y = encode_labels(y)
        if family == "categorical":
            options["num_classes"] = len(classes)
        elif len(classes) > 2:
            raise ValueError(
                f'bernoulli observations have two classes; y holds {len(classes)}. Pass "categorical".'
            )
    data = training_data(x, y)
    for name, values in ("exposure", exposure), ("trials", trials):
        if values is not None:
            options[name] = data.per_row(values if np.ndim(values) else [values] * len(data.is_kept), name)
    likelihood = RestorableLikelihood(family, inference == "variational", **options)
    likelihood.require_possible(data.y, numbers=data.is_kept.nonzero()[:, 0])
    return data, Linked(likelihood, classes, signal_share=0.7)
