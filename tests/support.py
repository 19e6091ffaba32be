"""Models, oracles and probes that the tests of every method share."""

from pathlib import Path

import gpytorch
import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode


class StockGP(gpytorch.models.ExactGP):
    """The model of GPyTorch's regression tutorial, in the dtype and on the device of `x`."""

    def __init__(self, x, y, kernel, *, likelihood=None, mean=None, network=None, noise=0.1):
        super().__init__(x, y, likelihood or gpytorch.likelihoods.GaussianLikelihood())
        self.mean_module = mean or gpytorch.means.ZeroMean()
        self.covar_module = kernel
        self.network = network or torch.nn.Identity()
        self.to(x)
        if likelihood is None:
            self.likelihood.noise = x.new_tensor(noise)

    def forward(self, x):
        features = self.network(x)
        return gpytorch.distributions.MultivariateNormal(
            self.mean_module(features), self.covar_module(features)
        )


def log_likelihood(model, mll=gpytorch.mlls.ExactMarginalLogLikelihood):
    """The total, not the mean over rows."""
    model.train()
    targets = model.train_targets
    return mll(model.likelihood, model)(model(*model.train_inputs), targets) * targets.shape[-1]


def wave(n, d=2, *, noise=0.1, seed=0, dtype=torch.float64):
    """Uniform inputs and a smooth function of them, with noise of this standard deviation."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.rand(n, d, generator=generator, dtype=torch.float64)
    y = (6 * x[:, 0]).sin() * (3 * x[:, -1]).cos() + noise * torch.randn(n, generator=generator).double()
    return x.to(dtype), y.to(dtype)


def load_reference(name):
    with np.load(Path(__file__).parent / "reference" / f"{name}.npz") as arrays:
        return {
            key: torch.tensor(value) if value.dtype.kind != "U" else str(value)
            for key, value in arrays.items()
        }


def assert_near(actual, expected, tolerance=1e-9):
    """The largest error is at most `tolerance` times the largest expected entry. Not for variances."""
    _assert_within(actual, expected, tolerance, lambda expected: expected.abs().max())


def assert_each_near(actual, expected, tolerance=1e-9):
    """Each error is at most `tolerance` times its own expected entry, so small variances count in full."""
    _assert_within(actual, expected, tolerance, torch.abs)


def assert_covariance_near(actual, expected, tolerance=1e-9):
    """Each error is at most `tolerance` times the expected standard deviations of its row and its column."""

    def sizes(expected):
        deviations = expected.diagonal(dim1=-2, dim2=-1).sqrt()
        return deviations.unsqueeze(-1) * deviations.unsqueeze(-2)

    _assert_within(actual, expected, tolerance, sizes)


def _assert_within(actual, expected, tolerance, sizes):
    actual, expected = torch.as_tensor(actual).detach().cpu(), torch.as_tensor(expected).detach().cpu()
    assert actual.shape == expected.shape
    error, size = torch.broadcast_tensors((actual - expected).abs(), sizes(expected))
    worst = (error / size).where(error != 0, 0.0).argmax()
    assert (error <= tolerance * size).all(), f"error {error.take(worst):.3g} at size {size.take(worst):.3g}"


class LargestTensor(TorchDispatchMode):
    """Records the most elements of any storage that an operation returns."""

    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if isinstance(tensor, torch.Tensor) and not tensor.is_sparse:
                self.elements = max(self.elements, tensor.untyped_storage().nbytes() // tensor.element_size())
        return result
