"""Latent variants beside GPBoost: `python -m benchmarks.vecchia_family [sections]`."""

import numpy as np
import torch
from gpytorch.kernels import MaternKernel, ScaleKernel

import gpyx
from benchmarks.harness import main, median_time, timed, with_peak_memory
from benchmarks.vecchia import compare, field, matern, peer, peer_likelihood_time, stock

N = 20_000


def random_field(n, seed=0):
    """Uniform points, and a Matern 3/2 field of variance 2 and lengthscale 0.15 from random features."""
    generator = np.random.default_rng(seed)
    frequencies = generator.standard_normal((2, 1000)) / np.sqrt(generator.chisquare(3, 1000) / 3) / 0.15
    x = generator.random((n, 2))
    return (
        x,
        2 * np.cos(x @ frequencies + generator.uniform(0, 2 * np.pi, 1000)).sum(1) / 1000**0.5,
        generator,
    )


def fitted(x, y, neighbors="nearest", **options):
    model = gpyx.VecchiaGP(x, y, ScaleKernel(MaternKernel(1.5)), neighbors=neighbors, **options)
    gpyx.fit(model)
    return model


def sgv():
    """Our SGV loss and backward, against the peer's response likelihood alone."""
    x, y = field(N)
    for nu in (0.5, 1.5):
        ours = median_time(stock(x, y, matern(nu), variant="sgv").step)
        compare(f"Matern {nu}", ours, peer_likelihood_time(peer(x, nu), y))


def latent():
    x, f, generator = random_field(N)
    y, options = (
        f + 0.3 * generator.standard_normal(N),
        {"variant": "latent", "num_neighbors": 15, "basis": "none"},
    )
    fitted(x[:1000], y[:1000], **options | {"variant": "sgv"})
    ours, model = timed(lambda: fitted(x, y, **options))
    theirs, other = timed(lambda: peer(x, m=15, gp_approx="vecchia_latent").fit(y))
    compare("Fit", ours, theirs)
    kernel, mll = model.covar_module.base_kernel, gpyx.ProfiledMarginalLogLikelihood(model.likelihood, model)
    optima = {
        "gpyx": [value.item() for value in (model.noise, kernel.outputscale, kernel.base_kernel.lengthscale)],
        "GPBoost": [*np.ravel(other.get_aux_pars()), *np.ravel(other.get_cov_pars())],
    }
    for name, optimum in optima.items():
        model.likelihood.noise, kernel.outputscale, kernel.base_kernel.lengthscale = torch.tensor(optimum)
        value = mll.log_likelihood(model.train()(*model.train_inputs), model.train_targets).item()
        print(f"{name}'s optimum {np.round(optimum, 4)}: log-likelihood {value:.2f}")


def _resident_gigabytes():
    return int(open("/proc/self/statm").read().split()[1]) * 4096 / 1e9  # noqa: SIM115


def _step_time(n, options):
    stock(*field(1000), matern(), **options).step()
    before = _resident_gigabytes()
    return median_time(stock(*field(n), matern(), **options).step, 7), before


def scaling():
    """Loss and backward, and the peak memory above that of the idle process, at n and ten times n."""
    for options in {"variant": "sgv"}, {"neighbors": "mra", "variant": "latent"}, {"neighbors": "mesh"}:
        runs = [with_peak_memory(_step_time, n, options) for n in (N, 10 * N)]
        (small, small_memory), (large, large_memory) = (
            (seconds, peak - idle) for (seconds, idle), peak in runs
        )
        print(
            f"{options}: {small:.3f} s to {large:.3f} s ({large / small:.1f} times), "
            f"{small_memory:.2f} GB to {large_memory:.2f} GB ({large_memory / small_memory:.1f} times)"
        )


def _first_and_later_step(n):
    model = stock(*field(n, 1), matern(0.5), variant="latent")
    return [timed(model.step)[0] for _ in range(2)]


def long_series():
    """The latent variant on more entries than SciPy's SuperLU can factor."""
    (first, later), memory = with_peak_memory(_first_and_later_step, 800_000)
    print(f"First loss and backward {first:.0f} s, later ones {later:.0f} s, {memory:.1f} GB")


if __name__ == "__main__":
    main({run.__name__: run for run in (sgv, latent, scaling, long_series)}, {})
