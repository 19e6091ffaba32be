"""Ordinary data on which a plain climb ends on a plateau and reports convergence."""

from functools import partial
from math import pi

import gpytorch
import pytest
import torch
from gpytorch.kernels import MaternKernel, PeriodicKernel, RBFKernel, ScaleKernel

import gpyx
from gpyx.fitting import warm_start
from gpyx.fitting.optimizer import Optimizer
from gpyx.fitting.overall_scale import OverallScale
from gpyx.fitting.restarts import climb_to_end
from gpyx.fitting.starting_values import column_spreads
from tests.draws import draw
from tests.support import StockGP, log_likelihood, wave


def own_model(x, y, wrap):
    kernel = ScaleKernel(MaternKernel(ard_num_dims=x.shape[-1]))
    return StockGP(x, y, wrap(kernel), mean=gpytorch.means.ConstantMean())


MODELS = {
    "vecchia": partial(gpyx.VecchiaGP, num_neighbors=10, neighbors="nearest"),
    "fic": partial(gpyx.FICGP, num_inducing=200),
    "rvm": gpyx.RVM,
    "own_vecchia": partial(
        own_model, wrap=partial(gpyx.VecchiaKernel, num_neighbors=10, neighbors="nearest")
    ),
    "own_exact": partial(own_model, wrap=lambda kernel: kernel),
}


def fitted(model):
    assert gpyx.fit(model).converged
    return model


def error(model, x, truth):
    with torch.no_grad():
        mean = model.predict(x).mean if hasattr(model, "predict") else model(x).mean
    return (mean - truth).square().mean().sqrt().item()


@pytest.mark.parametrize("name", MODELS)
def test_thirty_cycles_are_found(name):
    x = torch.rand(400, 1).double()
    signal = (60 * pi * x[:, 0]).sin()
    model = fitted(MODELS[name](x, signal + 0.2 * torch.randn(400)))
    assert error(model, x + 1e-9, signal) < 0.15


@pytest.mark.parametrize("likelihood", ["gaussian", "poisson"])
def test_a_daily_cycle_in_hourly_values_is_found_from_a_subset(likelihood, monkeypatch):
    monkeypatch.setattr(warm_start, "SUBSET_SIZES", (240,))
    hours = torch.arange(720.0).double()
    signal = 15 + 5 * (2 * pi * hours / 24).sin()
    y = signal + torch.randn(720) if likelihood == "gaussian" else torch.poisson(signal)
    model = fitted(gpyx.VecchiaGP(hours, y, likelihood=likelihood, num_neighbors=10))
    assert error(model, hours, signal) < (0.6 if likelihood == "gaussian" else 2.0)


def test_cycles_along_one_of_several_columns_are_found():
    x = torch.rand(300, 4).double()
    signal = (24 * pi * x[:, 2]).sin()
    assert error(fitted(MODELS["vecchia"](x, signal + 0.2 * torch.randn(300))), x, signal) < 0.15


@pytest.mark.parametrize("name", MODELS)
def test_a_missing_value_code_leaves_the_fit_of_the_other_rows(name):
    (x, y), (new_x, truth) = wave(150), wave(100, noise=0, seed=1)
    x[17] = -9999.0
    assert error(fitted(MODELS[name](x, y)), new_x, truth) < 0.08


def test_spreads_ignore_far_outliers_but_not_rare_categories():
    x = torch.randn(200, 3).double()
    x[:, 1], x[:, 2] = torch.arange(200) < 5, 7.0
    expected = torch.stack([x[3:, 0].std(correction=0), x[:, 1].std(correction=0), x.new_ones(())])
    x[:3, 0] = -9999.0
    torch.testing.assert_close(column_spreads(x), expected)


@pytest.mark.parametrize("name", ["ready", "own"])
def test_a_true_period_stays(name):
    days = (3650 * torch.rand(200, 1)).double()
    y = 10 * (2 * pi * days[:, 0] / 365.25).sin() + 2 * draw(MaternKernel(), days / 60) + torch.randn(200)
    season = PeriodicKernel().initialize(period_length=365.25)
    kernel = ScaleKernel(season) + ScaleKernel(MaternKernel(1.5))
    fitted(gpyx.VecchiaGP(days, y, kernel) if name == "ready" else StockGP(days, y, kernel))
    assert season.period_length.item() == pytest.approx(365.25, rel=0.01)


