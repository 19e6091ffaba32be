"""The response variant beside GPBoost: `python -m benchmarks.vecchia [sections] [--data FOLDER]`."""

import gpboost
import numpy as np
import torch
from gpytorch.kernels import MaternKernel, RBFKernel, RQKernel, ScaleKernel

import gpyx
from benchmarks.defaults import load
from benchmarks.harness import THREADS, StockGP, main, median_time, scores, timed, with_peak_memory

N = 100_000


def field(n, d=2, seed=0):
    generator = np.random.default_rng(seed)
    x = generator.random((n, d))
    return x, np.sin(9 * x[:, 0]) + 0.3 * generator.standard_normal(n)


def matern(nu=1.5, **options):
    kernel = ScaleKernel(MaternKernel(nu, **options))
    kernel.base_kernel.lengthscale = 0.2
    return kernel


def stock(x, y, kernel, m=30, dtype=torch.float64, neighbors="nearest", **options):
    x, y = (torch.as_tensor(part, dtype=dtype) for part in (x, y))
    return StockGP(x, y, gpyx.VecchiaKernel(kernel, m, neighbors=neighbors, **options))


def peer(x, nu=1.5, m=30, **options):
    options = {"gp_approx": "vecchia", "cov_function": "matern", **options}
    return gpboost.GPModel(
        gp_coords=x, cov_fct_shape=nu, num_neighbors=m, num_parallel_threads=THREADS, **options
    )


def peer_likelihood_time(model, y, parameters=(0.09, 1.0, 0.2)):
    return median_time(lambda: model.neg_log_likelihood(np.array(parameters), y), 3)


def compare(name, ours, theirs):
    print(f"{name}: gpyx {ours:.3f} s, GPBoost {theirs:.3f} s, {theirs / ours:.1f}x", flush=True)


def likelihood():
    """Our loss and backward, against the peer's value alone."""
    x, y = field(N)
    for nu in (0.5, 1.5, 2.5):
        compare(
            f"Matern {nu}", median_time(stock(x, y, matern(nu)).step), peer_likelihood_time(peer(x, nu), y)
        )
        default = stock(x, y, matern(nu), neighbors="auto")
        print(f"  By default: {median_time(default.step):.3f} s, {default.covar_module.extra_repr()}")


def setup():
    """A first evaluation less a later one, so that what either package builds lazily is counted."""
    x, y = field(N)
    seconds, model = timed(lambda: peer(x))
    theirs = seconds + timed(lambda: model.neg_log_likelihood(np.array([0.09, 1.0, 0.2]), y))[0]
    theirs -= peer_likelihood_time(model, y)
    for name, kernel in ("Matern", matern()), ("with pair tables", ScaleKernel(RQKernel())):
        first = median_time(lambda kernel=kernel: stock(x, y, kernel).step(), 3)
        compare(name, first - median_time(stock(x, y, kernel).step, 3), theirs)


