"""Data and dense oracles for the RVM's tests."""

import gpytorch
import numpy as np
import torch

import gpyx
from tests.support import StockGP


def rbf(lengthscale, **options):
    kernel = gpytorch.kernels.RBFKernel(**options).double()
    kernel.lengthscale = torch.as_tensor(lengthscale, dtype=torch.float64)
    return kernel


def sinc(seed=0, n=100):
    x = torch.linspace(-10, 10, n, dtype=torch.float64).unsqueeze(-1)
    return x, torch.sinc(x[:, 0] / np.pi) + 0.1 * torch.from_numpy(np.random.default_rng(seed).normal(size=n))


def stock(x, y, base_kernel, centers=None, *, likelihood=None, **options):
    kernel = gpyx.RVMKernel(base_kernel, x if centers is None else centers, **options)
    return StockGP(x, y, kernel, likelihood=likelihood or gpyx.RVMLikelihood())


def fitted(*arguments, **options):
    model = gpyx.RVM(*arguments, **options)
    assert gpyx.fit(model).converged
    return model


def dense_design(kernel, x):
    """Every column, pruned or not, through GPyTorch's own evaluation."""
    columns = kernel.base_kernel(x, kernel.centers).to_dense()
    return torch.cat([columns, torch.ones_like(columns[..., :1])], -1) if kernel.bias else columns


def dense_covariance(model):
    kernel, (x,) = model.covar_module, model.train_inputs
    design, noise = dense_design(kernel, x), model.likelihood.noise.expand(x.shape[:-1])
    return (design * kernel.prior.variance.unsqueeze(-2)) @ design.mT + noise.diag_embed()


def dense_evidence(model):
    mean = model.mean_module(*model.train_inputs)
    return torch.distributions.MultivariateNormal(mean, dense_covariance(model)).log_prob(model.train_targets)


@torch.no_grad()
def best_addition(model):
    """The most that any pruned column would gain, in nats."""
    kernel, (x,) = model.covar_module, model.train_inputs
    design = dense_design(kernel, x)[:, ~kernel.prior.active]
    solved = torch.linalg.solve(dense_covariance(model), design)
    pull = (((model.train_targets - model.mean_module(x)) @ solved).square() / (design * solved).sum(0)).max()
    return ((pull - 1 - pull.log()) / 2 if pull > 1 else 0 * pull).item()


def train(model, steps, lr=0.1, after_step=lambda: None):
    optimizer = torch.optim.Adam(model.parameters(), lr=lr)
    mll = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model.train())
    for _ in range(steps):
        optimizer.zero_grad()
        (-mll(model(*model.train_inputs), model.train_targets).sum()).backward()
        optimizer.step()
        after_step()
    return model.eval()


def rms(errors):
    return errors.square().mean().sqrt().item()


def coverage(prediction, y):
    lower, upper = prediction.interval(0.95)
    return ((lower <= y) & (y <= upper)).double().mean().item()
