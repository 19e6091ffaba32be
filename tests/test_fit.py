from functools import partial

import gpytorch
import numpy as np
import pytest
import torch
from gpytorch.constraints import GreaterThan, Interval, LessThan, Positive
from gpytorch.kernels import MaternKernel, ScaleKernel
from scipy.optimize import minimize
from sklearn.exceptions import ConvergenceWarning

import gpyx
from gpyx.fitting import lbfgs
from gpyx.fitting.lbfgs import Curvature, Point
from gpyx.fitting.parameters import ParameterVector
from gpyx.guards.checks import require_small
from tests.support import StockGP, assert_near, log_likelihood, wave
from tests.vecchia.oracles import matern


def test_it_reaches_the_optimum_of_a_tight_reference_optimiser():
    model = gpyx.VecchiaGP(*wave(900), num_neighbors=10, neighbors="nearest")
    model.covar_module.freeze_plan()
    result = gpyx.fit(model)
    vector = ParameterVector(model)

    def loss(position):
        vector.set(position)
        value = -log_likelihood(model, gpyx.ProfiledMarginalLogLikelihood)
        return value.item(), vector.gradient(value)

    assert result.converged and result.log_likelihood == pytest.approx(-loss(vector.get())[0])
    assert -minimize(loss, vector.get(), jac=True).fun - result.log_likelihood < 0.01


def test_it_says_when_it_ran_out_of_steps():
    with pytest.warns(ConvergenceWarning, match="after 2 steps") as caught:
        result = gpyx.fit(gpyx.VecchiaGP(*wave(100)), max_steps=2)
    assert not result.converged and result.num_steps == 2
    assert [notice.filename for notice in caught] == [__file__]


MODELS = {
    "vecchia": lambda x, y, kernel: gpyx.VecchiaGP(x, y, kernel, num_neighbors=8),
    "fic": lambda x, y, kernel: gpyx.FICGP(x, y, kernel, num_inducing=30),
    "rvm": lambda x, y, kernel: gpyx.RVM(x, y, kernel.base_kernel),
    "exact": StockGP,
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    ("kind", "bounds"),
    [(GreaterThan, [3.0]), (LessThan, [0.05]), (Interval, [0.01, 0.05]), (Interval, [3.0, 4.0])],
)
def test_bounds_without_a_transform_are_kept(name, kind, bounds):
    constraint = kind(*bounds, transform=None)
    kernel = ScaleKernel(MaternKernel(lengthscale_constraint=constraint))
    gpyx.fit(MODELS[name](*wave(60), kernel))
    lengthscale = kernel.base_kernel.lengthscale
    assert constraint.check(lengthscale) and lengthscale > 0


@pytest.mark.parametrize("name", ["vecchia", "exact"])
@pytest.mark.parametrize(("kind", "bounds"), [(Positive, []), (GreaterThan, [3.0]), (Interval, [1e-6, 1e6])])
def test_bounds_give_the_same_optimum_with_and_without_a_transform(name, kind, bounds):
    constraints = kind(*bounds, transform=None), GreaterThan(3.0) if kind is GreaterThan else None
    kernels = (ScaleKernel(MaternKernel(lengthscale_constraint=constraint)) for constraint in constraints)
    models = (MODELS[name](*wave(60), kernel) for kernel in kernels)
    bare, transformed = (gpyx.fit(model, tolerance=1e-3).log_likelihood for model in models)
    assert bare == pytest.approx(transformed, abs=0.01)


class FailingKernel(gpytorch.kernels.Kernel):
    """An RBF kernel that calls `fail` on its result once its lengthscale leaves a range."""

    has_lengthscale = True

    def __init__(self, fail, low, high):
        super().__init__()
        self.fail, self.low, self.high = fail, low, high

    def forward(self, x1, x2, diag=False, **params):
        result = (-self.covar_dist(x1, x2, diag=diag, square_dist=True) / self.lengthscale[0] ** 2).exp()
        return result if self.low < self.lengthscale < self.high else self.fail(result)


@pytest.mark.parametrize("run", [gpyx.fit, gpyx.sample_posterior])
def test_a_bug_in_a_kernel_is_not_taken_for_a_bad_step(run):
    kernel = gpyx.VecchiaKernel(FailingKernel(lambda _: int("a bug"), 0.68, 0.7), 5)
    with pytest.raises(ValueError, match="a bug"):
        run(StockGP(*wave(40), kernel))


def test_a_size_refusal_is_not_taken_for_a_bad_step():
    kernel = FailingKernel(lambda _: require_small((10**6, 10**6), "This", "Use less."), 0.68, 0.7)
    with pytest.raises(ValueError, match="above the limit"):
        gpyx.fit(StockGP(*wave(40), gpyx.VecchiaKernel(kernel, 5)))


@pytest.mark.parametrize(
    "wrap", [partial(gpyx.VecchiaKernel, num_neighbors=5), lambda base: gpyx.FICKernel(base, wave(15)[0])]
)
def test_a_step_into_nan_or_outside_a_prior_is_taken_back(wrap):
    failures, values = [], []
    for low, has_prior in (0.0, False), (0.46, False), (0.0, True):
        kernel = FailingKernel(lambda result: failures.append(None) or result * torch.nan, low, 10.0)
        if has_prior:
            prior = gpytorch.priors.UniformPrior(0.46, 10.0, validate_args=True)
            kernel.register_prior("lengthscale_prior", prior, "lengthscale")
        values.append(gpyx.fit(StockGP(*wave(40), wrap(kernel))).log_likelihood)
    assert failures and values[1:] == pytest.approx([values[0]] * 2, abs=0.01)


