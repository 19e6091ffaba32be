"""What every hand-written backward pass has in common."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch


def first_order(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Refuse to be differentiated.

    Torch's `once_differentiable` would let `autograd.grad` return a second derivative that lacks this term.
    """

    @wraps(backward)
    def checked(ctx: Any, *cotangents: Any) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "gpyx has first derivatives only, so create_graph=True is refused. "
                "For a Hessian, take differences of the gradient."
            )
        return backward(ctx, *cotangents)

    return checked
