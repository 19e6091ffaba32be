"""Kinds of data on which the nearest rows may be the wrong ones, and the exact GP behind each."""

from math import log, pi
from typing import NamedTuple

import torch
from gpytorch import kernels
from gpytorch.distributions import MultivariateNormal
from torch import Tensor


class Regime(NamedTuple):
    x: Tensor
    new_x: Tensor
    kernel: kernels.Kernel
    noise: float


class ExactGP:
    """Targets drawn from a regime's GP, with their likelihood and posterior by dense algebra."""

    @torch.no_grad()
    def __init__(self, regime: Regime) -> None:
        self._regime, x = regime, regime.x
        covariance = torch.cat([regime.kernel(rows, x).to_dense() for rows in x.split(500)])
        covariance.diagonal().add_(regime.noise)
        self.root = torch.linalg.cholesky(covariance)
        self._white = torch.randn(len(x), dtype=x.dtype, generator=torch.Generator().manual_seed(1))
        self.y, self.posterior = self.root @ self._white, self.at(regime.new_x)
        self.log_likelihood = -(self._white.square() + log(2 * pi)).sum() / 2 - self.root.diag().log().sum()

    @torch.no_grad()
    def at(self, new_x: Tensor) -> MultivariateNormal:
        x, _, kernel, _ = self._regime
        explained = torch.linalg.solve_triangular(self.root, kernel(x, new_x).to_dense(), upper=False)
        return MultivariateNormal(
            self._white @ explained, kernel(new_x).evaluate_kernel() - explained.T @ explained
        )


def divergence(exact, approximate) -> float:
    """The mean Kullback-Leibler divergence between each row's normal distributions, in nats."""
    first, second = (
        torch.distributions.Normal(each.mean, each.variance.sqrt()) for each in (exact, approximate)
    )
    return torch.distributions.kl_divergence(first, second).mean().item()


def term(nu, variance, lengthscale, columns=None):
    """A scaled Matérn kernel, or RBF if `nu` is None."""
    base = kernels.MaternKernel(nu, active_dims=columns) if nu else kernels.RBFKernel(active_dims=columns)
    return kernels.ScaleKernel(base.initialize(lengthscale=lengthscale)).initialize(outputscale=variance)


def regimes(n: int, t: int = 300, seed: int = 0) -> dict[str, Regime]:
    """Each has about n training rows and t new ones."""
    generator = torch.Generator().manual_seed(seed)

    def uniform(*shape):
        return torch.rand(shape, generator=generator, dtype=torch.float64)

    def spread(d, sample=uniform):
        return sample(n + t, d).split([n, t])

    def normal(*shape):
        return torch.special.ndtri(uniform(*shape))

    square, start, end = uniform(2 * n + 10 * t, 2), uniform(12, 1, 2), uniform(12, 1, 2)
    in_hole = (square - 0.5).norm(dim=1) < 0.2
    members = torch.stack([uniform(n + t), (100 * uniform(n + t)).floor()], 1)
    days = torch.cartesian_prod(torch.arange(n // 25 + 4), torch.arange(25))
    panel = torch.column_stack([uniform(25, 2)[days[:, 1]], days[:, 0]])
    years = torch.cat([torch.linspace(0, 20, n), torch.linspace(20.01, 23, t)]).double().unsqueeze(-1)
    season = kernels.PeriodicKernel().initialize(period_length=1.0, lengthscale=1.5) * term(None, 6, 60)
    clusters = (uniform(15, 3)[(15 * uniform(n + t)).long()] + 0.02 * normal(n + t, 3)).split([n, t])
    cases = {
        "rough": (*spread(2), term(0.5, 1, 0.1), 0.05),
        "noisy": (*spread(2), term(2.5, 1, 0.3), 1.0),
        "series": (*spread(1), term(1.5, 1, 200 / n), 0.09),
        "replicates": (uniform(40, 2).repeat(n // 40, 1), uniform(t, 2), term(1.5, 1, 0.3), 0.3),
        "tracks": (
            start.lerp(end, uniform(12, n // 12, 1)).flatten(0, 1),
            uniform(t, 2),
            term(1.5, 1, 0.2),
            0.1,
        ),
        "groups": (*members.split([n, t]), term(1.5, 1, 0.1, [0]) + term(None, 0.5, 0.01, [1]), 0.1),
        "forecast": (*years.split([n, t]), term(None, 400, 30) + season + term(0.5, 0.3, 0.1), 0.05),
        "stations": (panel[:-100], panel[-100:], term(0.5, 1, 2) + term(0.5, 0.5, 0.2, [0, 1]), 0.05),
        "hole": (square[~in_hole][:n], square[in_hole][:t], term(None, 1, 0.25) + term(0.5, 0.3, 0.01), 0.05),
        "additive": (
            *spread(8),
            kernels.AdditiveKernel(*(term(None, 0.3, 0.2, [j]) for j in range(8))),
            0.09,
        ),
        "linear": (*spread(20, normal), kernels.ScaleKernel(kernels.LinearKernel()), 1.0),
        "wide RBF": (*spread(5, normal), term(None, 1e4, 30), 0.25),
        "8-D Matern": (*spread(8), term(1.5, 1, 1.5), 0.02),
        "8-D smooth": (*spread(8), term(None, 1, 0.8), 0.003),
        "clusters": (*clusters, term(2.5, 1, 0.15), 0.2),
        "quadratic": (*spread(4, normal), kernels.PolynomialKernel(2) + term(1.5, 0.2, 1), 0.1),
        "heavy tails": (*spread(3), kernels.RQKernel().initialize(lengthscale=0.2, alpha=0.3), 0.05),
        "outside": (uniform(n, 2), 1.4 * uniform(t, 2) - 0.2, term(2.5, 1, 0.2), 0.01),
    }
    return {
        name: Regime(x, new_x, kernel.double(), noise) for name, (x, new_x, kernel, noise) in cases.items()
    }
