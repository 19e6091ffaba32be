"""The ready-made model for several correlated outputs."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gpytorch.kernels import AdditiveKernel, Kernel
from torch import Tensor
from torch.nn.functional import pad

from gpyx.bridge.means import BasisMean
from gpyx.bridge.output_mean import MultiOutputMean
from gpyx.data import Table, TrainingData, as_floats, new_inputs, read_inputs, training_data
from gpyx.fitting.optimizer import FitResult, Optimizer
from gpyx.fitting.warm_start import random_rows, subset_sizes
from gpyx.guards.checks import require_finite
from gpyx.kernels.coregionalization import CoregionalizationKernel
from gpyx.kernels.tree import output_indices, select_active_dims
from gpyx.models.base import ReadyModel, default_kernel
from gpyx.models.vecchia_gp import vecchia_kernel
from gpyx.observations.gaussian import OutputNoise
from gpyx.results.prediction import MultiOutputPrediction, Prediction
from gpyx.vecchia.recipe import fit_ready_model

MIN_ROWS_PER_OUTPUT = 50
"""In a subset. With fewer, an output's variances would head towards zero."""


class MultiOutputGP(ReadyModel):
    """A Vecchia GP for q correlated outputs, each with its own variance, noise and trend, in its own units.

    It holds one row for each observation: the location, and then the output's index.

    Args:
        x: `(n, d)` or `(n,)`: a tensor, an array, a list or a data frame.
        y: `(n, q)`, with NaN where an output was not observed.
        kernel: A `CoregionalizationKernel` or a sum of them; or a correlation between locations, which is
            put inside one. By default Matérn 3/2 with a lengthscale for each column.
        basis: The trend of each output, as for `BasisMean`.
        covariates: As for `VecchiaGP`. Each output has its own coefficients.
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
        covariates: Any = None,
        num_processes: int = 1,
        noise: Any = None,
        **options: Any,
    ) -> None:
        data, q = _long_format(read_inputs(x, covariates), y)
        if num_processes < 1 or (num_processes > 1 and kernel is not None):
            raise ValueError(
                "num_processes counts the terms of the default kernel: at least 1, and no kernel."
            )
        d = num_active = data.x.shape[-1] - 1
        if (dims := options.get("active_dims")) is not None:
            dims = [int(column) for column in dims if column != len(data.schema.inputs)]
        if (dims := data.schema.active_dims(dims)) is not None:
            # The kernel always reads the outputs' indices, as its last column.
            options["active_dims"], num_active = [*dims, d], len(dims)
        if kernel is None:
            bases = [default_kernel(num_active, 1.5).base_kernel for _ in range(num_processes)]
            terms = [CoregionalizationKernel(base, q) for base in bases]
            kernel = terms[0] if num_processes == 1 else AdditiveKernel(*terms)
        elif output_indices(kernel, data.x) is None:
            kernel = CoregionalizationKernel(kernel, q)
        if any(
            part.num_outputs != q for part in kernel.modules() if isinstance(part, CoregionalizationKernel)
        ):
            raise ValueError(f"y has {q} columns, so the kernel needs num_outputs={q}.")
        if np.ndim(options.get("num_cells", 0)) == 1:
            if (count := len(options["num_cells"])) != num_active:
                raise ValueError(f"num_cells has {count} entries, but x has {num_active} columns.")
            # The column of the outputs' indices is not cut.
            options["num_cells"] = (*options["num_cells"], 1)
        self.num_outputs = q
        mean, observations = (
            MultiOutputMean(basis, q, d, schema=data.schema),
            OutputNoise.of_outputs(data, noise, q),
        )
        super().__init__(data, observations, mean, vecchia_kernel(data, kernel, options))

    @property
    def beta(self) -> Tensor:
        """The trend's coefficients, `(q, p)`."""
        return self.mean_module.beta.unflatten(-1, (self.num_outputs, -1))

    @property
    def output_covariance(self) -> Tensor:
        """The covariance of the outputs at one place, without noise, `(q, q)`."""
        rows = _with_all_outputs(self.train_inputs[0][:1, :-1], self.num_outputs)
        return self.covar_module.base_kernel(select_active_dims(self.covar_module, rows)).to_dense().detach()

    def predict(
        self, x: Any, *, noise: Any = True, joint: bool = True, output: int | None = None, **per_row: Any
    ) -> Prediction:
        """Predict at the locations `x`, with the uncertainty of `beta`. Puts the model in eval mode.

        Args:
            x: `(t, d)`, in any form that the constructor takes.
            noise: True for new observations, False for the latent functions, or variances: one, or `(q,)`.
            joint: As for `VecchiaGP`.
            output: The one output to predict, which gives shapes `(t,)`. By default all, jointly: `(t, q)`.
        """
        x, q = new_inputs(x, self.train_inputs[0][:, :-1], self.schema), self.num_outputs
        if output is not None and output not in range(q):
            raise ValueError(f"output is a column of y, from 0 to {q - 1}; got {output!r}.")
        rows = _with_all_outputs(x, q) if output is None else pad(x, (0, 1), value=output)
        prediction = super().predict(rows, noise=noise, joint=joint, **per_row)
        return MultiOutputPrediction(prediction, q) if output is None else prediction

    def prior(self, x: Any, *, noise: Any = False, **per_row: Any) -> Prediction:
        """As for `VecchiaGP`, of all the outputs: `(t, q)`."""
        x, q = new_inputs(x, self.train_inputs[0][:, :-1], self.schema), self.num_outputs
        return MultiOutputPrediction(super().prior(_with_all_outputs(x, q), noise=noise, **per_row), q)

    def fit_with(self, optimizer: Optimizer) -> FitResult:
        outputs = self.train_inputs[0][:, -1].long()
        share = int(outputs.bincount().min()) / len(outputs)
        sizes = [size for size in subset_sizes(self) if share * size >= MIN_ROWS_PER_OUTPUT]
        return fit_ready_model(optimizer, sizes, random_rows)

    def trend_columns(self) -> Tensor:
        """Those of any one output's trend."""
        x, trend = self.train_inputs[0][:, :-1], BasisMean(self.mean_module.basis, schema=self.schema)
        return trend.columns_about(x, x[0])


def _long_format(x: Table, y: Any) -> tuple[TrainingData, int]:
    """One row for each observed entry of `y`, and the number of outputs."""
    locations, schema = x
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
    rows = Table(_with_all_outputs(locations, q)[is_observed.flatten()], schema)
    return training_data(rows, targets[is_observed]), q


def _with_all_outputs(locations: Tensor, q: int) -> Tensor:
    outputs = torch.arange(q, dtype=locations.dtype, device=locations.device).repeat(len(locations))
    return torch.cat([locations.repeat_interleave(q, 0), outputs.unsqueeze(-1)], -1)
