"""Runs a compiled loop in short pieces, since Python can answer Ctrl-C only between two calls.

Plain threads over loops that release the GIL compile faster than Numba's `parallel=True`, and survive a fork.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpyx.parallel.threads import share_chunks

MIN_OPERATIONS_PER_THREAD = 500_000
MAX_OPERATIONS_PER_PIECE = 2**24
"""Some hundredths of a second."""


def pieces(count: int, cost: int, num_threads: int = 1) -> list[slice]:
    """Equal parts of `range(count)`, whose items take about `cost` operations each."""
    parts = num_threads * (1 + count * cost // (num_threads * MAX_OPERATIONS_PER_PIECE))
    parts = max(1, min(parts, count, count * cost // MIN_OPERATIONS_PER_THREAD))
    return [slice(count * part // parts, count * (part + 1) // parts) for part in range(parts)]


def in_turn(loop: Callable[..., Any], count: int, cost: int, *arguments: Any) -> None:
    """Call `loop(start, stop, *arguments)` on one piece after another."""
    for piece in pieces(count, cost):
        loop(piece.start, piece.stop, *arguments)


def in_threads(
    loop: Callable[..., Any], count: int, cost: int, *arguments: Any, sums: Sequence[Any] = ()
) -> list[Tensor]:
    """`in_turn` on all threads. Each has its own zeros of the shapes `sums` as the loop's last arguments.

    Returns:
        Those arrays, added over the threads.
    """

    def work(share: Iterable[slice]) -> list[np.ndarray]:
        own = [np.zeros(shape) for shape in sums]
        for piece in share:
            loop(piece.start, piece.stop, *arguments, *own)
        return own

    shares = share_chunks(work, pieces(count, cost, torch.get_num_threads()))
    return [torch.from_numpy(sum(others, first)) for first, *others in zip(*shares, strict=True)]
