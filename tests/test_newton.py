"""Newton's iteration, and Laplace's method over a prior that is not Vecchia's."""

import pytest
import torch
from linear_operator.utils.errors import NotPSDError

from gpyx.observations.families import Poisson
from gpyx.observations.newton import Step, iterate, settle
from gpyx.observations.smoothers import Independent, WithLowRank
from gpyx.observations.working import Problem, solve
from tests.support import assert_near


def test_a_low_rank_prior_gives_the_dense_laplace_approximation():
    factor, y = (torch.randn(30, 4).double() / 2).requires_grad_(), torch.randint(6, (30,)).double()
    zero = torch.zeros_like(y)
    prior = WithLowRank(factor, Independent(zero))
    working = solve(Problem([prior], Poisson(), y[None], zero[None], factor[None, :, :0], False))
    weights = torch.zeros(4).double()
    for _ in range(40):
        rate = (factor @ weights).exp()
        precision = factor.T * rate @ factor + torch.eye(4)
        weights = weights + torch.linalg.solve(precision, factor.T @ (y - rate) - weights)
    expected = (
        torch.distributions.Poisson(rate).log_prob(y).sum() - (weights @ weights + precision.logdet()) / 2
    )
    assert_near(working.moments[0, 0], factor @ weights, 1e-7)
    assert_near(working.log_likelihood, expected)
    assert_near(
        *(torch.autograd.grad(value, factor)[0] for value in (working.log_likelihood, expected)), 1e-6
    )


def test_steps_that_overshoot_are_shortened():
    start = torch.ones(2).double()
    climbed = iterate(
        lambda point: (-3 * point, float(point.norm())), start, lambda point: -float(point @ point)
    )
    assert climbed.norm() < 1e-6
    assert settle(lambda point: Step(-3 * point, start, 9 * start), start, 1e-7).norm() < 1e-6


def test_an_iteration_that_never_settles_is_an_error():
    with pytest.raises(NotPSDError, match="mode"):
        settle(lambda point: Step(*torch.ones(3, 2)), torch.zeros(2), 1e-7)
