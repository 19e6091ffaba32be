import gpytorch
import numpy as np
import pytest
import torch
from gpytorch.kernels import MaternKernel, ScaleKernel
from scipy.optimize import minimize

import gpyx
from gpyx.fitting import lbfgs
from gpyx.fitting.lbfgs import Curvature, Point
from gpyx.fitting.parameters import ParameterVector
from tests.support import StockGP, assert_near, log_likelihood, wave
from tests.vecchia.oracles import matern


def test_it_reaches_the_optimum_of_a_tight_reference_optimiser():
    model = gpyx.VecchiaGP(*wave(900), num_neighbors=10)
    model.covar_module.freeze_plan()
    result = gpyx.fit(model)
    vector = ParameterVector(model)

    def loss(position):
        vector.set(position)
        value = -log_likelihood(model, gpyx.ProfiledMarginalLogLikelihood)
        return value.item(), vector.gradient(value)

    assert result.converged and result.log_likelihood == pytest.approx(-loss(vector.get())[0])
    assert -minimize(loss, vector.get(), jac=True).fun - result.log_likelihood < 0.1


def test_it_says_when_it_ran_out_of_steps():
    result = gpyx.fit(gpyx.VecchiaGP(*wave(100)), max_steps=2)
    assert not result.converged and result.num_steps == 2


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
        monkeypatch.setattr(gpyx.fitting.fit, "MINIBATCH_SIZES", sizes)
        model = StockGP(*wave(4000), gpyx.VecchiaKernel(ScaleKernel(MaternKernel(1.5)), 8), noise=1.0)
        passes.append(calls := [])
        monkeypatch.setattr(model.covar_module, "add_noise", counted(model.covar_module.add_noise, calls))
        values.append(gpyx.fit(model).log_likelihood)
    assert values[1] == pytest.approx(values[0], abs=0.05) and len(passes[1]) < len(passes[0])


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
    assert (
        gpyx.fit(model, max_steps=3).log_likelihood > before and model.likelihood.noise.dtype == torch.float32
    )


def test_the_line_search_does_not_creep_towards_a_wall():
    positions = []

    def evaluate(position):
        positions.append(position)
        excess = np.maximum(position - 3, 0)
        return Point(position, (300 * excess**2 - position).item(), 600 * excess - 1)

    options = {"num_rows": 1, "tolerance": 1e-6, "max_steps": 100, "on_step": lambda point: None}
    best, converged = lbfgs.minimize(evaluate, evaluate(np.zeros(1)), Curvature(), **options)
    assert converged and best.position == pytest.approx(3 + 1 / 600) and len(positions) < 20
