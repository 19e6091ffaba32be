"""One process against two, each with one thread, over gloo on loopback. Linux only.

Working memory is a rank's peak above what it held with the data loaded and the code warmed up.
"""

import os
import tempfile
from functools import partial
from pathlib import Path

import torch
from gpytorch.kernels import MaternKernel, RBFKernel, ScaleKernel
from torch import distributed, multiprocessing

import gpyx
from benchmarks.harness import StockGP, main, timed, wave


def vecchia(n=400_000):
    """Loss and backward: n = 400,000, d = 2, 30 neighbours. The first step also builds the plan."""
    return StockGP(
        *wave(n, 2), gpyx.VecchiaKernel(ScaleKernel(MaternKernel(1.5)), 30, neighbors="nearest")
    ).step


def fic(n=100_000):
    """Loss and backward: n = 100,000, d = 8, 500 inducing points."""
    x, y = wave(n, 8)
    return StockGP(x, y, gpyx.FICKernel(ScaleKernel(MaternKernel(2.5, ard_num_dims=8)), x[:500])).step


def rvm(n=30_000):
    """The sequential solver: n = 30,000, d = 2, 2,000 candidates."""
    x, y = wave(n, 2)
    model = StockGP(x, y, gpyx.RVMKernel(RBFKernel(), x[:2000]))
    model.covar_module.base_kernel.lengthscale = 0.1
    return lambda: -gpyx.SequentialSolver(model).solve().log_likelihood


def megabytes(field):
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024 / 1e6


def run_rank(rank, size, folder, problem):
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", (folder / "store").as_uri(), world_size=size, rank=rank)
    with gpyx.sharded():
        problem(3000)()
        work = problem()
        # This resets the process's record of its peak.
        Path("/proc/self/clear_refs").write_text("5")
        resting = megabytes("VmRSS")
        distributed.barrier()
        (first, value), *later = (timed(work) for _ in range(4))
    seconds = sorted(seconds for seconds, _ in later)[1]
    torch.save((first, seconds, megabytes("VmHWM") - resting, value), folder / f"{rank}.pt")
    distributed.destroy_process_group()


def compare(problem):
    print(problem.__doc__)
    rows = []
    for size in 1, 2:
        with tempfile.TemporaryDirectory() as name:
            multiprocessing.spawn(run_rank, (size, Path(name), problem), size)
            by_rank = [torch.load(Path(name) / f"{rank}.pt") for rank in range(size)]
        rows.append([max(column) for column in zip(*by_rank, strict=True)])
        print("{} rank(s): first {:.2f} s, then {:.2f} s, {:.0f} MB a rank".format(size, *rows[-1]))
    first, later, memory, value = (two / one for one, two in zip(*rows, strict=True))
    print(
        f"Two ranks: {1 / later:.2f}x faster ({1 / first:.2f}x at first), {memory:.2f} of the memory; "
        f"the losses differ by {abs(value - 1):.0e}"
    )


if __name__ == "__main__":
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    main({problem.__name__: partial(compare, problem) for problem in (vecchia, fic, rvm)}, {})
