"""What can be read off a tree of GPyTorch kernels: its stationary terms and its metric."""

from abc import abstractmethod
from math import pi
from typing import Any, NamedTuple

import torch
from gpytorch import kernels
from gpytorch.kernels import Kernel
from linear_operator import LinearOperator
from torch import Tensor
from torch.nn.functional import one_hot

from gpyx.kernels.profiles import MATERN_BY_SMOOTHNESS, RBF


class MappedKernel(Kernel):
    """A base kernel applied to transformed inputs, k(g(x), g(x')).

    A subclass defines `transform`. It then keeps the fast paths and the metric of its base kernel.
    """

    def __init__(self, base_kernel: Kernel, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.base_kernel = base_kernel

    @abstractmethod
    def transform(self, x: Tensor) -> Tensor:
        """Map inputs `(*batch, n, d)` to the base kernel's inputs, in the dtype of `x`."""

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor | LinearOperator:
        return self.base_kernel(self.transform(x1), self.transform(x2), diag=diag, **params)


class OutputKernel(Kernel):
    """B[i, j] k(x, x') between rows (x, i) and (x', j), whose last column is the index of an output.

    A subclass defines `output_covariance`.
    """

    def __init__(self, base_kernel: Kernel, num_outputs: int, **kwargs: Any) -> None:
        if num_outputs < 1:
            raise ValueError(f"num_outputs must be at least 1; got {num_outputs}.")
        super().__init__(**kwargs)
        self.base_kernel, self.num_outputs = base_kernel, num_outputs

    @property
    @abstractmethod
    def output_covariance(self) -> Tensor:
        """B, `(*batch, q, q)`."""

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        first, second = (one_hot(split_outputs(x, self.num_outputs)[1], self.num_outputs) for x in (x1, x2))
        left, right = first.to(x1) @ self.output_covariance.to(x1), second.to(x2)
        between_outputs = (left * right).sum(-1) if diag else left @ right.mT
        return between_outputs * self.base_kernel(x1[..., :-1], x2[..., :-1], diag=diag, **params).to_dense()


def split_outputs(x: Tensor, num_outputs: int) -> tuple[Tensor, Tensor]:
    """The locations, `(*batch, n, d - 1)`, and the checked indices of the outputs, `(*batch, n)`."""
    column = x[..., -1].detach()
    outputs = column.long()
    if (is_bad := (outputs != column) | (outputs < 0) | (outputs >= num_outputs)).any():
        raise ValueError(
            f"The last column of the inputs must be the index of an output, from 0 to {num_outputs - 1}; "
            f"got {column[is_bad][0].item()}."
        )
    return x[..., :-1], outputs


def output_indices(kernel: Kernel, x: Tensor) -> Tensor | None:
    """The column of `x` that names each row's output, or None if no part of `kernel` reads one."""
    return _output_indices(kernel, select_active_dims(kernel, x))


def _output_indices(kernel: Kernel, x: Tensor) -> Tensor | None:
    if isinstance(kernel, OutputKernel | kernels.IndexKernel):
        return x[..., -1]
    if isinstance(kernel, kernels.ScaleKernel):
        return _output_indices(kernel.base_kernel, x)
    if isinstance(kernel, kernels.AdditiveKernel | kernels.ProductKernel):
        found = (output_indices(part, x) for part in kernel.kernels)
        return next((outputs for outputs in found if outputs is not None), None)
    return None


class StationaryTerm(NamedTuple):
    """The covariance `variance * profile(|z - z'|^2)` between the rows z of `coordinates`."""

    profile: int
    coordinates: Tensor  # (*batch, n, d)
    variance: Tensor  # (*batch,), broadcastable


def stationary_terms(kernel: Kernel, x: Tensor) -> list[StationaryTerm] | None:
    """Write `kernel` on the rows of `x` as a sum of stationary terms, or return None if it is not one.

    The terms are differentiable in `x` and in the kernel's parameters, and have the dtype of `x`.
    Coordinates are centred, so take both sides of a cross-covariance from one call. Cost: O(n d).
    """
    return _terms(kernel, select_active_dims(kernel, x))


def _terms(kernel: Kernel, x: Tensor) -> list[StationaryTerm] | None:
    # Comparing `forward` admits subclasses, unless they compute something else.
    forward = type(kernel).forward
    if type(kernel).covar_dist is not Kernel.covar_dist or type(kernel).__call__ is not Kernel.__call__:
        return None
    if forward is kernels.ScaleKernel.forward:
        # ScaleKernel has already applied its base kernel's active_dims.
        terms = _terms(kernel.base_kernel, x)
        return terms and [term._replace(variance=term.variance * kernel.outputscale) for term in terms]
    if forward is MappedKernel.forward:
        return stationary_terms(kernel.base_kernel, kernel.transform(x))
    if forward is kernels.AdditiveKernel.forward:
        parts = [stationary_terms(part, x) for part in kernel.kernels]
        return [term for terms in parts if terms for term in terms] if all(parts) else None
    if forward is kernels.RBFKernel.forward:
        return [StationaryTerm(RBF, _scaled(kernel, x), x.new_ones(()))]
    if forward is kernels.MaternKernel.forward:
        return [StationaryTerm(MATERN_BY_SMOOTHNESS[kernel.nu], _scaled(kernel, x), x.new_ones(()))]
    return None


def metric_coordinates(kernel: Kernel, x: Tensor) -> Tensor:
    """Map `x` to float64 coordinates `(*batch, n, k)` in which near points are strongly correlated.

    Where no part of the kernel has a lengthscale, these are its active columns.
    """
    x = select_active_dims(kernel, x.double())
    coordinates = _metric(kernel, x)
    return x if coordinates is None else coordinates


def _metric(kernel: Kernel, x: Tensor) -> Tensor | None:
    if isinstance(kernel, kernels.ScaleKernel):
        return _metric(kernel.base_kernel, x)
    if isinstance(kernel, MappedKernel):
        return metric_coordinates(kernel.base_kernel, kernel.transform(x))
    if isinstance(kernel, OutputKernel):
        return metric_coordinates(kernel.base_kernel, x[..., :-1])
    if isinstance(kernel, kernels.AdditiveKernel | kernels.ProductKernel):
        parts = []
        for part in kernel.kernels:
            coordinates = _metric(part, select_active_dims(part, x))
            if coordinates is None:
                continue
            # A summand lowers the correlation in proportion to its variance.
            if isinstance(kernel, kernels.AdditiveKernel) and isinstance(part, kernels.ScaleKernel):
                coordinates = coordinates * part.outputscale.sqrt()[..., None, None]
            parts.append(coordinates)
        batch_shape = torch.broadcast_shapes(*(part.shape[:-2] for part in parts))
        return torch.cat([part.expand(*batch_shape, -1, -1) for part in parts], -1) if parts else None
    if isinstance(kernel, kernels.PeriodicKernel):
        phase = 2 * pi * x / kernel.period_length
        radius = kernel.lengthscale.rsqrt()
        return torch.cat([radius * phase.cos(), radius * phase.sin()], -1)
    if kernel.has_lengthscale and kernel.lengthscale.shape[-1] in (1, x.shape[-1]):
        return _scaled(kernel, x)
    return None


def select_active_dims(kernel: Kernel, x: Tensor) -> Tensor:
    """The columns of `x` that `kernel` reads."""
    return x if kernel.active_dims is None else x.index_select(-1, kernel.active_dims)


def _scaled(kernel: Kernel, x: Tensor) -> Tensor:
    if kernel.ard_num_dims not in (None, x.shape[-1]):
        raise ValueError(
            f"{type(kernel).__name__} has ard_num_dims={kernel.ard_num_dims}, but gets {x.shape[-1]} columns."
        )
    # Centring first keeps the digits of inputs with a large offset, such as time stamps.
    return (x - x.detach().mean(-2, keepdim=True)) / kernel.lengthscale
