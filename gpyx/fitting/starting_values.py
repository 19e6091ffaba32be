"""Hyperparameters to start from, in the units of the data."""

import torch
from gpytorch import kernels
from gpytorch.kernels import Kernel
from gpytorch.module import Module
from torch import Tensor

from gpyx.bridge.means import orthonormalizer
from gpyx.kernels.anisotropic import AnisotropicKernel
from gpyx.kernels.coregionalization import CoregionalizationKernel
from gpyx.kernels.tree import Node

_FIRST_WIDTH = 0.5
"""The first lengthscale, as a share of the inputs' spread."""
_NARROWING = 4
"""Each summand starts this much narrower than the last, since equal ones would stay equal."""
_ROUNDING = 1e-26
"""A variance below this share of the targets' mean square is float64's rounding error."""


def least_squares_residuals(columns: Tensor, y: Tensor) -> Tensor:
    """In float64."""
    orthonormal = columns.double() @ orthonormalizer(columns)
    return y.double() - orthonormal @ (orthonormal.mT @ y.double())


def noise_floor(variance: Tensor) -> Tensor:
    """The least noise variance to learn, for targets with this variance about their trend."""
    return (1e-8 if variance.dtype == torch.float64 else 1e-6) * variance


def residual_variance(columns: Tensor, y: Tensor) -> Tensor:
    """The variance of `y` about its least-squares trend; where that is zero, a positive stand-in."""
    residuals, targets = least_squares_residuals(columns, y), y.double()
    size = targets.square().mean()
    candidates = (residuals.square().mean(), targets.var(correction=0), size)
    return next((value for value in candidates if value > _ROUNDING * size), size + 1).to(y)


def column_spreads(x: Tensor) -> Tensor:
    """The standard deviation of each column, `(d,)`; 1 for a constant one."""
    return x.std(-2, correction=0).where(x.amax(-2) > x.amin(-2), 1.0)


@torch.no_grad()
def start_kernel(kernel: Kernel, x: Tensor, variance: Tensor, *, overwrite: bool = False) -> None:
    """Set lengthscales from `x` and output scales from `variance`, a scalar or one an output.

    Frozen parameters are kept, and so are those that the user has set, unless `overwrite` is true.
    """

    def visit(node: Node, variance: Tensor, width: float) -> None:
        kernel, x = node
        if isinstance(kernel, CoregionalizationKernel):
            start_parameter(kernel, "outputscale", variance, overwrite=overwrite)
            if overwrite and kernel.raw_correlation.requires_grad:
                kernel.raw_correlation.zero_()
            variance = variance.new_ones(())
        elif isinstance(kernel, kernels.ScaleKernel):
            # If one scale serves several outputs, a coregionalisation inside it takes their differences.
            scale = variance.min() if variance.dim() > len(kernel.batch_shape) else variance
            start_parameter(kernel, "outputscale", scale, overwrite=overwrite)
            variance = variance / scale
        elif isinstance(kernel, AnisotropicKernel):
            spreads = column_spreads(x)
            start_parameter(kernel, "stretch", spreads[0] / spreads[1:], overwrite=overwrite)
        elif kernel.has_lengthscale and not isinstance(kernel, kernels.PeriodicKernel):
            if kernel.lengthscale.shape[-1] == x.shape[-1]:
                spread = column_spreads(x) * x.shape[-1] ** 0.5
            else:
                spread = x.var(-2, correction=0).sum().sqrt() if (x != x[0]).any() else x.new_ones(())
            start_parameter(kernel, "lengthscale", width * spread, overwrite=overwrite)

        for index, child in enumerate(node.children()):
            if isinstance(kernel, kernels.AdditiveKernel):
                visit(child, variance / len(kernel.kernels), width / _NARROWING**index)
                continue
            visit(child, variance, width)
            # The first factor of a product that has a scale takes all of the variance.
            if isinstance(child.kernel, kernels.ScaleKernel | CoregionalizationKernel):
                variance = torch.ones_like(variance)

    visit(Node.called_on(kernel, x), variance, _FIRST_WIDTH)


@torch.no_grad()
def start_parameter(module: Module, name: str, value: Tensor, *, overwrite: bool = False) -> None:
    """Set a constrained parameter, as far as its constraint and its prior allow."""
    raw = getattr(module, f"raw_{name}")
    # GPyTorch creates raw parameters as zeros.
    if not raw.requires_grad or (raw.any() and not overwrite):
        return
    prior = getattr(module, f"{name}_prior", None)
    if prior is not None and not prior.support.check(value).all():
        value = prior.mean
    new_raw = getattr(module, f"raw_{name}_constraint").inverse_transform(value.to(raw))
    raw.copy_(new_raw.where(new_raw.isfinite(), raw))
