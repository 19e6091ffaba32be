"""FIC beside GPyTorch's SGPR and GPy's FITC: `python -m benchmarks.fic [sections] [--data FOLDER]`.

Unless a line says otherwise: float64, n = 100,000, d = 8, 500 inducing points, Matérn 5/2 with ARD, and one
loss with its gradient by all parameters and the inducing points.
"""

from pathlib import Path

import numpy as np
import torch
from gpytorch.kernels import InducingPointKernel, Kernel, MaternKernel, ScaleKernel

import gpyx
from benchmarks.defaults import load
from benchmarks.harness import StockGP, main, median_time, scores, timed, with_peak_memory
from gpyx.fic.active_set import RULES

ROWS, DIMS, POINTS, NOISE = 100_000, 8, 500, 0.1


class Cauchy(Kernel):
    """A kernel as a user writes it, which no fast path knows."""

    has_lengthscale = True

    def forward(self, x1, x2, **params):
        return 1 / (
            1 + self.covar_dist(x1 / self.lengthscale, x2 / self.lengthscale, square_dist=True, **params)
        )


def problem(n):
    generator = torch.Generator().manual_seed(0)
    x = torch.rand(n, DIMS, generator=generator, dtype=torch.float64)
    return x, (3 * x).sin().sum(-1) - 5 + NOISE**0.5 * torch.randn(n, generator=generator)


def stock_model(n=ROWS, u=POINTS, shape=MaternKernel, *, is_peer=False):
    x, y = problem(n)
    base = ScaleKernel(shape(ard_num_dims=DIMS)).double()
    base.outputscale, base.base_kernel.lengthscale = 1.0, 1.0
    model = StockGP(x, y, gpyx.FICKernel(base, x[:u], learn_inducing_points=True))
    model.likelihood.noise = x.new_tensor(NOISE)
    if is_peer:
        model.covar_module = InducingPointKernel(base, x[:u].clone(), model.likelihood)
    return model


def time_ours(n, repeats):
    model = stock_model(n)
    stock_model(5000).step()
    runs = [timed(model.step) for _ in range(repeats)]
    return float(np.median([seconds for seconds, _ in runs])), runs[0][1]


def time_gpytorch():
    return median_time(stock_model(is_peer=True).step, 2)


def time_gpy():
    import GPy

    x, y = (part.numpy() for part in problem(ROWS))
    model = GPy.core.SparseGP(
        x,
        y[:, None],
        x[:POINTS].copy(),
        GPy.kern.Matern52(DIMS, ARD=True),
        GPy.likelihoods.Gaussian(variance=NOISE),
        inference_method=GPy.inference.latent_function_inference.FITC(),
    )

    def step():
        # A change of the parameters empties GPy's kernel caches, as an optimiser's step does.
        model.optimizer_array = model.optimizer_array + 1e-12

    return timed(step)[0], -float(np.squeeze(model.log_likelihood()))


def loss():
    (ours, our_loss), memory = with_peak_memory(time_ours, ROWS, 3)
    print(f"gpyx: {ours:.2f} s, {memory:.2f} GB, loss {our_loss:.2f}", flush=True)
    seconds, memory = with_peak_memory(time_gpytorch)
    print(
        f"GPyTorch SGPR: {seconds:.2f} s, {memory:.2f} GB; gpyx is {seconds / ours:.1f}x faster", flush=True
    )
    (seconds, value), memory = with_peak_memory(time_gpy)
    print(
        f"GPy FITC: {seconds:.2f} s, {memory:.2f} GB, loss {value:.2f}; gpyx is {seconds / ours:.1f}x faster"
    )


def million():
    for n, repeats in ((ROWS, 3), (10 * ROWS, 1)):
        (seconds, _), memory = with_peak_memory(time_ours, n, repeats)
        print(
            f"n = {n:,}: {seconds:.2f} s, {1e6 * seconds / n:.1f} microseconds a row, {memory:.2f} GB",
            flush=True,
        )


def compare(label, ours, peer, repeats):
    ours, peer = median_time(ours, repeats), median_time(peer, repeats)
    print(
        f"{label}: gpyx {1e3 * ours:,.1f} ms, GPyTorch {1e3 * peer:,.1f} ms, {peer / ours:.1f}x", flush=True
    )


