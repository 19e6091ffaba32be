"""A script that was written for a bare kernel keeps its meaning."""

import copy
import pickle

import pytest
import torch
from gpytorch import kernels, settings
from gpytorch.constraints import Interval
from gpytorch.priors import GammaPrior

import gpyx
from tests.support import StockGP, assert_near, log_likelihood, wave

X, Y = wave(25)
WRAPPERS = {
    "vecchia": gpyx.VecchiaKernel,
    "fic": lambda base: gpyx.FICKernel(base, X),
    "rvm": lambda base: gpyx.RVMKernel(base, X[:6]),
}
each_wrapper = pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)


@each_wrapper
def test_reads_and_writes_reach_the_base_kernel(wrap):
    scaled, rbf = kernels.ScaleKernel(kernels.RBFKernel()), kernels.RBFKernel(ard_num_dims=2)
    wrapper = wrap(scaled)
    wrapper.outputscale = 25.0
    assert scaled.outputscale.item() == pytest.approx(25) == wrapper.outputscale.item()
    wrapper.raw_outputscale = torch.nn.Parameter(torch.tensor(3.0))
    assert wrapper.raw_outputscale is scaled.raw_outputscale
    assert "raw_outputscale" not in wrapper.state_dict()

    outer = kernels.ScaleKernel(wrap(rbf))
    outer.base_kernel.lengthscale = 0.25
    assert_near(rbf.lengthscale, torch.full((1, 2), 0.25), 1e-6)
    outer.initialize(**{"base_kernel.lengthscale": 2.0})
    assert_near(outer.base_kernel.lengthscale, torch.full((1, 2), 2.0), 1e-6)
    outer.base_kernel.initialize(raw_lengthscale=torch.tensor([[1.0, 4.0]]))
    assert rbf.raw_lengthscale.tolist() == [[1, 4]]
    assert outer.base_kernel.ard_num_dims == 2
    assert wrap(rbf + scaled).kernels[1] is scaled
    with pytest.raises(AttributeError, match="no_such_name"):
        _ = wrapper.no_such_name


@each_wrapper
def test_priors_constraints_and_methods_are_those_of_the_base_kernel(wrap):
    rbf, bounds = kernels.RBFKernel(lengthscale_prior=GammaPrior(1.0, 1.0)), Interval(0.1, 9.0)
    model = StockGP(X, Y, wrap(rbf))
    model.covar_module.register_constraint("raw_lengthscale", bounds)
    assert rbf.raw_lengthscale_constraint is bounds
    assert model.constraint_for_parameter_name("covar_module.raw_lengthscale") is bounds
    model.covar_module.register_prior("lengthscale_prior", GammaPrior(3e4, 1e4), "lengthscale")
    assert [name for name, *_ in model.named_priors()] == ["covar_module.base_kernel.lengthscale_prior"]
    model.covar_module.sample_from_prior("lengthscale_prior")
    assert rbf.lengthscale.item() == pytest.approx(3, abs=0.1)

    mixture = kernels.SpectralMixtureKernel(2, ard_num_dims=2).double()
    wrap(mixture).initialize_from_data(X, Y)
    assert_near(mixture.mixture_weights, Y.std().expand(2) / 2)


def test_a_wrapper_keeps_a_name_that_its_base_kernel_has_too():
    linear = kernels.LinearKernel()
    wrapper = gpyx.RVMKernel(linear, X[:6])
    for kernel in wrapper, copy.deepcopy(wrapper), pickle.loads(pickle.dumps(wrapper)):
        kernel.variance = "textbook"
        assert kernel.variance == "textbook"
        assert kernel.raw_variance is kernel.base_kernel.raw_variance


@pytest.mark.parametrize("name", ["vecchia", "fic"])
@pytest.mark.parametrize("is_scale_inside", [False, True])
@pytest.mark.parametrize("active_dims", [None, [0, 1]])
def test_an_exact_checkpoint_loads(name, is_scale_inside, active_dims):
    def matern():
        return kernels.MaternKernel(1.5, ard_num_dims=2, active_dims=active_dims)

    exact, wrap = StockGP(X, Y, kernels.ScaleKernel(matern()), noise=0.03), WRAPPERS[name]
    exact.covar_module.initialize(outputscale=2.0, **{"base_kernel.lengthscale": X.new_tensor([0.2, 0.5])})
    kernel = wrap(kernels.ScaleKernel(matern())) if is_scale_inside else kernels.ScaleKernel(wrap(matern()))
    model = StockGP(X, Y, kernel)
    model.load_state_dict(exact.state_dict())
    assert_near(log_likelihood(model), log_likelihood(exact), 1e-7)


@pytest.mark.parametrize("name", ["vecchia", "fic"])
def test_settings_leave_the_results_of_a_scaled_wrapper_alone(name):
    exact = StockGP(X, Y, kernels.ScaleKernel(kernels.MaternKernel(0.5)))
    model = StockGP(X, Y, kernels.ScaleKernel(WRAPPERS[name](kernels.MaternKernel(0.5))))
    with settings.prior_mode(True):
        assert_near(model.eval()(X).covariance_matrix, exact.eval()(X).covariance_matrix, 1e-7)
    for setting in settings.lazily_evaluate_kernels(False), settings.fast_computations(False, False, False):
        with setting:
            assert_near(log_likelihood(model), log_likelihood(exact), 1e-7)
            assert_near(model.eval()(X / 2).mean, exact.eval()(X / 2).mean, 1e-7)
