"""KL divergence from the exact GP against the time of a loss and backward, across the Vecchia family.

Run `python -m benchmarks.vecchia_accuracy --output accuracy.png`.
"""

import argparse
from itertools import product
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from gpytorch.kernels import MaternKernel, ScaleKernel
from matplotlib.ticker import NullFormatter, ScalarFormatter

import gpyx
from benchmarks.harness import THREADS, StockGP, median_time

LENGTHSCALE = 0.1
NOISES = (0.01, 1.0)
VARIANTS = ("response", "sgv", "latent")
FEW, MANY = (5, 10, 20, 40), (10, 20, 40, 80)
CHOICES = [
    ("nearest", "maximin", FEW),
    ("nearest", "random", FEW),
    ("nearest", "coordinate", FEW),
    ("grouped", "maximin", FEW),
    ("mra", "maximin", MANY),
    ("mesh", "maximin", MANY),
    ("previous", "coordinate", FEW),
]


def base_kernel():
    kernel = ScaleKernel(MaternKernel(1.5)).double()
    kernel.outputscale, kernel.base_kernel.lengthscale = 1.0, LENGTHSCALE
    return kernel


@torch.no_grad()
def divergence(model: StockGP, root: torch.Tensor, exact_logdet: float) -> float:
    """KL(exact, approximation) of the observations, given a randomly rotated root of the exact covariance.

    The trace is a sum over the root's columns, which stops once the result's standard error is below 5%.
    """
    covariance = model.likelihood(model(*model.train_inputs)).lazy_covariance_matrix
    n, excess = len(root), float(covariance.logdet()) - exact_logdet
    # The response variant's conditionals are exact, so there the trace is n.
    if model.covar_module.variant == "response":
        return excess / 2
    terms = root.new_empty(0)
    while True:
        columns = root[:, len(terms) : max(64, 3 * len(terms))]
        terms = torch.cat([terms, covariance.inv_quad(columns, reduce_inv_quad=False)])
        total = excess + n * float(terms.mean() - 1)
        if len(terms) == n or n * terms.std() * (1 / len(terms) - 1 / n) ** 0.5 < 0.05 * total:
            return total / 2


def measure(x, noise, root, exact_logdet, m, **options) -> tuple[float, float]:
    """Milliseconds for a loss and backward, and the divergence."""
    model = StockGP(x, root.sum(-1), gpyx.VecchiaKernel(base_kernel(), m, **options))
    model.likelihood.noise = noise
    seconds = median_time(model.step, 1 if has_fill(**options) else 5)
    return 1e3 * seconds, divergence(model, root, exact_logdet)


def has_fill(variant, neighbors, ordering) -> bool:
    return variant == "latent" and neighbors != "mra"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, required=True, help="where to save the plot")
    parser.add_argument("--rows", type=int, default=2500)
    arguments = parser.parse_args()
    torch.set_num_threads(THREADS)
    torch.manual_seed(0)
    n = arguments.rows
    x = torch.rand(n, 2, dtype=torch.float64)
    prior = base_kernel()(x).to_dense().detach()
    rotation = torch.linalg.qr(torch.randn_like(prior)).Q

    figure, panels = plt.subplots(2, 3, figsize=(12, 7.5), sharex=True, sharey="row", layout="constrained")
    for noise, row in zip(NOISES, panels, strict=True):
        lower = torch.linalg.cholesky(prior + noise * torch.eye(n))
        root, exact_logdet = lower @ rotation, 2 * float(lower.diagonal().log().sum())
        for (variant, panel), (neighbors, ordering, counts) in product(
            zip(VARIANTS, row, strict=True), CHOICES
        ):
            options = {"variant": variant, "neighbors": neighbors, "ordering": ordering}
            affordable = counts[:-1] if has_fill(**options) else counts
            results = [measure(x, noise, root, exact_logdet, m, **options) for m in affordable]
            label = f"{neighbors}, {ordering} (m = {counts[0]}, {counts[1]}, ...)"
            figures = "; ".join(f"{time:.1f} ms, KL {kl:.3g}" for time, kl in results)
            print(f"noise {noise}, {variant}, {label}: {figures}", flush=True)
            panel.loglog(*zip(*results, strict=True), "o-", markersize=4, label=label)
            panel.set_title(f"{variant}, noise variance {noise:g}")
            panel.grid(True, alpha=0.3)
        row[0].set_ylabel("KL divergence from the exact GP")
    for panel in panels[-1]:
        panel.set_xlabel("Loss and backward (ms)")
        panel.xaxis.set(major_formatter=ScalarFormatter(), minor_formatter=NullFormatter())
    figure.suptitle(f"{n:,} points in the unit square; Matérn 3/2, lengthscale {LENGTHSCALE}, variance 1")
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(arguments.output, dpi=110)


if __name__ == "__main__":
    main()
