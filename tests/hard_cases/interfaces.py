"""Every method behind every interface, with one way to fit them and one to predict."""

import warnings
from typing import NamedTuple

import gpytorch
import pytest
import torch
from gpytorch.kernels import MaternKernel, RBFKernel, ScaleKernel

import gpyx
from gpyx.sklearn import FICRegressor, RVMRegressor, VecchiaRegressor
from tests.support import StockGP, assert_each_near, assert_near, log_likelihood, wave

METHODS = {
    "auto": {},
    "response": {"num_neighbors": 10, "neighbors": "nearest"},
    "knots": {"num_neighbors": 6, "neighbors": "informative", "rank": 12},
    "sgv": {"num_neighbors": 10, "variant": "sgv"},
    "latent": {"num_neighbors": 10, "variant": "latent"},
    "grouped": {"num_neighbors": 8, "neighbors": "grouped"},
    "mra": {"num_neighbors": 25, "neighbors": "mra", "variant": "latent"},
    "mesh": {"num_neighbors": 20, "neighbors": "mesh"},
    "fic": {"num_inducing": 30},
    "rvm": {},
}
X, Y = wave(120)
NEW_X, TRUTH = wave(40, noise=0, seed=1)


class Moments(NamedTuple):
    mean: torch.Tensor
    variance: torch.Tensor


class ReadyMade:
    def __init__(self, method, x, y, kernel=None, **options):
        self.model = self.build(method, x, y, kernel, **options)
        self.log_likelihood = gpyx.fit(self.model).log_likelihood

    @staticmethod
    def build(method, *arguments, **options):
        kind = {"fic": gpyx.FICGP, "rvm": gpyx.RVM}.get(method, gpyx.VecchiaGP)
        return kind(*arguments, **METHODS[method], **options)

    def predict(self, x, *, noise=True):
        return self.model.predict(x, noise=noise)


class Estimator:
    def __init__(self, method, x, y, kernel=None, noise=None, **options):
        kind = {"fic": FICRegressor, "rvm": RVMRegressor}.get(method, VecchiaRegressor)
        self.estimator = kind(kernel, **METHODS[method], **options, options={"noise": noise}).fit(x, y)
        self.model, self.log_likelihood = self.estimator.model_, self.estimator.log_marginal_likelihood_value_

    def predict(self, x, *, noise=True):
        mean, deviation = map(torch.from_numpy, self.estimator.predict(x, return_std=True, noise=noise))
        return Moments(mean, deviation**2)


class StockLoop:
    """GPyTorch's tutorial: the stock marginal likelihood and Adam. It takes tensors, in units near one."""

    def __init__(self, method, x, y, kernel=None, noise=None):
        self.model = self.build(method, x, y, kernel, noise)
        optimizer = torch.optim.Adam(self.model.parameters(), lr=0.1)
        for _ in range(25):
            optimizer.zero_grad()
            (-(value := log_likelihood(self.model)).sum() / y.shape[-1]).backward()
            optimizer.step()
        self.log_likelihood = value.sum().item()

    @staticmethod
    def build(method, x, y, kernel=None, noise=None, points=None):
        if kernel is None:
            kernel = ScaleKernel(RBFKernel() if method == "rvm" else MaternKernel(2.5))
            kernel.base_kernel.lengthscale = 0.25 if method == "rvm" else 0.5
        if method in ("fic", "rvm"):
            if points is None:
                points = x[torch.randperm(len(x), generator=torch.Generator().manual_seed(0))[:50]]
            kernel = (gpyx.FICKernel if method == "fic" else gpyx.RVMKernel)(kernel, points)
        else:
            kernel = gpyx.VecchiaKernel(kernel, **METHODS[method])
        likelihood = None
        if noise is not None:
            with gpytorch.settings.min_fixed_noise(0.0, 0.0):
                likelihood = gpytorch.likelihoods.FixedNoiseGaussianLikelihood(noise * torch.ones_like(y))
        return StockGP(x, y, kernel, likelihood=likelihood, mean=gpytorch.means.ConstantMean(), noise=0.03)

    @torch.no_grad()
    def predict(self, x, *, noise=True):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The input matches the stored training data")
            latent = self.model.eval()(x)
        return self.model.likelihood(latent) if noise else latent


INTERFACES = {"ready-made": ReadyMade, "estimator": Estimator, "stock": StockLoop}


def only(*interfaces):
    """Limit a test to the interfaces whose users can meet its case."""
    return pytest.mark.parametrize("interface", interfaces, indirect=True)


def assert_same(actual, expected, tolerance=1e-6):
    assert_near(actual.mean, expected.mean, tolerance)
    assert_each_near(actual.variance, expected.variance, tolerance)


def error_of(fitted, new_x=NEW_X, truth=TRUTH):
    prediction = fitted.predict(new_x, noise=False)
    assert prediction.variance.isfinite().all() and (prediction.variance >= 0).all()
    return (prediction.mean - truth).square().mean().sqrt()
