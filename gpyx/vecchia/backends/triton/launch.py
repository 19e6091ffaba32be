"""Starting a kernel, and the rules that keep the kernels right where Triton's interpreter cannot tell.

- Offsets are int64: program numbers and stored indices are widened before they are multiplied.
- No launch reads an address that it writes. Programs write to different addresses, or add atomically.
- No float is passed as an argument or assigned to a name, since the compiler would round it to float32.
- The compiler makes a constant of an integer argument that is 1, so no method is called on one.
- Grids have one axis, since CUDA limits the others to 65,535.
"""

from typing import Any

import torch
from torch import Tensor

OPTIONS = {"enable_fp_fusion": True, "num_stages": 1}
"""No kernel relies on how a product is rounded. Prefetching for loops would only take shared memory."""


def launch(kernel: Any, programs: int, result: Tensor, *arguments: Any, **options: Any) -> None:
    """Queue `kernel(result, *arguments)` on the current stream of `result`'s device."""
    # Triton uses the current device, wherever the arguments are.
    with torch.cuda.device_of(result):
        kernel[(programs,)](result, *arguments, **options, **OPTIONS)


def floats(tensor: Tensor) -> Tensor:
    """As the kernels address it: float64, and row by row."""
    return tensor.detach().double().contiguous()
