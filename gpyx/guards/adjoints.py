"""What every hand-written backward pass has in common."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import is_legacy_batchedtensor
from torch.utils.checkpoint import checkpoint

type Gradients = tuple[Tensor | None, ...]

type Plain = tuple[Callable[..., Sequence[Tensor]], Sequence[Tensor | None]]
"""A differentiable function that returns a tuple, and its inputs: the last arguments of `forward`."""


def recomputed[Result](function: Callable[..., Result], *arguments: Any, **options: Any) -> Result:
    """`function(*arguments)`, which a backward pass calls again instead of keeping its record."""
    # Even with nothing to record, `checkpoint` would spend over a second on importing torch's compiler.
    if not torch.is_grad_enabled():
        return function(*arguments)
    return checkpoint(function, *arguments, use_reentrant=False, **options)


class Adjoint(torch.autograd.Function):
    """An autograd function whose `backward` is neither differentiable nor vectorised.

    Vectorised Jacobians call that once for each cotangent. If its gradients are differentiated, the slower
    `plain` version is evaluated, and without one there is an error. Torch's `once_differentiable` would let
    `autograd.grad` return a second derivative that lacks this function's term.
    """

    @staticmethod
    def plain(ctx: Any) -> Plain | None:
        """What `forward` computed."""
        return None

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
            if any(map(is_legacy_batchedtensor, cotangents)):
                return _one_by_one(guarded, ctx, cotangents)
            with torch.no_grad():
                gradients = backward(ctx, *cotangents)
            gradients = gradients if isinstance(gradients, tuple) else (gradients,)
            if not torch.is_grad_enabled():
                return gradients
            function, inputs = cls.plain(ctx) or (None, ctx.anchors)
            return _Gradients.apply(function, gradients, len(inputs), *inputs, *cotangents)

        cls.forward, cls.backward = staticmethod(anchored), staticmethod(guarded)  # type: ignore[method-assign]


class _Gradients(torch.autograd.Function):
    """Makes gradients that are already known a function of an `Adjoint`'s inputs and cotangents."""

    @staticmethod
    def forward(ctx: Any, function: Any, gradients: Gradients, num_inputs: int, *sources: Any) -> Gradients:
        ctx.function, ctx.num_inputs = function, num_inputs
        ctx.save_for_backward(*sources)
        return tuple(None if part is None else part.detach() for part in gradients)

    @staticmethod
    def backward(ctx: Any, *by_gradients: Tensor | None) -> Gradients:
        if ctx.function is None:
            raise RuntimeError(
                "gpyx has first derivatives only of this quantity. For its Hessian, take differences of "
                "the gradient."
            )
        count, has_graph = ctx.num_inputs, torch.is_grad_enabled()
        with torch.enable_grad():
            # Views, so that a source that was computed from another does not add to that one's gradient.
            views = [part if part is None else part.view_as(part) for part in ctx.saved_tensors]
            first = _grad(ctx.function(*views[:count]), views[:count], views[count:], True)
            return None, None, None, *_grad(first, views, by_gradients[-count:], has_graph)


def _grad(
    outputs: Sequence[Any], inputs: Sequence[Any], cotangents: Sequence[Any], has_graph: bool
) -> Gradients:
    """`autograd.grad` for lists that may hold None, and tensors without a graph."""

    def is_live(tensor: Tensor | None) -> bool:
        return tensor is not None and tensor.requires_grad

    pairs = [
        (end, by) for end, by in zip(outputs, cotangents, strict=True) if is_live(end) and by is not None
    ]
    if not pairs:
        return (None,) * len(inputs)
    (ends, weights), wanted = zip(*pairs, strict=True), list(filter(is_live, inputs))
    found = iter(torch.autograd.grad(ends, wanted, weights, create_graph=has_graph, allow_unused=True))
    return tuple(next(found) if is_live(part) else None for part in inputs)


def _one_by_one(backward: Callable[..., Gradients], ctx: Any, cotangents: Sequence[Tensor]) -> Gradients:
    level = 1  # that of `autograd.grad(is_grads_batched=True)`
    count = max(len(torch._remove_batch_dim(part, level, 1, 0)) for part in cotangents)
    stacks = [torch._remove_batch_dim(part, level, count, 0) for part in cotangents]
    results = zip(*(backward(ctx, *parts) for parts in zip(*stacks, strict=True)), strict=True)
    return tuple(
        None if parts[0] is None else torch._add_batch_dim(torch.stack(parts), 0, level) for parts in results
    )
