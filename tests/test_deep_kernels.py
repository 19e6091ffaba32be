import copy

import gpytorch
import pytest
import torch
from gpytorch.kernels import RBFKernel, ScaleKernel
from gpytorch.utils.grid import ScaleToBounds
from torch import nn

import gpyx
from tests.support import StockGP, assert_each_near, assert_near, log_likelihood

METHODS = {
    "vecchia": lambda base: gpyx.VecchiaKernel(base, 15),
    "sgv": lambda base: gpyx.VecchiaKernel(base, 8, variant="sgv"),
    "fic": lambda base: gpyx.FICKernel(base, torch.cartesian_prod(*[torch.linspace(-1, 1, 6)] * 2)),
    "rvm": lambda base: gpyx.RVMKernel(base, range(40)),
}


def ridge(n):
    x = torch.randn(n, 5)
    return x, (x[:, 0] + x[:, 1]).sin() + 0.1 * torch.randn(n)


def deep_model(x, y, wrap):
    network = nn.Sequential(nn.Linear(5, 16), nn.ReLU(), nn.Linear(16, 2), ScaleToBounds(-1.0, 1.0))
    kernel = wrap(ScaleKernel(RBFKernel(ard_num_dims=2)))
    return StockGP(x, y, kernel, network=network, mean=gpytorch.means.ConstantMean())


def flat_gradient(value, model):
    return torch.cat([part.flatten() for part in torch.autograd.grad(value, list(model.parameters()))])


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("method", [*METHODS, "minibatch"])
def test_the_stock_recipe_learns_its_features(method, autocast, device):
    (x, y), (new_x, new_y) = ([part.to(device) for part in ridge(n)] for n in (400, 200))
    model = deep_model(x, y, METHODS.get(method, METHODS["vecchia"]))
    mll = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    if method == "minibatch":
        mll = gpyx.MinibatchMarginalLogLikelihood(model.likelihood, model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    for _ in range(50):
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            loss = -(mll(torch.randint(400, (100,))) if method == "minibatch" else mll(model(x), y))
        loss.backward()
        optimizer.step()
    with torch.no_grad(), torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        prediction = model.likelihood(model.eval()(new_x))
        mean, variance = prediction.mean, prediction.variance
    assert loss.dtype == mean.dtype == variance.dtype == torch.float32
    assert (mean - new_y).square().mean().sqrt() < 0.2
    assert ((mean - new_y).abs() < 1.96 * variance.sqrt()).float().mean() > 0.9


@pytest.mark.parametrize("method", METHODS)
def test_autocast_lowers_the_precision_of_the_features_alone(method):
    x, y = ridge(300)
    x = x[:, :2].tanh().bfloat16().float()
    model = StockGP(x, y, METHODS[method](ScaleKernel(RBFKernel())))
    half = copy.deepcopy(model)
    half.network.register_forward_hook(lambda module, inputs, output: output.bfloat16())
    outcomes = []
    for each in model, half:
        with torch.autocast("cpu", torch.bfloat16, enabled=each is half):
            value = log_likelihood(each)
        gradient = flat_gradient(value, each)
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=each is half):
            prediction = each.eval()(x[:50] / 2)
            outcomes.append((value, gradient, prediction.mean, prediction.variance))
    for expected, actual in zip(*outcomes, strict=True):
        assert_near(actual, expected, 1e-5)


def test_with_all_neighbours_the_network_gets_the_exact_gradient():
    x, y = (part.double() for part in ridge(60))
    exact = deep_model(x, y, lambda base: base)
    model = copy.deepcopy(exact)
    model.covar_module = gpyx.VecchiaKernel(model.covar_module, 59)
    assert_near(flat_gradient(log_likelihood(model), model), flat_gradient(log_likelihood(exact), exact))


@pytest.mark.parametrize("method", METHODS)
def test_predictions_ignore_the_rounding_of_recomputed_training_features(method):
    (x, y), (new_x, _) = ridge(300), ridge(20)
    model = deep_model(x, y, METHODS[method])
    log_likelihood(model)
    with torch.no_grad():
        first = model.eval()(new_x)
        model.network.register_forward_hook(
            lambda module, inputs, output: output + 1e-7 * torch.randn_like(output)
        )
        before = copy.copy(vars(model.covar_module).get("plans"))
        second = model(new_x)
    assert_near(second.mean, first.mean, 1e-4)
    assert_each_near(second.variance, first.variance, 1e-3)
    assert before is None or model.covar_module.plans.num_builds == before.num_builds


@pytest.mark.parametrize("method", METHODS)
def test_a_checkpoint_of_a_deep_model_predicts_the_same(method):
    (x, y), (new_x, _) = ridge(200), ridge(20)
    model, fresh = (deep_model(x, y, METHODS[method]) for _ in range(2))
    log_likelihood(model)
    fresh.load_state_dict(model.state_dict())
    assert_near(fresh.eval()(new_x).mean, model.eval()(new_x).mean, 1e-6)
