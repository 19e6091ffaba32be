"""`BasisMean` and `ProfiledMarginalLogLikelihood`, on a plain exact GP."""

import gpytorch
import pytest
import torch

import gpyx
from tests.support import StockGP, assert_each_near, assert_near, log_likelihood, wave
from tests.vecchia.oracles import gradients, log_density, matern

BASES = {
    "none": lambda x: x[:, :0],
    "constant": lambda x: x[:, :1] ** 0,
    "linear": lambda x: torch.cat([x[:, :1] ** 0, x], -1),
    "quadratic": lambda x: torch.cat([x[:, :1] ** 0, x, x**2], -1),
}


def profiled(model):
    return log_likelihood(model, gpyx.ProfiledMarginalLogLikelihood)


@pytest.mark.parametrize("basis", [*BASES, torch.sin])
def test_profiling_is_generalised_least_squares(basis, device):
    x, y = (part.to(device) for part in wave(40))
    model = StockGP(x.requires_grad_(), y, matern(), mean=gpyx.BasisMean(basis))
    covariance = model.covar_module(x).to_dense() + model.likelihood.noise * torch.eye(40).to(x)
    columns = BASES.get(basis, basis)(x)
    beta_covariance = (columns.T @ covariance.inverse() @ columns).inverse()
    beta = beta_covariance @ columns.T @ covariance.inverse() @ y
    actual, expected = profiled(model), log_density(covariance, y - columns @ beta)
    assert_near(actual, expected)
    assert_near(gradients(actual, model, x), gradients(expected, model, x), 1e-7)
    torch.testing.assert_close(model.mean_module.beta, beta)
    torch.testing.assert_close(model.mean_module.beta_covariance, beta_covariance)


def test_collinear_columns_give_the_reduced_basis():
    x, y = wave(40)
    models = [
        StockGP(x, y, matern(), mean=gpyx.BasisMean(basis))
        for basis in ("linear", lambda x: torch.cat([BASES["linear"](x), x.sum(-1, keepdim=True), 0 * x], -1))
    ]
    assert_near(*map(profiled, models))
    assert_near(*(model.eval()(x[:5] + 2).mean for model in models))


def undetermined(model):
    errors = [error for name, (_, error) in model.summary(standard_errors=False).items() if "beta" in name]
    return torch.tensor(errors).isinf().nonzero()[:, 0].tolist()


def dummies(x):
    return torch.stack([x[:, 0] ** 0, x[:, 0] < 0.5, x[:, 0] >= 0.5, 1e6 * x[:, 1], 0 * x[:, 0]], -1)


@pytest.mark.parametrize(
    ("kind", "options"),
    [(gpyx.VecchiaGP, {}), (gpyx.FICGP, {}), (gpyx.VecchiaGP, {"likelihood": "poisson"})],
)
def test_only_aliased_and_empty_columns_have_infinite_errors(kind, options):
    x, y = wave(40)
    full, reduced = (
        kind(x, y.exp().round(), matern(), basis=basis, **options)
        for basis in (dummies, lambda x: dummies(x)[:, 1:4])
    )
    assert undetermined(full) == [0, 1, 2, 4] and undetermined(reduced) == []
    actual, expected = (model.predict(x[:5] + 0.1) for model in (full, reduced))
    assert_near(full.mean_module.beta_covariance[3, 3], reduced.mean_module.beta_covariance[2, 2], 1e-6)
    torch.testing.assert_close((actual.mean, actual.variance), (expected.mean, expected.variance))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("basis", "second", "expected"),
    [
        ("linear", lambda first: 0 * first, [2]),
        ("linear", lambda first: 0 * first + 5, [0, 2]),
        ("linear", lambda first: 3 * first, [1, 2]),
        ("linear", lambda first: 3 * first + 1, [0, 1, 2]),
        ("quadratic", lambda first: (first > 0.5).to(first), [2, 4]),
    ],
)
def test_aliases_are_those_of_the_plain_columns(basis, second, expected, dtype):
    x, y = (part.to(dtype) for part in wave(40))
    x[:, 1] = second(x[:, 0])
    model = StockGP(x, y, matern(), mean=gpyx.BasisMean(basis))
    profiled(model)
    assert model.mean_module.beta_covariance.diagonal().isinf().nonzero()[:, 0].tolist() == expected


def test_an_output_seen_at_one_place_has_no_slope():
    x, y = wave(30, d=1)
    y = torch.stack([y, y.where(x[:, 0] == x[0], torch.nan)], -1)
    x, y = torch.cat([x, x[:1]]), torch.cat([y, y[:1] + 0.1])
    model = gpyx.MultiOutputGP(x, y, basis="linear")
    assert undetermined(model) == [2, 3]
    assert model.predict(x[:3]).variance.isfinite().all()


def test_it_is_the_stock_mll_for_other_means_and_adds_priors():
    kernel = matern(lengthscale_prior=gpytorch.priors.GammaPrior(2.0, 3.0))
    model = StockGP(*wave(40), kernel)
    expected = log_likelihood(model)
    assert_near(profiled(model), expected)
    model.mean_module = gpyx.BasisMean("none").double()
    assert_near(profiled(model), expected)


def test_the_mixin_solves_for_beta_at_the_final_parameters():
    class Model(gpyx.PredictionMixin, StockGP):
        pass

    x, y = wave(100)
    fresh, plain = (
        kind(x, y, gpyx.VecchiaKernel(matern(), 5), mean=gpyx.BasisMean("linear"))
        for kind in (Model, StockGP)
    )
    profiled(plain)
    assert_near(fresh.eval()(x[:5] + 2).mean, plain.eval()(x[:5] + 2).mean)


def test_predictions_carry_the_uncertainty_of_beta():
    (x, y), new_x = wave(30), wave(5, seed=1)[0] + 1
    model = gpyx.VecchiaGP(x, y, matern(), basis="linear", noise=0.1)
    both = torch.cat([x, new_x])
    vague = (
        matern()(both).to_dense()
        + 1e7 * BASES["linear"](both) @ BASES["linear"](both).T
        + 0.1 * torch.eye(35)
    )
    gain = torch.linalg.solve(vague[:30, :30], vague[:30, 30:]).T
    prediction = model.predict(new_x)
    assert_near(prediction.mean, gain @ y, 1e-5)
    assert_each_near(prediction.variance, (vague[30:, 30:] - gain @ vague[:30, 30:]).diagonal(), 1e-5)
    assert_each_near(prediction.sample(20_000).var(0), prediction.variance, 0.05)
