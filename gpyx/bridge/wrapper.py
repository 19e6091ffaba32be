"""The base of the kernels that replace one line of an `ExactGP`."""

import sys
from abc import abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from functools import partial
from importlib import import_module
from typing import Any, ClassVar, NoReturn, Self

from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import Likelihood
from linear_operator import LinearOperator
from torch import Tensor

from gpyx.bridge.deferred import DeferredLinearOperator, KernelHandle
from gpyx.bridge.record import Recorded
from gpyx.bridge.strategy import Posterior, PredictionStrategy
from gpyx.bridge.transparent import TransparentKernel
from gpyx.guards.checks import require_float64
from gpyx.kernels.rows import altered, row_kernel, with_each_output
from gpyx.kernels.tree import select_active_dims

NO_ERROR_ESTIMATE = "approximation_error needs a model whose kernel is a VecchiaKernel."


class ApproximationKernel(Recorded, TransparentKernel):
    """Wraps a base kernel, and takes over the likelihood and the predictions of an `ExactGP`.

    In the abstract methods `x` is `(*batch, n, d)`, `noise` is `(*batch, n)`, and `scale` is `(*batch,)`:
    the factor that a `ScaleKernel` outside this one applies. Batch shapes broadcast.
    """

    checks_inputs: ClassVar[bool] = False
    """Whether `add_noise` itself refuses inputs that are not finite, which can spare a wait for the GPU."""

    is_tied_to_data: ClassVar[bool] = False
    """Whether the parameters describe particular training rows, and would be wrong for others."""

    def __init__(self, base_kernel: Kernel, *, active_dims: Any = None) -> None:
        if not isinstance(base_kernel, Kernel):
            raise TypeError(f"base_kernel must be a GPyTorch kernel; got {type(base_kernel).__name__}.")
        for part in base_kernel.modules():
            if isinstance(part, ApproximationKernel):
                part.refuse_composition()
        super().__init__(base_kernel, active_dims=active_dims)

    @abstractmethod
    def add_noise(self, x: Tensor, noise: Tensor, scale: Tensor) -> LinearOperator:
        """Return the approximate covariance of noisy observations at `x`."""

    @abstractmethod
    def condition(self, x: Tensor, noise: Tensor, scale: Tensor, columns: Tensor) -> Posterior:
        """Return the posterior of a zero-mean process for each of the target `columns`, `(*batch, n, k)`."""

    @abstractmethod
    def dense(self, x1: Tensor, x2: Tensor) -> Tensor:
        """Return the noise-free kernel matrix, `(*batch, n1, n2)`."""

    def approximation_error(self, x: Tensor, noise: Tensor, scale: Tensor) -> float:
        """The estimated distance from the exact GP, in nats a row, for a method that has such an estimate."""
        raise TypeError(NO_ERROR_ESTIMATE)

    def holding_plan(self) -> AbstractContextManager[None]:
        """A context in which discrete choices, such as neighbours, stay as its first evaluation has them."""
        return nullcontext()

    def options(self) -> str:
        """What a prediction rests on, beside the tensors."""
        return self.extra_repr()

    def is_stale(self) -> bool:
        """Whether the latest evaluation would have revised those choices, had they not been held."""
        return False

    def diagonal(self, x1: Tensor, x2: Tensor) -> Tensor:
        """The diagonal of `dense`, `(*batch, n)`."""
        return self.base_kernel(x1, x2, diag=True)

    def approximate_draw(
        self, draw: Callable[[Tensor], Tensor], x: Tensor, *, training: bool = False
    ) -> Tensor:
        """This kernel's process at `x`, `(*samples, *batch, n)`, given a `draw` of the base kernel's."""
        return draw(x)

    def on_rows(self, base_kernel: Kernel, num_outputs: int) -> Self:
        """This approximation of another base kernel, whose rows end in the index of an output.

        The result shares this kernel's parameters and caches.
        """
        return altered(self, base_kernel=base_kernel, active_dims=None)

    def _on_outputs(self, num_columns: int, num_outputs: int, mixing: Tensor | None = None) -> Self:
        return self.on_rows(row_kernel(self.base_kernel, num_columns, num_outputs, mixing), num_outputs)

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor | LinearOperator:
        if any(value is not False for value in params.values()):
            raise TypeError(f"{type(self).__name__} takes no further arguments; got {sorted(params)}.")
        require_float64(x1)
        # Features from a network under autocast have half precision.
        rows = [x.float() if x.dtype.itemsize < 4 else x for x in ((x1,) if x1 is x2 else (x1, x2))]
        handle = KernelHandle(self)
        if (q := self.num_outputs_per_input(x1, x2)) != 1:
            rows = [with_each_output(x, q) for x in rows]
            on_outputs = partial(self._on_outputs, x1.shape[-1], q)
            handle = KernelHandle(on_outputs(), mixed=on_outputs)
        if diag:
            return handle.kernel.diagonal(rows[0], rows[-1])
        return DeferredLinearOperator(rows[0], rows[-1], rows[0].new_ones(1, 1), handle=handle)

    # BoTorch's models cast themselves when they are built, unless they are unpickled.

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        _extend_botorch()
        return super()._apply(*args, **kwargs)

    def __setstate__(self, state: dict[str, Any]) -> None:
        _extend_botorch()
        super().__setstate__(state)

    def num_outputs_per_input(self, x1: Tensor, x2: Tensor) -> int:
        base = self.base_kernel
        return base.num_outputs_per_input(select_active_dims(base, x1), select_active_dims(base, x2))

    def refuse_composition(self) -> NoReturn:
        """Raise the error for a use that would bypass the approximation."""
        name = type(self).__name__
        raise ValueError(
            f"{name} cannot approximate this use of its output, which may only be multiplied by constants, "
            f"a ScaleKernel or an IndexKernel. Compose inside it, as in {name}(a + b * c, ...) or "
            f"{name}(MultitaskKernel(a, ...), ...), and call it once in an ExactGP's forward. If parts "
            "read different tensors, join those with torch.cat and give each part its active_dims. For a "
            "variational model, or for entries of the kernel matrix, use its base_kernel."
        )

    def prediction_strategy(
        self,
        train_inputs: list[Tensor],
        train_prior_dist: MultivariateNormal,
        train_labels: Tensor,
        likelihood: Likelihood,
    ) -> PredictionStrategy:
        return PredictionStrategy(train_inputs, train_prior_dist, train_labels, likelihood)

    # The stock versions would slice or expand this kernel's own buffers, which have no batch axes.

    def __getitem__(self, index: Any) -> Self:
        return self._with_base_kernel(self.base_kernel[index])

    def expand_batch(self, *sizes: Any) -> Self:
        return self._with_base_kernel(self.base_kernel.expand_batch(*sizes))

    def _with_base_kernel(self, base_kernel: Kernel) -> Self:
        if base_kernel is self.base_kernel:
            return self
        return deepcopy(self, {id(self.base_kernel): base_kernel})


def _extend_botorch() -> None:
    """Importing BoTorch changes global settings, so that is left to users, who may import gpyx first."""
    if "botorch" in sys.modules:
        import_module("gpyx.bridge.paths")
