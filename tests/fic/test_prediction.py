import copy
import io
import pickle

import gpytorch
import pytest
import torch
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood

from gpyx.fic.kernel import APPROXIMATIONS, FICKernel
from gpyx.fic.process import Prior
from gpyx.kernels import cross
from tests.fic import dense
from tests.fic.dense import assert_same_with_gradients, matern, small_model
from tests.support import LargestTensor, StockGP, assert_covariance_near, assert_each_near, assert_near, wave


def dense_posterior(model, x_new):
    kernel = model.covar_module
    data = (model.train_inputs[0], model.train_targets, model.likelihood.noise)
    return dense.posterior(kernel.base_kernel, kernel.inducing_points, *data, x_new, kernel.approximation)


@pytest.mark.parametrize("approximation", APPROXIMATIONS)
@pytest.mark.parametrize("shape", [(0,), (1,), (600,), (2100,), (4, 3)])
def test_posterior_equals_dense(shape, approximation, device, monkeypatch):
    monkeypatch.setattr(cross, "CPU_CHUNK_ENTRIES", 1)
    model = small_model(approximation=approximation, device=device).eval()
    x_new = torch.rand(*shape, 2, dtype=torch.float64, device=device)
    prediction, (mean, covariance) = model(x_new), dense_posterior(model, x_new)
    variance = covariance.diagonal(dim1=-2, dim2=-1)
    torch.testing.assert_close(
        (
            prediction.mean,
            prediction.variance,
            model.likelihood(prediction).variance,
            prediction.covariance_matrix,
        ),
        (mean, variance, variance + 0.1, covariance),
        rtol=1e-9,
        atol=1e-9,
    )


def test_gradients_by_candidates_and_by_parameters():
    model, x_new = (
        small_model(learn_inducing_points=True).eval(),
        torch.rand(4, 3, 2).double().requires_grad_(),
    )
    mean, covariance = dense_posterior(model, x_new)
    for detach, leaves in [(True, [x_new]), (False, [x_new, *model.parameters()])]:
        with gpytorch.settings.detach_test_caches(detach):
            prediction = model.train().eval()(x_new)
        assert_same_with_gradients(prediction.mean, mean, leaves)
        assert_same_with_gradients(prediction.covariance_matrix, covariance, leaves)


@pytest.mark.filterwarnings("ignore:The input matches the stored training data")
def test_prediction_at_training_and_repeated_points_is_continuous():
    model = small_model().eval()
    (x,) = model.train_inputs
    for x_new in (x, x[[5, 5, 2]]):
        assert_near(model(x_new).mean, model(x_new + 1e-9).mean, 1e-7)
        assert_each_near(model(x_new).variance, model(x_new + 1e-9).variance, 1e-7)


def test_two_copies_of_a_point_are_one_value_in_many_dimensions():
    x, y = wave(200, 10)
    posterior = StockGP(x, y, FICKernel(matern(10), x[:20])).eval()(wave(1, 10, seed=1)[0].repeat(2, 1))
    assert_each_near(posterior.covariance_matrix, posterior.variance.expand(2, 2))
    assert_near(*posterior.sample(torch.Size([5])).unbind(-1), 1e-5)


def test_samples_have_the_joint_covariance():
    model, x_new = small_model().eval(), wave(12, seed=2)[0]
    mean, covariance = dense_posterior(model, x_new)
    samples = model(x_new).sample(torch.Size([100_000]))
    assert_near(samples.mean(0), mean, 0.01)
    assert_covariance_near(samples.mT.cov(), covariance, 0.02)


def test_many_joint_samples_need_nothing_square():
    with LargestTensor() as largest:
        small_model().eval()(wave(5000, seed=2)[0]).sample(torch.Size([2]))
    assert largest.elements <= 5000 * 8


@pytest.mark.parametrize("fixed_noise", [False, True])
@pytest.mark.parametrize(("input_batch", "target_batch"), [((), ()), ((), (3,)), ((2,), (3, 2))])
def test_fantasies_equal_a_refit_and_visit_only_new_rows(input_batch, target_batch, fixed_noise, monkeypatch):
    (x, y), x_new, noise = wave(40), wave(5, seed=2)[0], torch.full((44,), 0.1, dtype=torch.float64)
    if fixed_noise:
        noise += torch.rand(44)
    kernel = FICKernel(matern(), x[:8])
    model = StockGP(
        x, y, kernel, likelihood=FixedNoiseGaussianLikelihood(noise[:40]) if fixed_noise else None
    )
    before = model.eval()(x_new).mean
    visited, statistics = [], Prior.statistics
    monkeypatch.setattr(
        Prior, "statistics", lambda *args: visited.append(args[1].shape[-2]) or statistics(*args)
    )
    more_x = torch.rand(*input_batch, 4, 2).double().requires_grad_()
    more_y = torch.randn(*target_batch, 4).double().requires_grad_()
    options = {"noise": noise[40:]} if fixed_noise else {}
    prediction = model.get_fantasy_model(more_x, more_y, **options)(x_new)
    assert visited == [4]
    all_x, all_y = (
        torch.cat([x.expand(*input_batch, -1, -1), more_x], -2),
        torch.cat([y.expand(*target_batch, -1), more_y], -1),
    )
    mean, covariance = dense.posterior(kernel.base_kernel, x[:8], all_x, all_y, noise, x_new)
    assert_same_with_gradients(prediction.mean, mean, [more_x, more_y])
    assert_same_with_gradients(prediction.covariance_matrix, covariance.expand(*target_batch, 5, 5), [more_x])
    assert torch.equal(model(x_new).mean, before)


def test_fantasies_can_be_chained_and_outlive_their_parent():
    whole, x_new = small_model().eval(), wave(5, seed=2)[0]
    (x,), y = whole.train_inputs, whole.train_targets
    parent = StockGP(x[:40], y[:40], copy.deepcopy(whole.covar_module)).eval()
    parent(x_new)
    child = parent.get_fantasy_model(x[40:50], y[40:50]).get_fantasy_model(x[50:], y[50:])
    parent.covar_module.base_kernel.base_kernel.lengthscale = 5.0
    assert_near(child(x_new).mean, whole(x_new).mean)


@pytest.mark.parametrize("learn", [False, True])
def test_checkpoints_and_caches(learn):
    model, x_new = small_model(learn_inducing_points=learn).eval(), wave(5, seed=2)[0]
    expected = model(x_new).mean
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    fresh = small_model(u=5, learn_inducing_points=learn).eval()
    fresh(x_new)
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for other in (fresh, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_near(other(x_new).mean, expected)
    model.set_train_data(targets=2 * model.train_targets)
    assert_near(model(x_new).mean, 2 * expected)
    assert_near(model.float()(x_new.float()).mean, 2 * expected, 1e-5)
