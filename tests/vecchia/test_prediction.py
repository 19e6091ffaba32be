import pytest
import torch

import gpyx
from tests.support import StockGP, assert_covariance_near, assert_each_near, assert_near, wave
from tests.vecchia.oracles import matern

pytestmark = pytest.mark.filterwarnings("ignore:The input matches the stored training data")


def fitted(n=400, m=30, device="cpu", **options):
    x, y = (part.to(device) for part in wave(n))
    return StockGP(x, y, gpyx.VecchiaKernel(matern(), m, **options), noise=0.01).eval()


@pytest.mark.parametrize("noise", [0.01, 1.0])
@torch.no_grad()
def test_log_loss_is_that_of_the_exact_gp_across_a_hole(noise):
    x, kernel = wave(3000)[0], matern(1.5, 0.15, 1.0)
    is_test = ((x - 0.5).norm(dim=-1) < 0.15) | (torch.arange(3000) % 8 == 0)
    x = torch.cat([x[~is_test], x[is_test]])
    n, lower = int((~is_test).sum()), torch.linalg.cholesky(kernel(x).add_jitter(noise).to_dense())
    innovations = torch.randn(3000).double()
    y = lower @ innovations
    exact = torch.distributions.Normal(lower[n:, :n] @ innovations[:n], lower[n:, n:].norm(dim=-1))
    model = StockGP(x[:n], y[:n], gpyx.VecchiaKernel(kernel), noise=noise).eval()
    prediction = model.likelihood(model(x[n:]))
    approximate = torch.distributions.Normal(prediction.mean, prediction.stddev)
    assert abs((approximate.log_prob(y[n:]) - exact.log_prob(y[n:])).mean()) < 0.01
    assert torch.distributions.kl_divergence(exact, approximate).mean() < 0.002


@pytest.mark.parametrize("t", [40, 700])
@torch.no_grad()
def test_variances_covariances_and_samples_agree(t, backend, device):
    model, new_x = fitted(device=device), wave(t, seed=1)[0].to(device)
    prediction, exact = (
        model(new_x),
        StockGP(*model.train_inputs, model.train_targets, matern(), noise=0.01).eval()(new_x),
    )
    covariance = prediction.covariance_matrix
    assert_each_near(prediction.variance, covariance.diagonal())
    assert_near(prediction.mean, exact.mean, 0.02)
    assert_each_near(prediction.variance, exact.variance, 0.01)
    assert_near(covariance, exact.covariance_matrix, 0.03)
    assert_covariance_near(prediction.sample(torch.Size([4000])).T.cov(), covariance, 0.1)


@pytest.mark.parametrize("t", [5, 600])
def test_gradients_reach_the_test_inputs(t):
    model, new_x = fitted(m=5), wave(t, seed=1)[0].requires_grad_()

    def summary(x):
        prediction = model(x)
        return prediction.mean.sin().sum() + prediction.variance.log().sum()

    step = 1e-8 * torch.randn_like(new_x)
    (slope,) = torch.autograd.grad(summary(new_x), new_x)
    assert_near((slope * step).sum(), (summary(new_x + step) - summary(new_x - step)) / 2, 1e-3)


@torch.no_grad()
def test_training_points_repeats_and_order_make_no_jump(backend):
    model = fitted()
    (x,), rows = model.train_inputs, torch.tensor([7, 3, 7, 7, 250, 3])
    at_data, nearby = model(x), model(x + 1e-9)
    assert_near(at_data.mean, nearby.mean, 1e-6)
    assert_each_near(at_data.variance, nearby.variance, 1e-5)
    repeated = model(x[rows])
    assert_near(repeated.mean, at_data.mean[rows], 0.01)
    assert_near(repeated.mean[0], repeated.mean[2], 1e-6)
    assert_near(model(x[:1]).mean, at_data.mean[:1], 0.01)
    assert model(x[:0]).mean.shape == (0,)


@torch.no_grad()
def test_a_batch_of_test_sets_equals_separate_calls():
    model, sets = fitted(), torch.rand(2, 3, 4, 2).double()
    together, alone = model(sets), model(sets[1, 2])
    assert_near(together.mean[1, 2], alone.mean)
    assert_covariance_near(together.covariance_matrix[1, 2], alone.covariance_matrix)


@torch.no_grad()
def test_fantasies_equal_a_model_of_all_rows():
    model, (more_x, more_y), new_x = fitted(m=5), wave(20, seed=1), wave(5, seed=2)[0]
    model(new_x)
    fantasy = model.get_fantasy_model(more_x, torch.stack([more_y, -more_y]))(new_x)
    model.set_train_data(
        torch.cat([*model.train_inputs, more_x]), torch.cat([model.train_targets, -more_y]), strict=False
    )
    assert_near(fantasy.mean[1], model(new_x).mean)
    assert_each_near(fantasy.variance[1], model(new_x).variance)


@torch.no_grad()
def test_few_rows_are_exact_at_many_test_points():
    for n in (10, 200):
        model, new_x = fitted(n, m=n), wave(2100, seed=1)[0]
        exact = StockGP(*model.train_inputs, model.train_targets, matern(), noise=0.01).eval()(new_x)
        assert_near(model(new_x).mean, exact.mean, 1e-7)
        assert_each_near(model(new_x).variance, exact.variance, 0.02)


@pytest.mark.parametrize(("variant", "count"), [("response", 40), ("sgv", 80)])
def test_sgv_under_a_named_rule_predicts_from_twice_as_many_rows(variant, count):
    x, y = wave(400)
    model = gpyx.VecchiaGP(x, y, neighbors="nearest", num_neighbors=20, variant=variant)
    model.predict(x[:3])
    assert f"from the {count} nearest rows" in repr(model)
