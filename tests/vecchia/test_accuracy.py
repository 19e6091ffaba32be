"""The default is near the exact GP on data that the nearest rows serve badly, and knows how near."""

from functools import cache

import gpytorch
import pytest
import torch
from gpytorch.kernels import LinearKernel, PolynomialKernel, RBFKernel, ScaleKernel

import gpyx
from benchmarks.regimes import ExactGP, divergence, regimes
from gpyx.vecchia.backends import choice
from gpyx.vecchia.factor.conditionals import joined_terms
from gpyx.vecchia.factor.covariance import MemberKernel
from gpyx.vecchia.predict import exact as conjugate_gradients
from gpyx.vecchia.predict import joint
from tests.support import StockGP, assert_each_near, assert_near, log_likelihood, wave
from tests.vecchia.oracles import matern

ROWS = 1500
NAMES = ["rough", "noisy", "groups", "forecast", "hole", "wide RBF", "8-D Matern"]


@cache
def case(name):
    regime = regimes(ROWS, 100, seed=7)[name]
    return regime, ExactGP(regime)


def model_of(name, **options):
    regime, exact = case(name)
    return StockGP(regime.x, exact.y, gpyx.VecchiaKernel(regime.kernel, **options), noise=regime.noise)


@pytest.mark.parametrize("name", NAMES)
@torch.no_grad()
def test_the_default_is_near_the_exact_gp(name):
    (regime, exact), model = case(name), model_of(name)
    assert abs(log_likelihood(model) - exact.log_likelihood) / ROWS < 0.02
    assert gpyx.approximation_error(model) < 0.015
    prediction = model.eval()(regime.new_x)
    assert divergence(exact.posterior, prediction) < 0.015
    spreads = [each.covariance_matrix.mean().sqrt() for each in (prediction, exact.posterior)]
    assert_each_near(*spreads, 0.15)
    assert_near(model(regime.new_x[:, None]).mean[:, 0], prediction.mean)


def test_a_rough_field_gets_plain_vecchia():
    model = model_of("rough")
    assert log_likelihood(model) == log_likelihood(model_of("rough", neighbors="nearest"))
    assert "neighbors='nearest', rank=0" in repr(model)


@pytest.mark.parametrize(
    "options", [{}, {"rank": 24}, {"neighbors": "informative"}, {"neighbors": "mesh"}], ids=str
)
@pytest.mark.parametrize("name", ["noisy", "groups", "8-D Matern"])
@torch.no_grad()
def test_the_estimated_error_is_within_a_factor_of_three(name, options):
    model = model_of(name, num_neighbors=10, **{"neighbors": "nearest"} | options)
    covariance = model.likelihood(model(*model.train_inputs)).lazy_covariance_matrix.evaluate_kernel()
    root = case(name)[1].root
    true = (covariance.inv_quad(root) - ROWS + covariance.logdet()) / (2 * ROWS) - root.diag().log().mean()
    estimate = gpyx.approximation_error(model)
    assert true / 3 < estimate < 3 * true or max(true, estimate) < 0.005


def test_an_error_beyond_the_budget_gives_a_warning_with_the_figure():
    x, y = wave(1000, 8)
    model = StockGP(x, y, gpyx.VecchiaKernel(ScaleKernel(RBFKernel()), 3), noise=0.001)
    with pytest.warns(UserWarning, match=r"about 0\.\d+ nats a row .* Raise num_neighbors"):
        model.eval()(x[:2] + 0.1)


@pytest.mark.parametrize("neighbors", ["auto", "nearest"])
@pytest.mark.parametrize("base", [RBFKernel, LinearKernel, lambda: PolynomialKernel(2)])
@torch.no_grad()
def test_a_very_smooth_kernel_neither_diverges_nor_exceeds_the_prior(base, neighbors):
    x, new_x = torch.randn(1600, 5, dtype=torch.float64).split([1000, 600])
    kernel = ScaleKernel(base())
    if kernel.base_kernel.has_lengthscale:
        kernel.base_kernel.lengthscale, kernel.outputscale = 30.0, 1e4
    model = StockGP(
        x, x.sum(1) + 0.5 * torch.randn(1000), gpyx.VecchiaKernel(kernel, neighbors=neighbors), noise=0.25
    )
    prediction = model.eval()(new_x)
    assert (prediction.mean - new_x.sum(1)).square().mean().sqrt() < (0.1 if neighbors == "auto" else 0.25)
    assert (prediction.variance <= kernel(new_x, diag=True)).all()
    assert_each_near(prediction.sample(torch.Size([2000])).var(0), prediction.variance, 0.2)


