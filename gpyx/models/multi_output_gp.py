"""The ready-made model for several correlated outputs."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gpytorch.constraints import GreaterThan
from gpytorch.kernels import AdditiveKernel, Kernel
from gpytorch.likelihoods import HadamardGaussianLikelihood
from torch import Tensor

from gpyx.bridge.means import BasisMean
from gpyx.bridge.output_mean import MultiOutputMean
from gpyx.data import TrainingData, as_floats, as_inputs, new_inputs, training_data
from gpyx.fitting.starting_values import noise_floor, residual_variance, start_kernel, start_parameter
from gpyx.guards.checks import require_finite
from gpyx.kernels.coregionalization import CoregionalizationKernel
from gpyx.kernels.tree import output_indices
from gpyx.models.base import ReadyModel, checked_variances, default_kernel, is_true
from gpyx.models.vecchia_gp import vecchia_kernel
from gpyx.results.kinds import MultiOutputPrediction
from gpyx.results.prediction import Prediction


class MultiOutputGP(ReadyModel):
    """A Vecchia GP for q correlated outputs, each with its own variance, noise and trend, in its own units.

    It holds one row for each observation: the location, and then the output's index.

    Args:
        x: `(n, d)` or `(n,)`: a tensor, an array, a list or a data frame.
        y: `(n, q)`, with NaN where an output was not observed.
        kernel: A `CoregionalizationKernel` or a sum of them; or a correlation between locations, which is
            put inside one. By default Matérn 3/2 with a lengthscale for each column.
        basis: The trend of each output, as for `BasisMean`.
        num_processes: The terms of the default kernel, each with its own lengthscales and correlations.
        noise: None to learn the noise variances; a number, or one for each output, to fix them.
        **options: Those of `VecchiaKernel`. Indices count the observed entries of `y`, row by row.
    """

    def __init__(
        self,
        x: Any,
        y: Any,
        kernel: Kernel | None = None,
        *,
        basis: str | Callable[[Tensor], Tensor] = "constant",
        num_processes: int = 1,
        noise: Any = None,
        **options: Any,
    ) -> None:
        data, q = _observations(x, y)
        if num_processes < 1 or (num_processes > 1 and kernel is not None):
            raise ValueError(
                "num_processes counts the terms of the default kernel: at least 1, and no kernel."
            )
        d = data.x.shape[-1] - 1
        if kernel is None:
            terms = [
                CoregionalizationKernel(default_kernel(d, 1.5).base_kernel, q) for _ in range(num_processes)
            ]
            kernel = terms[0] if num_processes == 1 else AdditiveKernel(*terms)
        elif output_indices(kernel, data.x) is None:
            kernel = CoregionalizationKernel(kernel, q)
        if any(
            part.num_outputs != q for part in kernel.modules() if isinstance(part, CoregionalizationKernel)
        ):
            raise ValueError(f"y has {q} columns, so the kernel needs num_outputs={q}.")
        if np.ndim(options.get("num_cells", 0)) == 1:
            if len(options["num_cells"]) != d:
                raise ValueError(f"num_cells has {len(options['num_cells'])} entries, but x has {d} columns.")
            # The column of the outputs' indices is not cut.
            options["num_cells"] = (*options["num_cells"], 1)
        self.num_outputs = q
        super().__init__(data, vecchia_kernel(data, kernel, options), basis="none")
        self.mean_module = MultiOutputMean(basis, q, d)
        constraint = GreaterThan(torch.zeros(q), torch.exp, torch.log)
        self.likelihood = HadamardGaussianLikelihood(q, noise_constraint=constraint, task_feature_index=-1)
        self.to(data.x)
        variances = self.set_starting_values(overwrite=False)
        if noise is None:
            constraint.lower_bound.copy_(noise_floor(variances))
        else:
            self.likelihood.noise = self._per_output(noise)
            self.likelihood.requires_grad_(False)

    @property
    def noise(self) -> Tensor:
        """The noise variance of each output, `(q,)`."""
        return self.likelihood.noise.detach()

    @property
    def beta(self) -> Tensor:
        """The trend's coefficients, `(q, p)`."""
        return self.mean_module.beta.unflatten(-1, (self.num_outputs, -1))

    @property
    def output_covariance(self) -> Tensor:
        """The covariance of the outputs at one place, without noise, `(q, q)`."""
        rows = _with_all_outputs(self.train_inputs[0][:1, :-1], self.num_outputs)
        return self.covar_module.base_kernel(rows).to_dense().detach()

    def predict(
        self, x: Any, *, noise: Any = True, joint: bool = True, output: int | None = None
    ) -> Prediction:
        """Predict at the locations `x`, with the uncertainty of `beta`. Puts the model in eval mode.

        Args:
            x: `(t, d)`, in any form that the constructor takes.
            noise: True for new observations, False for the latent functions, or variances: one, or `(q,)`.
            joint: As for `VecchiaGP`.
            output: The one output to predict, which gives shapes `(t,)`. By default all, jointly: `(t, q)`.
        """
        x, q = new_inputs(x, self.train_inputs[0][:, :-1], self.feature_names), self.num_outputs
        if output is None:
            return MultiOutputPrediction(
                super().predict(_with_all_outputs(x, q), noise=noise, joint=joint), q
            )
        if output not in range(q):
            raise ValueError(f"output is a column of y, from 0 to {q - 1}; got {output!r}.")
        return super().predict(torch.cat([x, x.new_full((len(x), 1), output)], -1), noise=noise, joint=joint)

    def warm_start_sizes(self) -> list[int]:
        # A subset with few rows of some output would send that output's variances towards zero.
        share = int(self._outputs.bincount().min()) / len(self.train_targets)
        is_tied = self.covar_module.plans.rule.is_tied_to_rows
        return [size for size in super().warm_start_sizes() if share * size >= 50 and not is_tied]

    @property
    def _outputs(self) -> Tensor:
        return self.train_inputs[0][:, -1].long()

    def _per_output(self, noise: Any) -> Tensor:
        variances = as_floats(noise if np.ndim(noise) else [float(noise)], "noise").to(self.train_targets)
        if variances.shape not in ((1,), (self.num_outputs,)):
            raise ValueError(f"noise needs one variance, or one for each of {self.num_outputs} outputs.")
        return checked_variances(variances).expand(self.num_outputs)

    def _new_noise(self, x: Tensor, noise: Any) -> Tensor:
        return (self.noise if is_true(noise) else self._per_output(noise))[x[:, -1].long()]

    @torch.no_grad()
    def set_starting_values(self, *, overwrite: bool) -> Tensor:
        (x,), y = self.train_inputs, self.train_targets
        if not isinstance(self.mean_module, MultiOutputMean):
            # The base constructor calls this before the modules for several outputs are in place.
            return y.new_ones(())
        trend = BasisMean(self.mean_module.basis).to(x)
        columns = trend.columns((x if callable(trend.basis) else x - x[0])[:, :-1])
        masks = [self._outputs == output for output in range(self.num_outputs)]
        variances = torch.stack([residual_variance(columns[rows], y[rows]) for rows in masks])
        start_kernel(self.covar_module.base_kernel, x, 0.9 * variances, overwrite=overwrite)
        start_parameter(self.likelihood.noise_covar, "noise", 0.1 * variances, overwrite=overwrite)
        return variances


