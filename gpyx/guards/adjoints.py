"""What every hand-written backward pass has in common."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._C._functorch import is_legacy_batchedtensor

type Gradients = tuple[Tensor | None, ...]


class Adjoint(torch.autograd.Function):
    """An autograd function whose `backward` is neither differentiable nor vectorised.

    Vectorised Jacobians call it once for each cotangent. Under `create_graph=True` its gradients are right,
    and raise an error if they are differentiated, unless the subclass defines `plain_backward`: a slower
    one in differentiable torch. Torch's `once_differentiable` would let `autograd.grad` return a second
    derivative that lacks this function's term.
    """

    plain_backward: Callable[..., Gradients] | None = None

    def __init_subclass__(cls) -> None:
        forward, backward = cls.forward, cls.backward

        @wraps(forward)
        def anchored(ctx: Any, *args: Any) -> Any:
            # Empty copies lead to the inputs in the graph, without keeping their memory.
            with torch.enable_grad():
                pairs = zip(args, ctx.needs_input_grad, strict=True)
                ctx.anchors = [arg.as_strided((0,), (1,)).clone() for arg, is_needed in pairs if is_needed]
            return forward(ctx, *args)

        @wraps(backward)
        def guarded(ctx: Any, *cotangents: Tensor) -> Gradients:
            if torch.is_grad_enabled() and cls.plain_backward is not None:
                return cls.plain_backward(ctx, *cotangents)
            with torch.no_grad():
                is_vectorised = any(map(is_legacy_batchedtensor, cotangents))
                gradients = (
                    _one_by_one(backward, ctx, cotangents) if is_vectorised else backward(ctx, *cotangents)
                )
            if not torch.is_grad_enabled():
                return gradients
            sources = [*ctx.anchors, *cotangents]
            return tuple(part if part is None else part + _Refusal.apply(*sources) for part in gradients)

        cls.forward, cls.backward = staticmethod(anchored), staticmethod(guarded)  # type: ignore[method-assign]


def pulled_back(function: Callable[..., Any], inputs: Sequence[Tensor | None], cotangents: Any) -> Gradients:
    """For a `plain_backward`: the differentiable gradients by `inputs` of `function(*inputs)`."""
    # Views, so that an input that was computed from another does not add to that one's gradient.
    views = [part.view_as(part) if part is not None and part.requires_grad else part for part in inputs]
    outputs = function(*views)
    live = [pair for pair in zip(outputs, cotangents, strict=True) if pair[0].requires_grad]
    wanted = [part for part in views if part is not None and part.requires_grad]
    ends, weights = zip(*live, strict=True)
    found = iter(torch.autograd.grad(ends, wanted, weights, create_graph=True, allow_unused=True))
    return tuple(next(found) if part is not None and part.requires_grad else None for part in views)


def _one_by_one(backward: Callable[..., Gradients], ctx: Any, cotangents: Sequence[Tensor]) -> Gradients:
    level = 1  # that of `autograd.grad(is_grads_batched=True)`
    count = max(len(torch._remove_batch_dim(part, level, 1, 0)) for part in cotangents)
    stacks = [torch._remove_batch_dim(part, level, count, 0) for part in cotangents]
    results = zip(*(backward(ctx, *parts) for parts in zip(*stacks, strict=True)), strict=True)
    return tuple(
        None if parts[0] is None else torch._add_batch_dim(torch.stack(parts), 0, level) for parts in results
    )


class _Refusal(torch.autograd.Function):
    """A zero that depends on its arguments, and cannot be differentiated."""

    @staticmethod
    def forward(ctx: Any, *sources: Tensor) -> Tensor:
        return torch.zeros((), device="cpu")

    @staticmethod
    def backward(ctx: Any, by_zero: Tensor) -> NoReturn:
        raise RuntimeError(
            "gpyx has second derivatives of predictions by the test inputs, but first derivatives only of "
            "this. For a Hessian, take differences of the gradient."
        )


def first_order(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Refuse to be differentiated."""

    @wraps(backward)
    def checked(ctx: Any, *cotangents: Any) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError("gpyx has first derivatives only, so create_graph=True is refused.")
        return backward(ctx, *cotangents)

    return checked
