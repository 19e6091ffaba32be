"""Batches as loops over their members, each of which has its own plan."""

from collections.abc import Callable, Sequence
from itertools import product

import torch
from torch import Tensor


def compact(tensor: Tensor, event_dims: int) -> Tensor:
    """A view in which the batch axes that were made by expanding have size one."""
    strides = tensor.stride()[: tensor.dim() - event_dims]
    return (
        tensor[tuple(slice(None) if stride else slice(1) for stride in strides)] if 0 in strides else tensor
    )


class Members:
    """The distinct models of a batch. Along any other batch axis, data are copies for the same model."""

    def __init__(self, *batch_shapes: Sequence[int]) -> None:
        self.shape = torch.broadcast_shapes(*batch_shapes)
        self.indices = list(product(*map(range, self.shape)))

    def unbind(self, tensor: Tensor, event_dims: int) -> Sequence[Tensor]:
        """Each member's part of a tensor that broadcasts to the members' shape."""
        event = tensor.shape[tensor.dim() - event_dims :]
        if len(self.indices) == 1:
            return [tensor.reshape(event)]
        return tensor.expand((*self.shape, *event)).reshape(len(self.indices), *event).unbind()

    def stack(self, parts: Sequence[Tensor]) -> Tensor:
        """The inverse of `unbind`. One member is not copied."""
        stacked = parts[0] if len(parts) == 1 else torch.stack(list(parts))
        return stacked.reshape((*self.shape, *parts[0].shape))

    def map(self, function: Callable[..., Sequence[Tensor]], *matrices: Tensor) -> list[Tensor]:
        """Call `function(member number, *parts)`, from and to tensors `(copies, rows, columns)`.

        Returns:
            The results, each `(*batch, rows, columns)` for the batch shape of the members and the matrices.
        """
        batch_shape = torch.broadcast_shapes(self.shape, *(matrix.shape[:-2] for matrix in matrices))
        skipped = len(batch_shape) - len(self.shape)
        own = [skipped + axis for axis, size in enumerate(self.shape) if size > 1]
        front = list(range(len(own)))
        moved = [matrix.expand(*batch_shape, -1, -1).movedim(own, front) for matrix in matrices]
        count, moved_shape = len(self.indices), moved[0].shape[:-2]
        parts = [
            part.reshape(count, moved_shape.numel() // count, *part.shape[-2:]).unbind() for part in moved
        ]
        results = [function(number, *part) for number, part in enumerate(zip(*parts, strict=True))]
        stacks = map(torch.stack, zip(*results, strict=True))
        return [stack.reshape(*moved_shape, *stack.shape[-2:]).movedim(front, own) for stack in stacks]
