"""Targets that depend on the latent function through a link: counts, shares, positive numbers, classes."""

from typing import Any

import numpy as np
from gpytorch.kernels import Kernel
from torch import Tensor

from gpyx.data import TrainingData, as_vector, encode_labels, training_data
from gpyx.fitting.starting_values import residual_variance, start_parameter
from gpyx.observations.families import SHAPED_FAMILIES, Family
from gpyx.observations.likelihood import LaplaceLikelihood
from gpyx.observations.model import ObservationModel

STARTING_VARIANCES = (1e-3, 10.0)
"""The least and the most to start from, on the scale of the link. Rough latent values are noisy."""

MAX_LOGIT_VARIANCE = 30.0
"""A soft cap on a classifier's prior variance. Separable classes drive it up without end, and Laplace's
approximation then gives probabilities near one half."""

_CAP_STIFFNESS = 10
"""The penalty for passing the cap is one nat a row, and this many more so that it holds with few rows."""

_CAP_ROWS = 100
"""The prior variance is averaged over this many."""


class Linked(ObservationModel):
    """Any family of `LaplaceLikelihood`. The trend and the kernel are on the scale of its link."""

    @property
    def family(self) -> Family:
        return self.likelihood.family

    def start(self, x: Tensor, y: Tensor, columns: Tensor, *, overwrite: bool) -> Tensor:
        if self.classes is not None:
            return y.new_ones(())
        rough = self.family.rough_latent(y) - self.likelihood.offset(self.exposure, y)
        variance = residual_variance(columns, rough).clamp(*STARTING_VARIANCES)
        if self.likelihood.family_name in SHAPED_FAMILIES:
            # The scatter adds about 1 / shape to the variance of the rough values: give it under a third.
            start_parameter(self.likelihood, "shape", 1 + 3 / variance, overwrite=overwrite)
        return variance

    def new_rows(self, x: Tensor, noise: Any, exposure: Any = None) -> tuple[Tensor, Tensor]:
        offsets, variances = super().new_rows(x, noise)
        exposure = as_vector(exposure, "exposure", len(x)) if np.ndim(exposure) else exposure
        # The latent function is the log rate per unit, unless an exposure is given.
        offset = self.likelihood.offset_of_new_counts if noise else self.likelihood.offset
        return offset(exposure, offsets), variances

    def penalty(self, kernel: Kernel, x: Tensor) -> Tensor | float:
        if self.classes is None:
            return 0.0
        excess = (kernel(x[:_CAP_ROWS], diag=True).mean() / MAX_LOGIT_VARIANCE).log().relu()
        return (1 + _CAP_STIFFNESS / len(x)) * excess**2


def linked_observations(x: Any, y: Any, family: str, exposure: Any) -> tuple[TrainingData, Linked]:
    """Check the caller's data against the family. Bernoulli targets may be any two labels."""
    classes = None
    if family == "bernoulli":
        classes, y = encode_labels(y)
        if len(classes) > 2:
            raise ValueError(f"bernoulli observations have two classes; y holds {len(classes)}.")
    data = training_data(x, y)
    exposure = None if exposure is None else data.per_row(exposure, "exposure")
    likelihood = LaplaceLikelihood(family, exposure=exposure)
    # With stand-ins for the rows that are left out, the error names the caller's row.
    likelihood.require_possible(data.y[0].repeat(len(data.is_kept)).masked_scatter(data.is_kept, data.y))
    return data, Linked(likelihood, classes, signal_share=0.7)
