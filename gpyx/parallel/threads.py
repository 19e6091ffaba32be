"""The one thread pool. Each thread gets whole chunks, which scales better than splitting every operation.

Plain threads also serve the compiled loops, which release the GIL: they compile faster than Numba's
`parallel=True`, and survive a fork.
"""

import ctypes
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from threading import Event

import torch

_MAX_THREADS = 1024
"""The pool starts a thread only when none is idle, so that several callers never wait for each other."""


def share_chunks[Result](work: Callable[[Iterable[slice]], Result], chunks: list[slice]) -> list[Result]:
    """Call `work` on a share of `chunks` in each of torch's threads, and return the results in order.

    Of k shares, number i is `chunks[i::k]`. `work` must need no gradients. If k > 1, torch runs on one thread
    inside it. After an error or Ctrl-C, every share ends at its next chunk.
    """
    count = min(torch.get_num_threads(), len(chunks))
    if count <= 1:
        return [work(chunks)]
    has_failed, is_inference = Event(), torch.is_inference_mode_enabled()

    def run(index: int) -> Result:
        num_threads = torch.get_num_threads()
        try:
            _set_own_threads(1)
            with torch.inference_mode(is_inference), torch.no_grad():
                return work(chunk for chunk in chunks[index::count] if not has_failed.is_set())
        except BaseException:
            has_failed.set()
            raise
        finally:
            _set_own_threads(num_threads)

    others = []
    try:
        for index in range(1, count):
            others.append(_pool(os.getpid()).submit(run, index))
        return [run(0), *(other.result() for other in others)]
    except BaseException:
        has_failed.set()
        wait(others)
        raise


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, since a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(_MAX_THREADS, "gpyx")


def _set_own_threads(count: int) -> None:
    for setter in _thread_setters():
        setter(count)


@cache
def _thread_setters() -> list[Callable[[int], object]]:
    """The half of `torch.set_num_threads` that acts on the calling thread, where torch's build exposes it.

    The other half sets the count that each thread adopts for good when it first uses torch.
    """
    library = ctypes.PyDLL(torch._C.__file__)
    if not hasattr(library, "omp_set_num_threads"):
        return [torch.set_num_threads]
    names = "omp_set_num_threads", "MKL_Set_Num_Threads_Local"
    return [getattr(library, name) for name in names if hasattr(library, name)]
