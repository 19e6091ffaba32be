"""With `PredictionMixin`, a stock model's predictions include the uncertainty of `beta`."""

import copy
import pickle

import pytest
import torch

import gpyx
from tests.support import LargestTensor, StockGP, assert_covariance_near, assert_each_near, assert_near, wave
from tests.vecchia.oracles import matern

(X, Y), NEW_X = wave(30), wave(5, seed=1)[0] + 1
KERNELS = {
    "exact": matern,
    "vecchia": lambda: gpyx.VecchiaKernel(matern(), 40),
    "fic": lambda: gpyx.FICKernel(matern(), X[:8] + 0.01, approximation="sr"),
    "rvm": lambda: gpyx.RVMKernel(matern(), X[:8], variance="textbook"),
}
each_kernel = pytest.mark.parametrize("kernel", KERNELS.values(), ids=KERNELS)


class Model(gpyx.PredictionMixin, StockGP):
    pass


def trend_model(kernel, y=Y, **options):
    return Model(X, y, kernel(), mean=gpyx.BasisMean("linear"), **options).eval()


def under_a_vague_prior(model, new_x):
    features = model.network(torch.cat([X, new_x]))
    columns = torch.nn.functional.pad(features, (1, 0), value=1.0)
    joint = model.covar_module(features).to_dense() + 1e7 * columns @ columns.T
    gain = torch.linalg.solve(joint[:30, :30] + 0.1 * torch.eye(30), joint[:30, 30:]).T
    return gain @ model.train_targets, joint[30:, 30:] - gain @ joint[:30, 30:]


@each_kernel
def test_predictions_are_those_of_a_vague_prior_on_beta(kernel):
    model, new_x = trend_model(kernel, network=torch.nn.Tanh()), NEW_X.clone().requires_grad_()
    posterior, (mean, covariance) = model(new_x), under_a_vague_prior(model, new_x)
    assert_near(posterior.mean, mean, 1e-5)
    assert_covariance_near(posterior.covariance_matrix, covariance, 1e-5)
    slopes = [
        torch.autograd.grad(total, new_x)[0] for total in (posterior.variance.sum(), covariance.trace())
    ]
    assert_near(*slopes, 1e-4)
    noisy = model.likelihood(posterior)
    assert_each_near(noisy.sample(torch.Size([20_000])).var(0), covariance.diagonal() + 0.1, 0.05)
    with torch.no_grad():
        model.train().eval()(NEW_X)
    for other in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert_each_near(other(NEW_X).variance, posterior.variance)


@each_kernel
def test_batches_of_test_rows_equal_separate_predictions(kernel):
    model, sets = trend_model(kernel), torch.stack([NEW_X, 2 * NEW_X])
    assert_each_near(model(sets).variance, torch.stack([model(rows).variance for rows in sets]))


@each_kernel
def test_fantasies_keep_the_uncertainty_and_the_switch_drops_it(kernel):
    model, known = trend_model(kernel), trend_model(kernel)
    known.adds_trend_uncertainty = False
    assert_near(model(NEW_X).mean, known(NEW_X).mean)
    new = wave(3, seed=2)
    ours, theirs = (each.get_fantasy_model(*new)(NEW_X) for each in (model, known))
    assert_near(ours.mean, theirs.mean)
    assert (ours.variance > 1.1 * theirs.variance).all()
    torch.testing.assert_close(ours.variance, model(NEW_X).variance, rtol=0.2, atol=0)


@each_kernel
def test_a_batch_of_targets_equals_separate_models(kernel):
    targets = torch.stack([Y, Y.flip(0)])
    together, apart = trend_model(kernel, targets)(NEW_X), [trend_model(kernel, y)(NEW_X) for y in targets]
    assert_near(together.mean, torch.stack([each.mean for each in apart]))
    assert_each_near(together.variance, torch.stack([each.variance for each in apart]))


@pytest.mark.parametrize("family", [None, "poisson"])
def test_many_rows_equal_the_ready_made_model_with_no_dense_matrix(family):
    (x, y), new_x = wave(300), 2 * wave(3000, seed=1)[0]
    y = y if family is None else y.exp().round()
    ready = gpyx.VecchiaGP(x, y, matern(), basis="linear", num_neighbors=5, likelihood=family or "gaussian")
    model = Model(x, y, ready.covar_module, likelihood=ready.likelihood, mean=ready.mean_module).eval()
    with torch.no_grad(), LargestTensor() as largest:
        posterior = model(new_x)
        variance, _ = posterior.variance, model.likelihood(posterior).sample()
    torch.testing.assert_close(variance, ready.predict(new_x, noise=False).variance, rtol=1e-5, atol=0)
    assert largest.elements < 3000**2 / 4
