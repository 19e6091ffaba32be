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
    """The largest error is at most `tolerance` times the largest expected entry."""
    actual, expected = torch.as_tensor(actual).detach().cpu(), torch.as_tensor(expected).detach().cpu()
    assert actual.shape == expected.shape
    error, size = (actual - expected).abs().max(), expected.abs().max()
    assert error <= tolerance * size, f"error {error:.3g} at size {size:.3g}"


class LargestTensor(TorchDispatchMode):
    """Records the most elements of any storage that an operation returns."""

    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if isinstance(tensor, torch.Tensor) and not tensor.is_sparse:
                self.elements = max(self.elements, tensor.untyped_storage().nbytes() // tensor.element_size())
        return result
