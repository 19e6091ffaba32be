"""FIC and its relatives by dense algebra, straight from the definitions."""

import torch
from gpytorch.kernels import MaternKernel, ScaleKernel

from gpyx.fic.kernel import FICKernel
from gpyx.linalg import joint
from tests.support import StockGP, wave


def matern(d=2, **options):
    kernel = ScaleKernel(MaternKernel(2.5, ard_num_dims=d, **options), **options).double()
    kernel.base_kernel.lengthscale = 0.3 + 0.3 * torch.rand_like(kernel.base_kernel.lengthscale)
    return kernel


def small_model(n=60, u=8, *, base=None, device="cpu", **options):
    x, y = (part.to(device) for part in wave(n))
    return StockGP(x, y, FICKernel(base or matern(), wave(u, seed=1)[0], **options))


def nystrom(base, z, x1, x2):
    return base(x1, z).to_dense() @ torch.linalg.solve(base(z).to_dense(), base(z, x2).to_dense())


def covariance(base, z, x, *, corrected):
    low_rank = nystrom(base, z, x, x)
    return low_rank + corrected * (base(x, diag=True) - low_rank.diagonal(dim1=-2, dim2=-1)).diag_embed()


def log_likelihood(base, z, x, y, noise, approximation="fic"):
    noise = noise.expand(*noise.shape[:-1], x.shape[-2])
    matrix = covariance(base, z, x, corrected=approximation == "fic") + noise.diag_embed()
    result = torch.distributions.MultivariateNormal(torch.zeros_like(y), matrix).log_prob(y)
    if approximation == "variational":
        unexplained = base(x, diag=True) - nystrom(base, z, x, x).diagonal(dim1=-2, dim2=-1)
        result = result - (unexplained / noise).sum(-1) / 2
    return result


def posterior(base, z, x, y, noise, x_new, approximation="fic"):
    noise = noise.expand(*noise.shape[:-1], x.shape[-2])
    matrix = covariance(base, z, x, corrected=approximation == "fic") + noise.diag_embed()
    cross = nystrom(base, z, x_new, x)
    gain = cross @ matrix.inverse()
    prior = covariance(base, z, x_new, corrected=approximation != "sr")
    if approximation != "sr" and 0 < x_new.shape[-2] <= joint.MAX_DENSE_ROWS:
        prior = base(x_new).to_dense()
    return (gain @ y.unsqueeze(-1)).squeeze(-1), prior - gain @ cross.mT


def assert_same_with_gradients(actual, expected, leaves, tolerance=1e-8):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    weights = torch.randn_like(expected)
    gradients = [
        torch.autograd.grad(value, leaves, weights, retain_graph=True, materialize_grads=True)
        for value in (actual, expected)
    ]
    torch.testing.assert_close(*gradients, rtol=tolerance, atol=tolerance)