@pytest.mark.parametrize("max_dense_rows", [0, 2048])
@pytest.mark.parametrize("name", ["rough", "hole"])
@torch.no_grad()
def test_regional_means_on_a_grid_have_the_exact_spread(name, max_dense_rows, monkeypatch):
    monkeypatch.setattr(joint, "MAX_DENSE_ROWS", max_dense_rows)
    grid = torch.cartesian_prod(*[torch.linspace(0.35, 0.65, 30, dtype=torch.float64)] * 2)
    ours, exact = model_of(name).eval()(grid), case(name)[1].at(grid)
    for region in grid[:, 0] < 2, grid[:, 0] < 0.45, (grid - 0.5).norm(dim=1) < 0.05:
        spreads = [
            (region.double() @ (each.lazy_covariance_matrix @ region.double())).sqrt()
            for each in (ours, exact)
        ]
        assert_each_near(*spreads, 0.15)


def test_two_outputs_at_the_same_places_are_predicted_as_well_as_each_alone():
    x, grid = torch.rand(700, dtype=torch.float64), torch.linspace(0, 1, 200, dtype=torch.float64)

    def truth(x):
        return torch.stack([(6 * x).sin(), (6 * x).cos()], 1)

    model = gpyx.MultiOutputGP(x, truth(x) + 0.2 * torch.randn(700, 2), RBFKernel())
    gpyx.fit(model)
    assert (model.predict(grid).mean - truth(grid)).square().mean().sqrt() < 0.04


def test_rows_switched_off_by_a_huge_noise_count_for_nothing():
    (x, y), new_x = wave(1500), wave(50, seed=1)[0]
    is_on = torch.arange(1500) % 10 == 0
    kernels = [matern(2.5).requires_grad_(False) for _ in range(2)]
    ours = gpyx.VecchiaGP(x, y.where(is_on, 99.0), kernels[0], noise=torch.where(is_on, 0.01, 1e12).double())
    exact = gpyx.VecchiaGP(x[is_on], y[is_on], kernels[1], noise=0.01)
    ours, exact = (model.predict(new_x, noise=False) for model in (ours, exact))
    assert divergence(exact, ours) < 0.02


@pytest.mark.parametrize("unit", [1.0, 1e6])
def test_conjugate_gradients_give_the_exact_mean_and_its_gradient(unit):
    (x, y), new_x = wave(700, 6), wave(20, 6, seed=1)[0].requires_grad_()
    kernel = matern(2.5, 0.7, unit**2)
    ours = gpyx.VecchiaKernel(kernel, 10, neighbors="nearest", rank=16, prediction="exact")
    with gpytorch.settings.eval_cg_tolerance(1e-4):
        means = [StockGP(x, unit * y, k, noise=0.01 * unit**2).eval()(new_x).mean for k in (ours, kernel)]
    assert_near(*means, 1e-4)
    assert_near(*(torch.autograd.grad(mean.sum(), new_x)[0] for mean in means), 1e-3)


def test_the_default_tolerance_leaves_the_exact_means_a_few_hundredths_of_a_deviation_off():
    (x, y), new_x, kernel = wave(700, 6), wave(100, 6, seed=1)[0], matern(2.5, 1.5)
    ours = gpyx.VecchiaKernel(kernel, 5, neighbors="nearest", prediction="exact")
    ours, exact = (StockGP(x, y, k, noise=0.01).eval()(new_x) for k in (ours, kernel))
    assert ((ours.mean - exact.mean) / exact.stddev).square().mean().sqrt() < 0.05


def test_a_forecast_under_a_trend_of_vast_variance_is_near_the_exact_one():
    x = torch.linspace(0, 40, 2500, dtype=torch.float64).unsqueeze(-1)
    y = 0.02 * x[:, 0] ** 2 + (0.2 * x[:, 0]).sin() + 0.5 * torch.randn(2500)
    trend = ScaleKernel(RBFKernel()).double().initialize(outputscale=1e7, **{"base_kernel.lengthscale": 30.0})
    kernel, new_x = trend + matern(0.5, 0.02, 0.3), 40 + x[::100] / 8
    with torch.no_grad(), gpytorch.settings.max_cholesky_size(2500):
        ours, exact = (StockGP(x, y, k).eval()(new_x) for k in (gpyx.VecchiaKernel(kernel), kernel))
        assert ((ours.mean - exact.mean).abs() < 0.3 * exact.stddev).all()
        assert_each_near(ours.stddev, exact.stddev, 0.15)


@pytest.mark.parametrize("n", [5, 256, 700])
def test_the_fused_product_equals_the_dense_one(n):
    kernel = matern(0.5, 0.4, active_dims=[1]) + matern(2.5, 0.7) + ScaleKernel(RBFKernel()).double()
    x, columns = wave(n, 3)[0], torch.randn(n, 3).double()
    terms = joined_terms(MemberKernel(kernel, (), ()), x)
    assert_near(choice.load("numba").times_covariance(terms, columns), kernel(x).to_dense() @ columns, 1e-7)


def test_hopeless_conjugate_gradients_are_refused(monkeypatch):
    monkeypatch.setattr(conjugate_gradients, "MAX_CG_ROWS", 50)
    with pytest.raises(ValueError, match="limited to 50 rows"):
        gpyx.VecchiaGP(*wave(60), prediction="exact").predict([[0.5, 0.5]])
