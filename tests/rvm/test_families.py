import pytest
import torch
from scipy.integrate import quad
from scipy.special import expit
from scipy.stats import norm

from gpyx.observations.families import Bernoulli
from tests.support import assert_near


def test_bernoulli_derivatives_match_autograd():
    latent = torch.linspace(-8, 8, 20, dtype=torch.float64, requires_grad=True)
    y = (torch.arange(20) % 2).double()
    log_density = Bernoulli().log_density(y, latent)
    (first,) = torch.autograd.grad(log_density.sum(), latent, create_graph=True)
    (second,) = torch.autograd.grad(first.sum(), latent)
    _, gradient, weight = Bernoulli().expected(y, latent, torch.zeros(()))
    assert_near(log_density, torch.distributions.Bernoulli(logits=latent).log_prob(y))
    assert_near(gradient, first)
    assert_near(weight, -second)


@pytest.mark.parametrize("sd", [0.0, 0.3, 1.49, 1.51, 5.0, 40.0])
@pytest.mark.parametrize("mean", [-6.0, 0.0, 0.7])
def test_bernoulli_predictive_mean_matches_quadrature(mean, sd):
    expected = quad(lambda z: expit(mean + sd * z) * norm.pdf(z), -9, 9, points=[0], limit=200)[0]
    actual = Bernoulli().predictive_mean(*torch.tensor([mean, sd**2], dtype=torch.float64))
    assert abs(actual - expected) < 1e-6
