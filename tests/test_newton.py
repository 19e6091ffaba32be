"""Newton's iteration, and Laplace's method over a prior that is not Vecchia's."""

from dataclasses import dataclass

import pytest
import torch
from linear_operator.utils.errors import NotPSDError

from gpyx.linalg.low_rank import Diagonal, LowRankPlus
from gpyx.observations import laplace
from gpyx.observations.families import Poisson
from gpyx.observations.newton import iterate
from tests.support import assert_near


class LowRankSmoother(LowRankPlus):
    def __init__(self, factor, noise):
        super().__init__(factor, Diagonal(noise))
        self.factor = factor

    def means(self, columns):
        return self.factor @ self.weights(columns).mean

    def whiten(self, columns, means=None):
        return super().whiten(columns)


@dataclass
class LowRankPrior:
    factor: torch.Tensor
    depends_on_noise = False

    def given_noise(self, noise):
        return LowRankSmoother(self.factor, noise)


def test_a_low_rank_prior_gives_the_dense_laplace_approximation():
    factor, y = (torch.randn(30, 4).double() / 2).requires_grad_(), torch.randint(6, (30,)).double()
    zero = torch.zeros_like(y)
    working = laplace.solve(laplace.Problem(LowRankPrior(factor), Poisson(), y, zero, factor[:, :0]), zero)
    weights = torch.zeros(4).double()
    for _ in range(40):
        rate = (factor @ weights).exp()
        precision = factor.T * rate @ factor + torch.eye(4)
        weights = weights + torch.linalg.solve(precision, factor.T @ (y - rate) - weights)
    expected = (
        torch.distributions.Poisson(rate).log_prob(y).sum() - (weights @ weights + precision.logdet()) / 2
    )
    assert_near(working.predictor, factor @ weights, 1e-7)
    assert_near(working.log_likelihood, expected)
    assert_near(
        *(torch.autograd.grad(value, factor)[0] for value in (working.log_likelihood, expected)), 1e-6
    )


@pytest.mark.parametrize("objective", [None, lambda point: -float(point.square().sum())])
def test_steps_that_overshoot_are_shortened(objective):
    def propose(point):
        return -3 * point, float(point.norm())

    assert iterate(propose, torch.ones(2).double(), objective).norm() < 1e-6


def test_an_iteration_that_never_settles_is_an_error():
    with pytest.raises(NotPSDError, match="mode"):
        iterate(lambda point: (torch.ones_like(point), 1.0), torch.zeros(2))
