"""Work at which gpyx is slowest beside others: `python -m benchmarks.corners [sections]`."""

from itertools import product
from unittest.mock import patch

import numpy as np
import torch
from celerite2 import GaussianProcess, terms
from gpytorch.kernels import MaternKernel, ScaleKernel
from gpytorch.settings import fast_computations
from torch.distributions import Normal, kl_divergence

import gpyx
from benchmarks.harness import StockGP, main, median_time, timed
from benchmarks.sweep import problem, scored_problem
from benchmarks.vecchia import field, matern, peer, stock
from gpyx.vecchia.graph import approximate


def series(n=1_000_000):
    """Set-up and first gradient on a sorted series, beside celerite2's exact value alone."""
    x, y = field(n, 1)
    x, y = np.sort(x, 0) * n / 1000, y[x[:, 0].argsort()]
    for options in {}, {"neighbors": "auto"}, {"ordering": "none", "neighbors": "previous"}:
        stock(x[:2000], y[:2000], matern(), **options).step()
        print(f"{options}: {timed(stock(x, y, matern(), **options).step)[0]:.2f} s", flush=True)
    exact = GaussianProcess(terms.Matern32Term(sigma=1.0, rho=0.2))
    seconds = median_time(lambda: (exact.compute(x[:, 0], yerr=0.3), exact.log_likelihood(y)))
    print(f"celerite2: {seconds:.2f} s")


def wide():
    """On rows that fill 30 dimensions: a first step less a later one, and the approximation's loss."""
    for neighbors, n in product(["nearest", "auto"], [2000, 10_000, 100_000]):
        model = stock(*field(n, 30), matern(), neighbors=neighbors)
        print(f"{neighbors}, {n:,} rows: {timed(model.step)[0] - timed(model.step)[0]:.2f} s", flush=True)
    x, y, new_x, new_y = scored_problem(100_000, 30)
    for name, dimensions in ("approximate", approximate.MIN_DIMENSIONS), ("exact", np.inf):
        with patch.object(approximate, "MIN_DIMENSIONS", dimensions):
            model = gpyx.VecchiaGP(x, y, matern(), rank=0)
            seconds, result = timed(lambda model=model: gpyx.fit(model))
            loss = gpyx.scores(model.predict(new_x), new_y)["log_loss"]
        print(
            f"{name}: fit {seconds:.0f} s, error {result.approximation_error:.3f}, log loss {loss:.4f}",
            flush=True,
        )


def small():
    """`fit` on 200 rows with a given kernel, for the exact GP and with each changed line."""
    for d in 1, 2, 8, 30:
        x, y, _ = map(torch.from_numpy, problem(200, d))
        wrappers = {
            "exact": lambda base: base,
            "Vecchia": gpyx.VecchiaKernel,
            "FIC": lambda base, x=x: gpyx.FICKernel(base, x[:100].clone()),
        }

        def fit(wrap, x=x, y=y):
            gpyx.fit(StockGP(x, y, wrap(ScaleKernel(MaternKernel(1.5)))))

        times = (f"{name} {median_time(lambda w=w: fit(w), 11):.3f} s" for name, w in wrappers.items())
        print(f"d = {d}: {', '.join(times)}", flush=True)


def single():
    """One mean and variance from a fitted model."""
    for n in 500, 10_000:
        x, y, new_x = problem(n, 2)
        gpyx.fit(model := gpyx.VecchiaGP(x, y))
        seconds = median_time(lambda model=model, new_x=new_x: model.predict(new_x[:1]).variance, 200)
        print(f"{n:,} rows: {1000 * seconds:.1f} ms")


def first_prediction(n=10_000):
    """1,000 latent predictions at equal parameters, and their divergence from the exact GP's."""
    x, y, new_x = problem(n, 2)
    parameters = np.array([0.04, 1.0, 2.0])

    def moments(kernel):
        model = StockGP(torch.from_numpy(x), torch.from_numpy(y), kernel)
        model.likelihood.noise = parameters[0]
        with torch.no_grad(), fast_computations(False, False, False):
            posterior = model.eval()(torch.from_numpy(new_x))
            return posterior.mean, posterior.variance

    def base():
        return ScaleKernel(MaternKernel(1.5).initialize(lengthscale=parameters[2])).initialize(
            outputscale=1.0
        )

    def theirs():
        options = {"cov_pars": parameters, "predict_var": True, "predict_response": False}
        result = peer(x).predict(y=y, gp_coords_pred=new_x, **options)
        return map(torch.from_numpy, (result["mu"], result["var"]))

    exact_mean, exact_variance = moments(base())
    nearest = {"neighbors": "nearest", "num_prediction_neighbors": 60}
    moments(gpyx.VecchiaKernel(base()))
    for name, work in {
        "Default": lambda: moments(gpyx.VecchiaKernel(base())),
        "The 60 nearest": lambda: moments(gpyx.VecchiaKernel(base(), **nearest)),
        "GPBoost": theirs,
    }.items():
        seconds, (mean, variance) = timed(work)
        divergence = kl_divergence(Normal(exact_mean, exact_variance.sqrt()), Normal(mean, variance.sqrt()))
        print(f"{name}: {seconds:.2f} s with its set-up, {divergence.mean():.4f}", flush=True)


if __name__ == "__main__":
    main({run.__name__: run for run in (series, wide, small, single, first_prediction)}, {})
