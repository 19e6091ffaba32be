"""Default Vecchia against the exact GP: `python -m benchmarks.exactness [sections] [--data FOLDER]`."""

import copy

import numpy as np
import pandas as pd
import torch
from gpytorch.kernels import MaternKernel, PeriodicKernel, RBFKernel, ScaleKernel

import gpyx
from benchmarks.defaults import load
from benchmarks.harness import StockGP, main, median_time, scores, timed, with_peak_memory
from benchmarks.regimes import ExactGP, divergence, regimes, term
from benchmarks.vecchia import N, compare, field, matern, peer, peer_likelihood_time, stock

KNOTS = 200


@torch.no_grad()
def kinds(n=5000, seed=11):
    """In nats a row: the likelihood's divergence, its estimate, and the predictions' divergence."""
    for name, regime in regimes(n, seed=seed).items():
        exact, cells = ExactGP(regime), []
        for neighbors in ("nearest", "auto"):
            model = StockGP(regime.x, exact.y, gpyx.VecchiaKernel(regime.kernel, neighbors=neighbors))
            model.likelihood.noise = regime.noise
            logdet = model.likelihood(model(regime.x)).lazy_covariance_matrix.logdet()
            true = logdet / (2 * len(regime.x)) - exact.root.diag().log().mean()
            estimate, prediction = gpyx.approximation_error(model), model.eval()(regime.new_x)
            spread = (prediction.covariance_matrix.mean() / exact.posterior.covariance_matrix.mean()).sqrt()
            cells += [f"{true:.4f} ({estimate:.4f})", f"{divergence(exact.posterior, prediction):.4f}"]
        print(f"| {name} | {' | '.join(cells)} | {spread:.2f} |", flush=True)


def forecast(folder):
    """Daily CO2 with the last five years held out, fitted to all earlier rows and to an eighth of them."""
    table = pd.read_csv(folder / "co2_daily.csv")
    years, ppm = torch.tensor(table[["year"]].to_numpy()), torch.tensor(table["ppm"].to_numpy())
    is_past = years[:, 0] < years.max() - 5
    x, y, new_x, new_y = years[is_past], ppm[is_past], years[~is_past], ppm[~is_past]
    periodic = PeriodicKernel().initialize(period_length=1.0)
    season = ScaleKernel(periodic * RBFKernel().initialize(lengthscale=50.0)).initialize(outputscale=10.0)
    kernel = (term(None, 1000.0, 30.0) + season + term(0.5, 0.5, 0.3)).double()
    for step in (8, 1):
        model = gpyx.VecchiaGP(x[::step], y[::step], copy.deepcopy(kernel))
        seconds, prediction = timed(lambda model=model: gpyx.fit(model))[0], model.predict(new_x, noise=False)
        value, mean, deviation = _exact_with_constant_mean(model, x, y, new_x)
        rmse = (prediction.mean - new_y).square().mean().sqrt()
        print(
            f"1/{step} of the rows: {seconds:.1f} s, RMSE {rmse:.2f}, exact log-likelihood of all {value:.1f}"
        )
    print(f"Means within {((prediction.mean - mean) / deviation).abs().max():.3f} sd of the exact GP's")
    print(f"Deviations within {(prediction.variance.sqrt() / deviation - 1).abs().max():.1%}")


@torch.no_grad()
def _exact_with_constant_mean(model, x, y, new_x):
    """The log-likelihood, and the latent mean and deviation, with the constant estimated by least squares."""
    kernel, root = model.covar_module.base_kernel, x.new_empty(len(x), len(x))
    for rows, strip in zip(x.split(500), root.split(500), strict=True):
        strip.copy_(kernel(rows, x).to_dense())
    root.diagonal().add_(model.noise.item())
    root = torch.linalg.cholesky(root)
    columns = torch.cat([torch.stack([y, torch.ones_like(y)], 1), kernel(x, new_x).to_dense()], 1)
    white = torch.linalg.solve_triangular(root, columns, upper=False)
    targets, ones, cross = white[:, 0], white[:, 1], white[:, 2:]
    constant = targets @ ones / (ones @ ones)
    residuals = targets - constant * ones
    variance = kernel(new_x, diag=True) - cross.square().sum(0) + (1 - ones @ cross).square() / (ones @ ones)
    value = -(residuals @ residuals + len(x) * np.log(2 * np.pi)) / 2 - root.diag().log().sum()
    return value, constant + residuals @ cross, variance.sqrt()


