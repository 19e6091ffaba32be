import pickle

import pytest
import torch
from gpytorch.kernels import MaternKernel

import gpyx
from tests.support import StockGP, assert_near, log_likelihood, wave
from tests.vecchia.oracles import graph_of, matern, plain


def ard_model(lengthscale=(0.3, 0.3), seed=0):
    return StockGP(*wave(200, seed=seed), plain(matern(1.5, lengthscale), 5))


def set_lengthscale(model, *values):
    model.covar_module.base_kernel.base_kernel.lengthscale = torch.tensor(values, dtype=torch.float64)


def test_the_plan_survives_small_changes_and_follows_large_ones():
    model = ard_model()
    for lengthscale in (0.3, 0.3), (0.9, 0.9), (0.3, 0.32):
        set_lengthscale(model, *lengthscale)
        log_likelihood(model)
    assert model.covar_module.plans.num_builds == 1
    set_lengthscale(model, 0.1, 0.9)
    assert_near(log_likelihood(model), log_likelihood(ard_model((0.1, 0.9))))


def test_new_rows_of_the_same_shape_get_a_new_plan():
    model = ard_model()
    log_likelihood(model)
    model.set_train_data(*wave(200, seed=1))
    assert_near(log_likelihood(model), log_likelihood(ard_model(seed=1)))


def test_a_frozen_plan_stays_until_it_is_refreshed():
    model = ard_model()
    model.covar_module.freeze_plan()
    order, _ = graph_of(model)
    set_lengthscale(model, 0.1, 0.9)
    assert torch.equal(graph_of(model)[0], order)
    assert torch.equal(graph_of(pickle.loads(pickle.dumps(model)))[0], order)
    model.covar_module.refresh_plan()
    assert torch.equal(graph_of(model)[0], graph_of(ard_model((0.1, 0.9)))[0])


def test_the_search_reads_only_the_active_columns():
    x, y = wave(100, 3)
    _, neighbors = graph_of(StockGP(x, y, plain(matern(active_dims=[2]), 4, ordering="none")))
    assert torch.equal(neighbors, gpyx.ordered_neighbors(x[:, 2:], 4))


def test_fit_ends_on_the_plan_of_the_learned_metric():
    x, _ = wave(1000)
    y, base = (20 * x[:, 0] + x[:, 1]).sin() + 0.1 * torch.randn(1000), MaternKernel(1.5, ard_num_dims=2)
    model = gpyx.VecchiaGP(x, y, base, num_neighbors=10, neighbors="nearest")
    assert gpyx.fit(model).converged
    lengthscale = model.covar_module.base_kernel.base_kernel.lengthscale
    assert lengthscale[0, 1] > 5 * lengthscale[0, 0]
    assert torch.equal(graph_of(model.train())[0], gpyx.maximin_order(x / lengthscale))


def builds_over(features):
    """The number of plans built by the time of each loss."""
    kernel, counts = plain(matern(), 5).double(), []
    for x in features:
        kernel(x.clone().requires_grad_()).add_jitter(0.1)
        counts.append(kernel.plans.num_builds)
    return counts


@pytest.mark.parametrize("d", [2, 64])
def test_learned_features_get_a_new_plan_only_once_it_has_degraded(d):
    x = torch.randn(300, d, dtype=torch.float64)
    assert builds_over([(1 + step) * (x + 1e-3 * torch.randn_like(x)) + step for step in range(15)])[-1] == 1
    assert builds_over([x, *[x + torch.randn_like(x)] * 3]) == [1, 2, 2, 2]


@pytest.mark.parametrize("d", [2, 64])
def test_shuffled_features_get_a_new_plan_at_once(d):
    x = torch.randn(300, d, dtype=torch.float64)
    assert builds_over([x[torch.randperm(300)] for _ in range(4)]) == [1, 2, 3, 4]


def test_a_lengthscale_that_is_not_a_number_never_reaches_the_search():
    model = ard_model()
    model.covar_module.base_kernel.base_kernel.raw_lengthscale.data.fill_(torch.nan)
    with pytest.raises(ValueError, match="kernel's parameters"):
        log_likelihood(model)
