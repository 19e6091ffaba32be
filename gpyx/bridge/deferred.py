"""Kernel matrices that wait for the noise.

An approximation is built from the kernel and the noise together, but GPyTorch evaluates the kernel first
and adds the noise afterwards. So a gpyx kernel returns a placeholder, and the addition does the work.
A product with constants or with an `IndexKernel` is another placeholder. Any other algebra would use the
kernel without its approximation, and is refused.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NoReturn, Self

import torch
from gpytorch import settings
from gpytorch.kernels import IndexKernel
from gpytorch.lazy import LazyEvaluatedKernelTensor
from linear_operator import LinearOperator, to_linear_operator
from linear_operator.operators import BlockInterleavedLinearOperator, DiagLinearOperator, ZeroLinearOperator
from torch import Tensor

from gpyx.bridge.noise import MaskableLinearOperator, MixedLinearOperator, output_noise_root
from gpyx.guards.checks import require_finite, require_small
from gpyx.guards.inference_mode import lasting_tensors
from gpyx.kernels.rows import TaskKernel, with_index
from gpyx.kernels.tree import computes
from gpyx.linalg.triangular import identity_like, lower_inverse

if TYPE_CHECKING:
    from gpyx.bridge.wrapper import ApproximationKernel

_ALL = slice(None)


@dataclass(frozen=True)
class KernelHandle:
    """Hides a kernel from `LinearOperator.to`, which would cast the module in place."""

    kernel: ApproximationKernel
    # Entries are for those who call the kernel itself. Another kernel, operator or model, such as a
    # variational one, would use them without the approximation.
    is_readable: bool = False
    # If the rows are all the outputs of each input: the kernel for other combinations of those outputs.
    mixed: Callable[[Tensor], ApproximationKernel] | None = None


class DeferredLinearOperator(LazyEvaluatedKernelTensor):
    """`scale * kernel(x1, x2)`, not yet computed. GPyTorch finds the prediction strategy by its base class.

    Args:
        x1: `(*batch, n1, d)`.
        x2: `(*batch, n2, d)`.
        scale: `(*batch, 1, 1)`, the output scale of a `ScaleKernel` around the gpyx kernel.
        handle: The gpyx kernel, with one output a row.
    """

    def __init__(self, x1: Tensor, x2: Tensor, scale: Tensor, *, handle: KernelHandle) -> None:
        LinearOperator.__init__(self, x1, x2, scale, handle=handle)
        self.x1, self.x2, self.scale, self.handle = x1, x2, scale, handle
        self.kernel = handle.kernel

    def with_handle(self, **changes: Any) -> Self:
        return type(self)(*self._args, handle=replace(self.handle, **changes))

    def to_members(self, values: Tensor) -> Tensor:
        """Arrange values for this operator's rows, `(*batch, n)`, as `x1` has its rows."""
        return values

    def from_members(self, values: Tensor) -> Tensor:
        """The inverse of `to_members`."""
        return values

    def joined(self, covariance: LinearOperator) -> LinearOperator:
        """`from_members` for a covariance."""
        return covariance

    @lasting_tensors()
    def with_noise(self, noise: Tensor, observed: Tensor | None = None) -> LinearOperator:
        """Build the approximation for noise variances `(*batch, n)`, perhaps on the `observed` rows alone."""
        if self.x1 is not self.x2 and not torch.equal(self.x1, self.x2):
            raise ValueError("Noise can be added only to the covariance of one set of inputs with itself.")
        x, noise = self.x1, self.to_members(noise)
        if observed is not None:
            self.require_maskable()
            x, noise = x[..., observed, :], noise[..., observed]
        if not self.kernel.checks_inputs:
            require_finite(x, "the inputs")
        return self.joined(self.kernel.add_noise(x, noise, self.scale[..., 0, 0]))

    def require_maskable(self) -> None:
        """Refuse to drop single rows, if that cannot be done."""

    def decorrelated(self, noise: LinearOperator) -> tuple[Self, Tensor]:
        """For noise with the covariance L L' among the outputs of an input: the prior of inv(L) f, and L.

        Its rows have the output indices from q on. Below q its kernel still has f itself, for predictions.
        """
        root = output_noise_root(noise)
        if root is None or self.handle.mixed is None:
            self.kernel.refuse_composition()
        kernel = self.handle.mixed(torch.cat([identity_like(root).expand_as(root), lower_inverse(root)], -2))
        x1, x2 = (with_index(x[..., :-1], x[..., -1:] + root.shape[-1]) for x in (self.x1, self.x2))
        return type(self)(x1, x2, self.scale, handle=KernelHandle(kernel)), root

    def __add__(self, other: Tensor | LinearOperator | float) -> LinearOperator:
        if isinstance(other, ZeroLinearOperator):
            return self
        if not isinstance(other, DiagLinearOperator):
            prior, root = self.decorrelated(other)
            return MixedLinearOperator(prior.with_noise(root.new_ones(self.shape[-1])), root)
        noise = other.diagonal()
        if settings.observation_nan_policy.value() == "ignore":
            return self.with_noise(noise)
        shape = torch.broadcast_shapes(self.shape[:-1], noise.shape)
        return MaskableLinearOperator.of(noise.new_empty(*shape, 0), partial(self.with_noise, noise))

    def add_diagonal(self, diag: Tensor) -> LinearOperator:
        return self + DiagLinearOperator(diag.expand(torch.broadcast_shapes(self.shape[:-1], diag.shape)))

    def mul(self, other: Any) -> LinearOperator:
        if type(other) is LazyEvaluatedKernelTensor and computes(other.kernel, IndexKernel):
            x1, x2 = with_index(self.x1, other.x1), with_index(self.x2, other.x2)
            kernel = self.kernel.on_rows(
                TaskKernel(self.kernel.base_kernel, other.kernel), other.kernel.raw_var.shape[-1]
            )
            return DeferredLinearOperator(
                x1, x2, self.scale, handle=KernelHandle(kernel, self.handle.is_readable)
            )
        if isinstance(other, LinearOperator) or any(n != 1 for n in torch.as_tensor(other).shape[-2:]):
            self.kernel.refuse_composition()
        return DeferredLinearOperator(self.x1, self.x2, self.scale * other, handle=self.handle)

    def evaluate_kernel(self) -> Self:
        return self

    def representation(self) -> tuple[Tensor, ...]:
        return self._args

    def representation_tree(self) -> Any:
        # An operator that holds this one, such as a sum, rebuilds it from this tree before any solve.
        return LinearOperator.representation_tree(self.with_handle(is_readable=False))

    def _require_readable(self) -> None:
        if not self.handle.is_readable:
            self.kernel.refuse_composition()

    def to_dense(self) -> Tensor:
        self._require_readable()
        require_small(self.shape, "A dense kernel matrix", "Evaluate the kernel on fewer rows.")
        return self.scale * self.kernel.dense(self.x1, self.x2)

    def matmul(self, other: Tensor | LinearOperator) -> Tensor | LinearOperator:
        # The stock matmul would not reach the kernel's parameters with its gradient.
        return self.to_dense() @ other

    def _matmul(self, rhs: Tensor) -> NoReturn:
        self.kernel.refuse_composition()

    def _prod_batch(self, dim: int) -> NoReturn:
        self.kernel.refuse_composition()

    def _root_decomposition_size(self) -> NoReturn:
        # Only an elementwise product of operators asks this.
        self.kernel.refuse_composition()

    def _without_noise(self) -> LinearOperator:
        self._require_readable()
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

    @property
    def dtype(self) -> torch.dtype:
        return self.x1.dtype

    @cached_property
    def _members_shape(self) -> torch.Size:
        return torch.broadcast_shapes(*(tensor.shape[:-2] for tensor in self._args), self.kernel.batch_shape)

    def _size(self) -> torch.Size:
        return torch.Size((*self._members_shape, self.x1.shape[-2], self.x2.shape[-2]))

    def _diagonal(self) -> Tensor:
        return self.from_members(self.scale[..., 0] * self.kernel.diagonal(self.x1, self.x2))

    def _transpose_nonbatch(self) -> Self:
        return type(self)(self.x2, self.x1, self.scale, handle=self.handle)

    def _expand_batch(self, batch_shape: torch.Size) -> Self:
        own = self._members_shape[self.batch_dim :]
        return type(self)(self.x1, self.x2, self.scale.expand(*batch_shape, *own, 1, 1), handle=self.handle)

    def _expanded_args(self) -> list[Tensor]:
        return [tensor.expand(*self._members_shape, -1, -1) for tensor in self._args]

    def _unsqueeze_batch(self, dim: int) -> Self:
        if dim > len(self._members_shape) - len(self.kernel.batch_shape):
            self.kernel.refuse_composition()
        return type(self)(*(tensor.unsqueeze(dim) for tensor in self._expanded_args()), handle=self.handle)

    def repeat(self, *sizes: int) -> Self:
        *repeats, rows, columns = sizes
        repeats += [1] * (len(self._members_shape) - self.batch_dim)
        counts = (rows, columns, 1)
        parts = (part.repeat(*repeats, n, 1) for part, n in zip(self._expanded_args(), counts, strict=True))
        return type(self)(*parts, handle=self.handle)

    __getitem__ = LinearOperator.__getitem__

    def _getitem(self, row_index: Any, col_index: Any, *batch_indices: Any) -> Self:
        (x1, x2, scale), handle = self._args, self.handle
        if not all(isinstance(index, slice) and index == _ALL for index in batch_indices):
            x1, x2, scale = (tensor[batch_indices] for tensor in self._expanded_args())
            if self.kernel.batch_shape:
                kernel = self.kernel.expand_batch(self._members_shape)[batch_indices]
                handle = KernelHandle(kernel, handle.is_readable)
        rows, columns = x1[..., row_index, :], x2[..., col_index, :]
        if (rows.shape, columns.shape) != (x1.shape, x2.shape):
            # Variational models cut the joint covariance into blocks and would use each without the noise.
            handle = KernelHandle(handle.kernel)
        return type(self)(rows, columns, scale, handle=handle)


