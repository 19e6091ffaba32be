"""Targets with Gaussian noise, whose variance is shared, given for each row, or one for each output."""

from typing import Any, Self

import numpy as np
import torch
from gpytorch.constraints import GreaterThan
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, GaussianLikelihood, HadamardGaussianLikelihood
from torch import Tensor

from gpyx.data import TrainingData, as_floats, as_vector
from gpyx.fitting.starting_values import noise_floor, residual_variance, start_parameter
from gpyx.observations.model import ObservationModel


class GaussianNoise(ObservationModel):
    """One noise variance, learned or fixed, or a given one for each row."""

    is_gaussian = True

    @classmethod
    def of(cls, data: TrainingData, noise: Any, kind: type = GaussianLikelihood, **fields: Any) -> Self:
        """`noise` is None, a number, or one for each of the caller's rows. `kind` holds a shared variance."""
        if np.ndim(noise) > 0:
            likelihood = FixedNoiseGaussianLikelihood(torch.ones_like(data.y))
            # The constructor would raise small variances to an absolute floor, whatever their units.
            likelihood.noise = _checked(data.per_row(noise, "noise"))
            return cls(likelihood, **fields)
        likelihood = kind(noise_constraint=GreaterThan(0.0, torch.exp, torch.log)).to(data.x)
        return cls(likelihood, **fields)._fixed_at(noise, data.x)

    @property
    def noise(self) -> Tensor:
        noise = self.likelihood.noise.detach()
        return noise if self.is_per_row else noise.squeeze(-1)

    @property
    def is_per_row(self) -> bool:
        """Whether each training row was given its own variance."""
        return isinstance(self.likelihood, FixedNoiseGaussianLikelihood)

    def per_row(self) -> dict[str, Tensor]:
        return {"noise": self.likelihood.noise} if self.is_per_row else super().per_row()

    def start(self, x: Tensor, y: Tensor, columns: Tensor, *, overwrite: bool) -> Tensor:
        variance, module = self._variance(x, y, columns), self.likelihood.noise_covar
        if not self.is_per_row and module.raw_noise.requires_grad:
            unit = variance if self.sample_weight is None else variance * self.sample_weight.median()
            start_parameter(module, "noise", (1 - self.signal_share) * unit, overwrite=overwrite)
            # The floor is set once, as the model is built; a fit that starts afresh keeps it.
            if not overwrite:
                module.raw_noise_constraint.lower_bound.copy_(noise_floor(unit))
        return variance

    def new_rows(self, x: Tensor, noise: Any) -> tuple[Tensor, Tensor]:
        # `is`, since True equals the variance 1.
        if noise is True or noise is np.True_:
            if self.is_per_row:
                raise ValueError(
                    "Each training row has its own noise, so that of new rows is unknown. "
                    "Pass their variances as noise=, or noise=False for the latent function."
                )
            noise = self.noise
        return x.new_zeros(len(x)), self._at_rows(noise, x)

    def _variance(self, x: Tensor, y: Tensor, columns: Tensor) -> Tensor:
        return residual_variance(columns, y)

    def _at_rows(self, noise: Any, x: Tensor) -> Tensor:
        return self._read(as_vector(noise, "noise", len(x)) if np.ndim(noise) else noise, x).expand(len(x))

    def _read(self, noise: Any, like: Tensor) -> Tensor:
        variances = as_floats(noise, "noise").to(like) if np.ndim(noise) else like.new_tensor([float(noise)])
        return _checked(variances)

    def _fixed_at(self, noise: Any, like: Tensor) -> Self:
        if noise is not None:
            self.likelihood.noise = self._read(noise, like)
            self.likelihood.requires_grad_(False)
        return self


class OutputNoise(GaussianNoise):
    """A noise variance for each of several outputs, whose index is the last column of the inputs."""

    @classmethod
    def of_outputs(cls, data: TrainingData, noise: Any, num_outputs: int) -> Self:
        """`noise` is None, a number, or one for each output."""
        floor = GreaterThan(torch.zeros(num_outputs), torch.exp, torch.log)
        likelihood = HadamardGaussianLikelihood(num_outputs, noise_constraint=floor, task_feature_index=-1)
        return cls(likelihood.to(data.x))._fixed_at(noise, data.x)

    @property
    def noise(self) -> Tensor:
        return self.likelihood.noise.detach()

    def _variance(self, x: Tensor, y: Tensor, columns: Tensor) -> Tensor:
        masks = [x[:, -1] == output for output in range(len(self.noise))]
        return torch.stack([residual_variance(columns[rows], y[rows]) for rows in masks])

    def _at_rows(self, noise: Any, x: Tensor) -> Tensor:
        return self._read(noise, x)[x[:, -1].long()]

    def _read(self, noise: Any, like: Tensor) -> Tensor:
        variances, num_outputs = super()._read(noise, like), len(self.noise)
        if variances.shape not in ((1,), (num_outputs,)):
            raise ValueError(f"noise needs one variance, or one for each of {num_outputs} outputs.")
        return variances.expand(num_outputs)


def _checked(variances: Tensor) -> Tensor:
    bad_rows = (~((variances >= 0) & variances.isfinite())).nonzero()
    if len(bad_rows):
        raise ValueError(f"noise holds variances, but entry {int(bad_rows[0, 0])} is negative or not finite.")
    return variances
