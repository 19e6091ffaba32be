"""The base of the kernels that replace one line of an `ExactGP`."""

from abc import abstractmethod
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from typing import Any, ClassVar, NoReturn, Self

from gpytorch import settings
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import Likelihood
from linear_operator import LinearOperator
from torch import Tensor

from gpyx.bridge.deferred import DeferredLinearOperator, KernelHandle, LazyApproximation
from gpyx.bridge.record import Recorded
from gpyx.bridge.strategy import Posterior, PredictionStrategy


class ApproximationKernel(Recorded, Kernel):
    """Wraps a base kernel, and takes over the likelihood and the predictions of an `ExactGP`.

    In the abstract methods `x` is `(*batch, n, d)`, `noise` is `(*batch, n)`, and `scale` is `(*batch,)`:
    the factor that a `ScaleKernel` outside this one applies. Batch shapes broadcast.
    """

    is_tied_to_data: ClassVar[bool] = False
    """Whether the parameters describe particular training rows, and would be wrong for others."""

    def __init__(self, base_kernel: Kernel, *, active_dims: Any = None) -> None:
        if not isinstance(base_kernel, Kernel):
            raise TypeError(f"base_kernel must be a GPyTorch kernel; got {type(base_kernel).__name__}.")
        for part in base_kernel.modules():
            if isinstance(part, ApproximationKernel):
                part.refuse_composition()
        super().__init__(active_dims=active_dims)
        self.base_kernel = base_kernel

    @abstractmethod
    def add_noise(self, x: Tensor, noise: Tensor, scale: Tensor) -> LinearOperator:
        """Return the approximate covariance of noisy observations at `x`."""

    @abstractmethod
    def condition(self, x: Tensor, noise: Tensor, scale: Tensor, columns: Tensor) -> Posterior:
        """Return the posterior of a zero-mean process for each of the target `columns`, `(*batch, n, k)`."""

    @abstractmethod
    def dense(self, x1: Tensor, x2: Tensor) -> Tensor:
        """Return the noise-free kernel matrix, `(*batch, n1, n2)`."""

    def holding_plan(self) -> AbstractContextManager[None]:
        """A context in which discrete choices, such as neighbours, stay as its first evaluation has them."""
        return nullcontext()

    def is_stale(self) -> bool:
        """Whether the latest evaluation would have revised those choices, had they not been held."""
        return False

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor | LinearOperator:
        if any(value is not False for value in params.values()):
            raise TypeError(f"{type(self).__name__} takes no further arguments; got {sorted(params)}.")
        if self.base_kernel.num_outputs_per_input(x1, x2) != 1:
            raise ValueError(
                f"{type(self).__name__} needs a base kernel with one output per row. Give each output "
                "its own row, with an index column for an IndexKernel inside the base kernel."
            )
        if x1.dtype.itemsize < 4:
            # Features from a network under autocast.
            x1, x2 = (x1.float(),) * 2 if x1 is x2 else (x1.float(), x2.float())
        if diag:
            return self.base_kernel(x1, x2, diag=True)
        return DeferredLinearOperator(x1, x2, x1.new_ones(1, 1), handle=KernelHandle(self))

    def __call__(self, x1: Tensor, x2: Tensor | None = None, diag: bool = False, **params: Any) -> Any:
        # Sums and products call their parts with lazy evaluation off; a ScaleKernel calls `forward`.
        if not diag and settings.lazily_evaluate_kernels.off():
            self.refuse_composition()
        result = super().__call__(x1, x2, diag=diag, **params)
        return result if diag else LazyApproximation(result.x1, result.x2, kernel=self, **params)

    def refuse_composition(self) -> NoReturn:
        """Raise the error for a use that would bypass the approximation."""
        name = type(self).__name__
        raise ValueError(
            f"{name} must be the outermost kernel of an ExactGP with a Gaussian likelihood, with "
            "lazily_evaluate_kernels on, and its output must reach the MultivariateNormal unchanged. "
            f"Compose inside it, as in {name}(ScaleKernel(a) + b * c, ...), where active_dims gives each "
            "part its columns. For entries of the kernel matrix, call its base_kernel."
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
