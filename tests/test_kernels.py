"""The base kernels that gpyx adds."""

import math

import numpy as np
import pytest
import torch
from gpytorch.kernels import MaternKernel, RBFKernel
from scipy.special import gamma, kv

import gpyx
from tests.support import assert_near, wave


@pytest.mark.parametrize("nu", [0.1, 0.8, 1.0, 3.7, 25.0])
def test_general_matern_follows_the_bessel_formula(nu, device):
    kernel, distances = gpyx.GeneralMaternKernel(nu).double().to(device), np.geomspace(1e-6, 30, 500)
    kernel.lengthscale = torch.ones(()).double()
    x = torch.from_numpy(distances).unsqueeze(-1).to(device)
    u = math.sqrt(2 * nu) * distances
    assert_near(kernel(x, 0 * x, diag=True), 2 ** (1 - nu) / gamma(nu) * u**nu * kv(nu, u), 1e-11)
    assert (kernel(x, diag=True) == 1).all()


@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5])
def test_general_matern_equals_the_closed_forms_with_their_gradients(nu):
    x1, x2 = wave(20)[0].requires_grad_(), wave(9, seed=1)[0]
    options = {"ard_num_dims": 2, "batch_shape": torch.Size([3])}
    results = []
    for kernel in gpyx.GeneralMaternKernel(nu, **options).double(), MaternKernel(nu, **options).double():
        matrix = kernel(x1, x2).to_dense()
        results.append([matrix, *torch.autograd.grad(matrix.square().sum(), [x1, kernel.raw_lengthscale])])
    for pair in zip(*results, strict=True):
        assert_near(*pair, 1e-8)


def test_general_matern_keeps_its_digits_and_gradients_at_tiny_distances(device):
    kernel = gpyx.GeneralMaternKernel(0.3).double().to(device)
    x1 = (30 * torch.randn(40, 3, dtype=torch.float64, device=device)).requires_grad_()
    x2 = x1.detach() + torch.cat([torch.zeros(1), torch.logspace(-6, 0, 39)]).to(x1).unsqueeze(-1)
    results = kernel(x1, x2).to_dense().diagonal(), kernel(x1, x2, diag=True)
    slopes = [torch.autograd.grad(result.sum(), x1)[0] for result in results]
    torch.testing.assert_close((results[0], slopes[0]), (results[1], slopes[1]), rtol=1e-6, atol=0)


def test_the_smoothness_is_learned():
    x, truth = wave(900)[0], gpyx.GeneralMaternKernel(0.9).double()
    y = torch.linalg.cholesky(truth(x).add_jitter(1e-5).to_dense().detach()) @ torch.randn(900).double()
    kernel = gpyx.GeneralMaternKernel(2.0, learn_nu=True)
    assert gpyx.fit(gpyx.VecchiaGP(x, y, kernel, noise=1e-5, num_neighbors=10)).converged
    assert abs(kernel.nu.item() - 0.9) < 0.1


def test_anisotropy_is_a_linear_map_that_fit_finds():
    x, _ = wave(900)
    y = (12 * (x[:, 0] + x[:, 1])).sin() + (x[:, 0] - x[:, 1]) + 0.05 * torch.randn(900)
    kernel = gpyx.AnisotropicKernel(MaternKernel(2.5), 2)
    gpyx.fit(gpyx.VecchiaGP(x, y, kernel, num_neighbors=10))
    assert_near(kernel(x[:9]).to_dense(), kernel.base_kernel(x[:9] @ kernel.matrix).to_dense())
    across, along = (torch.tensor([[1.0, 1.0], [1.0, -1.0]]).double() @ kernel.matrix).norm(dim=-1)
    assert across > 4 * along


def test_lonlat_measures_chords_in_either_convention():
    kernel = gpyx.LonLatKernel(RBFKernel()).double()
    kernel.base_kernel.lengthscale = torch.ones(()).double()
    first = torch.tensor([[179, 0, 0], [-90, 30, 0], [10, 90, 0], [5, 5, 0]]).double()
    second = torch.tensor([[-179, 0, 0], [270, 30, 0], [200, 90, 0], [5, 5, 2]]).double()
    chords = torch.tensor([2 * math.sin(math.radians(1)), 0, 0, 2], dtype=torch.float64)
    assert_near(kernel(first, second, diag=True), (-(chords**2) / 2).exp())
    with pytest.raises(ValueError, match="longitude first"):
        kernel(first[:, [1, 0]]).to_dense()
