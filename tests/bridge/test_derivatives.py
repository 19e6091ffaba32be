"""Second derivatives by the test inputs, and vectorised Jacobians."""

from functools import partial

import pytest
import torch
from gpytorch import kernels
from torch.autograd.functional import hessian, jacobian

import gpyx
from gpyx.vecchia.backends import choice
from tests.support import StockGP, assert_near, log_likelihood, wave

(X, Y), NEW_X = wave(40), wave(2, seed=1)[0]
WRAPPERS = {
    "exact": gpyx.VecchiaKernel,
    "nearest": lambda base: gpyx.VecchiaKernel(base, 4, neighbors="nearest", num_prediction_neighbors=9),
    "knots": lambda base: gpyx.VecchiaKernel(
        base, 4, neighbors="nearest", rank=5, num_prediction_neighbors=9
    ),
    "fic": lambda base: gpyx.FICKernel(base, X[:8]),
    "rvm": lambda base: gpyx.RVMKernel(base, X[:8]),
}
BASES = {
    "stationary": lambda: kernels.ScaleKernel(kernels.MaternKernel(2.5)) + kernels.RBFKernel(),
    "general": lambda: kernels.RQKernel() * kernels.RBFKernel(),
}
each_wrapper = pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
each_base = pytest.mark.parametrize("base", BASES.values(), ids=BASES)


def moments(model, x):
    posterior = model.eval()(x)
    return torch.cat([posterior.mean, posterior.variance, posterior.covariance_matrix[0, 1:]])


@each_wrapper
@each_base
def test_second_derivatives_by_test_inputs_match_differences(wrap, base):
    model = StockGP(X, Y, wrap(base()))
    weights = X.new_tensor([1, -2, 30, 20, 10])
    # A training row, which is an inducing point too. The RVM's variance has a corner there, and GPyTorch's
    # own distances lose their curvature.
    is_smooth = base is BASES["stationary"] and wrap is not WRAPPERS["rvm"]
    for x in [NEW_X, X[[13, 3]]] if is_smooth else [NEW_X]:
        found = hessian(lambda x: moments(model, x) @ weights, x)
        move = 1e-6 * torch.randn_like(x)
        ends = [jacobian(lambda x: moments(model, x) @ weights, end) for end in (x + move, x - move)]
        assert_near(torch.tensordot(found, move), (ends[0] - ends[1]) / 2, 1e-4)


@each_wrapper
@each_base
def test_vectorised_jacobians(wrap, base):
    model = StockGP(X, Y, wrap(base()))
    assert_near(*(jacobian(lambda x: moments(model, x), NEW_X, vectorize=way) for way in (True, False)))
    assert_near(*(hessian(lambda x: moments(model, x).sum(), NEW_X, vectorize=way) for way in (True, False)))
    value, parameters = log_likelihood(model), [p for p in model.parameters() if p.requires_grad]
    once = torch.autograd.grad(value, parameters, retain_graph=True)
    stacks = torch.autograd.grad(value, parameters, X.new_tensor([1, -3]), is_grads_batched=True)
    for gradient, stack in zip(once, stacks, strict=True):
        assert_near(stack, torch.stack([gradient, -3 * gradient]))


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("d", [2, 10])
def test_second_derivatives_on_each_back_end(is_compiled, d, monkeypatch):
    if is_compiled:
        monkeypatch.setattr(choice, "MAX_UNCOMPILED_ROWS", 0)
    x, y = wave(40, d)
    model = StockGP(x, y, WRAPPERS["nearest"](kernels.MaternKernel()))
    new_x = wave(3, d, seed=1)[0].requires_grad_()
    assert torch.autograd.gradcheck(partial(moments, model), new_x, fast_mode=True)
    assert torch.autograd.gradgradcheck(partial(moments, model), new_x, fast_mode=True)


def test_second_derivatives_of_a_likelihood_with_knots():
    def value(x):
        return log_likelihood(StockGP(x, Y, kernel))

    kernel = WRAPPERS["knots"](kernels.MaternKernel()).freeze_plan()
    assert torch.autograd.gradgradcheck(value, X.clone().requires_grad_(), fast_mode=True)


@pytest.mark.parametrize("name", ["fic", "rvm"])
def test_other_second_derivatives_are_refused_when_they_are_taken(name):
    # Not a leaf, as the features of a network are not.
    x = 2 * X.clone().requires_grad_()
    model = StockGP(x, Y, WRAPPERS[name](kernels.MaternKernel()))
    for source in x, model.likelihood.raw_noise:
        (gradient,) = torch.autograd.grad(log_likelihood(model), source, create_graph=True)
        assert_near(gradient, torch.autograd.grad(log_likelihood(model), source)[0])
        with pytest.raises(RuntimeError, match="first derivatives only"):
            torch.autograd.grad(gradient.sum(), source)


def test_second_derivatives_with_many_neighbours_on_two_threads():
    kernel = gpyx.VecchiaKernel(BASES["stationary"](), neighbors="nearest", num_prediction_neighbors=200)
    model, num_threads, found = StockGP(*wave(300), kernel).eval(), torch.get_num_threads(), []
    try:
        for count in 1, 2:
            torch.set_num_threads(count)
            found.append(hessian(lambda x: model(x).mean.sum(), NEW_X))
    finally:
        torch.set_num_threads(num_threads)
    assert_near(*found)