def exact_means(folder):
    """kin40k under Matern 3/2: the fit, and then each kind of prediction."""
    x, y, new_x, new_y = load(folder, "kin40k")
    model = gpyx.VecchiaGP(x, y, ScaleKernel(MaternKernel(1.5, ard_num_dims=8)))
    print(f"Fit: {timed(lambda: gpyx.fit(model))[0]:.1f} s, noise {model.noise.item():.2g}")
    for kind in "multiscale", "exact":
        model.covar_module.prediction = kind
        seconds, report = timed(lambda: _predict(model, new_x, new_y))
        print(f"{kind}: {seconds:.1f} s, {report}", flush=True)


def _predict(model, new_x, new_y):
    prediction = model.predict(new_x)
    return scores(new_y, prediction.mean, prediction.variance)


def knots():
    """Our loss and backward with 200 knots, against the value alone of GPBoost's `vif`."""
    x, y = field(N)
    ours = median_time(stock(x, y, matern(), rank=KNOTS).step)
    compare("2-D", ours, peer_likelihood_time(peer(x, gp_approx="vif", num_ind_points=KNOTS), y))


def knots_kin40k(folder):
    x, y, _, _ = load(folder, "kin40k")
    kernel = ScaleKernel(MaternKernel(1.5, ard_num_dims=8).initialize(lengthscale=3.0))
    ours = median_time(stock(x, y, kernel, rank=KNOTS).step)
    model = peer(x, cov_function="matern_ard", gp_approx="vif", num_ind_points=KNOTS)
    compare("kin40k", ours, peer_likelihood_time(model, y, (0.09, 1.0, *[3.0] * 8)))


def _step_time(n):
    return median_time(stock(*field(n), matern(), rank=KNOTS).step, 1)


def million():
    (small, _), (large, memory) = (with_peak_memory(_step_time, n) for n in (N, 10 * N))
    print(f"100,000: {small:.2f} s; 1,000,000: {large:.2f} s ({large / small:.1f} times), {memory:.2f} GB")


def many_rows():
    """Means and variances in eight dimensions; and non-Gaussian predictions against their fits."""
    model = gpyx.VecchiaGP(*field(20_000, 8))
    for count in (100, 4000, 40_000):
        seconds, _ = timed(lambda count=count: _predict(model, *field(count, 8, 1)))
        print(f"d = 8, {count:,} rows: {seconds:.2f} s")
    (x, y), new_x = field(30_000), field(10_000, seed=1)[0]
    generator = np.random.default_rng(0)
    targets = {
        "bernoulli": y > 0,
        "poisson": generator.poisson(np.exp(y)),
        "student_t": y + 0.3 * generator.standard_t(3, len(y)),
    }
    for family, values in targets.items():
        model = gpyx.VecchiaGP(x, values, likelihood=family)
        fitting, _ = timed(lambda model=model: gpyx.fit(model, progress=False))
        predicting, _ = timed(lambda model=model: model.predict(new_x).variance)
        print(
            f"{family}, 30,000 rows: fit {fitting:.1f} s; 10,000 predictions {predicting:.1f} s", flush=True
        )


if __name__ == "__main__":
    sections, data_sections = (kinds, knots, million, many_rows), (forecast, exact_means, knots_kin40k)
    main(*({run.__name__: run for run in runs} for runs in (sections, data_sections)))
