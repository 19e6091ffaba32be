"""Loss and backward on a GPU in float64, beside the plain torch way and the targets for an H100.

`--device cpu --rows 5000` runs the same code without a GPU.
"""

import argparse
from math import log, pi

import torch
from gpytorch.kernels import InducingPointKernel, MaternKernel, ScaleKernel

import gpyx
from benchmarks.harness import StockGP, median_time, timed, wave

NUM_NEIGHBORS, NUM_INDUCING = 30, 1000
BLOCKS_PER_BATCH = 100_000
"""Autograd keeps about ten arrays of a batch's blocks, which is 8 GB."""


def measure(name, step, device):
    """Print and return the median seconds of a step, which includes all that it has queued on the GPU."""

    def finished():
        value = step()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return value

    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    first, value = timed(finished)
    seconds = median_time(finished, 3)
    memory = f", {torch.cuda.max_memory_allocated(device) / 1e9:.1f} GB" if device.type == "cuda" else ""
    print(f"{name}: {1000 * seconds:.0f} ms (first {first:.1f} s){memory}, loss {value:.6f}", flush=True)
    return seconds


def batched_autograd(model):
    """The Vecchia likelihood of the same graph, from gathered blocks and `torch.linalg.cholesky`."""
    (x,), kernel = model.train_inputs, model.covar_module.base_kernel
    order = gpyx.maximin_order(x)
    x, y = x[order], model.train_targets[order]
    rows = torch.arange(len(x), device=x.device)
    blocks = torch.cat([gpyx.ordered_neighbors(x, NUM_NEIGHBORS), rows.unsqueeze(-1)], -1)
    identity = torch.eye(NUM_NEIGHBORS + 1, dtype=x.dtype, device=x.device)

    def terms(block):
        lower = torch.linalg.cholesky(
            kernel(x[block]).to_dense()
            + model.likelihood.noise * identity[: block.shape[-1], : block.shape[-1]]
        )
        whitened = torch.linalg.solve_triangular(lower, y[block].unsqueeze(-1), upper=False)[..., 0]
        return whitened.square() / 2 + lower.diagonal(dim1=-2, dim2=-1).log() + log(2 * pi) / 2

    def step():
        model.zero_grad()
        # The first rows have no full set of neighbours, and are one block together.
        total = terms(rows[:NUM_NEIGHBORS]).sum()
        total.backward()
        for batch in blocks[NUM_NEIGHBORS:].split(BLOCKS_PER_BATCH):
            loss = terms(batch)[:, -1].sum()
            loss.backward()
            total = total.detach() + loss.detach()
        return total.item()

    return step


def vecchia(n, device):
    model = StockGP(*wave(n, 2, device), gpyx.VecchiaKernel(ScaleKernel(MaternKernel(1.5)), NUM_NEIGHBORS))
    ours = measure("VecchiaKernel", model.step, device)
    theirs = measure("Batched autograd", batched_autograd(model), device)
    print(f"{theirs / ours:.1f}x faster. Targets at 1,000,000 rows on an H100: 100 ms, and 5x.")


def fic(n, device):
    x, y = wave(n, 8, device)
    base, points = ScaleKernel(MaternKernel(2.5, ard_num_dims=8)), x[:NUM_INDUCING]
    model = StockGP(x, y, gpyx.FICKernel(base, points, learn_inducing_points=True))
    ours = measure("FICKernel", model.step, device)
    model.covar_module = InducingPointKernel(base, points.clone(), model.likelihood)
    try:
        theirs = measure("InducingPointKernel (the variational bound)", model.step, device)
    except torch.OutOfMemoryError:
        print("InducingPointKernel ran out of memory. Compare them with fewer --rows.")
        return
    print(f"{theirs / ours:.1f}x faster. Target at 1,000,000 rows on an H100: 2x.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--rows", type=int, default=1_000_000)
    arguments = parser.parse_args()
    if arguments.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device.")
    name = torch.cuda.get_device_name(arguments.device) if arguments.device.type == "cuda" else "the CPU"
    for section in vecchia, fic:
        print(f"## {section.__name__}: {arguments.rows:,} rows on {name}", flush=True)
        section(arguments.rows, arguments.device)
