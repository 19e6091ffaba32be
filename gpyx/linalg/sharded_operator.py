"""A covariance that is not built for as long as only its likelihood is wanted."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from linear_operator import LinearOperator
from torch import Tensor

from gpyx.guards.inference_mode import as_when_made, lasting_tensors
from gpyx.linalg.operator import StructuredLinearOperator


class Recipe(NamedTuple):
    """`inv_gram_logdet` by a short cut, such as a sum over the ranks, and how to build the whole operator."""

    inv_gram_logdet: Callable[..., tuple[Tensor, Tensor]]
    whole: Callable[[], LinearOperator]


class Waiting:
    """For an operator whose arguments are not all that it depends on. `_whole` is one whose arguments are.

    Stock algorithms send gradients only to the tensors of an operator's representation.
    """

    @property
    def _whole(self) -> Any:
        raise NotImplementedError

    def evaluate_kernel(self) -> Self:
        return self

    def representation(self) -> tuple[Tensor, ...]:
        return self._whole.representation()

    def representation_tree(self) -> Any:
        return self._whole.representation_tree()

    def detach(self) -> LinearOperator:
        return self._whole.detach()


class ShardedLinearOperator(Waiting, StructuredLinearOperator):
    """Takes the recipe's short cut to quadratic forms and the log-determinant, and else builds the whole.

    Args:
        like: `(*batch, n, 0)`. It sets the shape, the dtype and the device.
    """

    def __init__(self, like: Tensor, *, recipe: Recipe) -> None:
        LinearOperator.__init__(self, like, recipe=recipe)
        self._like, self._recipe, self._has_graph = like, recipe, torch.is_grad_enabled()

    @cached_property
    def _whole(self) -> Any:
        with as_when_made(self._has_graph):
            whole = self._recipe.whole()
            whole = (
                whole if (whole.dtype, whole.device) == (self.dtype, self.device) else whole.to(self._like)
            )
            return whole if whole.shape == self.shape else whole.expand(self.shape)

    def inv_gram_logdet(self, columns: Tensor) -> tuple[Tensor, Tensor]:
        return self._by_recipe(columns)

    @lasting_tensors()
    def _by_recipe(self, columns: Tensor, **hints: Any) -> tuple[Tensor, Tensor]:
        batch_shape = torch.broadcast_shapes(self.batch_shape, columns.shape[:-2])
        gram, logdet = self._recipe.inv_gram_logdet(columns.expand(*batch_shape, -1, -1), **hints)
        return gram.to(self.dtype), logdet.to(self.dtype).expand(batch_shape)

    def _inv_matmul(self, columns: Tensor) -> Tensor:
        return self._whole.solve(columns)

    def _matmul(self, rhs: Tensor) -> Tensor:
        return self._whole @ rhs

    def _root(self) -> LinearOperator:
        return self._whole.root_decomposition().root

    def _inv_root(self) -> LinearOperator:
        return self._whole.root_inv_decomposition().root

    def _diagonal(self) -> Tensor:
        return self._whole.diagonal()

    def _getitem(self, *indices: Any) -> LinearOperator:
        return self._whole._getitem(*indices)

    def _get_indices(self, *indices: Tensor) -> Tensor:
        return self._whole._get_indices(*indices)

    def _permute_batch(self, *dims: int) -> LinearOperator:
        return self._whole._permute_batch(*dims)

    def _unsqueeze_batch(self, dim: int) -> LinearOperator:
        return self._whole._unsqueeze_batch(dim)

    def _expand_batch(self, batch_shape: torch.Size) -> Self:
        return type(self)(self._like.expand(*batch_shape, -1, -1), recipe=self._recipe)

    def _size(self) -> torch.Size:
        return torch.Size((*self._like.shape[:-1], self._like.shape[-2]))
