"""Large products in float32, for float32 models on the many GPUs whose float64 is dozens of times slower.

Operands and results stay float64. Callers estimate what the rounding does to their loss, and use float64
products where that is too much.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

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


def single_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`. A sum over many rows is cut into runs, which are added in float64."""
    left, right, length = left.float(), right.float(), left.shape[-1]
    run = max(_RUN, min(left.shape[-2], right.shape[-1]))
    with torch.autocast("cuda", enabled=False):
        if length <= run:
            return (left @ right).double()
        left, right = (pad(side, (0, -length % run)).unflatten(-1, (-1, run)) for side in (left, right.mT))
        return torch.einsum("...irk,...jrk->...rij", left, right).sum(-3, dtype=torch.float64)