def workflow():
    """Set-up, fit and 50,000 predictions with variances: isotropic Matern 3/2, constant mean."""
    (x, y), (new_x, new_y) = field(N), field(N // 2, seed=1)

    def ours(x, y, neighbors="nearest"):
        model = gpyx.VecchiaGP(x, y, ScaleKernel(MaternKernel(1.5)), neighbors=neighbors)
        gpyx.fit(model)
        prediction = model.predict(new_x)
        return model, prediction.mean, prediction.variance

    def theirs():
        model = peer(x)
        model.fit(y, X=np.ones((N, 1)))
        prediction = model.predict(gp_coords_pred=new_x, X_pred=np.ones((N // 2, 1)), predict_var=True)
        return model, prediction["mu"], prediction["var"]

    ours(x[:2000], y[:2000])
    (our_time, (model, *our_prediction)), (their_time, (other, *their_prediction)) = (
        timed(lambda: ours(x, y)),
        timed(theirs),
    )
    compare("Workflow", our_time, their_time)
    print(f"gpyx: {scores(new_y, *our_prediction)}\nGPBoost: {scores(new_y, *their_prediction)}")
    seconds, (_, *by_default) = timed(lambda: ours(x, y, "auto"))
    print(f"By default: {seconds:.1f} s, {scores(new_y, *by_default)}")
    # The orderings differ, so each optimum is judged under both packages' likelihoods.
    kernel, mll = model.covar_module.base_kernel, gpyx.ProfiledMarginalLogLikelihood(model.likelihood, model)
    our_optimum = [
        value.item() for value in (model.noise, kernel.outputscale, kernel.base_kernel.lengthscale)
    ]
    residuals = y - np.ravel(other.get_coef())[0], y - model.mean_module.beta.item()
    optima = np.ravel(other.get_cov_pars())[:3], np.array(our_optimum)
    for name, optimum, residual in zip(("GPBoost", "gpyx"), optima, residuals, strict=True):
        model.likelihood.noise, kernel.outputscale, kernel.base_kernel.lengthscale = torch.tensor(optimum)
        value = mll.log_likelihood(model.train()(*model.train_inputs), model.train_targets).item()
        print(
            f"{name}'s optimum: {value:.1f} by gpyx, "
            f"{-other.neg_log_likelihood(optimum, residual):.1f} by GPBoost"
        )


def _step_time(n):
    return median_time(stock(*field(n), matern()).step, 5)


def million():
    (small, _), (large, memory) = (with_peak_memory(_step_time, n) for n in (N, 10 * N))
    print(f"100,000: {small:.3f} s; 1,000,000: {large:.3f} s ({large / small:.1f} times), {memory:.2f} GB")


def variations():
    """Loss and backward. The peer's time is for its Matern 3/2 value alone on the same points."""
    x, y = field(N)
    generator = np.random.default_rng(0)
    clustered = generator.random((50, 2)).repeat(N // 50, 0) + 0.01 * generator.standard_normal((N, 2))
    grid = np.indices((400, 250)).reshape(2, -1).T / 400
    wide = field(N // 5, 8)[0]
    plain = peer_likelihood_time(peer(x), y)
    for name, points, m in [
        ("clustered", clustered, 30),
        ("grid", grid, 30),
        ("d = 8, n = 20,000", wide, 30),
        ("m = 10", x, 10),
        ("m = 60", x, 60),
        ("n = 1,000", x[:1000], 30),
        ("n = 500", x[:500], 30),
    ]:
        targets = y[: len(points)]
        compare(
            name,
            median_time(stock(points, targets, matern(), m).step),
            peer_likelihood_time(peer(points, m=m), targets),
        )
    compare("float32", median_time(stock(x, y, matern(), dtype=torch.float32).step), plain)
    for name, kernel in [
        ("Matern + RBF", matern() + ScaleKernel(RBFKernel())),
        ("rational quadratic (pair tables)", ScaleKernel(RQKernel())),
        ("learned smoothness (pair tables)", ScaleKernel(gpyx.GeneralMaternKernel(0.8, learn_nu=True))),
    ]:
        compare(name, median_time(stock(x, y, kernel).step, 3), plain)


def fit_and_score(x, y, new_x, new_y, kernel, **options):
    def run():
        model = gpyx.VecchiaGP(x, y, kernel, **options)
        result = gpyx.fit(model)
        prediction = model.predict(new_x)
        return result, scores(new_y, prediction.mean, prediction.variance)

    seconds, (result, report) = timed(run)
    print(f"{seconds:.1f} s, {result.num_steps} steps, converged {result.converged}: {report}", flush=True)
    return seconds


def satellite(folder):
    x, y, new_x, new_y = load(folder, "heaton_satellite")
    kernel = ScaleKernel(gpyx.AnisotropicKernel(MaternKernel(0.5), 2))
    seconds = fit_and_score(x, y, new_x, new_y, kernel, basis="linear")
    one = peer_likelihood_time(peer(x, 0.5), y - y.mean(), (0.01, 6.0, 0.1))
    print(f"That is {seconds / one:.1f} GPBoost likelihoods of {one:.2f} s")


def jason3(folder):
    for nu in (0.5, 1.5):
        kernel = ScaleKernel(gpyx.LonLatKernel(MaternKernel(nu, ard_num_dims=4)))
        print(f"Matern {nu}: ", end="")
        fit_and_score(*load(folder, "jason3"), kernel)


if __name__ == "__main__":
    sections = (likelihood, setup, workflow, million, variations)
    main({run.__name__: run for run in sections}, {"satellite": satellite, "jason3": jason3})
