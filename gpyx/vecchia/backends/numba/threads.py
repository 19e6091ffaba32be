"""How loops are spread over threads.

Plain threads over loops that release the GIL compile faster than Numba's `parallel=True`, survive a fork,
and leave torch's OpenMP settings alone.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

MIN_OPERATIONS_PER_THREAD = 500_000


def in_threads[Result](work: Callable[[int, int], Result], count: int, cost: int) -> list[Result]:
    """Call `work(start, stop)` on equal parts of `range(count)`, whose items take `cost` operations each."""
    parts = max(1, min(torch.get_num_threads(), count, count * cost // MIN_OPERATIONS_PER_THREAD))
    bounds = [count * part // parts for part in range(parts + 1)]
    if parts == 1:
        return [work(0, count)]
    with ThreadPoolExecutor(parts - 1) as pool:
        others = pool.map(work, bounds[1:-1], bounds[2:])
        return [work(0, bounds[1]), *others]