def sizes():
    for n, u, repeats in ((200, 20, 51), (2000, 50, 31), (2000, 500, 5), (ROWS, 50, 3), (10_000, 2000, 1)):
        models = (stock_model(n, u, is_peer=is_peer) for is_peer in (False, True))
        compare(f"n = {n:,}, {u:,} points", *(model.step for model in models), repeats)


def own_kernel():
    models = (stock_model(30_000, shape=Cauchy, is_peer=is_peer) for is_peer in (False, True))
    compare("A user's kernel, n = 30,000", *(model.step for model in models), 1)


@torch.no_grad()
def prediction():
    x_new = torch.rand(5000, DIMS, dtype=torch.float64)
    for n in (10_000, 40_000):
        for name, is_peer in (("gpyx", False), ("GPyTorch", True)):
            model = stock_model(n, is_peer=is_peer).eval()
            first, again = (timed(lambda model=model: model(x_new).variance)[0] for _ in range(2))
            print(f"n = {n:,}, 5,000 means and variances, {name}: first {first:.2f} s, then {again:.3f} s")


def selection():
    model = stock_model()
    (x,), kernel = model.train_inputs, model.covar_module.base_kernel
    for rule in RULES:
        options = {"kernel": kernel, "y": model.train_targets, "noise": NOISE}
        seconds, _ = timed(lambda r=rule, o=options: gpyx.select_active_set(x, POINTS, r, **o))
        print(f"{rule}: {seconds:.2f} s", flush=True)


def data_sets(folder: Path):
    """Inputs and targets standardised by the training rows, which the peer needs."""
    for name in ("kin40k", "elevators"):
        x, y, x_test, y_test = map(torch.tensor, load(folder, name))
        x, x_test = ((part - x.mean(0)) / x.std(0) for part in (x, x_test))
        y, y_test = ((part - y.mean()) / y.std() for part in (y, y_test))
        yield name, x, y, x_test, y_test


def fit_ours(x, y, x_test, **options):
    model = gpyx.FICGP(x, y, **options)
    gpyx.fit(model, progress=False)
    prediction = model.predict(x_test)
    return prediction.mean, prediction.variance


def fit_sgpr(x, y, x_test, num_steps=50):
    """GPyTorch's SGPR tutorial: Adam on all parameters and the inducing points."""
    base = ScaleKernel(MaternKernel(ard_num_dims=x.shape[-1])).double()
    base.base_kernel.lengthscale = x.shape[-1] ** 0.5 / 2
    model = StockGP(x, y, base)
    model.covar_module = InducingPointKernel(base, gpyx.select_active_set(x, POINTS), model.likelihood)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    for _ in range(num_steps):
        model.step()
        optimizer.step()
    with torch.no_grad():
        prediction = model.likelihood(model.eval()(x_test))
        return prediction.mean, prediction.variance


def report(label, y_test, work, *args, **options):
    seconds, (mean, variance) = timed(lambda: work(*args, **options))
    print(f"{label}: {scores(y_test, mean, variance)}, {seconds:.1f} s", flush=True)


def accuracy(folder):
    for name, x, y, x_test, y_test in data_sets(folder):
        report(f"{name}, FICGP", y_test, fit_ours, x, y, x_test)
        report(
            f"{name}, FICGP with learned points", y_test, fit_ours, x, y, x_test, learn_inducing_points=True
        )
        report(f"{name}, GPyTorch SGPR, 50 Adam steps", y_test, fit_sgpr, x, y, x_test)


def rules(folder):
    """What the default rests on, at a size that keeps twelve fits short."""
    for name, x, y, x_test, y_test in data_sets(folder):
        for rule in ("auto", *RULES):
            label = f"{name}, 10,000 rows, 200 points, {rule}"
            report(label, y_test, fit_ours, x[:10_000], y[:10_000], x_test, num_inducing=200, active_set=rule)


if __name__ == "__main__":
    sections = (loss, million, sizes, own_kernel, prediction, selection)
    main({section.__name__: section for section in sections}, {"accuracy": accuracy, "rules": rules})
