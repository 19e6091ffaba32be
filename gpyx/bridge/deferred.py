"""Kernel matrices that wait for the noise.

An approximation is built from the kernel and the noise together, but GPyTorch evaluates the kernel first
and adds the noise afterwards. So a gpyx kernel returns a placeholder, and the addition does the work.
Any other algebra on the placeholder would use the kernel without its approximation, and is refused.
"""

import inspect
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from gpytorch import settings
from gpytorch.lazy import LazyEvaluatedKernelTensor
from linear_operator import LinearOperator
from linear_operator.operators import DiagLinearOperator, ZeroLinearOperator
from torch import Tensor

from gpyx.guards.checks import require_finite, require_small
from gpyx.guards.inference_mode import lasting_tensors

if TYPE_CHECKING:
    from gpyx.bridge.wrapper import ApproximationKernel


@dataclass(frozen=True)
class KernelHandle:
    """Hides a kernel from `LinearOperator.to`, which would cast the module in place."""

    kernel: ApproximationKernel
    # Entries are for those who call the kernel itself. Another model, such as a multitask or variational
    # one, would use them without the approximation.
    is_readable: bool = False


class _AwaitsNoise(LinearOperator):
    """Sends the algebra of a prior covariance to its approximation."""

    def __add__(self, other: Tensor | LinearOperator | float) -> LinearOperator:
        deferred = self.evaluate_kernel()
        if isinstance(other, ZeroLinearOperator):
            return self
        if not isinstance(other, DiagLinearOperator):
            return deferred.kernel.refuse_composition()
        return deferred.with_noise(other.diagonal())

    def add_diagonal(self, diag: Tensor) -> LinearOperator:
        return self.evaluate_kernel().with_noise(diag.expand(self.shape[:-1]))

    def mul(self, other: Tensor | LinearOperator | float) -> LinearOperator:
        deferred = self.evaluate_kernel()
        if isinstance(other, LinearOperator) or any(n != 1 for n in torch.as_tensor(other).shape[-2:]):
            self.kernel.refuse_composition()
        return DeferredLinearOperator(
            deferred.x1, deferred.x2, deferred.scale * other, handle=deferred.handle
        )

    def _prod_batch(self, dim: int) -> None:
        self.kernel.refuse_composition()

    def _refuse_other_operators(self) -> None:
        """As the second operand of a product, or a block of a larger operator, this one is never told so.

        It gets the same calls as from a user who reads its entries, so only the stack tells the two apart.
        """
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            caller = type(frame.f_locals.get("self"))
            if issubclass(caller, LinearOperator) and not issubclass(caller, _AwaitsNoise):
                self.kernel.refuse_composition()

    def _root_decomposition_size(self) -> int:
        # A product asks this first, and so is refused before it factors its other operand.
        self._refuse_other_operators()
        return super()._root_decomposition_size()

    def _without_noise(self) -> LinearOperator:
        self._refuse_other_operators()
        return self.add_jitter(0.0)

    def inv_quad(self, *args: Any, **kwargs: Any) -> Tensor:
        return self._without_noise().inv_quad(*args, **kwargs)

    def inv_quad_logdet(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return self._without_noise().inv_quad_logdet(*args, **kwargs)

    def solve(self, right_tensor: Tensor, left_tensor: Tensor | None = None) -> Tensor:
        return self._without_noise().solve(right_tensor, left_tensor)

    def root_decomposition(self, method: str | None = None) -> LinearOperator:
        return self._without_noise().root_decomposition(method)

    def root_inv_decomposition(self, *args: Any, **kwargs: Any) -> LinearOperator:
        return self._without_noise().root_inv_decomposition(*args, **kwargs)

    def cholesky(self, upper: bool = False) -> LinearOperator:
        return self._without_noise().cholesky(upper)


class DeferredLinearOperator(_AwaitsNoise):
    """`scale * kernel(x1, x2)`, not yet computed.

    Args:
        x1: `(*batch, n1, d)`.
        x2: `(*batch, n2, d)`.
        scale: `(*batch, 1, 1)`, the output scale of a `ScaleKernel` around the gpyx kernel.
        handle: The gpyx kernel.
    """

    def __init__(self, x1: Tensor, x2: Tensor, scale: Tensor, *, handle: KernelHandle) -> None:
        super().__init__(x1, x2, scale, handle=handle)
        self.x1, self.x2, self.scale, self.handle = x1, x2, scale, handle
        self.kernel = handle.kernel

    @lasting_tensors()
    def with_noise(self, noise: Tensor) -> LinearOperator:
        """Build the approximation for noise variances of shape `(*batch, n)`."""
        if self.x1 is not self.x2 and not torch.equal(self.x1, self.x2):
            raise ValueError("Noise can be added only to the covariance of one set of inputs with itself.")
        if settings.observation_nan_policy.value() != "ignore":
            raise ValueError("gpyx kernels take no observation_nan_policy. Drop the rows with NaN targets.")
        require_finite(self.x1, "the inputs")
        return self.kernel.add_noise(self.x1, noise, self.scale[..., 0, 0])

    def evaluate_kernel(self) -> DeferredLinearOperator:
        return self

    def to_dense(self) -> Tensor:
        self._refuse_other_operators()
        if not self.handle.is_readable:
            self.kernel.refuse_composition()
        require_small(self.shape, "A dense kernel matrix", "Evaluate the kernel on fewer rows.")
        return self.scale * self.kernel.dense(self.x1, self.x2)

    def _matmul(self, rhs: Tensor) -> NoReturn:
        self.kernel.refuse_composition()

    def _size(self) -> torch.Size:
        batch_shapes = [tensor.shape[:-2] for tensor in (self.x1, self.x2, self.scale)]
        batch_shape = torch.broadcast_shapes(*batch_shapes, self.kernel.batch_shape)
        return torch.Size((*batch_shape, self.x1.shape[-2], self.x2.shape[-2]))

    def _transpose_nonbatch(self) -> DeferredLinearOperator:
        return DeferredLinearOperator(self.x2, self.x1, self.scale, handle=self.handle)

    def _expand_batch(self, batch_shape: torch.Size) -> DeferredLinearOperator:
        return DeferredLinearOperator(
            self.x1, self.x2, self.scale.expand(*batch_shape, 1, 1), handle=self.handle
        )

    def _diagonal(self) -> Tensor:
        return self.scale[..., 0] * self.kernel.forward(self.x1, self.x2, diag=True)


class LazyApproximation(_AwaitsNoise, LazyEvaluatedKernelTensor):
    """What calling a gpyx kernel returns. GPyTorch finds the prediction strategy through its base class."""

    _is_block = False

    def evaluate_kernel(self) -> DeferredLinearOperator:
        deferred = self.kernel.forward(self.x1, self.x2)
        handle = KernelHandle(self.kernel, is_readable=not self._is_block)
        return DeferredLinearOperator(deferred.x1, deferred.x2, deferred.scale, handle=handle)

    def to_dense(self) -> Tensor:
        return self.evaluate_kernel().to_dense()

    def matmul(self, other: Tensor | LinearOperator) -> Tensor | LinearOperator:
        # The stock matmul would not reach the kernel's parameters with its gradient.
        return self.to_dense() @ other

    def _getitem(self, row_index: Any, col_index: Any, *batch_indices: Any) -> LinearOperator:
        part = super()._getitem(row_index, col_index, *batch_indices)
        # Variational models cut the joint covariance into blocks and would use each without the noise.
        part._is_block = self._is_block or part.matrix_shape != self.matrix_shape
        return part
