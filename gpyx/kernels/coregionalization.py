"""Several correlated outputs, each observation in a row of its own."""

from typing import Any

import torch
from gpytorch.constraints import Interval, Positive
from gpytorch.kernels import Kernel
from gpytorch.priors import Prior
from torch import Tensor
from torch.distributions.transforms import CorrCholeskyTransform
from torch.nn import Parameter

from gpyx.kernels.tree import OutputKernel


class CoregionalizationKernel(OutputKernel):
    """The intrinsic model k((x, i), (x', j)) = sqrt(v_i v_j) R_ij base(x, x').

    The last column of the inputs is the output's index, from 0 to q - 1, and the base kernel sees the others.
    A sum of these kernels is the linear model of coregionalisation. Under a `VecchiaKernel`, conditioning
    sets draw on every output.

    Args:
        base_kernel: A correlation between locations. It needs no `ScaleKernel`.
        num_outputs: q.
        outputscale_prior: For the variances v.
        outputscale_constraint: By default they are positive, and their raw values are logarithms.
        correlation_prior: For the matrix R, such as `LKJPrior`.
    """

    def __init__(
        self,
        base_kernel: Kernel,
        num_outputs: int,
        *,
        outputscale_prior: Prior | None = None,
        outputscale_constraint: Interval | None = None,
        correlation_prior: Prior | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(base_kernel, num_outputs, **kwargs)
        self.raw_outputscale = Parameter(torch.zeros(*self.batch_shape, num_outputs))
        self.register_constraint("raw_outputscale", outputscale_constraint or Positive(torch.exp, torch.log))
        self.raw_correlation = Parameter(torch.zeros(*self.batch_shape, num_outputs * (num_outputs - 1) // 2))
        if outputscale_prior is not None:
            self.register_prior("outputscale_prior", outputscale_prior, _outputscale, _set_outputscale)
        if correlation_prior is not None:
            self.register_prior("correlation_prior", correlation_prior, _correlation, _set_correlation)

    @property
    def outputscale(self) -> Tensor:
        """The variance of each output, `(*batch, q)`."""
        return self.raw_outputscale_constraint.transform(self.raw_outputscale)

    @outputscale.setter
    def outputscale(self, value: Any) -> None:
        raw = self.raw_outputscale
        value = torch.as_tensor(value, dtype=raw.dtype, device=raw.device)
        self.initialize(raw_outputscale=self.raw_outputscale_constraint.inverse_transform(value))

    @property
    def correlation(self) -> Tensor:
        """R, `(*batch, q, q)`."""
        lower = CorrCholeskyTransform()(self.raw_correlation)
        return lower @ lower.mT

    @correlation.setter
    def correlation(self, value: Any) -> None:
        raw, q = self.raw_correlation, self.num_outputs
        value = torch.as_tensor(value, dtype=raw.dtype, device=raw.device)
        if (
            value.shape[-2:] != (q, q)
            or not torch.distributions.constraints.positive_definite.check(value).all()
        ):
            raise ValueError(f"correlation must be a symmetric, positive definite {q} x {q} matrix.")
        if ((value.diagonal(dim1=-2, dim2=-1) - 1).abs() > 1e-5).any():
            raise ValueError("correlation must have ones on its diagonal. Set variances through outputscale.")
        self.initialize(raw_correlation=CorrCholeskyTransform().inv(torch.linalg.cholesky(value)))

    @property
    def output_covariance(self) -> Tensor:
        spreads = self.outputscale.sqrt()
        return spreads.unsqueeze(-1) * self.correlation * spreads.unsqueeze(-2)


# GPyTorch's own closures for a named parameter are local functions, which cannot be pickled.


def _outputscale(kernel: CoregionalizationKernel) -> Tensor:
    return kernel.outputscale


def _set_outputscale(kernel: CoregionalizationKernel, value: Tensor) -> None:
    kernel.outputscale = value


def _correlation(kernel: CoregionalizationKernel) -> Tensor:
    return kernel.correlation


def _set_correlation(kernel: CoregionalizationKernel, value: Tensor) -> None:
    kernel.correlation = value
