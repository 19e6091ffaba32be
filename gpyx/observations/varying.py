"""Gaussian noise whose variance is a smooth function of the inputs."""

from typing import Any, Self

import numpy as np
import torch
from gpytorch.likelihoods.noise_models import HomoskedasticNoise
from linear_operator.operators import DiagLinearOperator
from torch import Tensor

from gpyx.data import TrainingData
from gpyx.kernels.cross import pairwise_distances, row_chunks
from gpyx.kernels.profiles import MATERN_52, evaluate_profile
from gpyx.linalg.triangular import identity_like
from gpyx.observations.gaussian import GaussianNoise

NUGGET = 1e-8
"""Keeps the interpolation from magnifying the rounding of its values."""


class NoiseField(HomoskedasticNoise):
    """The variance `noise * exp(g(x))`, where g interpolates `values` at `points` with a Matérn 5/2 kernel.

    Only the common level `noise` is a parameter. `fit` sets g from the residuals; until then it is zero.

    Args:
        columns: Those of the inputs that g reads.
    """

    points: Tensor
    lengthscale: Tensor
    values: Tensor

    def __init__(self, columns: list[int], **options: Any) -> None:
        super().__init__(**options)
        self.columns = columns
        self.register_buffer("points", torch.zeros(0, len(columns)))
        self.register_buffer("lengthscale", torch.ones(len(columns)))
        self.register_buffer("values", torch.zeros(0))
        self._latest: tuple[Tensor, Tensor, Tensor] | None = None

    def forward(self, *params: Any, shape: Any = None, **kwargs: Any) -> DiagLinearOperator:
        if kwargs.get("noise") is not None:
            return DiagLinearOperator(kwargs["noise"])
        if not params:
            raise ValueError("This noise depends on the inputs, so pass them too: likelihood(model(x), x).")
        x = params[0] if isinstance(params[0], Tensor) else params[0][0]
        return DiagLinearOperator(self.noise * self.factors(x))

    def factors(self, x: Tensor) -> Tensor:
        """exp(g) at `(*batch, n, d)`. Cost: O(n u) for u points; the optimiser's repeated calls are free."""
        if not len(self.points) or not x.shape[-2]:
            return x.new_ones(x.shape[:-1])
        latest = self._latest
        if latest and not x.requires_grad and latest[0] is self.values and _is_same(latest[1], x):
            return latest[2]
        between = self._correlations(self.points)
        weights = torch.linalg.solve(between + NUGGET * identity_like(between), self.values.double())
        chunks = row_chunks(x.shape[-2], len(weights), x.device)
        logs = torch.cat([self._correlations(x[..., rows, self.columns]) @ weights for rows in chunks], -1)
        factors = logs.exp().to(x)
        if not (x.requires_grad or factors.is_inference()):
            self._latest = self.values, x.clone(), factors
        return factors

    def _correlations(self, inputs: Tensor) -> Tensor:
        scaled = ((each.double() - self.points[0]) / self.lengthscale for each in (inputs, self.points))
        return evaluate_profile(MATERN_52, pairwise_distances(*scaled).square())[0]

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        # The number of points comes from the fit, which a fresh module has not had.
        for name in "points", "values":
            if prefix + name in state_dict:
                setattr(self, name, getattr(self, name).new_empty(state_dict[prefix + name].shape))
        super()._load_from_state_dict(state_dict, prefix, *args)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_latest": None}


def _is_same(first: Tensor, second: Tensor) -> bool:
    return (first.dtype, first.device) == (second.dtype, second.device) and torch.equal(first, second)


class VaryingNoise(GaussianNoise):
    """Its `noise` is the typical variance, about which the field varies."""

    @classmethod
    def of_inputs(cls, data: TrainingData) -> Self:
        observations, columns = cls.of(data, None), data.schema.active_dims() or range(data.x.shape[-1])
        constraint = observations.likelihood.noise_covar.raw_noise_constraint
        observations.likelihood.noise_covar = NoiseField(list(columns), noise_constraint=constraint).to(
            data.x
        )
        return observations

    def new_rows(self, x: Tensor, noise: Any) -> tuple[Tensor, Tensor]:
        offsets, variances = super().new_rows(x, noise)
        is_own = noise is True or noise is np.True_
        return offsets, variances * self.likelihood.noise_covar.factors(x) if is_own else variances