def test_stations_by_days_give_a_range_of_days():
    x = torch.cartesian_prod(torch.rand(6), torch.arange(100.0)).double()
    y = draw(MaternKernel(0.5), x / x.new_tensor([2.0, 4.0])) + torch.randn(6).repeat_interleave(100)
    weather = MaternKernel(0.5, ard_num_dims=2)
    kernel = ScaleKernel(weather) + ScaleKernel(MaternKernel(0.5, active_dims=[0]))
    fitted(gpyx.VecchiaGP(x, y + 0.1 * torch.randn(600), kernel, num_neighbors=15, neighbors="nearest"))
    assert 1.5 < weather.lengthscale[0, 1] < 6


@pytest.mark.parametrize("is_rough_first", [False, True])
def test_the_terms_of_a_sum_find_their_scales_in_either_order(is_rough_first):
    x = torch.rand(250, 1).double()
    y = draw(MaternKernel(0.5), x) + draw(RBFKernel(), x / 0.02) + 0.03 * torch.randn(250)
    rough, smooth = ScaleKernel(MaternKernel(0.5)), ScaleKernel(RBFKernel())
    fitted(StockGP(x, y, rough + smooth if is_rough_first else smooth + rough))
    assert smooth.base_kernel.lengthscale.item() == pytest.approx(0.02 * 0.693, rel=0.3)


@pytest.mark.parametrize(
    ("name", "value"), [("lengthscale", 1e-7), ("lengthscale", 1e7), ("outputscale", 1e-12)]
)
def test_a_degenerate_end_is_left_before_convergence_is_reported(name, value):
    kernel = ScaleKernel(MaternKernel())
    best = gpyx.fit(model := StockGP(*wave(80), kernel)).log_likelihood
    setattr(kernel if name == "outputscale" else kernel.base_kernel, name, torch.tensor(value).double())
    assert climb_to_end(Optimizer(model.train()))
    assert log_likelihood(model).item() == pytest.approx(best, abs=0.05)


def test_no_signal_and_an_idle_column_are_valid_answers():
    x, y = wave(200, 3)
    idle = fitted(gpyx.VecchiaGP(x, y, ScaleKernel(MaternKernel(ard_num_dims=3))))
    assert idle.covar_module.base_kernel.base_kernel.lengthscale[0, 1] > 20
    assert fitted(gpyx.VecchiaGP(x, torch.randn(200))).predict(x + 0.01).mean.std() < 0.2


@pytest.mark.parametrize("restricted", [False, True])
@pytest.mark.parametrize("kind", [gpyx.VecchiaGP, partial(gpyx.FICGP, num_inducing=20)])
def test_the_profiled_scale_is_the_best_one(kind, restricted):
    model = kind(*wave(60), ScaleKernel(MaternKernel()) + ScaleKernel(RBFKernel()), basis="linear").train()
    scale, plain = OverallScale.of(model, is_restricted=restricted), Optimizer(model, restricted=restricted)
    value = scale.log_likelihood().item()
    scale.multiply(scale.factor)
    assert plain.log_posterior().item() == pytest.approx(value, abs=1e-9)
    for factor in 1.01, 1.01**-2:
        scale.multiply(factor)
        assert plain.log_posterior().item() < value


def test_an_rvm_finds_cycles_far_shorter_than_the_spread():
    hours = torch.arange(0.0, 2160.0, 3.0).double()
    signal = 15 + 5 * (2 * pi * hours / 24).sin()
    assert error(fitted(gpyx.RVM(hours, signal + torch.randn(720))), hours, signal) < 0.9


def test_a_smooth_term_does_not_grow_until_rounding_swamps_the_rest():
    x = torch.linspace(-1, 1, 300, dtype=torch.float64)
    y = x**5 - x**2 + 1e-3 * torch.randn(300, dtype=torch.float64)
    kernel = ScaleKernel(RBFKernel())
    model = gpyx.VecchiaGP(x, y, kernel)
    assert gpyx.fit(model).converged and 0.7e-6 < model.noise < 1.3e-6
    assert 1e3 < model.covar_module.base_kernel.outputscale / y.var() < 3e4
