"""What can be read off a tree of GPyTorch kernels: its summands, its stationary terms and its metric.

Only `Node.children` knows which inputs each kind of kernel hands to its parts. Every walk goes through it.
"""

from abc import abstractmethod
from collections.abc import Iterator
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


class ModulatedKernel(Kernel):
    """s(x) s(x') k(x, x'), for a positive amplitude s that a subclass defines.

    Dividing each row by its amplitude leaves the base kernel, whose fast paths and metric it keeps.
    """

    def __init__(self, base_kernel: Kernel, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.base_kernel = base_kernel

    @abstractmethod
    def amplitude(self, x: Tensor) -> Tensor:
        """At `(*batch, n, d)`: `(*batch, n)`, in the dtype of `x`."""

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        left, right = self.amplitude(x1), self.amplitude(x2)
        factors = left * right if diag else left.unsqueeze(-1) * right.unsqueeze(-2)
        return factors * self.base_kernel(x1, x2, diag=diag, **params).to_dense()


class RowKernel(Kernel):
    """A kernel between rows (x, i) whose last column is the index of an output. `base_kernel` sees x."""

    def __init__(self, base_kernel: Kernel, num_outputs: int, **kwargs: Any) -> None:
        if num_outputs < 1:
            raise ValueError(f"num_outputs must be at least 1; got {num_outputs}.")
        super().__init__(**kwargs)
        self.base_kernel, self.num_outputs = base_kernel, num_outputs


class OutputKernel(RowKernel):
    """B[i, j] k(x, x') between rows (x, i) and (x', j). A subclass defines `output_covariance`."""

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


class Node(NamedTuple):
    """A kernel in a tree, with the inputs that reach it: `x` has passed its `active_dims`."""

    kernel: Kernel
    x: Tensor

    @classmethod
    def called_on(cls, kernel: Kernel, x: Tensor) -> Node:
        return cls(kernel, select_active_dims(kernel, x))

    def children(self) -> list[Node]:
        """The parts of a scaled, summed, multiplied, mapped, modulated or multi-output kernel."""
        kernel, x = self
        if isinstance(kernel, kernels.ScaleKernel):
            # A ScaleKernel takes over the `active_dims` of its base kernel.
            return [Node(kernel.base_kernel, x)]
        if isinstance(kernel, kernels.AdditiveKernel | kernels.ProductKernel):
            return [Node.called_on(part, x) for part in kernel.kernels]
        if isinstance(kernel, MappedKernel):
            return [Node.called_on(kernel.base_kernel, kernel.transform(x))]
        if isinstance(kernel, ModulatedKernel):
            return [Node.called_on(kernel.base_kernel, x)]
        if isinstance(kernel, RowKernel):
            return [Node.called_on(kernel.base_kernel, x[..., :-1])]
        return []

    def unmapped(self) -> Iterator[Node]:
        """This node, and those below it whose inputs are columns of its own; parents first."""
        yield self
        if not isinstance(self.kernel, MappedKernel):
            for child in self.children():
                yield from child.unmapped()

    def computes(self, *kinds: type[Kernel]) -> bool:
        return computes(self.kernel, *kinds)


def computes(kernel: Kernel, *kinds: type[Kernel]) -> bool:
    """Whether `kernel` is of one of these kinds, and no subclass that computes something else."""
    own = type(kernel)
    is_plain = own.covar_dist is Kernel.covar_dist and own.__call__ is Kernel.__call__
    return is_plain and any(own.forward is kind.forward for kind in kinds)


def output_indices(kernel: Kernel, x: Tensor) -> Tensor | None:
    """The column of `x` that names each row's output, or None if no part of `kernel` reads one."""
    for node in Node.called_on(kernel, x).unmapped():
        if isinstance(node.kernel, RowKernel | kernels.IndexKernel):
            return node.x[..., -1]
    return None


class StationaryTerm(NamedTuple):
    """The covariance `variance * profile(|z - z'|^2)` between the rows z of `coordinates`."""

    profile: int
    coordinates: Tensor  # (*batch, n, d)
    variance: Tensor  # (*batch,), broadcastable


class Summand(NamedTuple):
    """The covariance `scale * node.kernel.forward(node.x, node.x)`."""

    node: Node
    scale: Tensor  # (*batch,), broadcastable

    def metric(self) -> Tensor:
        """As `metric_coordinates`, for this summand alone and whatever its scale."""
        coordinates = _metric(Node(self.node.kernel, self.node.x.double()))
        return self.node.x.double() if coordinates is None else coordinates

    def stationary_term(self) -> StationaryTerm | None:
        """The summand as one stationary term, or None if it is not one."""
        node, scale = self
        if node.computes(kernels.MaternKernel):
            return StationaryTerm(MATERN_BY_SMOOTHNESS[node.kernel.nu], _scaled(*node), scale)
        if node.computes(kernels.RBFKernel):
            return StationaryTerm(RBF, _scaled(*node), scale)
        if node.computes(kernels.PeriodicKernel):
            return StationaryTerm(RBF, _on_circles(node.kernel, _centred(*node)), scale)
        if not node.computes(kernels.ProductKernel):
            return None
        # A product of RBF terms is one on all of their coordinates.
        coordinates = []
        for child in node.children():
            factor, *others = _summands(child, scale)
            if others or (term := factor.stationary_term()) is None or term.profile != RBF:
                return None
            coordinates.append(term.coordinates)
            scale = term.variance
        return StationaryTerm(RBF, _side_by_side(coordinates), scale)


def summands(kernel: Kernel, x: Tensor) -> list[Summand]:
    """Write `kernel` on the rows of `x` as a sum, by opening its sums, scales and maps. Cost: O(n d)."""
    return list(_summands(Node.called_on(kernel, x), x.new_ones(())))


def _summands(node: Node, scale: Tensor) -> Iterator[Summand]:
    if node.computes(kernels.ScaleKernel):
        scale = scale * node.kernel.outputscale
    elif not node.computes(kernels.AdditiveKernel, MappedKernel):
        yield Summand(node, scale)
        return
    for child in node.children():
        yield from _summands(child, scale)


def stationary_terms(kernel: Kernel, x: Tensor) -> list[StationaryTerm] | None:
    """Write `kernel` on the rows of `x` as a sum of stationary terms, or return None if it is not one.

    The terms are differentiable in `x` and in the kernel's parameters, and have the dtype of `x`.
    Coordinates are centred, so take both sides of a cross-covariance from one call. Cost: O(n d).
    """
    terms = [summand.stationary_term() for summand in summands(kernel, x)]
    return [term for term in terms if term] if all(terms) else None


def metric_coordinates(kernel: Kernel, x: Tensor) -> Tensor:
    """Map `x` to float64 coordinates `(*batch, n, k)` in which near points are strongly correlated.

    Where no part of the kernel has a lengthscale, these are its active columns.
    """
    return Summand(Node.called_on(kernel, x.double()), x.new_ones(())).metric()


def _metric(node: Node) -> Tensor | None:
    kernel, x = node
    if isinstance(kernel, kernels.PeriodicKernel):
        # Centring would rotate the circles, and the metrics of two calls may differ only by a shift.
        return _on_circles(kernel, x)
    if not (children := node.children()):
        has_metric = kernel.has_lengthscale and kernel.lengthscale.shape[-1] in (1, x.shape[-1])
        return _scaled(kernel, x) if has_metric else None
    parts = []
    for child in children:
        if (coordinates := _metric(child)) is not None:
            # A summand lowers the correlation in proportion to its variance.
            if isinstance(kernel, kernels.AdditiveKernel) and isinstance(child.kernel, kernels.ScaleKernel):
                coordinates = coordinates * child.kernel.outputscale.sqrt()[..., None, None]
            parts.append(coordinates)
        elif isinstance(kernel, MappedKernel | RowKernel):
            parts.append(child.x)
    return _side_by_side(parts) if parts else None


def _side_by_side(parts: list[Tensor]) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    batch_shape = torch.broadcast_shapes(*(part.shape[:-2] for part in parts))
    return torch.cat([part.expand(*batch_shape, -1, -1) for part in parts], -1)


def select_active_dims(kernel: Kernel, x: Tensor) -> Tensor:
    """The columns of `x` that `kernel` reads."""
    return x if kernel.active_dims is None else x.index_select(-1, kernel.active_dims)


def _scaled(kernel: Kernel, x: Tensor) -> Tensor:
    return _centred(kernel, x) / kernel.lengthscale


def _on_circles(kernel: Kernel, x: Tensor) -> Tensor:
    """Coordinates on which a `PeriodicKernel` is an RBF kernel: one circle for each column."""
    phase, radius = 2 * pi * x / kernel.period_length, kernel.lengthscale.rsqrt()
    return torch.cat([radius * phase.cos(), radius * phase.sin()], -1)


def _centred(kernel: Kernel, x: Tensor) -> Tensor:
    if kernel.ard_num_dims not in (None, x.shape[-1]):
        raise ValueError(
            f"{type(kernel).__name__} has ard_num_dims={kernel.ard_num_dims}, but gets {x.shape[-1]} columns."
        )
    # Centring first keeps the digits of inputs with a large offset, such as time stamps.
    return x - x.detach().mean(-2, keepdim=True)