class _Interleaved(BlockInterleavedLinearOperator):
    """Before a likelihood the stock operator rebuilds its members, which would make each store its factor."""

    def evaluate_kernel(self) -> Self:
        return self


class IndependentOutputs(DeferredLinearOperator):
    """The members along the last batch axis as outputs of one model, whose rows are interleaved."""

    def to_members(self, values: Tensor) -> Tensor:
        return values.unflatten(-1, (-1, self._members_shape[-1])).mT

    def from_members(self, values: Tensor) -> Tensor:
        return values.mT.flatten(-2)

    def joined(self, covariance: LinearOperator) -> LinearOperator:
        return _Interleaved(covariance)

    def require_maskable(self) -> NoReturn:
        raise ValueError(
            "With from_batch_mvn, gpyx needs all the outputs of each row. For missing targets, put a "
            "MultitaskKernel inside the gpyx kernel, or fit one model for each output."
        )

    def decorrelated(self, noise: LinearOperator) -> NoReturn:
        raise ValueError(
            "With from_batch_mvn, gpyx needs independent noise. Give the likelihood rank=0, or put a "
            "MultitaskKernel or an LCMKernel inside the gpyx kernel."
        )

    def mul(self, other: Tensor | LinearOperator | float) -> LinearOperator:
        if isinstance(other, LinearOperator) or torch.as_tensor(other).numel() != 1:
            self.kernel.refuse_composition()
        return type(self)(self.x1, self.x2, self.scale * other, handle=self.handle)

    def to_dense(self) -> Tensor:
        return BlockInterleavedLinearOperator(to_linear_operator(super().to_dense())).to_dense()

    def _size(self) -> torch.Size:
        *batch_shape, q, rows, columns = super()._size()
        return torch.Size((*batch_shape, q * rows, q * columns))

    def _getitem(self, row_index: Any, col_index: Any, *batch_indices: Any) -> Self:
        q = self._members_shape[-1]

        def inputs(index: Any, size: int) -> slice:
            start, stop, step = index.indices(size) if isinstance(index, slice) else (0, 0, 0)
            if step != 1 or start % q or stop % q:
                self.kernel.refuse_composition()
            return slice(start // q, stop // q)

        rows, columns = inputs(row_index, self.shape[-2]), inputs(col_index, self.shape[-1])
        return super()._getitem(rows, columns, *batch_indices)
