"""Timing, memory, scores and the stock model that every benchmark shares."""

import argparse
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import gpytorch
import numpy as np
import torch
from linear_operator.operators import DiagLinearOperator

import gpyx

THREADS = 2


class StockGP(gpytorch.models.ExactGP):
    def __init__(self, x, y, kernel):
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.mean_module = gpytorch.means.ZeroMean()
        self.covar_module = kernel
        self.to(x)

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))

    def step(self) -> float:
        """One loss and backward through the stock MLL. Returns the total negative log-likelihood."""
        self.zero_grad()
        mll = gpytorch.mlls.ExactMarginalLogLikelihood(self.likelihood, self)
        loss = -mll(self(*self.train_inputs), self.train_targets)
        loss.backward()
        return loss.item() * len(self.train_targets)


def timed(work: Callable):
    """Return the seconds that one call takes, and its result."""
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def median_time(work: Callable, repeats: int = 5) -> float:
    """Median seconds of `repeats` calls, after one that warms the caches."""
    work()
    return float(np.median([timed(work)[0] for _ in range(repeats)]))


def with_peak_memory(work: Callable, *args):
    """Run `work(*args)` in a fresh process. Returns its result and the peak resident GB (Linux only)."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_run_and_measure, work, *args).result()


def _run_and_measure(work, *args):
    torch.set_num_threads(THREADS)
    result = work(*args)
    kibibytes = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    return result, int(kibibytes) * 1024 / 1e9


def normal_scores(y, mean, variance) -> dict[str, float]:
    """`gpyx.scores` of any package's means and variances."""
    covariance = DiagLinearOperator(torch.as_tensor(variance))
    return gpyx.scores(gpyx.Prediction(torch.as_tensor(mean), [covariance]), y)


def scores(y, mean, variance) -> str:
    """RMSE, log loss, CRPS and coverage of the 95% intervals."""
    template = "RMSE {rmse:.3f}, log loss {log_loss:.3f}, CRPS {crps:.3f}, coverage {coverage:.3f}"
    return template.format(**normal_scores(y, mean, variance))


def wave(n, d, device="cpu"):
    """Seeded uniform inputs, and a smooth function of two columns with noise."""
    torch.manual_seed(0)
    x = torch.rand(n, d, dtype=torch.float64)
    y = (6 * x[:, 0]).sin() * (3 * x[:, -1]).cos() + 0.1 * torch.randn(n)
    return x.to(device), y.to(device)


def main(sections: dict[str, Callable], data_sections: dict[str, Callable]) -> None:
    """Run the sections named on the command line. Those in `data_sections` take the data folder."""
    parser = argparse.ArgumentParser()
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(sections | data_sections)}")
    parser.add_argument("--data", type=Path, help="folder of .npz data sets; see docs/benchmarks.md")
    arguments = parser.parse_args()
    available = sections | (data_sections if arguments.data else {})
    if unknown := set(arguments.sections) - set(available):
        parser.error(f"unknown, or in need of --data: {', '.join(sorted(unknown))}")
    torch.set_num_threads(THREADS)
    for name in arguments.sections or available:
        print(f"## {name}", flush=True)
        available[name](*([arguments.data] if name in data_sections else []))