def _observations(x: Any, y: Any) -> tuple[TrainingData, int]:
    """One row for each observed entry of `y`, and the number of outputs."""
    locations = as_inputs(x).detach()
    targets = as_floats(y, "y").detach().to(locations.device)
    if targets.dim() != 2 or len(targets) != len(locations) or not targets.shape[1]:
        raise ValueError(
            f"y has shape {tuple(targets.shape)}; it needs {len(locations)} rows and a column for each "
            "output, with NaN where one was not observed."
        )
    is_observed, q = ~targets.isnan(), targets.shape[1]
    require_finite(targets.where(is_observed, 0.0), "y", "Set the entry to NaN to leave it out.")
    if len(unseen := (~is_observed.any(0)).nonzero()):
        raise ValueError(f"Column {int(unseen[0])} of y has no observation. Drop that output.")
    data = training_data(_with_all_outputs(locations, q)[is_observed.flatten()], targets[is_observed])
    return replace(data, feature_names=list(x.columns) if hasattr(x, "columns") else None), q


def _with_all_outputs(locations: Tensor, q: int) -> Tensor:
    outputs = torch.arange(q, dtype=locations.dtype, device=locations.device).repeat(len(locations))
    return torch.cat([locations.repeat_interleave(q, 0), outputs.unsqueeze(-1)], -1)
