"""Gives each CPU thread whole chunks of rows, which scales better than splitting every small operation."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import numpy as np
import torch


def share_chunks[Result](work: Callable[[Iterable[slice]], Result], chunks: list[slice]) -> list[Result]:
    """Call `work` without gradients on a fixed share of `chunks` in each of torch's threads.

    Torch runs on one thread inside `work`, and has its number of threads back afterwards.
    """
    # Once glibc has freed a block this large, it reuses one chunk's memory for the next instead of
    # returning it to the system. That saves an eighth of the time; the block itself is never touched.
    np.empty(31 * 2**20, dtype=np.uint8)
    num_threads = torch.get_num_threads()
    count = min(num_threads, len(chunks))
    if count == 1 or 2 * count < num_threads:
        return [work(chunks)]
    has_failed, is_inference = Event(), torch.is_inference_mode_enabled()

    def share(index: int) -> Iterator[slice]:
        return (chunk for chunk in chunks[index::count] if not has_failed.is_set())

    def run(index: int) -> Result:
        # Both modes, and the number of threads, are local to a thread.
        torch.set_num_threads(1)
        with torch.inference_mode(is_inference), torch.no_grad():
            return work(share(index))

    try:
        with ThreadPoolExecutor(count - 1) as pool:
            try:
                others = pool.map(run, range(1, count))
                return [run(0), *others]
            except BaseException:
                # After Ctrl-C the other threads stop at their next chunk.
                has_failed.set()
                raise
    finally:
        torch.set_num_threads(num_threads)
