"""Large products in float32, for float32 models on the many GPUs whose float64 is dozens of times slower.

Operands and results stay float64. Callers estimate what the rounding does to their loss, and use float64
products where that is too much.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from gpyx.guards.adjoints import Adjoint, Plain

ROUNDING = torch.finfo(torch.float32).eps

MAX_ERROR = 1e-3
"""Of the loss, in nats a row."""

FAST_DOUBLE_CARDS = {(6, 0), (7, 0), (8, 0), (9, 0), (10, 0)}
"""The compute capabilities of the P100, V100, A100, H100 and B200, which would gain little or nothing."""

_RUN = 1024


def prefers_single(like: Tensor) -> bool:
    """For a model with this tensor's dtype and device. TF32, if it is on, would leave three digits."""
    return (
        like.dtype == torch.float32
        and like.is_cuda
        and torch.backends.cuda.matmul.fp32_precision != "tf32"
        and torch.cuda.get_device_capability(like.device) not in FAST_DOUBLE_CARDS
    )


@torch.no_grad()
def whitens_in_single(whitener: Tensor, variance: Tensor, noise: Tensor) -> bool:
    """For inv(L), where L L' = k(Z, Z), and the kernel's variance, `(*batch, 1)`, beside each row's noise.

    inv(L) magnifies the rounding of k(Z, x). That shows in what the features leave of a row's variance.
    """
    magnification = torch.linalg.matrix_norm(whitener).unsqueeze(-1) * variance.sqrt()
    return bool((ROUNDING * magnification * (1 + variance / noise) < MAX_ERROR).all())


def single_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, and so its gradient. A sum over many rows is cut into runs, which add up in float64."""
    return _Product.apply(left, right)


class _Product(Adjoint):
    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor) -> Tensor:
        ctx.save_for_backward(left, right)
        return _multiply(left, right)

    @staticmethod
    def backward(ctx: Any, by_product: Tensor) -> tuple[Tensor, Tensor]:
        left, right = ctx.saved_tensors
        by_left, by_right = _multiply(by_product, right.mT), _multiply(left.mT, by_product)
        return by_left.sum_to_size(left.shape), by_right.sum_to_size(right.shape)

    @staticmethod
    def plain(ctx: Any) -> Plain:
        return lambda left, right: (left @ right,), ctx.saved_tensors


def _multiply(left: Tensor, right: Tensor) -> Tensor:
    left, right, length = left.float(), right.float(), left.shape[-1]
    run = max(_RUN, min(left.shape[-2], right.shape[-1]))
    with torch.autocast("cuda", enabled=False):
        if length <= run:
            return (left @ right).double()
        left, right = (pad(side, (0, -length % run)).unflatten(-1, (-1, run)) for side in (left, right.mT))
        return torch.einsum("...irk,...jrk->...rij", left, right).sum(-3, dtype=torch.float64)
