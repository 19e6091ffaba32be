"""GPyTorch's multitask model with the one changed line: `python -m benchmarks.multitask [sections]`."""

import gpytorch
import torch
from gpytorch.kernels import MultitaskKernel, RBFKernel, RQKernel, ScaleKernel

import gpyx
from benchmarks.harness import StockGP, main, median_time, wave

NUM_TASKS = 4


class MultitaskGP(gpytorch.models.ExactGP):
    def __init__(self, x, y, wrap):
        super().__init__(x, y, gpytorch.likelihoods.MultitaskGaussianLikelihood(NUM_TASKS))
        self.mean_module = gpytorch.means.MultitaskMean(gpytorch.means.ConstantMean(), NUM_TASKS)
        self.covar_module = wrap(MultitaskKernel(RBFKernel(), NUM_TASKS, rank=1))
        self.to(x)

    def forward(self, x):
        return gpytorch.distributions.MultitaskMultivariateNormal(self.mean_module(x), self.covar_module(x))

    step = StockGP.step


def tasks(n, d):
    """Waves that differ in phase, with noise."""
    x = wave(n, d)[0]
    phases = torch.arange(NUM_TASKS) * 0.7
    return x, (6 * x[:, :1] + phases).sin() * (3 * x[:, -1:]).cos() + 0.2 * torch.randn(n, NUM_TASKS)


def step(n=25_000):
    """Loss and backward, against as many rows of one output with a kernel outside the compiled loop."""
    for d in 1, 2:
        for neighbors in "nearest", "auto":

            def wrap(kernel, neighbors=neighbors):
                return gpyx.VecchiaKernel(kernel, neighbors=neighbors)

            several = median_time(MultitaskGP(*tasks(n, d), wrap).step, 3)
            single = median_time(StockGP(*wave(NUM_TASKS * n, d), wrap(ScaleKernel(RQKernel()))).step, 3)
            print(
                f"d = {d}, {neighbors}: {several:.2f} s against {single:.2f} s ({several / single:.2f} times)"
            )


def accuracy(n=500):
    """The means' errors in the exact GP's standard deviations, at the parameters of 50 Adam steps."""
    for d in 1, 2:
        x, y = tasks(n, d)
        model, exact = MultitaskGP(x, y, gpyx.VecchiaKernel), MultitaskGP(x, y, lambda kernel: kernel)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
        for _ in range(50):
            model.step()
            optimizer.step()
        torch.nn.utils.vector_to_parameters(
            torch.nn.utils.parameters_to_vector(model.parameters()), exact.parameters()
        )
        new_x = torch.rand(100, d, dtype=x.dtype)
        with torch.no_grad(), gpytorch.settings.max_cholesky_size(y.numel()):
            ours, theirs = model.eval()(new_x), exact.eval()(new_x)
            errors, ratios = (ours.mean - theirs.mean) / theirs.stddev, ours.stddev / theirs.stddev
        print(
            f"d = {d}: errors of {errors.square().mean().sqrt():.3f} sd, at most {errors.abs().max():.3f}; "
            f"deviations {ratios.min():.3f} to {ratios.max():.3f} times the exact ones"
        )


if __name__ == "__main__":
    main({run.__name__: run for run in (step, accuracy)}, {})
