import pytest
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import RBFKernel, RQKernel, ScaleKernel
from linear_operator.utils.warnings import NumericalWarning

import gpyx
from gpyx.vecchia.backends import choice
from gpyx.vecchia.backends.numba import terms
from gpyx.vecchia.factor import conditionals
from tests.support import assert_near, wave
from tests.vecchia.oracles import gradients, matern, plain, vecchia_covariance

KERNELS = {
    "rough": lambda: matern(0.5),
    "sum": lambda: matern(2.5, [0.3, 0.5]) + ScaleKernel(RBFKernel(active_dims=[1])).double(),
    "uncompiled": lambda: ScaleKernel(RQKernel()).double(),
}


@pytest.fixture
def compiled(monkeypatch):
    monkeypatch.setattr(choice, "MAX_UNCOMPILED_ROWS", 0)


def both_covariances(name, m):
    """Ours and the dense one, under an outer scale and a noise for each row, and all that they depend on."""
    (x, y), base = wave(43), KERNELS[name]()
    noise = torch.linspace(0.1, 0.4, len(x), dtype=torch.float64)
    leaves = [part.requires_grad_() for part in (x, y, noise)]
    kernel = ScaleKernel(plain(base, m, ordering="none", neighbors="previous")).double()
    positions = torch.arange(len(x))
    neighbors = (positions[:, None] - 1 - positions[:m]).clamp_min(-1)
    dense = kernel.outputscale * base(x, x.clone()).to_dense() + noise.diag()
    return kernel(x).add_diagonal(noise), vecchia_covariance(dense, positions, neighbors), kernel, leaves


@pytest.mark.parametrize("weight", [1.0, -0.3])
@pytest.mark.parametrize("m", [1, 6, 42])
@pytest.mark.parametrize("name", KERNELS)
def test_any_mix_of_the_two_terms_has_the_dense_gradient(name, m, weight, compiled):
    operator, dense, kernel, leaves = both_covariances(name, m)
    y = leaves[1]
    quadratic, logdet = operator.inv_quad_logdet(y[:, None], logdet=True)
    actual, expected = quadratic + weight * logdet, y @ torch.linalg.solve(dense, y) + weight * dense.logdet()
    assert_near(actual, expected, 1e-7)
    assert_near(*(gradients(value, kernel, *leaves) for value in (actual, expected)), 1e-6)


@pytest.mark.parametrize("m", [6, 42])
def test_second_derivatives_equal_dense_algebra(m, compiled):
    operator, dense, kernel, (_, y, noise) = both_covariances("sum", m)
    results = []
    for covariance in operator, dense:
        value = MultivariateNormal(torch.zeros_like(y), covariance).log_prob(y)
        slopes = torch.autograd.grad(value, [y, noise, kernel.raw_outputscale], create_graph=True)
        results.append(gradients(sum(part.square().sum() for part in slopes), kernel, y, noise))
    assert_near(*results, 1e-6)


@pytest.mark.parametrize("m", [6, 42])
def test_a_stock_step_never_stores_the_factor(m, compiled, monkeypatch):
    monkeypatch.setattr(terms, "factor", None)
    monkeypatch.setattr(conditionals, "_Job", None)
    operator, _, kernel, (_, y, _) = both_covariances("sum", m)
    assert gradients(MultivariateNormal(torch.zeros_like(y), operator).log_prob(y), kernel).all()


@pytest.mark.parametrize("m", [6, 42])
def test_singular_blocks_still_get_jitter(m, compiled):
    x, kernel = wave(20)[0].repeat(2, 1), plain(matern(), m)
    with pytest.warns(NumericalWarning, match="jitter"):
        parts = kernel(x).add_jitter(0.0).inv_quad_logdet(x[:, :1], logdet=True)
    assert gradients(sum(parts), kernel).isfinite().all()


APPROXIMATIONS = {
    "plain": lambda base, x: plain(base, 4),
    "knots": lambda base, x: plain(base, 4, rank=5),
    "FIC": lambda base, x: gpyx.FICKernel(base, x[:6].clone()),
}


@pytest.mark.parametrize("name", APPROXIMATIONS)
def test_a_covariance_that_waits_keeps_its_gradient_in_stock_algebra(name):
    x, y = wave(30)
    kernel, other = APPROXIMATIONS[name](matern(), x), torch.outer(y, y)
    dense, operator = kernel(x).add_jitter(0.2).to_dense(), kernel(x).add_jitter(0.2)
    with torch.no_grad():
        operator @ y
    actual, expected = (torch.linalg.solve(part + other, y).square().sum() for part in (operator, dense))
    assert_near(*(gradients(value, kernel) for value in (actual, expected)))
    assert operator.requires_grad and not operator.detach().logdet().requires_grad
