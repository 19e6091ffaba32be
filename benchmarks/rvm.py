"""The relevance vector machine beside fastrvm, and against the figures of Tipping (2001).

Run `python -m benchmarks.rvm --data FOLDER`. fastrvm's slow problems take up to a minute each.
"""

from math import log, pi
from pathlib import Path

import fastrvm
import numpy as np
import torch
from gpytorch.kernels import RBFKernel
from scipy.optimize import minimize_scalar
from sklearn.datasets import make_friedman1, make_moons

import gpyx
from benchmarks.defaults import load
from benchmarks.harness import main, median_time, scores, timed, with_peak_memory


def standardised(values):
    return (values - values.mean(0)) / values.std(0)


def noisy_sinc(seed: int):
    x = np.linspace(-10, 10, 100)[:, None]
    return x, np.sinc(x[:, 0] / pi) + 0.1 * np.random.default_rng(seed).normal(size=100)


def friedman(n: int):
    return map(standardised, make_friedman1(n, noise=1.0, random_state=0))


def fixed_model(x, y, lengthscale, **options):
    kernel = RBFKernel().double()
    kernel.lengthscale = torch.tensor(lengthscale, dtype=torch.float64)
    return gpyx.RVM(x, y, kernel, learn_kernel=False, **options)


def peer_evidence(peer, x, y, lengthscale) -> float:
    """fastrvm's vectors and precisions, judged by our evidence with the best precision for the bias.

    Its own score has a nearly flat prior on the bias, which would cost it some 14 nats.
    """
    columns = np.exp(-0.5 * ((x[:, None] - x[peer.relevance_]) ** 2).sum(-1) / lengthscale**2)
    # Its precisions are ours over the fourth power of the columns' norms.
    alpha = peer.alpha_.ravel() * (columns**2).sum(0) ** 2
    columns = np.column_stack([columns, np.ones(len(x))])

    def loss(log_bias_alpha):
        scaled = columns / np.sqrt([*alpha, np.exp(log_bias_alpha)])
        if isinstance(peer, fastrvm.RVR):
            weights, targets = np.full(len(y), peer.beta_), y - y.mean()
            precision = np.eye(len(alpha) + 1) + peer.beta_ * scaled.T @ scaled
            mode = np.linalg.solve(precision, peer.beta_ * scaled.T @ targets)
            misfit = (weights @ (targets - scaled @ mode) ** 2 + len(y) * log(2 * pi / peer.beta_)) / 2
        else:
            mode = np.zeros(len(alpha) + 1)
            for _ in range(20):
                p = (1 + np.tanh(scaled @ mode / 2)) / 2
                precision = np.eye(len(mode)) + scaled.T * (p * (1 - p)) @ scaled
                mode += np.linalg.solve(precision, scaled.T @ (y - p) - mode)
            misfit = np.logaddexp(0, (1 - 2 * y) * (scaled @ mode)).sum()
        return misfit + (mode @ mode + np.linalg.slogdet(precision)[1]) / 2

    return -minimize_scalar(loss, bounds=(-12, 25), method="bounded", options={"xatol": 0.05}).fun


def race(name, x, y, lengthscale, *, likelihood="gaussian", peer_repeats=0) -> float:
    """Build and fit both with one fixed kernel, print a line, and return how many times faster we are."""
    estimator = fastrvm.RVR if likelihood == "gaussian" else fastrvm.RVC
    peer = estimator(gamma=0.5 / lengthscale**2, fit_intercept=True)

    def ours():
        model = fixed_model(x, y, lengthscale, likelihood=likelihood)
        return model, gpyx.fit(model, progress=False)

    seconds, (model, result) = median_time(ours, peer_repeats or 1), ours()
    work = lambda: peer.fit(x, y)  # noqa: E731
    peer_seconds = median_time(work, peer_repeats) if peer_repeats else timed(work)[0]
    lead = (result.log_likelihood - peer_evidence(peer, x, y, lengthscale)) / len(y)
    print(
        f"{name}: {seconds:.3f} s and {len(model.relevance_index)} vectors, converged {result.converged}; "
        f"fastrvm {peer_seconds:.3f} s and {len(peer.relevance_)}; {peer_seconds / seconds:.2f}x, "
        f"evidence {lead:+.4f} a row",
        flush=True,
    )
    return peer_seconds / seconds


