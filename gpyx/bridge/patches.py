"""The four places where GPyTorch would act on a gpyx operator without asking it.

Importing gpyx wraps each of these methods. A wrapper acts only on gpyx's kernels and operators, and passes
every other call on unchanged.
"""

from collections.abc import Callable
from functools import reduce, wraps
from typing import Any

from gpytorch import settings
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.kernels import IndexKernel, Kernel, ProductKernel, ScaleKernel
from linear_operator import LinearOperator
from linear_operator.operators import BlockLinearOperator, MaskedLinearOperator
from torch import Tensor

from gpyx.bridge.deferred import DeferredLinearOperator, IndependentOutputs
from gpyx.bridge.noise import MaskableLinearOperator
from gpyx.bridge.wrapper import ApproximationKernel
from gpyx.kernels.tree import computes
from gpyx.linalg.operator import StructuredLinearOperator


def install() -> None:
    """Wrap the methods. Doing so twice is harmless."""
    _wrap(Kernel, "__call__", _call)
    _wrap(LinearOperator, "mul", _mul)
    _wrap(MultivariateNormal, "log_prob", _log_prob)
    _wrap(MultitaskMultivariateNormal, "from_batch_mvn", _from_batch_mvn)


def _wrap(owner: type, name: str, wrapper: Callable[..., Any]) -> None:
    attribute = vars(owner)[name]
    stock = attribute.__func__ if isinstance(attribute, classmethod) else attribute

    @wraps(stock)
    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(stock, *args, **kwargs)

    setattr(owner, name, method if stock is attribute else classmethod(method))


def _call(stock: Callable[..., Any], kernel: Kernel, *args: Any, **kwargs: Any) -> Any:
    """Scales and index kernels around a gpyx kernel give its placeholder, not GPyTorch's."""
    if not _keeps_approximation(kernel):
        return stock(kernel, *args, **kwargs)
    is_readable = settings.lazily_evaluate_kernels.on()
    with settings.lazily_evaluate_kernels(True):
        lazy = stock(kernel, *args, **kwargs)
        if isinstance(lazy, Tensor):
            return lazy
        deferred = _placeholder(
            kernel, lazy.x1, lazy.x2, last_dim_is_batch=lazy.last_dim_is_batch, **lazy.params
        )
        return deferred.with_handle(is_readable=is_readable)


def _keeps_approximation(kernel: Kernel) -> bool:
    if isinstance(kernel, ScaleKernel):
        return computes(kernel, ScaleKernel) and _keeps_approximation(kernel.base_kernel)
    if isinstance(kernel, ProductKernel) and computes(kernel, ProductKernel):
        others = [part for part in kernel.kernels if not computes(part, IndexKernel)]
        return len(others) == 1 and _keeps_approximation(others[0])
    return isinstance(kernel, ApproximationKernel)


def _placeholder(kernel: Kernel, x1: Tensor, x2: Tensor, **params: Any) -> DeferredLinearOperator:
    if isinstance(kernel, ScaleKernel):
        return _placeholder(kernel.base_kernel, x1, x2, **params).mul(kernel.outputscale[..., None, None])
    if isinstance(kernel, ProductKernel):
        parts = sorted(kernel.kernels, key=lambda part: isinstance(part, IndexKernel))
        _require_one_selection(parts[0])
        return reduce(DeferredLinearOperator.mul, (part(x1, x2, **params) for part in parts))
    return kernel.forward(x1, x2, **params)


def _require_one_selection(kernel: Kernel) -> None:
    """BoTorch's `MultiTaskGP` sets the `active_dims` of a kernel that shows none, unaware of the base's."""
    wrapper = next(part for part in kernel.modules() if isinstance(part, ApproximationKernel))
    if kernel.active_dims is not None and wrapper.base_kernel.active_dims is not None:
        name = type(wrapper).__name__
        raise ValueError(
            f"In a product with an IndexKernel, give active_dims to {name} and not to its base kernel."
        )


def _mul(stock: Callable[..., Any], operator: LinearOperator, other: Any) -> LinearOperator:
    """The second factor of a product is not otherwise told that it is one."""
    return other.mul(operator) if isinstance(other, DeferredLinearOperator) else stock(operator, other)


def _log_prob(stock: Callable[..., Any], normal: MultivariateNormal, value: Tensor) -> Tensor:
    """Importing BoTorch switches the fast `log_prob` off as inexact. Ours is exact; the other, dense."""
    covariance = normal.lazy_covariance_matrix if normal.islazy else None
    match covariance:
        case MaskedLinearOperator(base=MaskableLinearOperator() as whole, row_eq_col_mask=True):
            normal = MultivariateNormal(normal.loc, whole.restricted(covariance.row_mask))
        case _ if not _is_direct(covariance):
            return stock(normal, value)
    fast = settings.fast_computations
    with fast(fast.covar_root_decomposition.on(), log_prob=True, solves=fast.solves.on()):
        return stock(normal, value)


def _is_direct(covariance: LinearOperator | None) -> bool:
    if isinstance(covariance, BlockLinearOperator):
        return _is_direct(covariance.base_linear_op)
    return isinstance(covariance, StructuredLinearOperator | DeferredLinearOperator)


def _from_batch_mvn(stock: Callable[..., Any], cls: type, batch_mvn: Any, task_dim: int = -1) -> Any:
    """GPyTorch's block operator would hide the placeholder from the noise and from predictions."""
    covariance, shape = batch_mvn.lazy_covariance_matrix, batch_mvn.batch_shape
    if type(covariance) is not DeferredLinearOperator or not shape or task_dim not in (-1, len(shape) - 1):
        return stock(cls, batch_mvn, task_dim)
    members = covariance.expand(*shape, -1, -1)
    return cls(
        batch_mvn.mean.expand(*shape, -1).mT, IndependentOutputs(*members._args, handle=members.handle)
    )