@pytest.mark.parametrize("standard_errors", [False, True])
def test_a_frozen_kernel_leaves_the_trend_of_binary_data_to_solve_for(standard_errors):
    x, y = wave(100)
    kernel = ScaleKernel(MaternKernel()).requires_grad_(False)
    model = gpyx.VecchiaGP(x, y > 0.5, kernel, likelihood="bernoulli", num_neighbors=8)
    assert gpyx.fit(model, standard_errors=standard_errors).converged
    assert model.mean_module.beta < -0.5 and not kernel.raw_outputscale


def test_frozen_parameters_and_priors_are_respected():
    kernel = ScaleKernel(
        MaternKernel(1.5, lengthscale_prior=gpytorch.priors.NormalPrior(0.123, 1e-4))
    ).double()
    kernel.outputscale = torch.tensor(2.0).double()
    kernel.raw_outputscale.requires_grad_(False)
    assert gpyx.fit(gpyx.VecchiaGP(*wave(100), kernel)).converged
    assert kernel.outputscale.item() == pytest.approx(2.0)
    assert kernel.base_kernel.lengthscale.item() == pytest.approx(0.123, abs=1e-3)


def test_standard_errors_come_from_the_observed_information():
    x, y = wave(80)
    model = StockGP(x, y, gpyx.VecchiaKernel(matern(), 80))
    errors = gpyx.fit(model, standard_errors=True, tolerance=1e-6).standard_errors
    kernel, distances = model.covar_module.base_kernel, 3**0.5 * (x[:, None] - x).norm(dim=-1)

    def loss(values):
        noise, outputscale, lengthscale = values
        covariance = outputscale * (1 + distances / lengthscale) * (
            -distances / lengthscale
        ).exp() + noise * torch.eye(80)
        return (covariance.logdet() + y @ torch.linalg.solve(covariance, y)) / 2

    values = torch.cat(
        [v.flatten() for v in (model.likelihood.noise, kernel.outputscale, kernel.base_kernel.lengthscale)]
    )
    expected = torch.autograd.functional.hessian(loss, values).inverse().diagonal().sqrt()
    assert_near(torch.cat([error.flatten() for error in errors.values()]) / expected, torch.ones(3), 1e-2)


def test_the_progress_bar_appears_on_request_only(capsys):
    gpyx.fit(gpyx.VecchiaGP(*wave(30)))
    assert not capsys.readouterr().err
    gpyx.fit(gpyx.VecchiaGP(*wave(30)), progress=True)
    assert "steps" in capsys.readouterr().err


def test_minibatches_spare_a_stock_model_passes_over_the_data(monkeypatch):
    passes, values = [], []
    for sizes in (), (200,):
        monkeypatch.setattr(gpyx.vecchia.recipe, "MINIBATCH_SIZES", sizes)
        kernel = gpyx.VecchiaKernel(ScaleKernel(MaternKernel(1.5)), 8, neighbors="nearest")
        model = StockGP(*wave(4000), kernel, noise=1.0)
        passes.append(calls := [])
        monkeypatch.setattr(model.covar_module, "add_noise", counted(model.covar_module.add_noise, calls))
        values.append(gpyx.fit(model).log_likelihood)
    assert values[1] == pytest.approx(values[0], abs=0.01) and len(passes[1]) < len(passes[0])


def counted(function, calls):
    return lambda *arguments: calls.append(None) or function(*arguments)


def test_a_plain_exact_gp_above_the_cholesky_size_gets_its_exact_likelihood():
    x, y = wave(60)
    with gpytorch.settings.max_cholesky_size(10):
        result = gpyx.fit(model := StockGP(x, y, ScaleKernel(MaternKernel())))
    assert result.converged and result.log_likelihood == pytest.approx(log_likelihood(model).item(), abs=1e-6)


def test_a_constant_mean_finds_a_large_offset():
    x, y = wave(150)
    kernels = (gpyx.VecchiaKernel(ScaleKernel(MaternKernel()), 8) for _ in range(2))
    models = (StockGP(x, y + shift, next(kernels), mean=gpytorch.means.ConstantMean()) for shift in (0, 1000))
    plain, shifted = (gpyx.fit(model).log_likelihood for model in models)
    assert shifted == pytest.approx(plain, abs=0.01)


def test_integer_inputs_behind_an_embedding():
    rows, kernel = torch.arange(40).unsqueeze(-1), gpyx.VecchiaKernel(MaternKernel(), 5)
    network = torch.nn.Sequential(torch.nn.Embedding(40, 1), torch.nn.Flatten())
    model = StockGP(torch.rand(40, 1), torch.randn(40), kernel, network=network)
    model.set_train_data(rows, strict=False)
    before = log_likelihood(model)
    with pytest.warns(ConvergenceWarning):
        assert gpyx.fit(model, max_steps=3).log_likelihood > before
    assert model.likelihood.noise.dtype == torch.float32


def test_the_line_search_does_not_creep_towards_a_wall():
    positions = []

    def evaluate(position):
        positions.append(position)
        excess = np.maximum(position - 3, 0)
        return Point(position, (300 * excess**2 - position).item(), 600 * excess - 1)

    options = {"num_rows": 1, "tolerance": 1e-6, "max_steps": 100, "on_step": lambda point: None}
    best, converged = lbfgs.minimize(evaluate, evaluate(np.zeros(1)), Curvature(), **options)
    assert converged and best.position == pytest.approx(3 + 1 / 600) and len(positions) < 20
