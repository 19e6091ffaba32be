"""Each method on a GPU, beside GPyTorch's SGPR, SVGP and VNNGP on the same card, and the targets for an H100.

`--device cpu --rows 2000 --budget 1` runs the same code without a GPU.
"""

import argparse
import time

import gpytorch
import torch
from gpytorch.kernels import InducingPointKernel, MaternKernel, ScaleKernel

import gpyx
from benchmarks import deep_kernels
from benchmarks.harness import StockGP, median_time, scores, timed, wave

NUM_NEIGHBORS, NUM_INDUCING = 30, 500
ROWS_PER_PREDICTION = 2**14  # of the peers, which hold the whole cross-covariance


def finished(work, device):
    """`work`, made to wait for all that it has queued on the GPU."""

    def call():
        result = work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return result

    return call


def measure(name, step, device):
    """Print the median time of a step, or that it does not fit."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    try:
        first, _ = timed(finished(step, device))
        seconds = median_time(finished(step, device), 3)
    except torch.OutOfMemoryError:
        print(f"{name}: out of memory. Try fewer --rows.", flush=True)
        return
    memory = f", {torch.cuda.max_memory_allocated(device) / 1e9:.1f} GB" if device.type == "cuda" else ""
    print(f"{name}: {1000 * seconds:.1f} ms (first {first:.1f} s){memory}", flush=True)


def matern(d):
    return ScaleKernel(MaternKernel(1.5, ard_num_dims=d))


def vecchia_steps(n, device, budget):
    """Loss and gradient in float64. The target, for a million rows and the nearest neighbours: 50 ms."""
    kernels = {
        "Nearest neighbours": (2, matern(2), {"neighbors": "nearest"}),
        "The same, with 200 knots": (2, matern(2), {"neighbors": "nearest", "rank": 200}),
        "The same, any kernel (RQ)": (2, gpytorch.kernels.RQKernel(), {"neighbors": "nearest"}),
        "The same, in 16 dimensions": (16, matern(16), {"neighbors": "nearest"}),
        "Defaults": (2, matern(2), {}),
    }
    for name, (d, base, options) in kernels.items():
        kernel = gpyx.VecchiaKernel(base, NUM_NEIGHBORS, **options)
        measure(name, StockGP(*wave(n, d, device), kernel).step, device)


def low_rank_steps(n, device, budget):
    """Loss and gradient with 500 points in 8 dimensions. The target: FIC twice as fast as SGPR."""
    for dtype in torch.float64, torch.float32:
        x, y = (part.to(dtype) for part in wave(n, 8, device))
        points = x[:NUM_INDUCING]
        fic = StockGP(x, y, gpyx.FICKernel(matern(8), points, learn_inducing_points=True))
        rvm = StockGP(x[: n // 2], y[: n // 2], gpyx.RVMKernel(matern(8), points, prune_every=None))
        sgpr = StockGP(x, y, matern(8))
        sgpr.covar_module = InducingPointKernel(sgpr.covar_module, points.clone(), sgpr.likelihood)
        for name, model in {"FIC": fic, "RVM, half of the rows": rvm, "SGPR": sgpr}.items():
            measure(f"{name}, {dtype}", model.step, device)


def whole_jobs(n, device, budget):
    """Set-up, fit and as many predictions as rows. The target, for Vecchia and a million rows: 20 s."""
    (x, new_x), (y, new_y) = (part.chunk(2) for part in wave(2 * n, 2, device))

    def ours(model):
        gpyx.fit(model)
        prediction = model.predict(new_x)
        return prediction.mean, prediction.variance

    def peer(set_up):
        with torch.device(device):
            model, next_loss, optimizers = set_up(x, y)
        model.to(x).train()
        end = time.perf_counter() + budget
        while time.perf_counter() < end:
            model.zero_grad()
            finished(next_loss().backward, device)()
            for optimizer in optimizers:
                optimizer.step()
        model.eval()
        with torch.no_grad():
            outputs = (model.likelihood(model(part)) for part in new_x.split(ROWS_PER_PREDICTION))
            return list(map(torch.cat, zip(*((part.mean, part.variance) for part in outputs), strict=True)))

    jobs = {
        "VecchiaGP": lambda: ours(gpyx.VecchiaGP(x, y)),
        "FICGP": lambda: ours(gpyx.FICGP(x, y, num_inducing=256, active_set="kmeans")),
        f"SGPR, trained for {budget:g} s": lambda: peer(deep_kernels.sgpr),
        f"SVGP, trained for {budget:g} s": lambda: peer(deep_kernels.svgp),
        f"VNNGP, trained for {budget:g} s": lambda: peer(deep_kernels.vnngp),
    }
    for name, job in jobs.items():
        try:
            seconds, moments = timed(finished(job, device))
        except torch.OutOfMemoryError:
            print(f"{name}: out of memory. Try fewer --rows.", flush=True)
        else:
            print(
                f"{name}: {seconds:.1f} s, {scores(*(part.cpu() for part in (new_y, *moments)))}", flush=True
            )


if __name__ == "__main__":
    sections = {section.__name__: section for section in (vecchia_steps, low_rank_steps, whole_jobs)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", choices=sections)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--budget", type=float, default=20, help="seconds of training for each peer")
    arguments = parser.parse_args()
    if arguments.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device.")
    card = torch.cuda.get_device_name(arguments.device) if arguments.device.type == "cuda" else "the CPU"
    for name in arguments.sections or sections:
        print(f"## {name}: {arguments.rows:,} rows on {card}\n{sections[name].__doc__}", flush=True)
        sections[name](arguments.rows, arguments.device, arguments.budget)