def sinc():
    race("sinc, n = 100", *noisy_sinc(0), 2.12, peer_repeats=15)


def concrete(data: Path):
    race("concrete", *map(standardised, load(data, "concrete")[:2]), 2.0, peer_repeats=7)


def slow(data: Path):
    ratios = [
        race("Friedman 1, n = 1,000", *friedman(1000), 2.24),
        race("Friedman 1, n = 4,000", *friedman(4000), 5.0),
        race("kin40k, 2,000 rows", *(standardised(part[:2000]) for part in load(data, "kin40k")[:2]), 2.0),
    ]
    print(f"geometric mean: {np.prod(ratios) ** (1 / 3):.1f}x")


def others(data: Path):
    """Problems of the same size that nothing was tuned to."""
    x, y = load(data, "elevators")[:2]
    x = x[:3000, x[:3000].std(0) > 0]
    race("elevators, 3,000 rows", standardised(x), standardised(y[:3000]), 4.0)
    race("kin40k, 1,500 rows", *(standardised(part[-1500:]) for part in load(data, "kin40k")[:2]), 1.6)


def classification():
    x, y = friedman(2000)
    race("Friedman 1 above its median, n = 2,000", x, 1.0 * (y > np.median(y)), 2.24, likelihood="bernoulli")
    x, y = make_moons(2000, noise=0.3, random_state=0)
    race("two moons, n = 2,000", standardised(x), 1.0 * y, 0.7, likelihood="bernoulli")


def tipping():
    """100 runs of each, with the defaults."""
    grid, (x_test, truth) = np.linspace(-10, 10, 1000), make_friedman1(1000, random_state=1000)
    runs = []
    for seed in range(100):
        curve, surface = (
            gpyx.RVM(*noisy_sinc(seed)),
            gpyx.RVM(*make_friedman1(240, noise=1.0, random_state=seed)),
        )
        gpyx.fit(curve), gpyx.fit(surface)
        error = np.sqrt(np.mean((curve.predict(grid).mean.numpy() - np.sinc(grid / pi)) ** 2))
        squared_error = np.mean((surface.predict(x_test).mean.numpy() - truth) ** 2)
        runs.append([error, len(curve.relevance_index), squared_error, len(surface.relevance_index)])
    line = "sinc: RMS error {:.4f}, {:.1f} vectors; Friedman 1: squared error {:.3f}, {:.1f} vectors"
    print(line.format(*np.mean(runs, 0)))


def _fit_kin40k(data: Path, learn_kernel: bool) -> str:
    x, y, x_test, y_test = load(data, "kin40k")
    model = gpyx.RVM(x, y, max_vectors=500) if learn_kernel else fixed_model(x, y, 2.0, max_vectors=500)
    seconds, result = timed(lambda: gpyx.fit(model, progress=False))
    prediction = model.predict(x_test)
    summary = scores(y_test, prediction.mean, prediction.variance)
    return f"{seconds:.1f} s, converged {result.converged}, {summary}"


def kin40k(data: Path):
    for learn_kernel in (False, True):
        line, gigabytes = with_peak_memory(_fit_kin40k, data, learn_kernel)
        print(
            f"36,000 rows, 500 vectors, learn_kernel={learn_kernel}: {line}, {gigabytes:.2f} GB", flush=True
        )


if __name__ == "__main__":
    main(
        {"sinc": sinc, "classification": classification, "tipping": tipping},
        {"concrete": concrete, "slow": slow, "others": others, "kin40k": kin40k},
    )
